"""The base of the evaluators that score each pixel of the original image."""

import abc
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError
from jaxinput.evaluation.passes import Pass, own_rows
from jaxinput.example import Example
from jaxinput.loading.loader import Loader
from jaxinput.loading.originals import ways_back
from jaxinput.ops.warp import Warp
from jaxinput.parallel import parallel_map
from jaxinput.sources.shrinking import with_original_annotations
from jaxinput.transforms.base import Batch, Transform
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.user import is_users
from jaxinput.transforms.warping import Geometric

_STRIDE_TOLERANCE = 1.5  # Cells by which the two sides of a prediction may disagree about its stride.


class PixelPass(Pass, abc.ABC):
    """The ground truth is a record after the loader's transforms, without their geometry."""

    #: The transform that makes the targets, and the task that has it.
    _targets: ClassVar[tuple[type[Transform], str]]

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        (kind, task), transforms = self._targets, loader.builder.transforms
        earlier = list(itertools.takewhile(lambda each: not isinstance(each, kind), transforms))
        if len(earlier) == len(transforms) and loader.mode == "eval":
            raise ConfigError(
                f'{type(self).__name__} needs recipes.Segmentation(task="{task}"), or a list with {kind.__name__}.'
            )
        self._unmoved = [each for each in earlier if not isinstance(each, Geometric)]
        if not any(map(is_users, self._unmoved)):  # Then nothing looks at the pixels, and they are never decoded.
            self._unmoved = [dataclasses.replace(e, scaled=True) if isinstance(e, Decode) else e for e in self._unmoved]

    def to_original(self, batch: Batch, predictions: Any) -> dict[int, np.ndarray]:
        """The maps that `add` would score, at their images' original sizes, by record. It also works in predict mode.

        Each host gets its own share of the valid rows.
        """
        return dict(self._each(batch, predictions, lambda row, record, predicted: predicted))

    @abc.abstractmethod
    def _check_form(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Raises `ValueError` unless predictions may have this form."""

    @abc.abstractmethod
    def _back(self, warp: Warp, values: np.ndarray) -> np.ndarray:
        """One row's prediction at the original size."""

    def _each(
        self, batch: Batch, predictions: Any, use: Callable[[int, int, np.ndarray], Any]
    ) -> list[tuple[int, Any]]:
        """This host's records, each with `use(row, record, its prediction at the original size)`."""
        predictions = predictions if hasattr(predictions, "dtype") else np.asarray(predictions)
        self._check_form(predictions.shape, predictions.dtype)
        builder, rows = self._loader.builder, own_rows(batch, predictions, "The predictions")
        ways = ways_back(builder, [(record, *builder.plan.place_of(record)) for _, record, _ in rows])

        def one(at: int) -> tuple[int, Any]:
            (row, record, values), warp = rows[at], ways[at].warp
            (height, width), (down, across) = warp.output_size, values.shape[:2]
            if not down * across or abs(down * width - across * height) > _STRIDE_TOLERANCE * max(height, width):
                raise ValueError(
                    f"Predictions of {list(values.shape)} do not span images of {height} x {width}. Give rows, then "
                    "columns, then any channels."
                )
            return record, use(row, record, self._back(warp, values))

        return list(parallel_map(one, range(len(rows)), remote=builder.source.remote))

    def _truth(self, record: int) -> Example:
        builder = self._loader.builder
        with counters.collecting():  # The repairs were counted when the batch was built.
            return with_original_annotations(builder.run(record, *builder.plan.place_of(record), self._unmoved))


def count_pairs(first: np.ndarray, second: np.ndarray) -> list[tuple[int, int, int]]:
    """Each pair of 32-bit values that occurs in one place of the two arrays, with its count."""
    first, second = first.ravel(), second.ravel()
    if not len(first):
        return []
    starts = np.flatnonzero(np.append(True, (first[1:] != first[:-1]) | (second[1:] != second[:-1])))
    keys = (first[starts].astype(np.int64) << 32) + (second[starts].astype(np.int64) + 2**31)
    pairs, places = np.unique(keys, return_inverse=True)
    counts = np.bincount(places, np.diff(starts, append=len(first))).astype(np.int64)
    return list(zip((pairs >> 32).tolist(), ((pairs & 0xFFFFFFFF) - 2**31).tolist(), counts.tolist(), strict=True))
