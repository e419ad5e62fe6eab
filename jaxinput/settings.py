"""The base of recipes and transforms: frozen dataclasses whose settings are checked once, when they are made."""

import copyreg
import dataclasses
import difflib
import functools
import math
import re
import types
import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import msgspec
import numpy as np

from jaxinput.errors import MAX_PIXELS, ConfigError

Count = Annotated[int, msgspec.Meta(ge=1)]
Natural = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
Threshold = Annotated[float, msgspec.Meta(gt=0, le=1)]
FloatName = Literal["float32", "bfloat16", "float16"]
#: One side of a square, (height, width), or "WIDTHxHEIGHT" as the EfficientDet reader writes it.
Size = Count | tuple[Count, Count] | str
Channels = float | tuple[float, float, float]
_Level = Annotated[float, msgspec.Meta(ge=0, le=255)]
Colour = _Level | tuple[_Level, _Level, _Level]
# A user's subclass is pickled by value for worker processes, and its fields' annotations with it.
copyreg.pickle(msgspec.Meta, lambda meta: (functools.partial(msgspec.Meta, **dict(meta.__rich_repr__())), ()))
_TRUTH = {"yes": True, "on": True, "no": False, "off": False}  # As YAML 1.1 spells them.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Converts each field to its annotated type (lists become tuples), then calls `validate`."""

    #: Other libraries' names for settings, each with the advice to give instead.
    spellings: ClassVar[Mapping[str, str]] = {}

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        known = {field.name for field in dataclasses.fields(cls)}
        for name in settings:
            if name not in known:
                raise unknown_name(f"{cls.__name__} has no setting", name, known, cls.spellings)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        kind: type = type(self)
        for name, annotation in _annotations(kind).items():
            if annotation is not Any:
                value = convert(getattr(self, name), annotation, f"{type(self).__name__}: {name}")
                object.__setattr__(self, name, value)
        self.validate()

    def validate(self) -> None:
        """Raises `ConfigError` if the settings cannot work together."""

    def changed_settings(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}
        return {field.name: value for field, value in values.items() if not _equal(value, field.default)}


def convert(value: Any, annotation: Any, label: str) -> Any:
    """`value` as the annotated type, or a `ConfigError` about `label`."""
    if isinstance(annotation, type) and annotation.__module__ != "builtins" and isinstance(value, annotation):
        return value
    try:
        return _converted(_plain(value), annotation)
    except msgspec.ValidationError as error:
        choices = typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()
        expected = f"Expected one of {', '.join(map(repr, choices))}" if choices else error
        raise ConfigError(f"{label}={_shown(value)} is not valid. {expected}.") from None


def settings_of(settings: Settings, base: type) -> dict[str, Any]:
    """The values of the settings that `settings` inherits from `base`, to pass on to another that does."""
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(base)}


def check_range(settings: Settings, *names: str) -> None:
    """Refuses a (low, high) setting that runs backwards."""
    for name in names:
        low, high = getattr(settings, name)
        if low > high:
            raise ConfigError(f"{type(settings).__name__}: {name}={(low, high)} runs backwards. Swap the two.")


def refuse_unused(settings: Settings, names: Collection[str], reason: str) -> None:
    """Refuses any of `names` that is not at its default, as having no effect for that `reason`."""
    for name in settings.changed_settings():
        if name in names:
            raise ConfigError(f"{name} has no effect {reason}.")


def unknown_name(
    complaint: str, name: object, known: Collection[str], spellings: Mapping[str, str] | None = None
) -> ConfigError:
    """The error for a name that is not in `known`, with the likeliest way out."""
    public = sorted(other for other in known if not other.startswith("_"))
    close = difflib.get_close_matches(str(name), public, n=1)
    if spellings and name in spellings:
        advice = f"Use {spellings[str(name)]}."
    else:
        advice = (f"Did you mean {close[0]!r}? " if close else "") + f"The choices are: {', '.join(public)}."
    return ConfigError(f"{complaint} {name!r}. {advice}")


@functools.lru_cache(maxsize=256)
def height_width(size: Size) -> tuple[int, int]:
    if isinstance(size, str):
        match = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*(?:[xX]\s*([1-9][0-9]{0,8})\s*)?", size)
        if match is None:
            raise ConfigError(f'The size {size!r} is not valid. Give 512, (height, width) or "WIDTHxHEIGHT".')
        size = int(match[2] or match[1]), int(match[1])
    height, width = (size, size) if isinstance(size, int) else size
    if height * width > MAX_PIXELS:
        raise ConfigError(f"A size of {height} x {width} is past the limit of {MAX_PIXELS:,} pixels.")
    return height, width


@functools.cache
def _annotations(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _converted(value: Any, annotation: Any) -> Any:
    """Takes unions and tuples apart first: msgspec 0.23 can crash on bounded numbers inside them."""
    if annotation is bool and isinstance(value, str):
        value = _TRUTH.get(value.lower(), value)
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        complaints = []
        for member in members:
            try:
                return _converted(value, member)
            except msgspec.ValidationError as error:
                complaints.append(str(error))
        # A member of the right type has the most telling complaint.
        raise msgspec.ValidationError(min(complaints, key=lambda complaint: ", got `" in complaint))
    if origin is tuple:
        items = msgspec.convert(value, list)
        members = members[:1] * len(items) if members[-1] is ... else members
        if len(items) != len(members):
            raise msgspec.ValidationError(f"Expected {len(members)} values")
        return tuple(map(_converted, items, members))
    return msgspec.convert(value, annotation)


def _plain(value: Any) -> Any:
    """NumPy and JAX values and dtypes as plain Python."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        raise msgspec.ValidationError("Expected a finite number")
    return value


def _equal(value: Any, default: Any) -> bool:
    return not isinstance(value, np.ndarray) and bool(value == default)


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
