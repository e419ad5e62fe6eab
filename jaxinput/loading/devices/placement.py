"""Which rows this host holds, and how its arrays become global ones."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxinput.errors import ConfigError
from jaxinput.loading.devices import meshes, wire
from jaxinput.loading.devices.meshes import Shardings
from jaxinput.settings import unknown_name
from jaxinput.transforms.base import Axes, Batch

#: The fields that a single sharding describes in full. The others take only its batch axis.
_MAIN_KEYS = ("images", "videos", "spectrograms")
#: The releases of JAX on which its private transfer has been tested.
_TESTED_JAX = {(0, 10), (0, 11), (0, 12)}


class Placement:
    """With microbatches, arrays are [microbatches, rows of one, ...], and the batch axis of a sharding is the second.

    Attributes:
        rows: The rows of the global batch that any of this host's devices holds, each device's together.
        splits_rows: Whether a sharding splits another axis than the batch's.
        shards: Into how many blocks the batch axis is split.
        may_flatten: Whether a field may travel as one axis, which leaves nothing to tell its height from its width.
    """

    def __init__(self, sharding: Shardings, batch_size: int, microbatches: int | None = None) -> None:
        if isinstance(sharding, Mapping):
            self._named, self._shardings = set(sharding), {key: meshes.named(each) for key, each in sharding.items()}
        else:
            self._named, self._shardings = set(), dict.fromkeys(_MAIN_KEYS, meshes.named(sharding))
        if not (given := list(self._shardings.values())):
            raise ConfigError("sharding is an empty dict. Give a Mesh, a PartitionSpec or a NamedSharding.")
        self._main = next((self._shardings[key] for key in _MAIN_KEYS if key in self._shardings), given[0])
        self.mesh, self.batch_size, self.microbatches = cast(Mesh, self._main.mesh), batch_size, microbatches
        if any(each.mesh != self.mesh for each in given):
            raise ConfigError("The shardings of a batch must share one mesh.")
        self.splits_rows = any(any(each.spec[1:]) for each in given)
        shape, held, self.shards = self.lead(batch_size), set(), 1
        for each in given:
            along_rows = self.sharding("", shape, (*each.spec, None)[:1])
            self.shards = math.lcm(self.shards, shape[-1] // along_rows.shard_shape(shape)[-1])
            held |= {index[-1].indices(shape[-1])[:2] for index in _blocks(along_rows, shape).values()}
        edges = itertools.pairwise(sorted({edge for span in held for edge in span}))
        #: Ranges of a microbatch's rows, which no device holds only in part. The buffers have them one after another.
        self._spans = [(a, b) for a, b in edges if any(start <= a and b <= stop for start, stop in held)]
        numbers = np.arange(batch_size).reshape(-1, shape[-1])
        self.rows = np.concatenate([np.empty(0, np.int64), *(numbers[:, a:b].ravel() for a, b in self._spans)])
        self.may_flatten = True
        self._transfers: dict[tuple[object, ...], Transfer] = {}

    def lead(self, rows: int) -> tuple[int, ...]:
        """The leading axes of that many rows."""
        return (rows,) if self.microbatches is None else (self.microbatches, rows // self.microbatches)

    def check_keys(self, keys: Collection[str]) -> None:
        for key in sorted(self._named - set(keys)):
            raise unknown_name("sharding= names a field that the batch does not have:", key, keys)

    def axes(self, key: str, rank: int) -> Axes:
        """The mesh axes of a field as the host builds it: batch first, and channels last."""
        spec = tuple(self._shardings[key].spec) if key in self._shardings else tuple(self._main.spec)[:1]
        if any(spec[rank:]):
            raise ConfigError(f"The sharding {PartitionSpec(*spec)} has more axes than the {rank} of {key!r}.")
        return (spec + (None,) * rank)[:rank]

    def sharding(self, key: str, shape: tuple[int, ...], axes: Axes | None = None) -> NamedSharding:
        """The sharding of a field, or an error if it does not divide `shape`. `axes` leave out the microbatches'."""
        first = () if self.microbatches is None else (None,)
        axes = first + (self.axes(key, len(shape) - len(first)) if axes is None else axes)
        for axis, (size, names) in enumerate(zip(shape, axes, strict=True)):
            shards = math.prod(
                self.mesh.shape[name] for name in (names if isinstance(names, tuple) else (names,)) if name is not None
            )
            if size % shards and not key:
                size, unit = self.batch_size, shards * (self.microbatches or 1)
                raise ConfigError(
                    f"global_batch_size={size} cannot be split over the {shards} shards of the batch axis"
                    f"{f' in each of {self.microbatches} microbatches' if first else ''}. Use a multiple of {unit}, "
                    f"such as global_batch_size={size + -size % unit}, or another sharding of the mesh "
                    f"{dict(self.mesh.shape)}."
                )
            if size % shards:
                raise ConfigError(
                    f"Axis {axis} of {key!r} {shape} cannot be split over {shards} shards. Change either."
                )
        while axes and axes[-1] is None:
            axes = axes[:-1]
        return self._shardings.get(key, self._main).update(spec=PartitionSpec(*axes))

    def wire_spec(self, key: str, row_shape: tuple[int, ...], dtype: np.dtype) -> jax.ShapeDtypeStruct:
        """The global array as which a field travels."""
        lead = self.lead(self.batch_size)
        shape, axes = (*lead, *row_shape), self.axes(key, 1 + len(row_shape))
        block = self.sharding(key, shape).shard_shape(shape)
        # Of the axes that become one, only the first may be split.
        most = len(axes) - max([1, *(axis for axis, names in enumerate(axes) if names)])
        most = most if self.may_flatten else min(most, len(row_shape) - 1)
        count = wire.axes_to_merge(self.mesh.devices.flat[0], block, np.dtype(dtype), len(lead), most)
        shape = wire.merged(shape, count)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(key, shape, axes[: len(axes) - count + 1]))

    def cut(self, array: np.ndarray, start: int, stop: int) -> np.ndarray:
        """This host's rows from `start` to `stop` of each microbatch, out of an array in the order of `rows`."""
        return self.cutter(start, stop)(array)

    def cutter(self, start: int, stop: int, others: tuple[slice, ...] = ()) -> Callable[[np.ndarray], np.ndarray]:
        """`cut` for many arrays, of whose further axes it takes the parts `others`."""
        count, at, pieces = self.microbatches or 1, 0, []
        for a, b in self._spans:
            if start <= a < stop:
                pieces.append((at, at + count * (b - a)))
            at += count * (b - a)
        if count == 1 or not pieces:
            pieces = [(pieces[0][0], pieces[-1][1]) if pieces else (0, 0)]
        if self.microbatches is None:
            return operator.itemgetter((slice(*pieces[0]), *others))

        def cut(array: np.ndarray) -> np.ndarray:
            parts = [array[a:b].reshape(*self.lead(b - a), *array.shape[1:])[:, :, *others] for a, b in pieces]
            return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]

        return cut

    def place(self, arrays: Mapping[str, np.ndarray]) -> Batch:
        batch = {}
        for key, array in arrays.items():
            form = key, array.shape, array.dtype
            if form not in self._transfers:
                self._transfers[form] = Transfer(self.wire_spec(key, array.shape[1:], array.dtype), self)
            batch[key] = self._transfers[form](array)
        return batch


