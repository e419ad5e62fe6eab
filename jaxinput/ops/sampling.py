"""Where each output pixel comes from: flips, crops, one resize and padding, as a few numbers per axis."""

from typing import Any, Literal, NamedTuple

import numpy as np

from jaxinput.ops.jit import small_kernel

#: How a resize from n to m samples places output d.
#: "half_pixel" or "bilinear": at (d + 0.5) * n / m - 0.5, bilinear, as TensorFlow 2 and OpenCV do.
#: "legacy": at d * n / m, bilinear, as TensorFlow 1 does.
#: "corners": evenly from the first to the last position of a window, bilinear, as `crop_and_resize` does.
#: "antialias": as "half_pixel", with the triangle widened when shrinking, as Pillow's bilinear filter does.
#: "bicubic": likewise with a cubic (a = -0.5), as Pillow's bicubic filter does.
#: "nearest": the sample that the position of "half_pixel" falls in.
Method = Literal["half_pixel", "bilinear", "legacy", "corners", "antialias", "bicubic", "nearest"]

_HALF_PIXEL, _LEGACY, _CORNERS, _ANTIALIAS, _BICUBIC = range(5)
_CODES = {
    None: _LEGACY,
    "half_pixel": _HALF_PIXEL,
    "bilinear": _HALF_PIXEL,
    "legacy": _LEGACY,
    "corners": _CORNERS,
    "antialias": _ANTIALIAS,
    "bicubic": _BICUBIC,
    "nearest": _HALF_PIXEL,
}


