"""A label map, a panoptic map or a depth image for each record, in files of their own."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, DataError
from jaxinput.ops import codecs
from jaxinput.ops.map_codecs import Coding
from jaxinput.ops.stored_maps import StoredMap
from jaxinput.sources import paths
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.indexing import index_file, index_store
from jaxinput.sources.storage import Entry, Storage


class MapFiles:
    """`files` has an entry for each record, or None for one without a map. They are claimed."""

    def __init__(self, listing: Listing, files: Sequence[Entry | None], coding: Coding, root: str) -> None:
        self._storage, self._coding, self._root = listing.storage, coding, root
        names = [paths.relative(file.path, root) if file else "" for file in files]
        sizes = np.array([file.size if file else 0 for file in files], np.int64)
        key = [root, len(names), next(filter(None, names), "")]
        self._files = index_store.share("maps-1", key, {**index_file.pack("paths", names), "bytes": sizes})
        listing.claim(file for file in files if file and file.size >= 0)

    def facts(self) -> object:
        """For the fingerprint."""
        return self._files.checksums("bytes"), self._coding

    def get(self, index: int, size: tuple[int, int], orientation: int) -> StoredMap | None:
        """The record's map, for an image that has this upright size after this orientation."""
        if not (name := self._files.text("paths", index)):
            return None
        path = paths.join(self._root, name)
        return StoredMap(size, functools.partial(_load, self._storage, path, self._coding, size, orientation))


def as_stored(key: str) -> Coding:
    """For the `label_map` or the `depth` of a format that has no `coding=`."""
    return Coding("depth" if key == "depth" else "stored")


def stored_map(key: str, data: bytes, size: tuple[int, int], orientation: int) -> StoredMap:
    return StoredMap(size, functools.partial(decoded, data, as_stored(key), size, orientation))


def decoded(data: bytes, coding: Coding, size: tuple[int, int], orientation: int = 1) -> np.ndarray:
    """A map is upright, unless it has the shape that its image has before a quarter turn."""
    found = codecs.image_size(data)
    is_turned = found != size and orientation > 4 and found == size[::-1]
    if found != size and not is_turned:
        raise DataError(
            f"The map is {found[1]}x{found[0]}, but its image is {size[1]}x{size[0]}. Save both at one size, or leave "
            "the record out with on_error='skip'."
        )
    values = coding.decode(data)
    return codecs.upright(values[..., None], orientation)[..., 0] if is_turned else values


def _load(storage: Storage, path: str, coding: Coding, size: tuple[int, int], orientation: int) -> np.ndarray:
    try:
        return decoded(storage.read(path, limit=MAX_RECORD_BYTES), coding, size, orientation)
    except DataError as error:
        raise DataError(f"{path}: {error.cause}") from None
