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
from jaxinput.sources.views import options as views

Command = Callable[..., Any]

_ADVISED_OPTION = re.compile(
    r"[Pp]ass (class_offset|label_map|check_sizes|data_dir|line_format|boxes_in_pixels|encoding)=([0-9]+|True|False)?"
)


@dataclasses.dataclass(frozen=True)
class Data:
    """The arguments for `open_source`, and the views of its result."""

    paths: tuple[str, ...]
    options: Mapping[str, Any]

    def open(self) -> Source:
        path = self.paths[0] if len(self.paths) == 1 else self.paths
        return views.viewed(functools.partial(open_source, path), self.options)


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
        @click.option("--class-map", metavar="OLD=NEW,...", callback=_class_map, help="Keep, rename and merge classes.")
        @click.option("--filter", metavar="KEY=VALUE", multiple=True, callback=_tests, help="As in min_instances=1.")
        @click.option("--shares", metavar="NAME=SHARE,...", callback=_shares, help="As in train=0.8,val=0.2.")
        @click.option("--subset", metavar="NAME", help="Which of the shares.")
        @click.option("--split-seed", type=int, help="The seed that divides the records into shares.")
        @functools.wraps(command)
        def with_data(*, data: tuple[str, ...], source_option: tuple[str, ...], **arguments: Any) -> Any:
            given = {key: arguments.pop(key) for key in ("images", "split", "format", *views.KEYS)}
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


def _class_map(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, str] | None:
    """A class without a new name keeps its own. Names with commas or equals signs need JSON."""
    if text is None or text.lstrip().startswith(("{", "[")):
        return text and _key_and_value(f"class_map={text}")[1]  # type: ignore[return-value]
    pairs = (item.partition("=") for item in text.split(","))
    return {old.strip(): (new if equals else old).strip() for old, equals, new in pairs}


def _tests(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any] | None:
    tests = dict(map(_key_and_value, texts))
    if isinstance(tests.get("classes"), str):
        tests["classes"] = [name.strip() for name in tests["classes"].split(",")]
    return tests or None


def _shares(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, float] | None:
    try:
        pairs = [] if text is None else [item.split("=") for item in text.split(",")]
        return {name.strip(): float(share) for name, share in pairs} or None
    except ValueError:
        raise click.BadParameter(f"{text!r} is not names with shares, as in train=0.8,val=0.2.") from None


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
