"""`jaxinput bench`."""

import dataclasses

import click

from jaxinput.cli.config_options import ConfigChoice, batch_size_option, config_options
from jaxinput.cli.options import Data, data_options


@click.command("bench")
@config_options(default="efficientdet_d0")
@data_options(required=False)
@batch_size_option
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=3.0, help="The length of each timing.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="How many timings to take the median of.")
@click.option("--target", type=click.FloatRange(0, min_open=True), help="Say how many cores this many images/s need.")
def command(
    config: ConfigChoice, data: Data | None, batch_size: int | None, seconds: float, rounds: int, target: float | None
) -> None:
    """Measure a config's speed beside the decode floor, and name the bottleneck.

    CONFIG is a preset or a YAML file, and efficientdet_d0 by default. Run it on an otherwise idle machine.
    """
    from jaxinput.measuring.benchmark import bench

    measured = bench(config.loader(data, batch_size), seconds=seconds, rounds=rounds, target=target or 1000)
    click.echo(dataclasses.replace(measured, title=f"{config.name},{measured.title.partition(',')[2]}"))
