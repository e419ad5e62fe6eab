"""The formats, built in and registered.

A format is a module, or any other object, with two functions:

`recognises(listing: Listing) -> bool`
    Whether the data is of this format, judged by content (`listing.with_suffix(...)`, `listing.head(file)`). It is
    asked about other formats' data too, so it is quick, imports no optional package and does not raise.
`open(listing: Listing, *, split=None, images=None, ...) -> Source`
    Its keyword-only parameters are the format's options, and only those that the user gave are passed, so
    leave out what does not apply. It claims the files that it uses, and the rest are reported. With `format=` it is
    called without `recognises`, and must then say what is missing.

A built-in format is one module here (or a package with a `reader` module), and its name in `_BUILT_IN`.
"""

import functools
import importlib
import importlib.metadata
import re
from typing import Any

from jaxinput.errors import ConfigError

# The first row with a match wins: a TFDS folder also holds records, and a COCO folder also holds images. Two
# matches in one row are a real ambiguity. Registered formats join the second row.
_BUILT_IN = (
    ("converted", "tfds"),
    ("records", "coco", "voc", "yolo"),
    ("hdf5", "wav"),
    ("csv", "cvat", "labelme", "dota"),
    ("webdataset",),
    ("huggingface",),
    ("video",),
    ("label_maps",),
    ("folder",),
)
_ALIASES = {
    "tfrecord": "records",
    "array_record": "records",
    "arrayrecord": "records",
    "lvis": "coco",
    "parquet": "huggingface",
    "tar": "webdataset",
    "darknet": "yolo",
}
_ENTRY_POINTS = "jaxinput.formats"

_registered: dict[str, Any] = {}


def register_format(name: str, format: Any) -> None:
    """Lets `open_source` recognise and open another format. Registering a name again replaces its format.

    Args:
        name: What `format=` calls it, in lower case.
        format: A module or an object with `recognises(listing)` and `open(listing, *, options...)`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ConfigError(f"A format's name is of lower-case letters, digits and underscores, unlike {name!r}.")
    if _is_built_in(name):
        raise ConfigError(f"{name!r} is a built-in format. Choose another name.")
    _registered[name] = _checked(name, format)


def rows() -> list[tuple[str, ...]]:
    """The formats' names, in the order in which they are asked."""
    first, second, *rest = _BUILT_IN
    return [first, (*second, *sorted({*_registered, *_installed()})), *rest]


def names() -> list[str]:
    return [name for row in rows() for name in row]


def known(format: str) -> str:
    """The name of the format that the user's `format=` means."""
    name = str(format).lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in names():
        raise ConfigError(f"Unknown format {format!r}. The formats are: {', '.join(names())}.")
    return name


def get(name: str) -> Any:
    if name in _registered:
        return _registered[name]
    if _is_built_in(name):
        module = importlib.import_module(f"{__name__}.{name}")
        return importlib.import_module(f"{module.__name__}.reader") if hasattr(module, "__path__") else module
    point = _installed()[name]
    try:
        return _checked(name, point.load())
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"The format {name!r} cannot be loaded from {point.value}: {error}. Mend or uninstall its package, or "
            "pass format= to do without it."
        ) from error


@functools.cache
def _installed() -> dict[str, importlib.metadata.EntryPoint]:
    points = importlib.metadata.entry_points(group=_ENTRY_POINTS)
    return {point.name: point for point in points if not _is_built_in(point.name)}


def _is_built_in(name: str) -> bool:
    return name in _ALIASES or any(name in row for row in _BUILT_IN)


def _checked(name: str, format: Any) -> Any:
    for function in ("recognises", "open"):
        if not callable(getattr(format, function, None)):
            raise ConfigError(f"The format {name!r} needs a function {function}(listing), which {format!r:.80} lacks.")
    return format
