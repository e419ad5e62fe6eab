"""The device side: which rows this host holds, how they become global arrays, and how those are finished."""

import collections
import functools
import hashlib
import itertools
import json
import math
import socket
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinput.errors import ConfigError
from jaxinput.loading.builder import Builder, Variant
from jaxinput.loading.options import LoaderOptions
from jaxinput.loading.schema import Schema
from jaxinput.settings import unknown_name
from jaxinput.transforms.base import Axes, Batch, BatchStep

Spec = dict[str, jax.ShapeDtypeStruct]
Shardings = NamedSharding | Mapping[str, NamedSharding] | None

#: The fields that a single sharding describes in full. The others take only its batch axis.
_MAIN_KEYS = ("images", "videos", "spectrograms")
# A field this small is copied, so that keeping it, as evaluation keeps `index`, does not pin a whole slot.
_SMALL_BYTES = 1 << 18
#: The releases of JAX on which its private transfer has been tested.
_TESTED_JAX = {(0, 10)}
_CELL_BYTES = 96


class Devices:
    """What a loader does with built rows.

    Attributes:
        rows: The global rows that this host builds, in the order of its buffers.
    """

    def __init__(self, sharding: Shardings, options: LoaderOptions) -> None:
        self._options = options
        self._placement = Placement(sharding, options.global_batch_size, options.microbatches)
        self.rows, self.mesh = self._placement.rows, self._placement.mesh
        self._finishers: dict[Variant, Finisher] = {}
        if options.as_numpy and self._placement.splits_rows:
            raise ConfigError("as_numpy=True gives whole rows, so its sharding may split only the batch axis.")

    @property
    def several_hosts(self) -> bool:
        return self.mesh.is_multi_process

    def prepare(self, builder: Builder) -> None:
        """Call it once the builder has its schemas, and before anything below."""
        if self._finishers:
            return
        finishers = {}
        for variant, schema in builder.schemas.items():
            batch_steps = [each for each in builder.transforms_of(variant) if isinstance(each, BatchStep)]
            finishers[variant] = Finisher(schema, batch_steps, self._placement)
        for one, other in itertools.combinations(finishers.values() if self._options.compact else (), 2):
            if one.placed_spec == other.placed_spec and one.program != other.program:
                raise ConfigError(
                    "Two of this loader's batch shapes look the same in compact form, so `finish` could not tell "
                    "them apart. Keep the images in the batch, or use compact=False."
                )
        self._finishers = finishers

    def specs(self) -> list[Spec]:
        """Every form that a delivered batch can have."""
        finishers, options = self._finishers.values(), self._options
        specs = [
            each.placed_spec if options.compact else each.host_spec if options.as_numpy else each.finished_spec
            for each in finishers
        ]
        return [dict(spec) for number, spec in enumerate(specs) if spec not in specs[:number]]

    def send(self, arrays: Mapping[str, np.ndarray]) -> Batch:
        """Starts the transfer of this host's `rows`. It needs no other host, so any thread may call it."""
        arrays = {key: array.copy() if array.nbytes < _SMALL_BYTES else array for key, array in arrays.items()}
        return arrays if self._options.as_numpy else self._placement.place(arrays)

    def deliver(self, variant: Variant, sent: Batch) -> Batch:
        """The batch as the program gets it. This may be a collective."""
        if self._options.as_numpy:
            return self._finishers[variant].on_host(sent)
        return sent if self._options.compact else self._finishers[variant](sent)

    def deliver_whole(self, variant: Variant, arrays: Mapping[str, np.ndarray]) -> Batch:
        """The same in NumPy, from all rows of the global batch in order."""
        lead = self._placement.lead(self._placement.batch_size)
        batch = {key: array.reshape(*lead, *array.shape[1:]) for key, array in arrays.items()}
        return batch if self._options.compact else self._finishers[variant](batch)

    def finish(self, batch: Batch) -> Batch:
        """Expands a compact batch, whose shapes tell its variant."""
        fitting = [each for each in self._finishers.values() if each.takes(batch)]
        if not fitting:
            raise ConfigError(
                "This is not a compact batch of this loader. Call finish once, on the whole batch as it came."
            )
        if len(fitting) > 1:
            fitting = [each for each in fitting if each.could_have_placed(batch)] or fitting
        if len(fitting) > 1 and len({each.program for each in fitting}) > 1:
            raise ConfigError(
                "This batch has lost the fields that tell its size bucket. Call finish on the whole batch as it came."
            )
        return fitting[0](batch)


