"""Parses and writes `tf.train.Example` messages with protobuf alone."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from jaxinput.errors import DataError

_Field = descriptor_pb2.FieldDescriptorProto
BYTES, FLOATS, INTEGERS = "bytes_list", "float_list", "int64_list"


def _example_class() -> Any:
    """Declared in a pool of its own, so that it cannot clash with TensorFlow's."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    kinds = {BYTES: _Field.TYPE_BYTES, FLOATS: _Field.TYPE_FLOAT, INTEGERS: _Field.TYPE_INT64}
    for number, (kind, scalar) in enumerate(kinds.items(), 1):
        values = file.message_type.add(name=kind.title())
        values.field.add(name="value", number=1, type=scalar, label=_Field.LABEL_REPEATED)
        feature.field.add(name=kind, number=number, type_name=f".{kind.title()}", oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature")
    features.field.add(name="feature", number=1, type_name=".Features.FeatureEntry", label=_Field.LABEL_REPEATED)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name=".Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()


class Features:
    """The features of one serialised tf.Example. A value is copied out only when it is asked for."""

    __slots__ = ("_map",)

    def __init__(self, record: bytes) -> None:
        try:
            self._map = _Example.FromString(record).features.feature
        except message.DecodeError:
            raise DataError(
                f"The record is not a tf.Example: it starts with {record[:16]!r}. "
                "Pass parse=, a function from a record's bytes to an example."
            ) from None

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._map))

    def __contains__(self, key: str) -> bool:
        return key in self._map

    def kind(self, key: str) -> str | None:
        """`BYTES`, `FLOATS` or `INTEGERS`; None for a key that is absent or has no list."""
        return self._map[key].WhichOneof("kind") if key in self._map else None

    def values(self, key: str | None, kind: str) -> Sequence[Any]:
        """The key's list; empty if the key is absent, or None."""
        if key is None or key not in self._map:
            return ()
        feature = self._map[key]
        values = getattr(feature, kind).value
        if not values and (found := feature.WhichOneof("kind")) and getattr(feature, found).value:
            raise DataError(f"{key!r} must be of type {kind}, but is {found}. Fix the writer, or see keys=.")
        return values

    def one(self, key: str | None, kind: str) -> Any:
        """The key's only value; None if it has none."""
        values = self.values(key, kind)
        if len(values) > 1:
            raise DataError(f"{key!r} must hold one value, but holds {len(values)}. Fix the writer, or see keys=.")
        return values[0] if values else None

    def as_stored(self, key: str) -> np.ndarray | list[bytes]:
        """A float32 or int64 array, or a list of bytes."""
        kind = self.kind(key)
        if kind is None or kind == BYTES:
            return list(self.values(key, BYTES))
        return np.array(self.values(key, kind), np.float32 if kind == FLOATS else np.int64)


def parse_example(record: bytes) -> dict[str, np.ndarray | list[bytes]]:
    """Every feature of a serialised tf.Example, as a float32 or int64 array or a list of bytes."""
    features = Features(record)
    return {key: features.as_stored(key) for key in features}


def serialise_example(features: Mapping[str, Any]) -> bytes:
    """A tf.Example of bytes, strings, numbers, and lists or arrays of them. Equal input gives equal bytes."""
    example = _Example()
    for key, value in features.items():
        feature = example.features.feature[key]
        values = [value] if isinstance(value, bytes | str) else value
        if isinstance(values, list | tuple) and all(isinstance(item, bytes | str) for item in values):
            feature.bytes_list.value.extend(item.encode() if isinstance(item, str) else item for item in values)
        elif (array := np.asarray(values).reshape(-1)).dtype.kind == "f":
            feature.float_list.value.extend(array.tolist())
        else:
            feature.int64_list.value.extend(array.astype(np.int64).tolist())
    return example.SerializeToString(deterministic=True)
