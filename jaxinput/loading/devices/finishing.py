"""The last stage, on the devices: from the fields as they travel to the batch as the program gets it."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxinput.loading.devices.placement import Placement
from jaxinput.loading.schema import Schema
from jaxinput.ops.reshaping import reshaped
from jaxinput.transforms.base import Axes, Batch, BatchStep

Spec = dict[str, jax.ShapeDtypeStruct]

_HOST_MEMORY = ("pinned_host", "unpinned_host")


class Finisher:
    """Restores shapes, expands compact fields, takes means over the global batch and applies layouts, for one variant.

    Fields that it does not change never pass through its computation.

    Attributes:
        placed_spec, finished_spec: The batch before and after.
    """

    def __init__(self, schema: Schema, steps: Sequence[BatchStep], placement: Placement) -> None:
        self._schema, self._steps, self._placement, self._mesh = schema, steps, placement, placement.mesh
        dense = [*(key for key in schema.fields if key not in schema.parts), *schema.expanded]
        placement.check_keys(dense)
        self.placed_spec: Spec = {
            key: placement.wire_spec(key, field.shape, field.dtype) for key, field in schema.fields.items()
        }
        self._shapes = {key: placement.lead(placement.batch_size) + field.shape for key, field in schema.fields.items()}
        merged = {key for key, spec in self.placed_spec.items() if spec.shape != self._shapes[key]}
        self._touched = [
            key for key in dense if key in {*schema.expanded, *merged} or any(step.touches(key) for step in steps)
        ]
        self._inputs = [key for key in schema.fields if key in {*self._touched, *schema.parts, "valid"}]
        self._offloaded = any(spec.sharding.memory_kind in _HOST_MEMORY for spec in self.placed_spec.values())
        self._bare = {
            key: jax.ShapeDtypeStruct(self.placed_spec[key].shape, self.placed_spec[key].dtype) for key in self._inputs
        }
        changed: Spec = {}
        for key, result in jax.eval_shape(self._compute, self._bare).items():
            sharding = placement.sharding(key, result.shape, self._moved(key, placement.axes(key, self._rank(key))))
            changed[key] = jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding)
        self.finished_spec: Spec = self._merged(self.placed_spec, changed)
        self._shardings = {key: NamedSharding(self._mesh, result.sharding.spec) for key, result in changed.items()}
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
        """Whether `batch` has the fields that finishing reads, as they were placed or built."""
        return all(
            key in batch and batch[key].dtype == spec.dtype and batch[key].shape in (spec.shape, self._shapes[key])
            for key, spec in self._bare.items()
        )

    def could_have_placed(self, batch: Batch) -> bool:
        """Whether the other fields that `batch` still has are of the right shapes too."""
        present = batch.keys() & self.placed_spec.keys()
        return all(np.shape(batch[key]) in (self.placed_spec[key].shape, self._shapes[key]) for key in present)

    def __call__(self, batch: Batch) -> Batch:
        """Takes NumPy arrays, `jax.Array`s or tracers. Keys that the user has added pass through."""
        if self._offloaded and any(isinstance(value, jax.core.Tracer) for value in batch.values()):
            batch = {key: _on_device(value) if key in self.placed_spec else value for key, value in batch.items()}
        if not self._touched:
            return batch
        inputs = {key: batch[key] for key in self._inputs}
        if all(isinstance(value, np.ndarray) for value in inputs.values()):
            return self._merged(batch, self._compute(inputs))
        if any(isinstance(value, jax.core.Tracer) for value in inputs.values()):
            return self._merged(batch, self._traced(inputs))
        if jax.sharding.get_abstract_mesh().empty:
            return self._merged(batch, self._run(inputs))
        with jax.set_mesh(self._mesh):  # The program has set a mesh, which may be another.
            return self._merged(batch, self._run(inputs))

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

    def _run(self, inputs: Batch) -> Batch:
        if not self._offloaded:
            return self._jitted(inputs)
        on_devices = {key: NamedSharding(self._mesh, self.placed_spec[key].sharding.spec) for key in inputs}
        changed = self._jitted(jax.device_put(inputs, on_devices))
        return jax.device_put(changed, {key: self.finished_spec[key].sharding for key in changed})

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
        inputs = {key: reshaped(value, self._shapes[key]) for key, value in inputs.items()}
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


def _on_device(value: Any) -> Any:
    space = jax.memory.Space.Device
    return value if jax.typeof(value).memory_space == space else jax.device_put(value, space)
