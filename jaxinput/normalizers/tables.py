"""The table of a fitted normalizer: how it is fitted, and GANSynth's file for it.

A row holds a and b of channel 0, then a and b of channel 1. A table is one row, (4,), or a row a bin, (F, 4).
"""

import io
import zipfile
import zlib
from collections.abc import Iterable

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import DataError
from jaxinput.ops.spectrogram import Array

MAX_FILE_BYTES = 1 << 24
_KEY = "normalizer"


def fit(batches: Iterable[Array], *, num_examples: int, margin: float, per_bin: bool) -> np.ndarray:
    """The table that takes each group's extremes to -margin and margin.

    Reads whole [batch, T, F, 2] batches, one at a time, until it has seen `num_examples` examples.
    """
    low = high = np.empty(0)
    seen = 0
    for batch in batches:
        values = _checked(batch, seen, len(low) if seen else None)
        if not values.size:
            continue
        least, greatest = values.min(axis=(0, 1)), values.max(axis=(0, 1))
        low, high = (np.minimum(low, least), np.maximum(high, greatest)) if seen else (least, greatest)
        seen += len(values)
        if seen >= num_examples:
            break
    if not seen:
        raise DataError("There are no spectrograms to fit the normalizer on. Check that the data is not empty.")
    if seen < num_examples:
        logger.warning("The normalizer is fitted on all %d examples, not the %d asked for.", seen, num_examples)
    if not per_bin:
        low, high = low.min(axis=0), high.max(axis=0)
    low, spread = low.astype(np.float64), high.astype(np.float64) - low
    # A constant group maps to 0 and back. The default mel scale has one: its lowest band is empty.
    varies = spread > 2 * margin / float(np.finfo(np.float32).max)
    a = np.divide(2 * margin, spread, out=np.ones_like(spread), where=varies)
    b = -a * low - margin * varies
    return np.stack([a, b], axis=-1).reshape(*a.shape[:-1], 4)


def encode(table: np.ndarray) -> bytes:
    """The content of the table's `.npz` file."""
    file = io.BytesIO()
    np.savez(file, normalizer=table)
    return file.getvalue()


def decode(content: bytes, *, per_bin: bool) -> np.ndarray:
    """The table in a file's content. Nothing is unpickled."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open(f"{_KEY}.npy") as member:
            stored = io.BytesIO(member.read(MAX_FILE_BYTES))
        table = np.lib.format.read_array(stored, allow_pickle=False)
    except (
        zipfile.BadZipFile,
        zlib.error,
        KeyError,
        ValueError,
        EOFError,
        RuntimeError,
        MemoryError,
    ) as error:
        raise DataError(f"This is not an .npz file with an array of numbers named {_KEY!r} ({error}).") from None
    if table.dtype.kind != "f" or table.ndim != 1 + per_bin or table.shape[-1] != 4 or not table.size:
        expected = "(bins, 4)" if per_bin else "(4,)"
        raise DataError(f"The table is {table.dtype} of shape {table.shape}, not floats of shape {expected}.")
    usable = np.isfinite(table)
    usable[..., ::2] &= table[..., ::2] != 0
    if not usable.all():
        place = np.argwhere(~usable)[0].tolist()
        raise DataError(
            f"The table holds {table[tuple(place)]} at {place}, but its values must be finite and no scale "
            "may be 0. GANSynth writes such files when a band is constant."
        )
    return table


def _checked(batch: Array, seen: int, num_bins: int | None) -> np.ndarray:
    values = np.asarray(batch)
    if values.ndim != 4 or values.shape[-1] != 2 or num_bins not in (None, values.shape[2]):
        raise DataError(
            f"Fitting takes arrays of shape [batch, frames, {num_bins or 'bins'}, 2], but the one from "
            f"example {seen} on is a {type(batch).__name__} of shape {values.shape}."
        )
    finite = np.isfinite(values).all(axis=(1, 2, 3))
    if not finite.all():
        raise DataError(
            f"Example {seen + int(finite.argmin())} of the data to fit on holds values that are not finite. "
            "Repair or remove it."
        )
    return values
