"""The fields of a converted example that have no usual tf.Example key, as one MessagePack value."""

import functools
import io
import json
import math
import zlib
from typing import Annotated, Any

import msgspec
import numpy as np

from jaxinput.errors import MAX_PIXELS, MAX_RECORD_BYTES, DataError
from jaxinput.example import EXTRA_INSTANCE_KEYS, INSTANCE_KEYS, OPTIONAL_KEYS, SHRUNK, Example
from jaxinput.ops.stored_maps import StoredMap
from jaxinput.ops.stored_video import StoredVideo, Timeline

_ARRAY, _SCALAR, _MAP, _VIDEO = 1, 2, 3, 4
_NUMBERS = "biufc"
_Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_PIXELS)]


def pack(fields: Example) -> bytes:
    for key, value in fields.items():
        if not _storable(value):
            raise DataError(
                f"The field {key!r} is a {type(value).__name__}, which cannot be stored. Use numbers, "
                "arrays of them, strings, bytes, and lists or dicts of those."
            )
    return msgspec.msgpack.encode(fields, enc_hook=_from_numpy)


def unpack(data: bytes | None) -> Example:
    if not data:
        return {}
    try:
        fields = msgspec.msgpack.decode(data, type=dict[str, Any], ext_hook=_to_numpy)
        if misplaced := fields.keys() & {*INSTANCE_KEYS, "label"}:
            raise ValueError(f"{min(misplaced)!r} does not belong there")
        for key in fields.keys() & {EXTRA_INSTANCE_KEYS, OPTIONAL_KEYS}:
            fields[key] = tuple(map(str, fields[key]))
        if SHRUNK in fields:
            fields[SHRUNK] = msgspec.convert(fields[SHRUNK], tuple[_Side, _Side, _Side, _Side])
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(f"The record's fields cannot be read ({error}). Convert the dataset again.") from None
    return fields


def pack_id(value: int | str) -> bytes:
    return json.dumps(value if isinstance(value, str) else int(value)).encode()


def unpack_id(data: bytes) -> int | str:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, int | str):
        raise DataError("The record's id cannot be read. Convert the dataset again.")
    return value


def _storable(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | StoredMap):
        return value.dtype.kind in _NUMBERS
    if isinstance(value, list | tuple | dict):
        return all(map(_storable, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes | str | int | float | StoredVideo | None)


def _from_numpy(value: np.ndarray | np.generic | StoredMap | StoredVideo) -> msgspec.msgpack.Ext:
    if isinstance(value, StoredVideo):
        shape, turns, times, keys, uses_offsets = value.timeline
        facts = shape, turns, times.tolist(), keys.tolist(), uses_offsets
        return msgspec.msgpack.Ext(_VIDEO, msgspec.msgpack.encode((value.content(), *facts)))
    if isinstance(value, StoredMap):
        parts = msgspec.msgpack.encode((value.dtype.str, value.shape, zlib.compress(value.tobytes())))
        return msgspec.msgpack.Ext(_MAP, parts)
    parts = msgspec.msgpack.encode((value.dtype.str, value.shape, value.tobytes()))
    return msgspec.msgpack.Ext(_ARRAY if isinstance(value, np.ndarray) else _SCALAR, parts)


def _to_numpy(code: int, data: memoryview) -> Any:
    if code == _VIDEO:
        layout = tuple[bytes, tuple[int, int, int], int, list[int], list[tuple[int, int, int]], bool]
        file, size, turns, times, keys, uses_offsets = msgspec.msgpack.decode(data, type=layout)
        timeline = Timeline(
            size, turns, np.array(times, np.int64), np.array(keys, np.int64).reshape(-1, 3), uses_offsets
        )
        return StoredVideo(functools.partial(io.BytesIO, file), timeline)
    dtype, shape, content = msgspec.msgpack.decode(data, type=tuple[str, list[int], bytearray])
    if not (dtype[:1] in "<>|" and dtype[1:2] in _NUMBERS and dtype[2:].isdigit()):
        raise ValueError(f"unknown dtype {dtype!r}")
    if code == _MAP:
        height, width = shape
        return StoredMap((height, width), functools.partial(_inflated, content, np.dtype(dtype), shape))
    array = np.frombuffer(content, dtype).reshape(shape)
    return array[()] if code == _SCALAR else array


def _inflated(content: bytearray, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    try:
        size = min(max(math.prod(shape) * dtype.itemsize, 1), MAX_RECORD_BYTES)
        return np.frombuffer(bytearray(zlib.decompressobj().decompress(content, size)), dtype).reshape(shape)
    except (zlib.error, ValueError) as error:
        raise DataError(f"The record's map cannot be read ({error}). Convert the dataset again.") from None
