"""Mean intersection over union."""

import collections
import statistics
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.evaluation.pixels import PixelPass, count_pairs
from jaxinput.fields import LabelMap
from jaxinput.ops.unwarping import best_back, nearest_back
from jaxinput.ops.warp import Warp
from jaxinput.transforms.access import kind_of
from jaxinput.transforms.base import Batch
from jaxinput.transforms.label_maps import LabelMapTargets

Counts = collections.Counter[int]


class SegmentationEvaluator(PixelPass):
    """Scores the label maps of one pass over `loader`, at the original sizes. Every host must make the same calls.

    Ignored pixels do not count. One without a prediction, as outside an evaluation crop, is wrong.
    """

    _targets = LabelMapTargets, "semantic"

    def add(self, batch: Batch, predictions: Any) -> None:
        """Takes [B, h, w] classes or [B, h, w, classes] logits, which span the batch's images at any resolution.

        Logits are resized bilinearly before the best class is taken, which gives finer outlines.
        """
        channels = np.shape(predictions)[3:]
        self._add(batch, lambda: self._each(batch, predictions, lambda _, at, found: self._counts(at, found, channels)))

    def scores(self) -> dict[str, float]:
        """`mIoU`, `pixel_accuracy` and `mean_class_accuracy`, from the counts of all the images added."""
        right, true, predicted = self._totals()
        return {
            "mIoU": statistics.fmean(_ious(right, true, predicted).values()),
            "pixel_accuracy": right.total() / true.total(),
            "mean_class_accuracy": statistics.fmean(right[label] / true[label] for label in true),
        }

    def class_scores(self) -> dict[int, float]:
        """The IoU of each class that is in the ground truth or in the predictions, by its number in the batch."""
        return _ious(*self._totals())

    def _check_form(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if not ((len(shape) == 3 and dtype.kind in "biu") or (len(shape) == 4 and shape[3] > 1)):
            raise ValueError(
                f"Predictions must be integers [B, h, w] or logits [B, h, w, classes], not {dtype} {list(shape)}. For "
                "a single logit, give `logits[..., 0] > 0`."
            )

    def _back(self, warp: Warp, values: np.ndarray) -> np.ndarray:
        return best_back(warp, values) if values.ndim == 3 else nearest_back(warp, values.astype(np.int32), -1)

    def _counts(self, record: int, predicted: np.ndarray, channels: tuple[int, ...]) -> list[list[int]]:
        """Each true and predicted class that meet, and their pixels. -1 stands for no prediction."""
        example = self._truth(record)
        ignored = kind.fill if isinstance(kind := kind_of(example, "label_map"), LabelMap) else None
        pairs = count_pairs(np.asarray(example["label_map"]), predicted)
        counts = [[true, -1 if found == ignored else found, count] for true, found, count in pairs if true != ignored]
        if channels and (top := max((true for true, _, _ in counts), default=0)) >= channels[0]:
            where = self._loader.source.locate(record)
            raise DataError(f"The label map holds the class {top}, but the logits have {channels[0]} classes.", where)
        return counts

    def _totals(self) -> tuple[Counts, Counts, Counts]:
        right, true, predicted = Counts(), Counts(), Counts()
        for label, found, count in (each for counts in self._summaries() for each in counts):
            true[label] += count
            right[label] += count * (found == label)
            if found >= 0:
                predicted[found] += count
        if not true:
            raise DataError("Every pixel is ignored, so there is no score. Look at ignored_labels.")
        return right, true, predicted


def _ious(right: Counts, true: Counts, predicted: Counts) -> dict[int, float]:
    return {label: right[label] / (true[label] + predicted[label] - right[label]) for label in sorted(true | predicted)}
