"""Reads records by their place in the file. h5py reads under one lock per process, and this needs none."""

import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, DataError
from jaxinput.sources.formats.hdf5 import access
from jaxinput.sources.storage import Storage

_UNWRITTEN = "was never written. Was the program that made the file interrupted?"


class Blocks(NamedTuple):
    """Runs of `rows` whole entries of a dataset's first axis. With `rows` 0, only h5py can read the dataset."""

    rows: int = 0
    deflated: bool = False
    #: int64 [K, 2]: each run's offset and length in the file; zeros if it was never written.
    places: np.ndarray = np.zeros((0, 2), np.int64)


def find(dataset: Any) -> Blocks:
    """Where the dataset's bytes lie, if they are plain numbers, whole or in chunks of whole entries."""
    library, creation = access.h5py(), dataset.id.get_create_plist()
    filters = [creation.get_filter(number) for number in range(creation.get_nfilters())]
    for code, _, _, name in filters:
        if not library.h5z.filter_avail(code):
            raise DataError(
                f"{dataset.name!r} is compressed by a plug-in that is not installed (number {code}, "
                f"{name.decode(errors='replace')!r:.40}). Set HDF5_PLUGIN_PATH to its folder. {access.REPACK}"
            )
    if not dataset.size:
        return Blocks()
    if not dataset.id.get_storage_size():
        raise DataError(f"{dataset.name!r} {_UNWRITTEN}")
    if dataset.dtype.kind not in "uif" or dataset.id.get_type() != library.h5t.py_create(dataset.dtype):
        return Blocks()
    if dataset.chunks is None:
        offset = dataset.id.get_offset()
        if offset is None:  # The values are inside the dataset's header.
            return Blocks()
        return Blocks(dataset.shape[0] if dataset.ndim else 1, False, np.array([[offset, dataset.nbytes]]))
    # Shuffling single bytes changes nothing. Releases of HDF5 differ in where chunks lie after a user block.
    codes = [code for code, *_ in filters if code != library.h5z.FILTER_SHUFFLE or dataset.dtype.itemsize > 1]
    if (
        codes not in ([], [library.h5z.FILTER_DEFLATE])
        or dataset.chunks[1:] != dataset.shape[1:]
        or math.prod(dataset.chunks) * dataset.dtype.itemsize > MAX_RECORD_BYTES
        or dataset.file.userblock_size
    ):
        return Blocks()
    rows, skipped = dataset.chunks[0], set()
    places = np.zeros((-(-dataset.shape[0] // rows), 2), np.int64)

    def note(chunk: Any) -> None:
        places[chunk.chunk_offset[0] // rows] = chunk.byte_offset, chunk.size
        skipped.add(chunk.filter_mask)

    dataset.id.chunk_iter(note)
    return Blocks() if any(skipped) else Blocks(rows, bool(codes), places)


def read(storage: Storage, path: str, blocks: Blocks, row: int, size: int) -> bytes | memoryview:
    """The `size` bytes of one entry."""
    block, within = divmod(row, blocks.rows)
    offset, length = blocks.places[block].tolist()
    if not length:
        raise DataError(f"This record {_UNWRITTEN} Leave it out with start= or end=.")
    if not blocks.deflated:
        offset, length = offset + within * size, size
    data = storage.read_range(path, offset, length, keep_open=True) if length <= 2 * MAX_RECORD_BYTES else b""
    if len(data) < length:
        raise DataError("The file ends before this record does. Copy or download it again.")
    if not blocks.deflated:
        return data
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(data, blocks.rows * size + 1)
    except zlib.error as error:
        raise DataError(f"The record's compressed chunk is damaged ({error}). Copy or write the file again.") from None
    if len(data) != blocks.rows * size or not inflater.eof:
        raise DataError("The record's compressed chunk has the wrong length. Copy or write the file again.")
    return memoryview(data)[within * size : (within + 1) * size]
