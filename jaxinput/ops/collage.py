"""Images side by side on a plain canvas. Seen through a scale and a shift, each is drawn straight from its source."""

from collections.abc import Sequence

import numpy as np

from jaxinput.ops.compositing import Tile, Tiles
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.picture import Size, fill_outside
from jaxinput.ops.render import Taps, render
from jaxinput.ops.sampling import Axis

_NOTHING = (slice(0, 0), slice(0, 0))


class Collage(Tiles):
    """Tiles that do not overlap, with the colour `fill` between them."""

    def __init__(self, tiles: Sequence[Tile], size: Size, fill: tuple[float, ...]) -> None:
        super().__init__(tiles, size)
        self.fill = fill

    def write(self, out: np.ndarray) -> None:
        _paint(out, np.array(self.fill))
        super().write(out)


class CollageImage(DeferredImage):
    """An image whose stored pixels are a `Collage`, which is written out only if it is turned or filtered."""

    def draw(self, out: np.ndarray, top: int, left: int) -> None:
        if not self._only_scaled:
            return super().draw(out, top, left)
        assert self.projection is not None and isinstance(self.pixels, Collage)
        matrix, bounds, _, fill = self.projection.shown(self.rows, self.columns)
        _paint(out[top : top + self.size[0], left : left + self.size[1]], np.array(fill) * self.tone[0] + self.tone[1])
        # Where each row and each column of the output lies on the collage.
        places = [(matrix[axis, axis] * np.arange(self.size[axis]) + matrix[axis, 2]) / matrix[2, 2] for axis in (0, 1)]
        for image, *corner in self.pixels.tiles:
            rows, columns = (
                np.flatnonzero((at >= max(start - 0.5, low)) & (at < min(start + side - 0.5, high)))
                for at, start, side, low, high in zip(places, corner, image.size, bounds[:2], bounds[2:], strict=True)
            )
            if len(rows) and len(columns):
                pixels, reduction = image._stored()
                down = _taps(image.rows, places[0][rows] - corner[0], reduction)
                across = _taps(image.columns, places[1][columns] - corner[1], reduction)
                region = top + int(rows[0]), left + int(columns[0]), len(rows), len(columns)
                render(pixels, down, across, self.tone, out, region, stream=out.dtype != np.uint8)

    @property
    def _only_scaled(self) -> bool:
        collage, projection = self.pixels, self.projection
        if not isinstance(collage, Collage) or projection is None or self.extent != self.size:
            return False
        upright = not projection.matrix[[0, 1, 2, 2], [1, 0, 0, 1]].any()
        plain = all(
            type(image) is DeferredImage
            and not image.projection
            and image.rows.is_bilinear
            and image.columns.is_bilinear
            for image, _, _ in collage.tiles
        )
        return upright and plain and projection.method == "bilinear" and projection.fill == collage.fill

    def _stored(self) -> tuple[np.ndarray, int]:
        return np.asarray(self.pixels), 1


def _paint(canvas: np.ndarray, colour: np.ndarray) -> None:
    fill_outside(canvas, _NOTHING, np.rint(colour).clip(0, 255) if canvas.dtype == np.uint8 else colour)


def _taps(axis: Axis, places: np.ndarray, reduction: int) -> Taps:
    """Bilinear taps at `places`, which count the samples that `axis` shows."""
    step, start = axis.positions()
    first, last = sorted((axis.source[0] // reduction, axis.source[-1] // reduction))
    stored = ((step * places + start + 0.5) / reduction - 0.5).clip(first, last)
    index, weight = np.empty((len(places), 2), np.uint32), np.empty((len(places), 2), np.float32)
    index[:, 0] = stored
    index[:, 1] = np.minimum(index[:, 0] + 1, last)
    weight[:, 1] = stored - index[:, 0]
    weight[:, 0] = 1 - weight[:, 1]
    return index, weight
