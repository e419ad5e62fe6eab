"""The CONFIG argument and its overrides, which commands share."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import click

from jaxinput.cli.options import Command, Data
from jaxinput.config_files import parse_yaml

if TYPE_CHECKING:
    from jaxinput.config import Config
    from jaxinput.loading.loader import Loader


@dataclasses.dataclass(frozen=True)
class ConfigChoice:
    """A preset or file, and the settings given on the command line."""

    name: str
    overrides: dict[str, Any]

    def resolve(self, data: Data | None) -> "Config":
        """`data`, if given, takes the place of any data that the config names."""
        from jaxinput.config import resolve  # It imports JAX, which `--help` need not wait for.

        config = resolve(self.name, self.overrides)
        if data is None:
            return config
        paths = data.paths[0] if len(data.paths) == 1 else data.paths
        return config._replace(data=paths, source_options={**config.source_options, **data.options})

    def loader(self, data: Data | None, batch_size: int | None) -> "Loader":
        """Without a batch size here or in the config, the least from 16 up that the devices divide."""
        import jax

        from jaxinput.loading.loader import Loader

        config = self.resolve(data)
        options = {"global_batch_size": 16 + -16 % jax.device_count(), **config.loader_options}
        options |= {"global_batch_size": batch_size} if batch_size else {}
        return Loader(config.open_source(), config.recipe, **options)


batch_size_option = click.option("--batch-size", type=click.IntRange(1), help="The global batch size; 16 by default.")


def config_options(*, default: str | None = None, required: bool = False) -> Any:
    """Adds CONFIG and `--set` to a command, which gets them as `config`: a `ConfigChoice`, or None."""

    def decorate(command: Command) -> Command:
        @click.argument("config", required=required)
        @click.option(
            "--set",
            "settings",
            multiple=True,
            metavar="KEY=VALUE",
            help="Override a setting of the config, such as image_size=640. VALUE is YAML. May be repeated.",
        )
        @functools.wraps(command)
        def with_config(*, config: str | None, settings: tuple[str, ...], **arguments: Any) -> Any:
            name = config or default
            if settings and not name:
                raise click.UsageError("--set needs a CONFIG.")
            return command(config=ConfigChoice(name, dict(map(_setting, settings))) if name else None, **arguments)

        return with_config

    return decorate


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter(f"{text!r} is not KEY=VALUE, as in image_size=640.", param_hint="--set")
    return key.strip(), None if value == "None" else parse_yaml(value, f"--set {key}")
