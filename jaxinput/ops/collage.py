"""Images side by side on a plain canvas. Seen through a scale and a shift, each is drawn straight from its source."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxinput.ops import hsv
from jaxinput.ops.compositing import Tile, Tiles
from jaxinput.ops.image import PLAIN, DeferredImage
from jaxinput.ops.picture import Size, fill_outside
from jaxinput.ops.sampling import Axis

_NOTHING = (slice(0, 0), slice(0, 0))
_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


class Collage(Tiles):
    """Tiles that do not overlap, with the colour `fill` between them.

    Attributes:
        plain: Whether every tile shows uint8 pixels as they are, or scaled bilinearly.
    """

    def __init__(self, tiles: Sequence[Tile], size: Size, fill: tuple[float, ...]) -> None:
        super().__init__(tiles, size)
        self.fill = fill
        self.plain = all(
            type(image) is DeferredImage
            and image.stored_as_bytes
            and not image.projection
            and image.rows.is_bilinear
            and image.columns.is_bilinear
            for image, _, _ in tiles
        )

    def write(self, out: np.ndarray) -> None:
        colour = np.array(self.fill)
        fill_outside(out, _NOTHING, np.rint(colour).clip(0, 255) if out.dtype == _UINT8 else colour)
        super().write(out)


class CollageImage(DeferredImage):
    """An image whose stored pixels are a `Collage`, which is written out only if it is turned or filtered.

    Otherwise its pixels are rounded to whole levels, and can take a change of colour in the same pass.
    """

    _change: hsv.Change | None = None

    def with_hsv(self, change: hsv.Change) -> Self | None:
        """The image in other colours, its padding aside, if that takes no pass of its own."""
        return self._changed(_change=change) if self._change is None and self._only_scaled else None

    def resized(self, *args: Any, **kwargs: Any) -> Any:
        return DeferredImage.resized(self._flattened() if self._change else self, *args, **kwargs)

    def draw(self, out: np.ndarray, top: int, left: int) -> None:
        if not self._only_scaled:
            return super().draw(out, top, left)
        if self.extent == self.size and (out.dtype == _FLOAT32 or (out.dtype == _UINT8 and not self.normalized)):
            return self._draw_tiles(out, top, left)
        levels = np.asarray(self.unpadded()._changed(tone=PLAIN, dtype=_UINT8))
        self.showing(levels)._changed(size=self.size, origin=self.origin).draw(out, top, left)

    def _draw_tiles(self, out: np.ndarray, top: int, left: int) -> None:
        assert self.projection is not None and isinstance(self.pixels, Collage)
        matrix, bounds, _, fill = self.projection.shown(self.rows, self.columns)
        (down, _, y), (_, across, x), _ = (matrix / matrix[2, 2]).tolist()
        tiles = []
        for image, tile_top, tile_left in self.pixels.tiles:
            rows = _showing(down, y, self.size[0], tile_top, image.size[0], bounds[0::2])
            columns = _showing(across, x, self.size[1], tile_left, image.size[1], bounds[1::2])
            if rows and columns:
                stored: tuple[Any, int] = image._stored()
                pixels, reduction = stored
                vertical = _line(image.rows, down, y + down * rows.start - tile_top, len(rows), reduction)
                horizontal = _line(
                    image.columns, across, x + across * columns.start - tile_left, len(columns), reduction
                )
                if not isinstance(pixels, np.ndarray):
                    pixels = pixels.region(vertical[2], horizontal[2], vertical[3] + 1, horizontal[3] + 1)
                tiles.append(
                    (pixels, vertical, horizontal, (top + rows.start, left + columns.start, len(rows), len(columns)))
                )
        hsv.draw_scaled(tiles, fill, self._change or hsv.Change(), self.tone, out, (top, left, *self.size))

    @property
    def _only_scaled(self) -> bool:
        collage, projection = self.pixels, self.projection
        if not isinstance(collage, Collage) or projection is None:
            return False
        (_, a, _), (b, _, _), (c, d, _) = projection.matrix.tolist()
        upright = not (a or b or c or d)
        return upright and collage.plain and projection.method == "bilinear" and projection.fill == collage.fill

    def _stored(self) -> tuple[np.ndarray, int]:
        return np.asarray(self.pixels), 1


def _showing(step: float, start: float, count: int, corner: int, side: int, bounds: Sequence[float]) -> range:
    """Which of `count` samples, at `step * n + start` of the collage, fall on a tile and within the `bounds`."""
    low, high = max(corner - 0.5, bounds[0]), min(corner + side - 0.5, bounds[1])
    first, stop = (low - start) / step, (high - start) / step
    first, stop = (math.ceil(first), math.ceil(stop)) if step > 0 else (math.floor(stop) + 1, math.floor(first) + 1)
    return range(max(first, 0), min(stop, count))


def _line(axis: Axis, step: float, start: float, count: int, reduction: int) -> hsv.Line:
    """Where `count` samples at `step * n + start` of what `axis` shows are stored, and which ones they read."""
    ratio, origin = axis.positions()
    step, start = step * ratio / reduction, (start * ratio + origin + 0.5) / reduction - 0.5
    first, last = sorted((axis.source[0] // reduction, axis.source[-1] // reduction))
    low, high = sorted((math.floor(start), math.floor(start + step * (count - 1))))
    return step, start, min(max(low, first), last), max(min(high + 1, last), first)
