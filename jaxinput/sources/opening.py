"""`open_source`: finds out which format the data is in, and hands it to that format's module.

A format is a module of this package with two functions, and a place in `_FORMATS`:

`recognises(target: Target) -> bool`
    Whether the data is of this format, judged by content (`target.files(depth)`, `target.head(entry)`). It is
    asked about other formats' data too, so it is quick, imports no optional package and does not raise.
`open(target: Target, *, split=None, images=None, ...) -> Source`
    Its keyword-only parameters are the format's options, and only those that the user gave are passed, so
    leave out what does not apply. With `format=` it is called without `recognises`, and must then say what is
    missing.
"""

import difflib
import importlib
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from jaxinput.errors import ConfigError, DataError
from jaxinput.source import Source
from jaxinput.sources.discovery.listing import PathLike, Target
from jaxinput.sources.formats.tfds import reader as tfds
from jaxinput.sources.storage import Storage

# The first row with a match wins: a TFDS folder also holds records, and a COCO folder also holds images. Two
# matches in one row are a real ambiguity.
_FORMATS = (
    ("converted", "tfds"),
    ("records", "coco", "voc", "yolo"),
    ("hdf5", "wav"),
    ("folder",),
)
_NAMES = [name for row in _FORMATS for name in row]
_ALIASES = {"tfrecord": "records", "array_record": "records", "arrayrecord": "records", "lvis": "coco"}


def open_source(
    path: Any,
    *,
    format: str | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Source:
    """Opens a dataset for random access.

    Args:
        path: A file, folder, glob pattern or URL, or a list of them; a TFDS name such as "coco/2017"; or the
            result of `tfds.data_source`.
        format: The format's name, needed only where the content fits several.
        images: The folder of the images that an annotation file names, if it is not in a usual place.
        split: Which split of a dataset that has several. TFDS also takes expressions, such as "train[:10%]".
        storage_options: Passed to the fsspec file system of a URL.
        **options: The format's own, such as `class_names`, `class_offset` and `exif`.
    """
    options.update({key: value for key, value in (("images", images), ("split", split)) if value is not None})
    storage = Storage(storage_options)
    name = None if format is None else _known(format)
    if tfds.is_data_source(path):
        if split is not None:
            raise ConfigError("A tfds.data_source has its split already. Leave split= out.")
        target, options["split"] = tfds.target_of(path, storage)
    elif name in (None, "tfds"):
        target = Target(tfds.locate(path, options.pop("data_dir", None), storage), storage)
    else:
        target = Target(path, storage)
    name = name or _recognise(target)
    return _call(_module(name).open, name, options, target)


def _known(format: str) -> str:
    name = str(format).lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in _NAMES:
        raise ConfigError(f"Unknown format {format!r}. The formats are: {', '.join(_NAMES)}.")
    return name


def _module(name: str) -> ModuleType:
    module = importlib.import_module(f"jaxinput.sources.formats.{name}")
    return importlib.import_module(f"{module.__name__}.reader") if hasattr(module, "__path__") else module


def _recognise(target: Target) -> str:
    for row in _FORMATS:
        matches = [name for name in row if _module(name).recognises(target)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = " or ".join(f"format={name!r}" for name in matches)
            raise DataError(f"This holds data in several formats. Pass {choices}, or name the files.", target.name)
    files = target.files(depth=3)
    if not any(entry.size for entry in files):
        raise DataError("This is empty. Check the path, and that the copy or download finished.", target.name)
    raise DataError(
        f"This is in no format that jaxinput recognises ({', '.join(_NAMES)}); {files[0].name} starts with "
        f"{target.head(files[0])[:16]!r}. Unpack it if it is an archive, or pass format= to learn more.",
        target.name,
    )


def _call(function: Callable[..., Source], format: str, options: Mapping[str, Any], target: Target) -> Source:
    parameters = inspect.signature(function).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for key in options:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"Its options are: {', '.join(known) or 'none'}."
            raise ConfigError(f"The {format} format has no option {key!r}. {advice}")
    return function(target, **options)
