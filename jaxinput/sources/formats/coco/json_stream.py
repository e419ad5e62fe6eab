"""Reads a JSON object of any size in bounded memory, by cutting its long lists between their items."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, DataError
from jaxinput.ops.jit import kernel

_QUOTE, _BACKSLASH, _COMMA, _COLON, _OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b'"\\,:[]{}'
_DEPTH, _IN_STRING, _ESCAPED, _LAST_COMMA = range(4)


def members(chunks: Iterable[bytes]) -> Iterator[tuple[str, bytes]]:
    """The key and the JSON of each member of the object in the UTF-8 `chunks`.

    A list that spans chunks comes as several shorter lists under the same key. Values are not validated.
    """
    state = np.array([0, 0, 0, -1], np.int64)
    pending = bytearray()  # What has been scanned since the last mark or cut.
    key, expected = "", b"{"
    for chunk in chunks:
        data, start = np.frombuffer(chunk, np.uint8), 0
        while (end := _next_mark(data, start, state)) < len(chunk):
            pending += memoryview(chunk)[start:end]
            mark, start = chunk[end : end + 1], end + 1
            if mark not in expected or (mark == b"{" and pending.strip()):
                raise _unexpected(expected, bytes(pending[-60:]) + chunk[end : end + 20])
            if mark == b":":
                key = loads(bytes(pending), msgspec.json.Decoder(str))
            elif b"," in expected:
                yield key, bytes(pending)
            elif pending.strip():
                raise _unexpected(b":", bytes(pending[-60:]))
            expected = {b"{": b":}", b":": b",}", b",": b":}", b"}": b""}[mark]
            pending.clear()
        cut = state[_LAST_COMMA]
        if cut >= 0 and (pending[:256] + chunk[start : start + 256]).lstrip().startswith(b"["):
            yield key, b"".join((pending, memoryview(chunk)[start:cut], b"]"))
            pending, start = bytearray(b"["), cut + 1
        pending += memoryview(chunk)[start:]
        if len(pending) > MAX_RECORD_BYTES:
            raise DataError(f"An entry of {key!r} is past the limit of {MAX_RECORD_BYTES:,} bytes a record.")
        if expected == b"{" and pending.strip():
            break
    if expected == b"{" or (not expected and pending.strip(b" \t\r\n\x1a")):
        raise _unexpected(expected, bytes(pending[:60]))
    if expected:
        raise DataError(f"The JSON is cut off, or lacks a bracket or quote, in {key!r}. Copy the file again.")


def loads(data: bytes, decoder: msgspec.json.Decoder) -> Any:
    """Decodes JSON, and also what Python's `json` writes: NaN and Infinity, both as null."""
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except ValueError:
            return decoder.decode(msgspec.json.encode(json.loads(data.decode(errors="replace"), strict=False)))
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 50, 0) : error.pos + 20]
        raise DataError(f"This is not valid JSON ({error.msg}), near {near!r}. Fix it there.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"The JSON does not have the expected form: {error}.") from None


def _unexpected(expected: bytes, near: bytes) -> DataError:
    found = near.decode(errors="replace").strip()
    if expected == b"{":
        return DataError(f"This is not a JSON object: it {f'starts with {found!r}' if found else 'is empty'}.")
    return DataError(f"This is not {'valid JSON' if expected else 'one JSON object'}, near {found!r}. Fix it there.")


@kernel
def _next_mark(data: np.ndarray, start: int, state: np.ndarray) -> int:
    """The position of the outermost object's next brace, colon or comma, or the length if there is none.

    `state` carries the scan from call to call, and gets this call's last comma one level further in, or -1.
    """
    depth, in_string, escaped, last_comma = state[_DEPTH], state[_IN_STRING], state[_ESCAPED], -1
    mark = len(data)
    for position in range(start, len(data)):
        byte = data[position]
        if in_string:
            in_string = 0 if byte == _QUOTE and not escaped else 1
            escaped = 1 if byte == _BACKSLASH and not escaped else 0
            continue
        if depth > 2 and byte < _OPEN_LIST and byte != _QUOTE:  # Most of the file: digits and their commas.
            continue
        is_mark = False
        if byte == _QUOTE:
            in_string = 1
        elif byte in (_OPEN_LIST, _OPEN_OBJECT):
            is_mark = depth == 0
            depth += 1
        elif byte in (_CLOSE_LIST, _CLOSE_OBJECT):
            depth -= 1
            is_mark = depth <= 0
        elif byte in (_COMMA, _COLON):
            is_mark = depth <= 1
            if byte == _COMMA and depth == 2:
                last_comma = position
        if is_mark:
            mark = position
            break
    state[_DEPTH], state[_IN_STRING], state[_ESCAPED], state[_LAST_COMMA] = (
        depth,
        in_string,
        escaped,
        last_comma,
    )
    return mark
