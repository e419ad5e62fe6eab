"""The device side: which rows this host holds, how they become global arrays, and how those are finished."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.loading.builder import Builder
from jaxinput.loading.devices import meshes
from jaxinput.loading.devices.agreement import check_agreement, host_name
from jaxinput.loading.devices.finishing import Finisher, Spec
from jaxinput.loading.devices.meshes import Shardings
from jaxinput.loading.devices.placement import Placement
from jaxinput.loading.options import LoaderOptions
from jaxinput.loading.plan import Plan
from jaxinput.loading.variants import Variant
from jaxinput.transforms.base import Batch, BatchStep

__all__ = ["Devices", "Shardings", "Spec", "check_agreement", "host_name"]

# A field this small is copied, so that keeping it, as evaluation keeps `index`, does not pin a whole slot.
_SMALL_BYTES = 1 << 18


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
        self._guessed = sharding is None and meshes.current_mesh() is None and not options.as_numpy
        if options.as_numpy and self._placement.splits_rows:
            raise ConfigError("as_numpy=True gives whole rows, so its sharding may split only the batch axis.")

    @property
    def several_hosts(self) -> bool:
        return self.mesh.is_multi_process

    def prepare(self, builder: Builder) -> None:
        """Call it once the builder has its schemas, and before anything below."""
        if self._finishers:
            return
        self._warn_of_locality(builder.plan)
        finishers, self._placement.may_flatten = {}, len(builder.schemas) == 1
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

    def sent_specs(self) -> list[Spec]:
        """Every form that `send` can give."""
        return [each.placed_spec for each in self._finishers.values()]

    def specs(self) -> list[Spec]:
        """Every form that a delivered batch can have."""
        self._warn_of_order()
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
        self._warn_of_order()
        self._guessed = False
        if self._options.as_numpy:
            return self._finishers[variant].on_host(sent)
        return sent if self._options.compact else self._finishers[variant](sent)

    def deliver_whole(self, variant: Variant, arrays: Mapping[str, np.ndarray]) -> Batch:
        """The same in NumPy, from all rows of the global batch in order."""
        lead = self._placement.lead(self._placement.batch_size)
        batch = {key: array.reshape(*lead, *array.shape[1:]) for key, array in arrays.items()}
        if not self._options.compact:
            return self._finishers[variant](batch)
        return {key: batch[key].reshape(spec.shape) for key, spec in self._finishers[variant].placed_spec.items()}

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

    def _warn_of_order(self) -> None:
        """Call it in the program's thread, which is where a mesh is set."""
        if self._guessed and (cause := meshes.other_order(self.mesh)):
            self._guessed = False
            logger.warning(
                "The loader was given no mesh, so it has the devices in the order of jax.devices(), and %s. A step "
                "that mixes the two fails with 'incompatible devices'. Pass sharding=mesh, or call jax.set_mesh(mesh) "
                "before making the loader.",
                cause,
            )

    def _warn_of_locality(self, plan: Plan) -> None:
        if not plan.training or plan.parts == 1:
            return
        read, needed = len(set(plan.parts_of(self.rows)[0])), len(self.rows) / plan.batch_size
        # With fewer parts than hosts, one part is the least that a host can read.
        if read > math.ceil(needed * plan.parts):
            logger.warning(
                "With locality=%d, %s reads %d of the parts, %.0f%% of the data, to build %.0f%% of the rows. "
                "locality=%d, the number of shards of the batch, is right for any order of the devices.",
                *(plan.parts, host_name(), read, 100 * read / plan.parts, 100 * needed, self._placement.shards),
            )
