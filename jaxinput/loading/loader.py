"""The front door: a source and a recipe in, sharded global batches out."""

import collections
import contextlib
import dataclasses
import functools
import operator
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, Self

import grain
import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.fields import Target
from jaxinput.loading import originals
from jaxinput.loading.builder import Builder
from jaxinput.loading.devices import Devices, Shardings, Spec, check_agreement
from jaxinput.loading.iterator import LoaderIterator
from jaxinput.loading.options import LoaderOptions
from jaxinput.loading.outcomes import Counters
from jaxinput.loading.plan import Plan
from jaxinput.loading.state import Identity
from jaxinput.parallel import hosts
from jaxinput.recipes.base import Mode, Recipe
from jaxinput.settings import Size
from jaxinput.transforms.base import Batch, Transform
from jaxinput.transforms.declaring import DeclareFields

_REMEMBERED_STEPS = 64
_NO_SLICES = (
    "A Loader cannot be split or sent to another process: its batches are on this one's devices. It has workers of "
    "its own, which num_workers sets."
)


class Loader(grain.IterDataset[Batch]):
    """Global batches as sharded `jax.Array`s. Each depends on the data, the settings, the seed and its step alone.

    Every host makes the same loader and builds only the rows that its devices hold. It is a Grain dataset.

    Args:
        source: From `open_source`, or any object with `__len__` and `__getitem__` that gives examples.
        recipe: From `jaxinput.recipes`, or a list of transforms and functions.
        global_batch_size: Rows per step over all hosts.
        mode: "train" shuffles and repeats. "eval" and "predict" give each record once, and pad the last step.
        seed: Decides the order and every random draw.
        sharding: A `Mesh`, a `PartitionSpec` on the mesh that is set, or a `NamedSharding`. It describes NHWC
            images, and the other fields take its batch axis. A dict gives one per field. By default it is the mesh
            of `jax.set_mesh`, or else all devices in the order of `jax.devices()`.
        on_error: With "skip", training takes a substitute for an unreadable record, and evaluation marks its
            row not valid.
        shuffle: With False, training takes the records in source order, in every epoch.
        num_epochs: End training after this many passes. The last step is padded; with size buckets, each bucket's
            last step of every epoch.
        max_examples: End training after this many examples; in the other modes, use only the first records.
        max_steps: End after this many steps.
        drop_remainder: Leave out the steps that would be padded.
        locality: Split the data into this many parts, each feeding its own rows in training, so that a host
            keeps reading the same files. Take the number of devices; it must divide the batch size.
        repeat_factor_threshold: In training, draw images more often whose classes are in a smaller share of the
            images than this. LVIS uses 0.001.
        repeated_augmentation: In training, this many neighbouring rows take the same record, from one decode, and
            each augments it in its own way. An epoch has as many rows as before.
        canvas_sizes: In training, a list of sizes of which each step draws one in place of the recipe's
            `image_size`, or a dict from a first step to a size or to such a list.
        microbatches: Give every field as [microbatches, rows of one, ...], with the second axis sharded.
        as_numpy: Give this host's rows as NumPy arrays, as `jax.pmap` takes them.
        keep_position: Let a state that was saved with another batch size continue at its next example.
        compact: Yield small batches, which `finish` expands on the devices.
        cache: Keep examples in this host's shared memory, "decoded" or "encoded".
        cache_bytes: Its size. By default, half of the available memory.
        num_workers: Worker processes. 0 means threads only. None means one per core, which take over from
            threads once a stream has run for a second.
        num_threads: Computing threads per process. By default the cores are shared out.
        reads_in_flight: Reads per host that wait for storage at once. By default 128 or more for remote
            data, and otherwise 0.
        prefetch_bytes: The most that this host builds ahead, though never under three batches.
        stall_seconds: Log where the input is held up when a batch has been awaited this long.

    Attributes:
        num_steps: How many batches there are, or None for an endless stream.
        builder: Builds the rows, in NumPy.
        delivered: The builder and the step of the latest batches, newest last.
    """

    def __init__(
        self,
        source: Any,
        recipe: Recipe | Sequence[Any],
        *,
        global_batch_size: int,
        mode: Mode = "train",
        seed: int = 0,
        sharding: Shardings = None,
        on_error: Literal["raise", "skip"] = "raise",
        shuffle: bool | None = None,
        num_epochs: int | None = None,
        max_examples: int | None = None,
        max_steps: int | None = None,
        drop_remainder: bool = False,
        locality: int | None = None,
        repeat_factor_threshold: float | None = None,
        repeated_augmentation: int = 1,
        canvas_sizes: Sequence[Size] | Mapping[int, Size | Sequence[Size]] | None = None,
        microbatches: int | None = None,
        as_numpy: bool = False,
        keep_position: bool = False,
        compact: bool = False,
        cache: Literal["decoded", "encoded"] | None = None,
        cache_bytes: int | None = None,
        num_workers: int | None = None,
        num_threads: int | None = None,
        reads_in_flight: int | None = None,
        prefetch_bytes: int | None = None,
        stall_seconds: float = 30.0,
    ) -> None:
        given = locals()
        super().__init__()
        self.options = LoaderOptions(**{field.name: given[field.name] for field in dataclasses.fields(LoaderOptions)})
        self.mode, self.global_batch_size = self.options.mode, self.options.global_batch_size
        hosts.watch()
        self.devices = Devices(sharding, self.options)
        self.builder = Builder(source, recipe, self.options)
        self.source, self.recipe, self.num_steps = self.builder.source, self.builder.recipe, self.builder.num_steps
        self.builder.source_ids  # noqa: B018  (Its warning and its errors belong here, not in a worker.)
        self.delivered: collections.deque[tuple[Builder, int]] = collections.deque(maxlen=_REMEMBERED_STEPS)
        self.identity = Identity(self.builder, self.options)
        _check_plan(self.builder.plan)
        if _declares_targets(self.builder.transforms):  # Only an example can tell which transform makes them.
            self.builder.learn(0, self.devices.rows)

    @property
    def rows(self) -> np.ndarray:
        """The rows of the global batch that this host builds, ascending."""
        return np.sort(self.devices.rows)

    def __iter__(self) -> LoaderIterator:
        if self.devices.several_hosts and _is_iterated_by_grain():
            _warn_of_wrapping()
        return LoaderIterator(self)

    def __len__(self) -> int:
        if self.num_steps is None:
            raise TypeError("This loader is endless, so it has no length. Give it num_epochs or max_steps.")
        return self.num_steps

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        changed = self.options.changed_settings() | {"mode": self.mode}
        settings = ", ".join(f"{name}={value!r}" for name, value in changed.items())
        steps = "endless" if self.num_steps is None else f"{self.num_steps:,} steps"
        return f"<Loader of {len(self.source):,} records, {type(self.recipe).__name__}, {settings}, {steps}>"

    def __reduce__(self) -> NoReturn:
        raise ConfigError(_NO_SLICES)

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        return copied

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> NoReturn:
        """How Grain's `mp_prefetch` would split it."""
        raise ConfigError(_NO_SLICES)

    @property
    def _element_spec(self) -> Spec:
        """For `grain.experimental.get_element_spec`."""
        return self.element_spec

    @property
    def element_specs(self) -> list[Spec]:
        """Every form that a batch can have, as `jax.ShapeDtypeStruct`s with shardings."""
        self._learn(0)
        return self.devices.specs()

    @property
    def element_spec(self) -> Spec:
        """The batch as `jax.ShapeDtypeStruct`s with shardings, after all transforms."""
        spec, *others = self.element_specs
        if others:
            raise ConfigError(
                f"With size buckets or canvas_sizes a batch has one of {len(others) + 1} shapes. Use element_specs."
            )
        return spec

    def batch_at(self, step: int, *, local: bool = False) -> Batch:
        """That step's batch, without the ones before it. Every host must call it, as with `next`.

        With `local`, this host alone builds the whole batch, as NumPy arrays.
        """
        step = operator.index(step)
        if not 0 <= step < self.builder.end:
            raise IndexError(f"There is no step {step}: steps count from 0, and num_steps is {self.num_steps}.")
        step = 0 if self.recipe.use_fake_data else step
        builder, devices, variant = self.builder, self.devices, self.builder.variant(step)
        rows = np.arange(self.global_batch_size) if local else devices.rows
        together = contextlib.nullcontext if local else functools.partial(hosts.failing_together, devices.mesh, step)
        with together():
            builder.check_memory(len(rows), 1)
            self._learn(step)
            builder.check_memory(len(rows), 1)
        if not local:
            check_agreement(devices.mesh, self.identity.facts(builder, step))
        with together():
            arrays, outcome = builder.build(step, rows)
            Counters(builder.warned).add(outcome, len(rows))
        self.delivered.append((builder, step))
        return devices.deliver_whole(variant, arrays) if local else devices.deliver(variant, devices.send(arrays))

    def finish(self, batch: Batch) -> Batch:
        """Expands a compact batch into the usual one. It is pure: call it inside the jitted training step.

        Without `compact=True`, batches are finished already, and are returned as they are.
        """
        if not self.options.compact:
            return batch
        self._learn(0)
        return self.devices.finish(batch)

    def to_original(
        self, batch: Batch, boxes: Any = None, points: Any = None, *, field: str | None = None, step: int | None = None
    ) -> Any:
        """Takes boxes or points on a batch's images back to the original images' pixels, whatever the geometry.

        Gives a float32 NumPy array for each that is passed, with padding rows as they came. It reads the records
        again. For arrays that span hosts, every host must call it.

        Args:
            batch: As the loader gave it.
            boxes: [B, ..., 4], as the batch holds them or `decode_boxes` gives them. They keep their `box_format`.
            points: [B, ..., 2] as the batch holds them, or [B, ..., 3] with a last column that stays.
            field: The key whose flip pairs `points` have, to swap those back after a mirror.
            step: That of a training batch, unless it is one of the last 64.
        """
        rows = self.devices.rows
        return originals.to_original(self.builder, self.delivered, rows, batch, boxes, points, field=field, step=step)

    def _learn(self, step: int) -> None:
        self.builder.learn(step, self.devices.rows)
        self.devices.prepare(self.builder)


