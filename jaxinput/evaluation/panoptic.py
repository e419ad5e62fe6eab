"""Panoptic quality, by the rules of COCO's panoptic challenge."""

import collections
import math
import statistics
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.evaluation.passes import whole_numbers
from jaxinput.evaluation.pixels import PixelPass, count_pairs
from jaxinput.loading.loader import Loader
from jaxinput.loading.originals import on_host
from jaxinput.ops.unwarping import nearest_back
from jaxinput.ops.warp import Warp
from jaxinput.transforms.base import Batch
from jaxinput.transforms.class_map import MapClasses, MergeClasses
from jaxinput.transforms.label_maps import classes_of
from jaxinput.transforms.segments import SegmentTargets, crowds_of

_UNMATCHED = 0.0


class PanopticEvaluator(PixelPass):
    """Scores the segments of one pass over `loader`, at the original sizes. Every host must make the same calls."""

    _targets = SegmentTargets, "panoptic"

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._things = getattr(loader.source, "thing_classes", None)
        if self._things and any(isinstance(each, MapClasses | MergeClasses) for each in self._unmoved):
            raise ConfigError("The list changes classes, so things and stuff are unknown. Use source.map_classes.")

    def add(self, batch: Batch, segment_maps: Any, segment_classes: Any) -> None:
        """Takes predictions in the form of the batch's targets.

        Args:
            segment_maps: Integers [B, h, w], which span the batch's images at any resolution. 0 is void.
            segment_classes: [B, S]: the class of the pixels of value k is at k - 1. A class of 0 makes them void.
        """
        classes = whole_numbers(on_host(segment_classes), "segment_classes")
        if classes.ndim != 2 or classes.shape[:1] != np.shape(segment_maps)[:1]:
            raise ValueError(f"segment_classes must be [B, S], a row for each map, not {list(classes.shape)}.")

        def match(row: int, record: int, predicted: np.ndarray) -> list[list[Any]]:
            return self._match(record, predicted, classes[row])

        self._add(batch, lambda: self._each(batch, segment_maps, match))

    def scores(self) -> dict[str, float]:
        """`PQ`, `SQ` and `RQ`: means over the classes that have a true or a counted predicted segment.

        Where the dataset tells things from stuff, there are also `PQ_things`, `PQ_stuff` and so on.
        """
        qualities = self._qualities()
        if not qualities:
            raise DataError("No image has a segment, so there is no score.")
        groups: dict[str, Collection[int]] = {"": qualities.keys()}
        if self._things is not None:
            groups |= {"_things": qualities.keys() & self._things, "_stuff": qualities.keys() - self._things}
        return {
            name + suffix: statistics.fmean(qualities[number][at] for number in group)
            for suffix, group in groups.items()
            for at, name in enumerate(("PQ", "SQ", "RQ"))
            if group
        }

    def class_scores(self) -> dict[int, float]:
        """The PQ of each of those classes."""
        return {number: quality for number, (quality, _, _) in self._qualities().items()}

    def _check_form(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if len(shape) != 3 or dtype.kind not in "iu":
            raise ValueError(f"segment_maps must be integers [B, h, w], not {dtype} {list(shape)}.")

    def _back(self, warp: Warp, values: np.ndarray) -> np.ndarray:
        return nearest_back(warp, values.astype(np.int32), 0)

    def _match(self, record: int, predicted: np.ndarray, classes: np.ndarray) -> list[list[Any]]:
        if not 0 <= predicted.min() <= predicted.max() <= len(classes):
            raise ValueError(f"segment_maps must lie in 0..{len(classes)}, the length of segment_classes.")
        example = self._truth(record)
        segments, ids = np.asarray(example["segment_map"]), np.asarray(example["segment_ids"], np.int64)
        true = dict(zip(ids.tolist(), classes_of(example, len(ids), "segments").tolist(), strict=True))
        found = {number: each for number, each in enumerate(classes.tolist(), 1) if each > 0}
        return matched(count_pairs(segments, predicted), true, set(ids[crowds_of(example, len(ids))].tolist()), found)

    def _qualities(self) -> dict[int, tuple[float, float, float]]:
        ious = collections.defaultdict(list)
        for number, iou in (each for matches in self._summaries() for each in matches):
            ious[number].append(iou)
        qualities = {}
        for number, values in sorted(ious.items()):
            total, unmatched = math.fsum(values), values.count(_UNMATCHED)
            pairs = len(values) - unmatched
            qualities[number] = total / (pairs + unmatched / 2), total / max(pairs, 1), pairs / (pairs + unmatched / 2)
        return qualities


def matched(
    pairs: list[tuple[int, int, int]], true: Mapping[int, int], crowds: Collection[int], found: Mapping[int, int]
) -> list[list[Any]]:
    """[class, IoU] for each pair that matches, and [class, 0] for each false or missed segment.

    `true` and `found` give the class of each segment; other values in `pairs` are void. A pair of one class matches
    above an IoU of 0.5, which leaves out the void pixels. Crowds are never missed, and a prediction that lies mostly on
    void or on a crowd of its class is not false.
    """
    true_areas, areas, on_void, excused = (collections.Counter[int]() for _ in range(4))
    for own, other, count in pairs:
        true_areas[own] += count
        areas[other] += count
        on_void[other] += count * (own not in true)
        excused[other] += count * (own not in true or (own in crowds and true[own] == found.get(other)))
    missed = {own for own in true if true_areas[own] and own not in crowds}
    false = {other for other in found if areas[other] and 2 * excused[other] <= areas[other]}
    results: list[list[Any]] = []
    for own, other, count in pairs:
        union = true_areas[own] + areas[other] - count - on_void[other]
        if own in missed and true[own] == found.get(other) and 2 * count > union:
            results.append([true[own], count / union])
            missed.remove(own)
            false.discard(other)
    return results + [[number, _UNMATCHED] for number in [*map(true.get, missed), *map(found.get, false)]]