class Transfer:
    """One field, from a host's rows to a global array.

    JAX's public calls check and derive the same things for every batch, at several times the cost of the transfer.
    So on a tested release, only the first array takes that way, and the others go to the private function behind it.
    """

    def __init__(self, spec: jax.ShapeDtypeStruct, placement: Placement) -> None:
        shape, sharding = spec.shape, spec.sharding
        self._shape, self._sharding = shape, sharding
        self._aval: Any = None
        axis, blocks = int(placement.microbatches is not None), _blocks(sharding, shape)
        self._devices, self._row_shape = list(blocks), shape[axis + 1 :]
        self._cutters = [
            placement.cutter(*index[axis].indices(shape[axis])[:2], index[axis + 1 :]) for index in blocks.values()
        ]

    def __call__(self, array: np.ndarray) -> jax.Array:
        array = array.reshape(len(array), *self._row_shape)
        parts = [cut(array) for cut in self._cutters]
        if self._aval is not None:
            try:
                return _private_transfer()(self._aval, self._sharding, parts, self._devices)
            except jax.errors.JaxRuntimeError:  # A transfer guard takes it for an implicit one.
                self._aval = None
        kind = self._sharding.memory_kind
        targets = [make_single_device_sharding(device, memory_kind=kind) for device in self._devices]
        shards = jax.device_put(parts, targets)
        result = jax.make_array_from_single_device_arrays(self._shape, self._sharding, shards, dtype=array.dtype)
        self._aval = result.aval if parts and jax.version.__version_info__[:2] in _TESTED_JAX else None
        return result


@functools.cache
def _private_transfer() -> Callable[..., jax.Array]:
    from jax._src.interpreters.pxla import batched_device_put

    return batched_device_put


def _blocks(sharding: NamedSharding, shape: tuple[int, ...]) -> dict[Any, tuple[slice, ...]]:
    """The part of a global array that each of this host's devices holds."""
    everywhere: Mapping[Any, tuple[slice, ...]] = sharding.devices_indices_map(shape)
    return {device: index for device, index in everywhere.items() if device.process_index == jax.process_index()}