class Axis(NamedTuple):
    """One axis of a picture: the stored samples `source` are resized to `size`, and `shown` of those are kept."""

    source: range
    size: int
    shown: range
    method: Method | None = None
    window: tuple[float, float] = (0.0, 1.0)  # For "corners": fractions of the source.

    @staticmethod
    def of(source: range) -> "Axis":
        return Axis(source, len(source), range(len(source)))

    def sliced(self, part: slice) -> "Axis":
        if self.method is None:
            return Axis.of(self.source[part])
        return Axis(self.source, self.size, self.shown[part], self.method, self.window)

    def zoomed(self, length: int) -> "Axis":
        """The same view in `length` samples."""
        shown, factor = self.shown, length / len(self.shown)
        size = max(round(self.size * factor), length)
        first = min(round(min(shown[0], shown[-1]) * factor), size - length)
        return self._replace(
            size=size, shown=range(first, first + length)[:: shown.step], method=self.method or "half_pixel"
        )

    @property
    def is_bilinear(self) -> bool:
        """Whether each sample blends just the two stored ones around its position."""
        if self.method == "antialias":
            return self.size >= len(self.source)
        return self.method not in ("bicubic", "nearest")

    def positions(self) -> tuple[float, float]:
        """(a, b): shown sample n lies at a * n + b, counted in stored samples."""
        count = len(self.source)
        if self.method == "corners":
            first, last = self.window
            ratio, start = (last - first) * (count - 1) / max(self.size - 1, 1), first * (count - 1)
        else:
            ratio = count / self.size
            start = 0.0 if self.method == "legacy" else (ratio - 1) / 2
        start += ratio * self.shown.start
        return self.source.step * ratio * self.shown.step, self.source.start + self.source.step * start

    def taps(self, reduction: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """For each shown sample, the stored samples that it blends and their weights: two [L, K] arrays.

        With `reduction`, the indices are those of a picture stored that many times smaller.
        """
        source, shown = self.source, self.shown
        if self.method == "nearest":
            index = (self.nearest() // reduction).astype(np.uint32)
            return np.stack([index, index], axis=1), np.tile(np.array([1, 0], np.float32), (len(index), 1))
        return _taps(
            (source.start, source.step, len(source)),
            (shown.start, shown.step, len(shown)),
            self.size,
            _CODES[self.method],
            self.window,
            reduction,
        )

    def nearest(self, *, as_image: bool = False) -> np.ndarray:
        """For each shown sample, the one stored sample that nearest-neighbour resizing takes.

        "legacy" rounds down, half a sample away from its own image. `as_image` takes the sample that weighs most there.
        """
        source, shown = self.source, self.shown
        spans = (source.start, source.step, len(source)), (shown.start, shown.step, len(shown))
        return _nearest(*spans, self.size, _CODES[self.method], self.window, as_image)


@small_kernel
def _nearest(
    source: tuple[int, int, int],
    shown: tuple[int, int, int],
    size: int,
    method: int,
    window: tuple[float, float],
    as_image: bool,
) -> np.ndarray:
    f32, (start, step, count) = np.float32, source
    stride, shift = f32((window[1] - window[0]) / max(size - 1, 1)), f32(0.0 if method == _LEGACY else 0.5)
    index = np.empty(shown[2], np.int64)
    for n in range(shown[2]):
        d = f32(shown[0] + n * shown[1])
        if method == _CORNERS:
            position = (f32(window[0]) + d * stride) * f32(count - 1) + f32(0.5)
        else:
            position = (d + shift) * (f32(count) / f32(size)) + f32(0.5 if as_image and method == _LEGACY else 0)
        index[n] = start + step * min(max(int(position), 0), count - 1)
    return index


@small_kernel
def _taps(
    source: tuple[int, int, int],
    shown: tuple[int, int, int],
    size: int,
    method: int,
    window: tuple[float, float],
    reduction: int,
) -> tuple[np.ndarray, np.ndarray]:
    start, step, count = source
    half = np.float32(0.5)
    ratio, origin = np.float32(count) / np.float32(size), np.float32(0)
    if method == _CORNERS:
        span = np.float32(count - 1)
        origin = np.float32(window[0]) * span
        ratio = (np.float32(window[1]) - np.float32(window[0])) * span / np.float32(max(size - 1, 1))
    # In a reduced picture the source range begins `phase` full-size samples into its first sample.
    phase = start % reduction if step > 0 else reduction - 1 - start % reduction
    stored, last = start // reduction, (phase + count - 1) // reduction
    spread = max(count / size / reduction, 1.0) if method >= _ANTIALIAS else 1.0
    radius = 2 * spread if method == _BICUBIC else spread
    width = int(np.ceil(2 * radius))
    index = np.empty((shown[2], width), np.uint32)
    weight = np.empty((shown[2], width), np.float32)
    for n in range(shown[2]):
        d = np.float32(shown[0] + n * shown[1])
        p: Any = np.float64(origin + d * ratio if method in (_LEGACY, _CORNERS) else (d + half) * ratio - half)
        if reduction > 1:
            p = (p + phase + 0.5) / reduction - 0.5
        if not p >= -1.0:  # Also catches a window that is not finite.
            p = -1.0
        p = min(p, last + 1.0)
        first = int(np.floor(p - radius)) + 1
        if width == 2:
            index[n, 0] = stored + step * min(max(first, 0), last)
            index[n, 1] = stored + step * min(max(first + 1, 0), last)
            weight[n, 0], weight[n, 1] = 1 - (p - first), p - first
        else:
            for k in range(width):
                index[n, k], weight[n, k] = stored + step * min(max(first + k, 0), last), 0
            total = 0.0
            for k in range(max(-first, 0), min(width, last + 1 - first)):
                away = abs(first + k - p) / spread
                weight[n, k] = _cubic(away) if method == _BICUBIC else max(1 - away, 0.0)
                total += weight[n, k]
            for k in range(width):
                weight[n, k] /= total
    return index, weight


@small_kernel
def _cubic(away: float) -> float:
    if away < 1:
        return (1.5 * away - 2.5) * away * away + 1
    return ((2.5 - 0.5 * away) * away - 4) * away + 2 if away < 2 else 0.0
