"""CenterNet's heat maps: a Gaussian at each object's centre, drawn on the host or rebuilt on the devices."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.ops.deferred import Deferred, Expander, Padded

_NO_PEAK = (0, 0, -1, 0)


def gaussian_radii(sides: np.ndarray, min_overlap: float) -> np.ndarray:
    """Whole radii for boxes of [N, 2] `sides`, by the formula that CornerNet and CenterNet were trained with."""
    total, area, rest = sides.sum(axis=1), sides.prod(axis=1), 1 - min_overlap
    shifted = (total + np.sqrt(total**2 - 4 * area * rest / (1 + min_overlap))) / 2
    shrunk = total + np.sqrt(total**2 - 4 * area * rest)
    grown = np.sqrt((min_overlap * total) ** 2 + 4 * min_overlap * rest * area) - min_overlap * total
    return np.minimum.reduce([shifted, shrunk, grown]).astype(np.int32)


class Heatmaps(Deferred):
    """float32 [h, w, C]: for each class the greatest of its Gaussians. A peak is (row, column, radius, channel)."""

    def __init__(self, peaks: np.ndarray, shape: tuple[int, int, int]) -> None:
        self.peaks, self.shape, self.dtype = peaks, shape, np.dtype(np.float32)

    def write(self, out: np.ndarray) -> None:
        Padded(out[:0], len(out), 0).write(out)
        for row, column, radius, channel in self.peaks.tolist():
            top, left = max(row - radius, 0), max(column - radius, 0)
            window = out[top : row + radius + 1, left : column + radius + 1, channel]
            bell = _bell(np.arange(-radius, radius + 1), np.asarray(radius))
            values = bell[top - row + radius :, None] * bell[left - column + radius :]
            np.maximum(window, values[: window.shape[0], : window.shape[1]].astype(out.dtype), out=window)

    def compact(self, key: str, capacity: int) -> dict[str, Any]:
        if len(self.peaks) > capacity:
            raise ConfigError(
                f"The example has {len(self.peaks)} boxes, but compact batches were sized from the dataset for "
                f"{capacity}. A step that adds this many boxes needs compact=False."
            )
        return {f"{key}_peaks": Padded(self.peaks, capacity, _NO_PEAK)}

    def expander(self, key: str) -> Expander:
        return _ExpandHeatmaps(f"{key}_peaks", self.shape, self.dtype)


@dataclasses.dataclass(frozen=True)
class _ExpandHeatmaps:
    part: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, parts: Mapping[str, Any]) -> Any:
        peaks, (height, width, channels) = parts[self.part], self.shape
        if isinstance(peaks, np.ndarray):
            return np.stack(
                [Heatmaps(own[own[:, 2] >= 0], (height, width, channels)).astype(self.dtype) for own in peaks]
            )
        import jax
        import jax.numpy as jnp

        def of_image(own: Any) -> Any:
            """One whole plane for each peak, so that nothing is scattered location by location."""
            down, across = (
                _bell(jnp.arange(side) - own[:, c, None], own[:, 2:3]) for c, side in enumerate((height, width))
            )
            planes = down[:, :, None] * across[:, None]
            return jax.ops.segment_max(planes, own[:, 3], channels).clip(0).transpose(1, 2, 0)

        return jax.vmap(of_image)(peaks).astype(self.dtype)


def _bell(distances: Any, radius: Any) -> Any:
    """Its deviation is a sixth of its diameter, and it is 0 beyond the radius."""
    xp, spread = distances.__array_namespace__(), (2 * radius + 1).astype(np.float32)
    return xp.where(abs(distances) <= radius, xp.exp(-18 * (distances.astype(np.float32) / spread) ** 2), 0)
