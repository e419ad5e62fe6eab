"""`jaxinput index`."""

import click

from jaxinput.cli.options import Data, data_options
from jaxinput.errors import printable
from jaxinput.sources.indexing import index_store


@click.command("index")
@data_options()
def command(data: Data) -> None:
    """Store a dataset's index beside it, so that no host has to scan it.

    Give the same data options as training will.
    """
    for path in index_store.publish(data.open):
        click.echo(printable(f"Wrote {path}"))