class Placement:
    """With microbatches, arrays are [microbatches, rows of one, ...], and the batch axis of a sharding is the second.

    Attributes:
        rows: The rows of the global batch that any of this host's devices holds, each device's together.
        splits_rows: Whether a sharding splits another axis than the batch's.
    """

    def __init__(self, sharding: Shardings, batch_size: int, microbatches: int | None = None) -> None:
        if sharding is None:
            sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
        self._named = set(sharding) if isinstance(sharding, Mapping) else set()
        self._shardings = dict(sharding) if isinstance(sharding, Mapping) else dict.fromkeys(_MAIN_KEYS, sharding)
        given = list(self._shardings.values())
        if not given or not all(isinstance(each, NamedSharding) and isinstance(each.mesh, Mesh) for each in given):
            raise ConfigError(f"sharding must be a NamedSharding over devices, or a dict of them, not {sharding!r}.")
        self._main = next((self._shardings[key] for key in _MAIN_KEYS if key in self._shardings), given[0])
        self.mesh, self.batch_size, self.microbatches = cast(Mesh, self._main.mesh), batch_size, microbatches
        if any(each.mesh != self.mesh for each in given):
            raise ConfigError("The shardings of a batch must share one mesh.")
        self.splits_rows = any(any(each.spec[1:]) for each in given)
        shape, held = self.lead(batch_size), set()
        for each in given:
            along_rows = self.sharding("", shape, (*each.spec, None)[:1])
            held |= {index[-1].indices(shape[-1])[:2] for index in _blocks(along_rows, shape).values()}
        edges = itertools.pairwise(sorted({edge for span in held for edge in span}))
        #: Ranges of a microbatch's rows, which no device holds only in part. The buffers have them one after another.
        self._spans = [(a, b) for a, b in edges if any(start <= a and b <= stop for start, stop in held)]
        numbers = np.arange(batch_size).reshape(-1, shape[-1])
        self.rows = np.concatenate([np.empty(0, np.int64), *(numbers[:, a:b].ravel() for a, b in self._spans)])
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
                    f"such as global_batch_size={size + -size % unit}, or another sharding."
                )
            if size % shards:
                raise ConfigError(
                    f"Axis {axis} of {key!r} {shape} cannot be split over {shards} shards. Change either."
                )
        while axes and axes[-1] is None:
            axes = axes[:-1]
        return self._shardings.get(key, self._main).update(spec=PartitionSpec(*axes))

    def cut(self, array: np.ndarray, start: int, stop: int) -> np.ndarray:
        """This host's rows from `start` to `stop` of each microbatch, out of an array in the order of `rows`."""
        count, at, pieces = self.microbatches or 1, 0, []
        for a, b in self._spans:
            if start <= a < stop:
                pieces.append((at, at + count * (b - a)))
            at += count * (b - a)
        if count == 1 or len(pieces) < 2:
            array = array[pieces[0][0] : pieces[-1][1]] if pieces else array[:0]
            return array.reshape(*self.lead(len(array)), *array.shape[1:])
        return np.concatenate([array[a:b].reshape(*self.lead(b - a), *array.shape[1:]) for a, b in pieces], axis=1)

    def place(self, arrays: Mapping[str, np.ndarray]) -> Batch:
        batch = {}
        for key, array in arrays.items():
            form = key, array.shape, array.dtype
            if form not in self._transfers:
                shape = (*self.lead(self.batch_size), *array.shape[1:])
                self._transfers[form] = Transfer(shape, self.sharding(key, shape), self)
            batch[key] = self._transfers[form](array)
        return batch


class Transfer:
    """One field, from a host's rows to a global array.

    JAX's public calls check and derive the same things for every batch, at several times the cost of the transfer.
    So on a tested release, only the first array takes that way, and the others go to the private function behind it.
    """

    def __init__(self, shape: tuple[int, ...], sharding: NamedSharding, placement: Placement) -> None:
        self._shape, self._sharding, self._cut = shape, sharding, placement.cut
        self._aval: Any = None
        axis, blocks = int(placement.microbatches is not None), _blocks(sharding, shape)
        self._devices = list(blocks)
        self._indices: list[Any] = [
            (index[axis].indices(shape[axis])[:2], (..., *index[axis + 1 :])) for index in blocks.values()
        ]

    def __call__(self, array: np.ndarray) -> jax.Array:
        parts = [self._cut(array, *rows)[others] for rows, others in self._indices]
        if self._aval is not None:
            from jax._src.interpreters.pxla import batched_device_put

            try:
                return batched_device_put(self._aval, self._sharding, parts, self._devices)
            except jax.errors.JaxRuntimeError:  # A transfer guard takes it for an implicit one.
                self._aval = None
        shards = jax.device_put(parts, self._devices)
        result = jax.make_array_from_single_device_arrays(self._shape, self._sharding, shards, dtype=array.dtype)
        self._aval = result.aval if parts and jax.version.__version_info__[:2] in _TESTED_JAX else None
        return result


