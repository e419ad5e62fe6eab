"""The fields of a converted example that have no usual tf.Example key, as one MessagePack value."""

import json
from typing import Any

import msgspec
import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import EXTRA_INSTANCE_KEYS, INSTANCE_KEYS, Example

_ARRAY, _SCALAR = 1, 2
_NUMBERS = "biufc"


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
        if EXTRA_INSTANCE_KEYS in fields:
            fields[EXTRA_INSTANCE_KEYS] = tuple(fields[EXTRA_INSTANCE_KEYS])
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
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in _NUMBERS
    if isinstance(value, list | tuple | dict):
        return all(map(_storable, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes | str | int | float | None)


def _from_numpy(value: np.ndarray | np.generic) -> msgspec.msgpack.Ext:
    parts = msgspec.msgpack.encode((value.dtype.str, value.shape, value.tobytes()))
    return msgspec.msgpack.Ext(_ARRAY if isinstance(value, np.ndarray) else _SCALAR, parts)


def _to_numpy(code: int, data: memoryview) -> Any:
    dtype, shape, content = msgspec.msgpack.decode(data, type=tuple[str, list[int], bytearray])
    if not (dtype[:1] in "<>|" and dtype[1:2] in _NUMBERS and dtype[2:].isdigit()):
        raise ValueError(f"unknown dtype {dtype!r}")
    array = np.frombuffer(content, dtype).reshape(shape)
    return array[()] if code == _SCALAR else array