def _is_iterated_by_grain() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("grain.") and ".transformations." in name for name in modules)


@functools.cache
def _warn_of_wrapping() -> None:
    """Grain's handlers fail on a wrapped iterator before they reach ours, so their error can give no advice."""
    logger.warning(
        "A Grain dataset wraps this loader. Grain's and Orbax's handlers restore its iterator only on the same number "
        'of hosts, and otherwise say "process_0-of-N.json does not exist". For any number, save get_state() with '
        "ocp.args.JsonSave. Give set_state what ocp.args.JsonRestore reads, or the JSON of any process's file."
    )


def _declares_targets(transforms: Sequence[Transform]) -> bool:
    declarations = (each.fields for each in transforms if isinstance(each, DeclareFields))
    return any(isinstance(kind, Target) for fields in declarations for kind in fields.values())


def _check_plan(plan: Plan) -> None:
    size, buckets = plan.batch_size, plan.bucket_sizes
    small = [count for count in buckets if count < size]
    if plan.drop_remainder and plan.num_steps == 0:
        raise ConfigError(f"With drop_remainder=True, no step of {size:,} rows is left. Use a smaller batch size.")
    if len(buckets) == 1 or not small:
        return
    which = f"{len(small)} of the {len(buckets)} size buckets have fewer records than the batch of {size:,}"
    if plan.training and not plan.padded_epochs:
        advice = "Use fewer buckets, a smaller batch, or num_epochs, which pads."
        logger.warning("%s (the smallest has %d), so their batches repeat records. %s", which, min(small), advice)
    elif plan.drop_remainder:
        logger.warning("%s, so drop_remainder=True leaves out their %d records altogether.", which, sum(small))
