"""`jaxinput convert`."""

import re

import click

from jaxinput.cli.options import Data, data_options
from jaxinput.errors import ConfigError, printable
from jaxinput.sources import paths
from jaxinput.sources.conversion import convert
from jaxinput.sources.shrinking import DEFAULT_QUALITY


def _part(context: click.Context, parameter: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if match is None:
        raise click.BadParameter(f"{text!r} is not I/N, as in 0/4.")
    return int(match[1]), int(match[2])


@click.command("convert")
@data_options()
@click.option("--output", "--out", "-o", required=True, metavar="DIR", help="The folder or URL to write.")
@click.option("--max-side", type=click.IntRange(min=1), help="Shrink larger images to this, with their annotations.")
@click.option("--quality", type=click.IntRange(1, 100), help=f"Of the shrunk JPEGs. By default {DEFAULT_QUALITY}.")
@click.option("--num-shards", type=click.IntRange(min=1), help="By default one for every 2,048 records.")
@click.option("--part", default="0/1", metavar="I/N", callback=_part, help="Be machine I of N, from 0.")
@click.option("--on-error", type=click.Choice(["raise", "skip"]), default="raise", help="What to do at a bad record.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier conversion in the output folder.")
@click.option("--num-threads", type=click.IntRange(min=1), help="How many shards to write at once.")
def command(
    data: Data,
    output: str,
    max_side: int | None,
    quality: int | None,
    num_shards: int | None,
    part: tuple[int, int],
    on_error: str,
    overwrite: bool,
    num_threads: int | None,
) -> None:
    """Write a dataset as ArrayRecord shards.

    If it is stopped, the same command continues where it left off.
    """
    for path in map(paths.normalise, data.paths):
        if paths.normalise(output).startswith(f"{path}/"):
            raise ConfigError(f"{output} is inside {path}, and would become part of that dataset. Write it elsewhere.")
    source = data.open()
    result = convert(
        source,
        output,
        max_side=max_side,
        quality=quality,
        num_shards=num_shards,
        part=part,
        on_error=on_error,
        overwrite=overwrite,
        num_threads=num_threads,
        storage_options=data.options.get("storage_options"),
    )
    click.echo(f"Wrote {result.written} of {result.num_shards} shards.")
    if result.records is None:
        click.echo(f"Other parts have {result.missing} to go. The last to finish completes {printable(output)}.")
    else:
        left_out = f" ({len(source) - result.records} left out)" if result.records < len(source) else ""
        click.echo(f"{printable(output)} is complete, with {result.records} records{left_out}.")
