"""Deferred maps: one value or one vector for each pixel, which follow the image's geometry and keep their dtype."""

from typing import Any, Self

import numpy as np

from jaxinput.ops.jit import kernel
from jaxinput.ops.picture import Picture, Region, fill_outside
from jaxinput.ops.sampling import Axis


class DeferredMap(Picture):
    """[H, W] or [H, W, C] values, with `fill` where the picture does not reach."""

    def __init__(self, values: np.ndarray, fill: Any, *, nearest: bool) -> None:
        """Unless `nearest`, the values are resampled as the image is."""
        self.values, self.fill, self.nearest = values, fill, nearest
        self.size, self.dtype = values.shape[:2], values.dtype
        self.rows, self.columns = Axis.of(range(self.size[0])), Axis.of(range(self.size[1]))

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (*self.size, *self.values.shape[2:])

    def write(self, out: np.ndarray) -> None:
        inside = self.inside
        if self.extent != self.size:
            fill_outside(out, inside, self.fill)
        if self.nearest or (self.projection is None and self.rows.method is None):
            self._write_nearest(out)
            return
        values = np.require(self.values.reshape(*self.values.shape[:2], -1), np.float32, ["C", "W"])
        if self.projection is None:
            blended = _resampled(values, self.rows.taps(), self.columns.taps())
        else:
            blended = self.projection.shown(self.rows, self.columns).sample(values, self.extent, self.fill)
        if out.dtype.kind in "iu":
            blended = np.rint(blended.astype(np.float64)).clip(np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
        out[inside] = blended.reshape(out[inside].shape)

    def rearranged(self, region: Region, sources: np.ndarray) -> Self:
        values = np.asarray(self)
        values[region] = gathered(values[region], sources, self.fill)
        return type(self)(values, self.fill, nearest=self.nearest)

    def _write_nearest(self, out: np.ndarray) -> None:
        values = np.ascontiguousarray(self.values, out.dtype)
        if self.projection is not None:
            sources = self.projection.shown(self.rows, self.columns).sources(values.shape, self.extent)
            out[self.inside] = gathered(values, sources, self.fill)
            return
        # As unsigned integers, a few kernels serve every dtype.
        bits = f"u{min(out.itemsize, 8)}"
        stored, canvas = values.reshape(len(values), -1).view(bits), out.reshape(len(out), -1).view(bits)
        stored.flags.writeable = False  # Numba would compile writable input separately.
        depth = stored.shape[1] // values.shape[1]
        columns = self.columns.nearest(as_image=True)
        columns = (columns if depth == 1 else (columns[:, None] * depth + np.arange(depth)).ravel()).astype(np.uint32)
        _take(stored, self.rows.nearest(as_image=True), columns, canvas, self.origin[0], self.origin[1] * depth)

    def _flattened(self) -> Self:
        return type(self)(np.asarray(self), self.fill, nearest=self.nearest)


def gathered(values: np.ndarray, sources: np.ndarray, fill: Any) -> np.ndarray:
    """The pixels of [H, W, ...] `values` at the flat indices `sources`, and `fill` where those are -1."""
    pixels = values.reshape(-1, *values.shape[2:])
    return np.concatenate([pixels, np.full((1, *pixels.shape[1:]), fill, values.dtype)]).take(sources, axis=0)


@kernel
def _take(stored: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray, top: int, left: int) -> None:
    count = len(columns)
    if top + len(rows) > len(out) or left + count > out.shape[1]:
        raise ValueError("The map is larger than its canvas.")
    for y in range(len(rows)):
        line = out[top + y, left : left + count]
        if y and rows[y] == rows[y - 1]:
            above = out[top + y - 1, left : left + count]
            for x in range(count):
                line[x] = above[x]
        else:
            source = stored[rows[y]]
            for x in range(count):
                line[x] = source[columns[x]]


@kernel
def _resampled(
    values: np.ndarray, rows: tuple[np.ndarray, np.ndarray], columns: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """A tap without weight is left out, so that a NaN spreads no further than it must."""
    channels = values.shape[2]
    stored = values.reshape(len(values), -1)
    out = np.zeros((len(rows[0]), len(columns[0]), channels), np.float32)
    line = np.empty(stored.shape[1], np.float32)
    for y in range(len(out)):
        line[:] = 0
        for k in range(rows[0].shape[1]):
            weight = rows[1][y, k]
            if weight != 0:
                source = stored[rows[0][y, k]]
                for x in range(len(line)):
                    line[x] += weight * source[x]
        for x in range(out.shape[1]):
            for k in range(columns[0].shape[1]):
                weight = columns[1][x, k]
                if weight != 0:
                    for c in range(channels):
                        out[y, x, c] += weight * line[columns[0][x, k] * channels + c]
    return out
