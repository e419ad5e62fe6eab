"""Takes from a loader just what is to be looked at, without building whole batches or touching a device."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.loading.loader import Loader
from jaxinput.loading.outcomes import Counters
from jaxinput.loading.plan import PADDING
from jaxinput.parallel import parallel_map
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import Transform
from jaxinput.transforms.copy_paste import CopyPaste
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.policies import AugMix, AutoAugment, GridMask, RandAugment

#: One row of a batch, by the batch's keys, before any layout is applied.
Fields = dict[str, np.ndarray]

_NEED_PIXELS = (AugMix, AutoAugment, CopyPaste, GridMask, RandAugment)


class Labelled(NamedTuple):
    """An example's instances as they reach the labeller."""

    canvas: tuple[int, int]
    boxes: np.ndarray
    classes: np.ndarray


def built_rows(loader: Loader, step: int, rows: Sequence[int]) -> Iterator[Fields]:
    """The bytes that a host writes for these rows, with compact fields expanded. One row is held at a time."""
    builder, skips = loader.builder, Counters(loader.builder.warned)
    if step >= builder.end:
        raise ConfigError(
            f"There is no step {step}: in {loader.mode} mode this loader has the steps 0 to {builder.end - 1}."
        )
    step = 0 if loader.recipe.use_fake_data else step
    builder.learn(step, np.array(rows, np.int64))
    schema = builder.schemas[builder.variant(step)]
    for row in rows:
        arrays, outcome = builder.build(step, np.array([row]))
        skips.add(outcome, 1)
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
    builder, plan = loader.builder, loader.builder.plan
    count = min(count, plan.epoch_size)

    def places() -> Iterator[tuple[int, int, int]]:
        for step in itertools.count() if plan.num_steps is None else range(plan.num_steps):
            records = plan.records(step, np.arange(plan.batch_size)).tolist()
            yield from ((record, step, row) for row, record in enumerate(records) if record != PADDING)

    def labelled(place: tuple[int, int, int]) -> Labelled | None:
        try:
            with counters.collecting():
                example = builder.run(*place, steps)
                return Labelled(image_of(example).size, boxes_of(example), np.asarray(example["classes"]))
        except DataError:
            return None

    results = parallel_map(labelled, itertools.islice(places(), count), remote=loader.source.remote)
    found = [each for each in results if each is not None]
    if len(found) < count:
        counters.logger.warning(
            "The anchor fit leaves out %d unreadable examples of %d. `jaxinput check` lists them.",
            count - len(found),
            count,
        )
    return found
