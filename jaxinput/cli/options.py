"""The options by which every command is told where the data is."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import click

from jaxinput.errors import ConfigError, DataError
from jaxinput.source import Source
from jaxinput.sources.opening import open_source

Command = Callable[..., Any]

_ADVISED_OPTION = re.compile(r"[Pp]ass (class_offset|label_map|check_sizes|data_dir)=([0-9]*)")


@dataclasses.dataclass(frozen=True)
class Data:
    """The arguments for `open_source`."""

    paths: tuple[str, ...]
    options: Mapping[str, Any]

    def open(self) -> Source:
        return open_source(self.paths[0] if len(self.paths) == 1 else self.paths, **self.options)


def data_options(*, required: bool = True) -> Callable[[Command], Command]:
    """Adds the data options to a command, which gets them as `data`: a `Data`, or None without `--data`."""

    def decorate(command: Command) -> Command:
        @click.option(
            "--data",
            multiple=True,
            required=required,
            metavar="PATH",
            help="A file, folder, quoted pattern, URL or TFDS name. May be repeated.",
        )
        @click.option("--images", metavar="DIR", help="The folder of the images that an annotation file names.")
        @click.option("--split", metavar="NAME", help="Which split of a dataset that has several.")
        @click.option("--format", metavar="NAME", help="The format, where the content fits several.")
        @click.option(
            "--source-option",
            multiple=True,
            metavar="KEY=VALUE",
            help="An option of open_source, as in class_offset=1. VALUE is JSON or text. May be repeated.",
        )
        @functools.wraps(command)
        def with_data(*, data: tuple[str, ...], source_option: tuple[str, ...], **arguments: Any) -> Any:
            given = {key: arguments.pop(key) for key in ("images", "split", "format")}
            options = {key: value for key, value in given.items() if value is not None}
            options.update(map(_key_and_value, source_option))
            if options and not data:
                raise click.UsageError(f"The option for {next(iter(options))!r} needs --data.")
            try:
                return command(data=Data(data, options) if data else None, **arguments)
            except (DataError, ConfigError) as error:
                if advised := _ADVISED_OPTION.search(str(error)):
                    hint = f"On the command line, that is --source-option {advised[1]}={advised[2] or 'VALUE'}"
                    raise click.ClickException(f"{error}\n{hint}") from error
                raise

        return with_data

    return decorate


def _key_and_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier() or key == "path":
        raise click.BadParameter(f"{text!r} is not KEY=VALUE, as in class_offset=1.", param_hint="--source-option")
    try:
        return key, json.loads(value)
    except (ValueError, RecursionError) as error:
        if value.lstrip().startswith(("{", "[")):
            raise click.BadParameter(f"{key} is not valid JSON: {error}.", param_hint="--source-option") from None
        return key, {"True": True, "False": False, "None": None}.get(value, value)
