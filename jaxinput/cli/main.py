"""The entry point: finds the command, and turns failures into one message and an exit code."""

import importlib
import logging
import sys

import click

from jaxinput.errors import ConfigError, DataError, printable

_COMMANDS = ("demo", "bench", "check", "convert", "index", "show", "fit-normalizer", "launch", "doctor")


class _Commands(click.Group):
    """Imports a command's module only when it is run or listed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        if name.replace("_", "-") not in _COMMANDS:
            return None
        return importlib.import_module(f"jaxinput.cli.{name}").command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (DataError, ConfigError, OSError, ImportError) as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="jaxinput")
def main() -> None:
    """A fast, reproducible input pipeline for vision training on JAX."""
    logging.basicConfig(stream=sys.stderr, format="%(levelname)s: %(message)s")
