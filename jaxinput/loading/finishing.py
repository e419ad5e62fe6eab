"""The last stage, on the devices: expanding compact fields, means over the global batch, and layouts."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxinput.loading.placement import Placement
from jaxinput.loading.schema import Schema
from jaxinput.transforms.base import Batch, BatchStep

Spec = dict[str, jax.ShapeDtypeStruct]


class Finisher:
    """Finishes the batches of one bucket. Fields that it does not change never pass through its computation.

    Attributes:
        placed_spec, finished_spec: The batch before and after.
    """

    def __init__(self, schema: Schema, steps: Sequence[BatchStep], placement: Placement) -> None:
        self._schema, self._steps, self._mesh = schema, steps, placement.mesh
        dense = [*(key for key in schema.fields if key not in schema.parts), *schema.expanded]
        placement.check_keys(dense)
        touched = [key for key in dense if key in schema.expanded or any(step.touches(key) for step in steps)]
        self._touched = touched
        self._inputs = [key for key in schema.fields if key in {*touched, *schema.parts, "valid"}]

        self.placed_spec: Spec = {}
        for key, field in schema.fields.items():
            shape = (placement.batch_size, *field.shape)
            self.placed_spec[key] = jax.ShapeDtypeStruct(shape, field.dtype, sharding=placement.sharding(key, shape))
        bare = {
            key: jax.ShapeDtypeStruct(self.placed_spec[key].shape, self.placed_spec[key].dtype) for key in self._inputs
        }
        changed: Spec = {}
        for key, result in jax.eval_shape(self._compute, bare).items():
            before = schema.expanded[key][0] if key in schema.expanded else schema.fields[key]
            axes = placement.axes(key, 1 + len(before.shape))
            for step in steps:
                axes = step.axes(key, axes) if step.touches(key) else axes
            sharding = placement.sharding(key, result.shape, axes)
            changed[key] = jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding)
        self.finished_spec: Spec = self._merged(self.placed_spec, changed)
        self._shardings = {key: result.sharding for key, result in changed.items()}
        self._jitted = jax.jit(self._traced, out_shardings=self._shardings)

    def takes(self, batch: Batch) -> bool:
        """Whether `batch` has the fields that finishing reads, as they were placed."""
        return all(
            key in batch and (batch[key].shape, batch[key].dtype) == (spec.shape, spec.dtype)
            for key, spec in self.placed_spec.items()
            if key in self._inputs
        )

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
        batch, valid = dict(inputs), inputs["valid"]
        xp = valid.__array_namespace__()
        for key, (field, expand) in self._schema.expanded.items():
            rows = valid.reshape(-1, *(1,) * len(field.shape))
            batch[key] = xp.where(rows, expand(inputs), np.asarray(field.padding, field.dtype))
        batch = functools.reduce(lambda batch, step: step.finish(batch), self._steps, batch)
        return {key: batch[key] for key in self._touched}

    def _merged(self, batch: Batch, changed: Batch) -> Batch:
        return {key: value for key, value in batch.items() if key not in self._schema.parts} | changed
