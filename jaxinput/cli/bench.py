"""`jaxinput bench`."""

import statistics
from typing import TYPE_CHECKING

import click
import tqdm

from jaxinput import machine
from jaxinput.cli.config_options import ConfigChoice, batch_size_option, config_options
from jaxinput.cli.options import Data, data_options

if TYPE_CHECKING:
    from jaxinput.measuring.profile import Profile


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
    from jaxinput.measuring import profile, rates

    loader = config.loader(data, batch_size)
    floors, speeds = [], []
    for _ in tqdm.trange(rounds, desc="Timing", unit="round", disable=None, leave=False):
        with iter(loader) as batches:
            speeds.append(rates.loader_rate(batches, seconds))
        floors.append(rates.floor_rate(loader.source, seconds))
    speed, floor, cores = statistics.median(speeds), statistics.median(floors), machine.usable_cores()
    scaled = f", scaled up from {rates.MOST_FLOOR_THREADS} threads" * (cores > rates.MOST_FLOOR_THREADS)
    click.echo(f"{config.name}, {loader.mode}, batch {loader.global_batch_size}, {cores} cores, median of {rounds}")
    click.echo(f"  jaxinput      {speed:9,.0f} images/s, {speed / floor:.2f} of the floor")
    click.echo(f"  decode floor  {floor:9,.0f} images/s (read, parse and decode only{scaled})")
    _print_profile(profile.profile(loader, seconds), target or 1000)


def _print_profile(measured: "Profile", target: float) -> None:
    total = sum(measured.cpu.values())
    click.echo("\nMilliseconds per image, in one thread:")
    for stage, seconds in measured.cpu.items():
        click.echo(f"  {stage:<20}{seconds * 1e3:8.3f} {seconds / total:5.0%}")
    click.echo(f"  {'waiting for storage':<20}{measured.storage_wait * 1e3:8.3f}")
    click.echo(f"  {'transfer':<20}{measured.transfer * 1e3:8.3f}")
    click.echo(f"\nBottleneck: {measured.bottleneck}. {measured.advice}")
    click.echo(f"{target:,.0f} images/s would need about {measured.cores_for(target)} cores like these.")