def _blocks(sharding: NamedSharding, shape: tuple[int, ...]) -> dict[Any, tuple[slice, ...]]:
    """The part of a global array that each of this host's devices holds."""
    return {device: index for device, index in sharding.addressable_devices_indices_map(shape).items() if index}


class Finisher:
    """Expands compact fields, takes means over the global batch, and applies layouts, for one variant.

    Fields that it does not change never pass through its computation.

    Attributes:
        placed_spec, finished_spec: The batch before and after.
    """

    def __init__(self, schema: Schema, steps: Sequence[BatchStep], placement: Placement) -> None:
        self._schema, self._steps, self._placement, self._mesh = schema, steps, placement, placement.mesh
        dense = [*(key for key in schema.fields if key not in schema.parts), *schema.expanded]
        placement.check_keys(dense)
        touched = [key for key in dense if key in schema.expanded or any(step.touches(key) for step in steps)]
        self._touched = touched
        self._inputs = [key for key in schema.fields if key in {*touched, *schema.parts, "valid"}]

        self.placed_spec: Spec = {}
        for key, field in schema.fields.items():
            shape = (*placement.lead(placement.batch_size), *field.shape)
            self.placed_spec[key] = jax.ShapeDtypeStruct(shape, field.dtype, sharding=placement.sharding(key, shape))
        self._bare = {
            key: jax.ShapeDtypeStruct(self.placed_spec[key].shape, self.placed_spec[key].dtype) for key in self._inputs
        }
        changed: Spec = {}
        for key, result in jax.eval_shape(self._compute, self._bare).items():
            sharding = placement.sharding(key, result.shape, self._moved(key, placement.axes(key, self._rank(key))))
            changed[key] = jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding)
        self.finished_spec: Spec = self._merged(self.placed_spec, changed)
        self._shardings = {key: result.sharding for key, result in changed.items()}
        self._jitted = jax.jit(self._traced, out_shardings=self._shardings)

    @functools.cached_property
    def program(self) -> str:
        """A digest of the computation and its constants."""
        return hashlib.sha256(jax.jit(self._compute).lower(self._bare).as_text().encode()).hexdigest()

    @property
    def host_spec(self) -> Spec:
        """What `on_host` gives."""
        spec, count = {}, self._placement.lead(len(self._placement.rows))[-1]
        for key, each in self.finished_spec.items():
            axis = self._batch_axis(key) + (self._placement.microbatches is not None)
            spec[key] = jax.ShapeDtypeStruct((*each.shape[:axis], count, *each.shape[axis + 1 :]), each.dtype)
        return spec

    def takes(self, batch: Batch) -> bool:
        """Whether `batch` has the fields that finishing reads, as they were placed."""
        return all(
            key in batch and (batch[key].shape, batch[key].dtype) == (spec.shape, spec.dtype)
            for key, spec in self._bare.items()
        )

    def could_have_placed(self, batch: Batch) -> bool:
        """Whether the other fields that `batch` still has are of the right shapes too."""
        return all(np.shape(batch[key]) == spec.shape for key, spec in self.placed_spec.items() if key in batch)

    def __call__(self, batch: Batch) -> Batch:
        """Takes NumPy arrays, `jax.Array`s or tracers. Keys that the user has added pass through."""
        if not self._touched:
            return batch
        inputs = {key: batch[key] for key in self._inputs}
        if all(isinstance(value, np.ndarray) for value in inputs.values()):
            return self._merged(batch, self._compute(inputs))
        if any(isinstance(value, jax.core.Tracer) for value in inputs.values()):
            return self._merged(batch, self._traced(inputs))
        if jax.sharding.get_abstract_mesh().empty:
            return self._merged(batch, self._jitted(inputs))
        with jax.set_mesh(self._mesh):  # The program has set a mesh, which may be another.
            return self._merged(batch, self._jitted(inputs))

    def on_host(self, arrays: Mapping[str, np.ndarray]) -> Batch:
        """This host's rows, finished, in NumPy. On several hosts, the fields that change go through the devices."""
        placement = self._placement
        batch = {key: placement.cut(array, 0, placement.batch_size) for key, array in arrays.items()}
        if not self._touched or not self._mesh.is_multi_process:
            return self(batch)
        finished = self(placement.place({key: arrays[key] for key in self._inputs}))
        for key in self._touched:
            axis = self._batch_axis(key) + (placement.microbatches is not None)
            shards = {shard.index[axis].start or 0: shard.data for shard in finished[key].addressable_shards}
            batch[key] = np.concatenate(jax.device_get([shards[start] for start in sorted(shards)]), axis)
        return batch

    def _rank(self, key: str) -> int:
        schema = self._schema
        return 1 + len((schema.expanded[key][0] if key in schema.expanded else schema.fields[key]).shape)

    def _moved(self, key: str, axes: Axes) -> Axes:
        for step in self._steps:
            axes = step.axes(key, axes) if step.touches(key) else axes
        return axes

    def _batch_axis(self, key: str) -> int:
        return self._moved(key, ("batch", *[None] * (self._rank(key) - 1))).index("batch")

    def _traced(self, inputs: Batch) -> Batch:
        if jax.sharding.get_abstract_mesh().manual_axes:  # Under shard_map, a mean would cover one shard only.
            raise ValueError("loader.finish needs the global batch. Call it before shard_map, not inside.")
        if not self._mesh.explicit_axes:
            return jax.lax.with_sharding_constraint(self._compute(inputs), self._shardings)
        # Leave it to the compiler to shard the steps in between.
        with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
            specs = {key: sharding.spec for key, sharding in self._shardings.items()}
            return jax.sharding.auto_axes(self._compute, out_sharding=specs)(inputs)

    @jax.numpy_rank_promotion("allow")  # Whatever the program demands of its own code.
    @jax.numpy_dtype_promotion("standard")
    def _compute(self, inputs: Batch) -> Batch:
        count, size = self._placement.microbatches, self._placement.batch_size
        if count is not None:  # With the sharded axis outermost, every row stays on its device.
            inputs = {key: value.swapaxes(0, 1).reshape(size, *value.shape[2:]) for key, value in inputs.items()}
        batch, valid = dict(inputs), inputs["valid"]
        xp = valid.__array_namespace__()
        for key, (field, expand) in self._schema.expanded.items():
            rows = valid.reshape(-1, *(1,) * len(field.shape))
            batch[key] = xp.where(rows, expand(inputs), np.asarray(field.padding, field.dtype))
        batch = functools.reduce(lambda batch, step: step.finish(batch), self._steps, batch)
        if count is not None:
            for key in self._touched:
                axis, shape = self._batch_axis(key), batch[key].shape
                split = batch[key].reshape(*shape[:axis], size // count, count, *shape[axis + 1 :])
                batch[key] = xp.moveaxis(split, axis + 1, 0)
        return {key: batch[key] for key in self._touched}

    def _merged(self, batch: Batch, changed: Batch) -> Batch:
        return {key: value for key, value in batch.items() if key not in self._schema.parts} | changed


def host_name() -> str:
    return f"host {jax.process_index()} ({socket.gethostname()})"


def check_agreement(mesh: Mesh, facts: Mapping[str, Any]) -> None:
    """Raises on every host of `mesh` if any has other `facts`. It is a collective; the keys must be the same."""
    devices = list(mesh.devices.flat)
    hosts = {device.process_index: row for row, device in enumerate(devices)}
    if len(hosts) == 1 or jax.process_index() not in hosts:
        return
    texts = [host_name(), *(json.dumps(value, sort_keys=True) for value in facts.values())]
    mine = np.array([_cell(text) for text in texts], f"S{_CELL_BYTES}").view(np.uint8)[None]
    line = Mesh(np.array(devices), ("hosts",))
    with jax.set_mesh(line):
        split = NamedSharding(line, PartitionSpec("hosts"))
        table = jax.make_array_from_callback((len(devices), mine.size), split, lambda index: mine)
        gathered = jax.jit(_identity, out_shardings=NamedSharding(line, PartitionSpec()))(table)
    cells = np.array(gathered.addressable_data(0)).view(f"S{_CELL_BYTES}")[[hosts[host] for host in sorted(hosts)]]
    names, *columns = np.char.decode(cells.T, errors="replace").tolist()
    complaints = []
    for fact, column in zip(facts, columns, strict=True):
        usual, _ = collections.Counter(column).most_common(1)[0]
        witness = names[column.index(usual)]
        odd = [(name, value) for name, value in zip(names, column, strict=True) if value != usual]
        complaints += [f"{name} has {fact} {value} where {witness} has {usual}" for name, value in odd]
    if complaints:
        more = f"; and {len(complaints) - 8} more" if len(complaints) > 8 else ""
        raise ConfigError(
            f"The hosts would build different batches: {'; '.join(complaints[:8])}{more}. Give every host the same "
            "data, settings and checkpoint."
        )


def _cell(text: str) -> bytes:
    data = text.encode()
    return (
        data
        if len(data) <= _CELL_BYTES
        else data[: _CELL_BYTES - 16] + b"... #" + hashlib.sha256(data).hexdigest()[:11].encode()
    )


def _identity(table: jax.Array) -> jax.Array:
    return table
