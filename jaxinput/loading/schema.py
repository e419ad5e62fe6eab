"""The fields of a batch, learned from one finished example and then held to."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.ops.deferred import Deferred, Expander, Padded
from jaxinput.transforms.access import matching
from jaxinput.transforms.base import BATCH_NAMES, Transform

_ALIGNMENT = 64  # At which JAX's CPU backend takes a buffer as it is.
_NARROWER = {
    np.dtype(f"{kind}{2 * size}"): np.dtype(f"{kind}{size}") for kind, size in zip("fiuc", (4, 4, 4, 8), strict=True)
}
_ALL_OR_NONE = "Give it to all or to none; or name it in the recipe's keep=, so that a record without it counts as bad."
_PADDING = {"index": -1, "source_ids": -1, "labels": -1}


class Field(NamedTuple):
    """One row of a field, and what it holds in padding rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    padding: Any = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Schema:
    """
    Attributes:
        fields: What the host writes.
        expanded: The fields that travel in compact form, each with the function that rebuilds it.
        parts: The names in `fields` that only serve that rebuilding.
        example_fields: Everything that the example had, by its name in a batch.
    """

    def __init__(
        self,
        example: Example,
        outputs: tuple[str, ...],
        kept: tuple[str, ...],
        transforms: Sequence[Transform],
        capacity: Callable[[], int] | None,
    ) -> None:
        """With a `capacity`, the most instances in an example, fields are compact where they can be."""
        self.fields: dict[str, Field] = {}
        self.expanded: dict[str, tuple[Field, Expander]] = {}
        self.parts: set[str] = set()
        self._plain: list[tuple[str, str]] = []
        self._compacted: list[tuple[str, str, object]] = []
        self._capacity = capacity() if capacity and "boxes" in example else 0
        names = {key: _batch_name(key, example) for key in example}
        for key in kept:
            if key not in example and key not in names.values():
                present = ", ".join(name for name in example if not name.startswith("_"))
                raise NotKept(f"keep= names {key!r}, but after the transforms the example has only: {present}.")
        wanted = {*matching(outputs, tuple(names.values())), *kept, "valid", "index"}
        self.example_fields = list(names.values())
        self._outputs, self._kept, self._seen = outputs, kept, frozenset(example)
        for key, name in names.items():
            if name in wanted or key in wanted:
                paddings = (step.padding(name) for step in reversed(transforms))
                usual = example[key].fill if isinstance(example[key], Padded) else _PADDING.get(name, 0)
                padding = next((value for value in paddings if value is not None), usual)
                self._add(key, name, example[key], padding, compact=capacity is not None)

    def _add(self, key: str, name: str, value: Any, padding: Any, *, compact: bool) -> None:
        value = _storable(name, value)
        field = Field(value.shape, value.dtype, 0 if value.dtype.kind in "bu" and np.min(padding) < 0 else padding)
        parts = value.compact(name, self._capacity) if compact and isinstance(value, Deferred) else None
        if parts is None:
            self.fields[name] = field
            self._plain.append((key, name))
            return
        self.expanded[name] = field, value.expander(name)
        if parts.keys() - self.parts:
            self._compacted.append((key, name, (set(parts), value.variant)))
            self.parts |= parts.keys()
            self.fields |= {part: Field(array.shape, array.dtype) for part, array in parts.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one row of each field, as it is written or as it is expanded."""
        fields = self.fields | {name: field for name, (field, _) in self.expanded.items()}
        return {name: field.shape for name, field in fields.items()}

    def write(self, example: Example, out: Mapping[str, np.ndarray], row: int) -> None:
        values = self.values(example)
        for name in self.fields:
            self.move_field(name, out[name], values, row)

    def move_field(self, name: str, out: np.ndarray, values: dict[str, Any], row: int) -> dict[str, Any]:
        """Takes one of the `values` out, writes it, and gives the others."""
        value, (shape, dtype, _) = values.pop(name), self.fields[name]
        if getattr(value, "dtype", None) != dtype or value.shape != shape:
            value = self._conformed(name, value)
        if type(value) is np.ndarray or not isinstance(value, Deferred):
            out[row] = value
        else:
            value.write(out[row])
        return values

    def write_padding(self, out: Mapping[str, np.ndarray], row: int) -> None:
        for name, field in self.fields.items():
            out[name][row] = field.padding

    def nbytes(self, rows: int) -> int:
        return sum(_aligned(rows * field.nbytes) for field in self.fields.values())

    def views(self, memory: np.ndarray, rows: int) -> dict[str, np.ndarray]:
        """Cuts `nbytes(rows)` bytes into one array per field."""
        views, at = {}, 0
        for name, (shape, dtype, _) in self.fields.items():
            views[name] = view = np.ndarray((rows, *shape), dtype, memory, at)
            at += _aligned(view.nbytes)
        return views

    def values(self, example: Example) -> dict[str, Any]:
        """What the example has for each of the `fields`."""
        if not self._seen.issuperset(example):
            for key in sorted(example.keys() - self._seen):
                if matching(self._outputs, (_batch_name(key, example),)):
                    raise ShapeError(f"The field {key!r} is here, but other examples lack it. {_ALL_OR_NONE}")
        try:
            values = {name: example[key] for key, name in self._plain}
            compacted = [(name, form, example[key]) for key, name, form in self._compacted]
        except KeyError as missing:
            lacking = ({key for key, _ in self._plain} | {key for key, _, _ in self._compacted}) - example.keys()
            if kept := [key for key in sorted(lacking) if {key, _batch_name(key, example)} & set(self._kept)]:
                raise NotKept(f"The field {kept[0]!r} is missing, but other examples have it.") from None
            raise ShapeError(f"The field {missing} is missing, but other examples have it. {_ALL_OR_NONE}") from None
        for name, form, value in compacted:
            parts = value.compact(name, self._capacity) if isinstance(value, Deferred) else None
            if parts is None or (parts.keys(), value.variant) != form:
                raise ConfigError(f"The compact form of {name!r} differs between examples. Use compact=False.")
            values |= parts
        return values

    def _conformed(self, name: str, value: Any) -> np.ndarray | Deferred:
        value, field = _storable(name, value), self.fields[name]
        if (value.shape, value.dtype) != (field.shape, field.dtype):
            raise ShapeError(
                f"The field {name!r} is {value.dtype} {value.shape} here, but {field.dtype} {field.shape} in the "
                "example that set the batch's shapes. Resize, crop or pad it to one shape and dtype."
                + (" To keep each image's size, use Classification(image_size=None)." if name == "images" else "")
            )
        return value


class NotKept(DataError):
    """An example lacks a field that the recipe's `keep` demands of all."""


class ShapeError(DataError):
    """Examples disagree in a field. Never skipped: either of the two may be the odd one."""


def _batch_name(key: str, example: Example) -> str:
    return key if BATCH_NAMES.get(key) in example else BATCH_NAMES.get(key, key)


def _storable(name: str, value: Any) -> Any:
    """The value in a dtype that JAX holds without 64-bit mode, or an error if that would change it."""
    if isinstance(value, Deferred) and value.dtype not in _NARROWER and value.dtype.kind not in "OSU":
        return value
    try:
        array = np.asarray(value)
    except (ValueError, OverflowError):
        raise ShapeError(f"The field {name!r} is ragged, so it cannot be a device array. Pad it.") from None
    if array.dtype.kind in "OSUTMm" or array.dtype.names:
        raise ShapeError(
            f"The field {name!r} holds {repr(value)[:40]}, which cannot be a device array. Leave it out of the batch "
            "and look it up by the batch's `index`."
        )
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    narrow = array.astype(_NARROWER.get(array.dtype, array.dtype), copy=False)
    if narrow is not array and array.dtype.kind in "iu" and not np.array_equal(narrow, array):
        raise ShapeError(
            f"The field {name!r} holds {array[narrow != array].flat[0]}, which would wrap in {narrow.dtype}. Leave "
            "it out of the batch and look it up by the batch's `index`."
        )
    return narrow


def aligned_bytes(size: int) -> np.ndarray:
    """New memory that JAX's CPU backend takes without a copy."""
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % _ALIGNMENT
    return spare[start : start + size]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
