"""An example's `image` may be the path or URL of a file."""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, DataError
from jaxinput.example import Example
from jaxinput.ops import codecs

if TYPE_CHECKING:
    from jaxinput.sources.storage import Storage


def path_of(image: Any) -> str | None:
    """The path, if that is what `image` is. Hugging Face gives one as `{"bytes": None, "path": ...}`."""
    if isinstance(image, Mapping) and image.get("bytes") is None:
        image = image.get("path")
    return os.fsdecode(image) if isinstance(image, str | os.PathLike) else None


def with_image_read(example: Example, storage: "Storage | None" = None, folder: str | None = None) -> Example:
    """The example with a file's bytes in place of its path, and its EXIF orientation unless it has one already."""
    image = example.get("image")
    if type(image) in (bytes, np.ndarray) or not isinstance(image, str | os.PathLike | Mapping):
        return example
    if (path := path_of(image)) is not None:
        from jaxinput.sources import paths

        path = paths.normalise(path) if folder is None or paths.is_remote(path) else paths.join(folder, path)
        try:
            data = (storage or _storage()).read(path, limit=MAX_RECORD_BYTES)
        except DataError as error:
            raise DataError(f"Its image {path} cannot be read. {error.cause}") from None
    elif isinstance(image, Mapping) and isinstance(image.get("bytes"), bytes):
        data = image["bytes"]
    else:
        raise DataError("The image has neither bytes nor a path.")
    turn = codecs.exif_orientation(data)
    return {**({"orientation": turn} if turn != 1 else {}), **example, "image": data}


@functools.cache
def _storage() -> "Storage":
    from jaxinput.sources.storage import Storage

    return Storage()
