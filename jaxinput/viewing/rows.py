"""Takes from a loader just what is to be looked at, without building whole batches or touching a device."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jaxinput import counters, machine
from jaxinput.errors import ConfigError, DataError
from jaxinput.loading.buffers import aligned_bytes
from jaxinput.loading.lane import Lane
from jaxinput.loading.ledger import Ledger
from jaxinput.loading.loader import Loader
from jaxinput.loading.pipeline import Pipeline, Row
from jaxinput.loading.plan import PADDING
from jaxinput.transforms.base import Transform
from jaxinput.transforms.copy_paste import CopyPaste
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.geometry import boxes_of, image_of
from jaxinput.transforms.policies import AugMix, AutoAugment, GridMask, RandAugment

#: One row of a batch, by the batch's keys, before any layout is applied.
Fields = dict[str, np.ndarray]

_NEED_PIXELS = (AugMix, AutoAugment, CopyPaste, GridMask, RandAugment)
_LAST_STEP = 2**40


class Labelled(NamedTuple):
    """An example's instances as they reach the labeller."""

    canvas: tuple[int, int]
    boxes: np.ndarray
    classes: np.ndarray


def built_rows(loader: Loader, step: int, rows: Sequence[int]) -> Iterator[Fields]:
    """The bytes that a host writes for these rows, with compact fields expanded. One row is held at a time."""
    if step >= (_LAST_STEP if loader.num_steps is None else loader.num_steps):
        last = (loader.num_steps or _LAST_STEP) - 1
        raise ConfigError(f"There is no step {step}: in {loader.mode} mode this loader has the steps 0 to {last}.")
    step = 0 if loader.recipe.use_fake_data else step
    loader._learn(step)
    schema, ledger = loader._batcher.schemas[loader._plan.bucket(step)], Ledger(loader._warned)
    for row in rows:
        arrays = schema.views(aligned_bytes(schema.nbytes(1)), 1)
        ledger.enter(loader._batcher.fill(step, np.array([row]), arrays, 0, Lane()), 1)
        expanded = {key: expand(arrays) for key, (_, expand) in schema.expanded.items()}
        yield {key: value[0] for key, value in (arrays | expanded).items()}


def sampled_boxes(loader: Loader, earlier: Sequence[Transform], count: int) -> list[Labelled]:
    """The stream's first `count` readable examples after the `earlier` steps, less those that need pixels.

    Only a user's own step can make an image be decoded.
    """
    steps = [
        dataclasses.replace(step, scaled=True) if isinstance(step, Decode) else step
        for step in earlier
        if not isinstance(step, _NEED_PIXELS)
    ]
    plan = loader._plan
    pipeline = Pipeline(loader.source, plan, steps, loader._batcher.pipeline._bucket_fields)
    count = min(count, plan.epoch_size)

    def places() -> Iterator[tuple[int, Row]]:
        for step in range(_LAST_STEP if plan.num_steps is None else plan.num_steps):
            records = plan.records(step, np.arange(plan.batch_size)).tolist()
            yield from ((each, Row(step, n, plan.bucket(step))) for n, each in enumerate(records) if each != PADDING)

    def labelled(place: tuple[int, Row]) -> Labelled | None:
        try:
            with counters.collecting():
                example = pipeline.run(*place, Lane())
                return Labelled(image_of(example).size, boxes_of(example), np.asarray(example["classes"]))
        except DataError:
            return None

    with ThreadPoolExecutor(32 if loader.source.remote else min(machine.usable_cores(), 4)) as pool:
        found = [each for each in pool.map(labelled, itertools.islice(places(), count)) if each is not None]
    if len(found) < count:
        counters.logger.warning(
            "The anchor fit leaves out %d unreadable examples of %d. `jaxinput check` lists them.",
            count - len(found),
            count,
        )
    return found
