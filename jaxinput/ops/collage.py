"""Images side by side on a plain canvas. Seen through a scale and a shift, each is drawn straight from its source."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxinput.ops import hsv
from jaxinput.ops.compositing import Tile
from jaxinput.ops.deferred import Deferred
from jaxinput.ops.image import PLAIN, DeferredImage
from jaxinput.ops.jit import small_kernel
from jaxinput.ops.picture import Size, fill_outside
from jaxinput.ops.projection import Bounds
from jaxinput.ops.render_tiles import FIRST, LAST, MOST_TILES, ORIGIN, START, STEP, STOP, render_tiles

_NOTHING = (slice(0, 0), slice(0, 0))
_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


def within(tile: Tile, canvas: Size) -> tuple[Size, Size, Size]:
    """The part of a tile that does not overhang the canvas: its corner there, its corner in the tile, and its size."""
    (height, width), top, left = tile.image.size, max(tile.top, 0), max(tile.left, 0)
    window = min(tile.top + height, canvas[0]) - top, min(tile.left + width, canvas[1]) - left
    return (top, left), (top - tile.top, left - tile.left), window


class Collage(Deferred):
    """Tiles of one dtype that may overhang the canvas but do not overlap, with the colour `fill` between them.

    Attributes:
        shared: Whether other collages show the rest of these pictures, which are then cheaper to decode whole.
        plain: Whether `render_tiles` can draw them: they are few, and show uint8 pixels unscaled or scaled bilinearly.
    """

    def __init__(self, tiles: Sequence[Tile], size: Size, fill: tuple[float, ...], *, shared: bool) -> None:
        self.tiles, self.shape, self.dtype, self.fill = tiles, (*size, 3), tiles[0].image.dtype, fill
        self.shared = shared
        self.plain = len(tiles) <= MOST_TILES and all(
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
        for tile in self.tiles:
            corner, hidden, window = within(tile, out.shape[:2])
            tile.image.cropped(*hidden, *window).draw(out, *corner)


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
        stored, axes = [], []
        for image, tile_top, tile_left in self.pixels.tiles:
            pixels, reduction = image._stored()
            stored.append(np.asarray(pixels) if self.pixels.shared else pixels)
            for axis, corner in (image.rows, tile_top), (image.columns, tile_left):
                axes += (corner, len(axis.shown), *axis.positions(), axis.source[0], axis.source[-1], reduction)
        view = self.rows.positions(), self.columns.positions()
        matrix, bounds, _, fill = self.projection
        lines, seen = _lines(np.array(axes, np.float64).reshape(-1, 2, 7), matrix, bounds, view, self.size)
        pictures = [
            pixels if isinstance(pixels := stored[number], np.ndarray) else pixels.region(*box)
            for number, *box in seen.tolist()
        ]
        render_tiles(pictures, lines, fill, self._change or hsv.Change(), self.tone, out, (top, left, *self.size))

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


@small_kernel
def _lines(
    axes: np.ndarray, matrix: np.ndarray, bounds: Bounds, view: tuple[tuple[float, float], ...], size: Size
) -> tuple[np.ndarray, np.ndarray]:
    """The tiles in view: their `lines` for `render_tiles`, and each one's number and the box of it that is read.

    Args:
        axes: For each tile and axis: its corner and side on the collage, its `Axis.positions`, the two ends of its
            source, and how many times smaller it is stored.
        view: The positions of the `size` samples that are shown, which `matrix` takes to the collage.
    """
    lines, seen, count = np.empty((len(axes), 2, 6)), np.empty((len(axes), 5), np.int64), 0
    for number in range(len(axes)):
        for axis in range(2):
            tile, line = axes[number, axis], lines[count, axis]
            corner, side, ratio, origin, reduction = tile[0], tile[1], tile[2], tile[3], tile[6]
            step = matrix[axis, axis] * view[axis][0] / matrix[2, 2]
            start = (matrix[axis, axis] * view[axis][1] + matrix[axis, 2]) / matrix[2, 2]
            low = (max(corner - 0.5, bounds[axis]) - start) / step
            high = (min(corner + side - 0.5, bounds[axis + 2]) - start) / step
            low, high = (np.ceil(low), np.ceil(high)) if step > 0 else (np.floor(high) + 1, np.floor(low) + 1)
            line[START], line[STOP] = max(low, 0.0), min(high, float(size[axis]))
            if not line[START] < line[STOP]:
                break
            line[STEP] = step * ratio / reduction
            line[ORIGIN] = near = ((start + step * line[START] - corner) * ratio + origin + 0.5) / reduction - 0.5
            far = near + line[STEP] * (line[STOP] - line[START] - 1)
            first, last = np.floor(min(tile[4], tile[5]) / reduction), np.floor(max(tile[4], tile[5]) / reduction)
            line[FIRST] = min(max(np.floor(min(near, far)), first), last)
            line[LAST] = max(min(np.floor(max(near, far)) + 1, last), first)
            seen[count, 0], seen[count, 1 + axis], seen[count, 3 + axis] = number, line[FIRST], line[LAST] + 1
        else:
            count += 1
    return lines[:count], seen[:count]
