"""The usual errors of depth estimation."""

import math
import statistics
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.evaluation.pixels import PixelPass
from jaxinput.ops.unwarping import blended_back
from jaxinput.ops.warp import Warp
from jaxinput.transforms.base import Batch
from jaxinput.transforms.label_maps import DepthTargets

_LEAST_DEPTH = 1e-3


class DepthEvaluator(PixelPass):
    """Scores the depths of one pass over `loader`, at the original sizes. Every host must make the same calls.

    Pixels without a reading do not count. A prediction that is missing, not finite or below 0.001 counts as 0.001.
    """

    _targets = DepthTargets, "depth"

    def add(self, batch: Batch, depths: Any) -> None:
        """Takes [B, h, w] depths in the unit of the batch's, which span its images at any resolution."""
        self._add(batch, lambda: self._each(batch, depths, lambda _, *each: self._errors(*each)))

    def scores(self) -> dict[str, float]:
        """Means over the images that have a reading: `abs_rel`, `rmse`, `rmse_log`, and `delta1` to `delta3`.

        `delta<n>` is the share of pixels that are off by a factor of less than 1.25 ** n.
        """
        if not (images := [each for each in self._summaries() if each]):
            raise DataError("No depth map has a reading, so there is no score. Look at depth_unit and max_depth.")
        return {name: statistics.fmean(each[name] for each in images) for name in images[0]}

    def _check_form(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if len(shape) != 3:
            raise ValueError(f"depths must be [B, h, w], not {list(shape)}.")

    def _back(self, warp: Warp, values: np.ndarray) -> np.ndarray:
        return blended_back(warp, values)

    def _errors(self, record: int, predicted: np.ndarray) -> dict[str, float]:
        stored = np.asarray(self._truth(record)["depth"], np.float64).reshape(predicted.shape)
        true, found = stored[stored > 0], predicted[stored > 0].astype(np.float64)
        if not len(true):
            return {}
        found = np.where(np.isfinite(found) & (found > _LEAST_DEPTH), found, _LEAST_DEPTH)
        factors = np.maximum(found / true, true / found)
        return {
            "abs_rel": float(np.mean(np.abs(found - true) / true)),
            "rmse": math.sqrt(np.mean((found - true) ** 2)),
            "rmse_log": math.sqrt(np.mean(np.log(factors) ** 2)),
            **{f"delta{n}": float(np.mean(factors < 1.25**n)) for n in (1, 2, 3)},
        }
