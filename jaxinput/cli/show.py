"""`jaxinput show`."""

import dataclasses
import re

import click

from jaxinput.cli.config_options import ConfigChoice, config_options
from jaxinput.cli.options import Data, data_options


def _rows(context: click.Context, parameter: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    match = re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", text.strip())
    if match is None:
        raise click.BadParameter(f"{text!r} is not a count or FIRST:END, as in 16 or 64:128.")
    return range(int(match[1] or 0), int(match[2]))


@click.command("show")
@config_options()
@data_options(required=False)
@click.option("--out", default="report.html", show_default=True, metavar="FILE", help="A .html page or a .png sheet.")
@click.option(
    "--step", "steps", type=click.IntRange(0), multiple=True, default=[0], help="May be repeated. [default: 0]"
)
@click.option("--batch-size", type=click.IntRange(1), help="The global batch size. [default: the config's, or 16]")
@click.option("--seed", type=int, help="[default: the config's, or 0]")
@click.option("--mode", type=click.Choice(["train", "eval", "predict"]), help="[default: the config's, or train]")
@click.option("--rows", callback=_rows, metavar="[FIRST:]END", help="Which rows of each batch. [default: the first 64]")
@click.option("--columns", type=click.IntRange(1), help="Of the contact sheet.")
@click.option("--width", type=click.IntRange(1), default=1600, show_default=True, help="Of the contact sheet.")
def command(
    config: ConfigChoice | None,
    data: Data | None,
    out: str,
    steps: tuple[int, ...],
    batch_size: int | None,
    rows: range | None,
    columns: int | None,
    width: int,
    **options: object,
) -> None:
    """Draw batches as the model gets them, and tell whether the anchors fit.

    CONFIG is a preset or a YAML file. To see a step of your own run, give its batch size and its seed.
    Without it, the records of --data are drawn as they are stored.
    """
    from jaxinput.viewing.anchor_fit import NORMAL
    from jaxinput.viewing.show import checked_path, show  # It imports JAX, which `--help` need not wait for.

    path = checked_path(out)
    given = {name: value for name, value in options.items() if value is not None}
    if config is None:
        if data is None or given or batch_size or any(steps):
            raise click.UsageError("Give a CONFIG, or just --data and --rows to see the records themselves.")
        show(data.open(), rows=rows).save(path, columns=columns, width=width)
        return click.echo(f"Wrote {path}.")
    loader = dataclasses.replace(config, overrides=config.overrides | given).loader(data, batch_size)
    report = show(loader, steps, rows=rows)
    report.save(path, columns=columns, width=width)
    if path.suffix.lower() != ".png" and (fit := report.anchor_fit):
        click.echo(f"{fit.verdict} {fit.evidence} {NORMAL}")
        for suggestion in fit.suggestions:
            click.echo(f"  {suggestion.matched_share:.0%} with {suggestion.flags}")
    click.echo(f"Wrote {path}, with a global batch size of {loader.global_batch_size}.")
