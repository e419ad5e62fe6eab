"""Pictures made of other pictures: tiles that are rendered straight into the batch row, and their masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput.ops.deferred import Deferred
from jaxinput.ops.image import PLAIN, DeferredImage
from jaxinput.ops.maps import DeferredMap
from jaxinput.ops.mask_windows import Window
from jaxinput.ops.masks import DeferredMasks

_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


class Tile(NamedTuple):
    """An untoned image, and where its top left corner goes."""

    image: DeferredImage
    top: int
    left: int


class Tiles(Deferred):
    """Tiles that cover a canvas without gap or overlap. It stands for the stored pixels of a `TiledImage`."""

    def __init__(self, tiles: Sequence[Tile], size: tuple[int, int]) -> None:
        self.tiles, self.shape = tiles, (*size, 3)
        self.dtype = np.result_type(*(tile.image.dtype for tile in tiles))

    def write(self, out: np.ndarray) -> None:
        for image, top, left in self.tiles:
            image.draw(out, top, left)


class TiledImage(DeferredImage):
    """An image of `Tiles`. Through flips, crops, tones and padding, each tile is still drawn on its own."""

    def draw(self, out: np.ndarray, top: int, left: int) -> None:
        resampled = self.rows.method is not None or self.projection is not None
        if not isinstance(self.pixels, Tiles) or resampled or self.origin != (0, 0):
            return super().draw(out, top, left)
        rows, columns, extent = self.rows.source, self.columns.source, self.extent
        for image, tile_top, tile_left in self.pixels.tiles:
            y, shown_rows = _seen(rows, tile_top, image.size[0])
            x, shown_columns = _seen(columns, tile_left, image.size[1])
            part = image._changed(rows=image.rows.sliced(shown_rows), columns=image.columns.sliced(shown_columns))
            height, width = part.extent
            if height and width:
                # The tiles along the bottom and the right also write the padding beyond them.
                height = self.size[0] - y if y + height == extent[0] else height
                width = self.size[1] - x if x + width == extent[1] else width
                part._changed(size=(height, width), tone=self.tone).draw(out, top + y, left + x)

    def _stored(self) -> tuple[np.ndarray, int]:
        return np.asarray(self.pixels), 1


class Patch(NamedTuple):
    """One instance's mask, as [h, w] flags or as deferred [1, h, w], and where it lies on the canvas."""

    mask: Any
    top: int
    left: int


class PatchedMasks(DeferredMasks):
    """Masks whose entries are each a `Patch`, and 0 outside it."""

    def stored(self, row: int, window: Window | None = None) -> np.ndarray:
        patch = self.masks[row]
        if not isinstance(patch, Patch):
            return super().stored(row, window)
        top, left, bottom, right = window or (0, 0, *self.stored_size)
        y, rows = _seen(range(top, bottom), patch.top, patch.mask.shape[-2])
        x, columns = _seen(range(left, right), patch.left, patch.mask.shape[-1])
        canvas = np.zeros((bottom - top, right - left), np.uint8)
        if rows.stop and columns.stop:
            deferred = isinstance(patch.mask, DeferredMasks)
            part = patch.mask.shown(0, rows, columns) if deferred else patch.mask[rows, columns]
            canvas[y : y + part.shape[0], x : x + part.shape[1]] = part
        return canvas


def tiled_map(tiles: Sequence[DeferredMap]) -> np.ndarray:
    """Maps on one canvas, which cover it without gap or overlap, as one."""
    canvas = np.empty(tiles[0].shape, tiles[0].dtype)
    for tile in tiles:
        canvas[tile.inside] = tile.unpadded()
    return canvas


def untoned(images: Sequence[DeferredImage]) -> tuple[list[DeferredImage], np.ndarray]:
    """The images without their padding, in one dtype, and a tone that is still to be applied to them all.

    They stay uint8 where they can, so that what is made of them still has a compact form.
    """
    tone = images[0].tone
    if not all(image.tone is tone or np.array_equal(image.tone, tone) for image in images):
        images, tone = [DeferredImage(np.asarray(each.unpadded().astype(_FLOAT32))) for each in images], PLAIN
    dtype = _UINT8 if all(image.stored_as_bytes for image in images) else _FLOAT32
    return [image._changed(size=image.extent, origin=(0, 0), tone=PLAIN, dtype=dtype) for image in images], tone


def retoned(
    pixels: np.ndarray | Tiles, tone: np.ndarray, parts: Sequence[DeferredImage], like: DeferredImage
) -> DeferredImage:
    """The inverse of `untoned`, for `pixels` made of the untoned `parts`. Padding and dtype are those of `like`."""
    image = TiledImage(pixels) if isinstance(pixels, Tiles) else DeferredImage(pixels)  # type: ignore[arg-type]
    if image.size == like.extent and not isinstance(pixels, Tiles):
        image = image._changed(size=like.size, origin=like.origin)
    dtype = pixels.dtype if like.dtype == _UINT8 else like.dtype
    return image._changed(tone=tone, dtype=dtype, from_bytes=all(part.from_bytes for part in parts))


def _seen(view: range, start: int, length: int) -> tuple[int, slice]:
    """Where the samples from `start` on appear in a `view` of the canvas, and which of the `length` they are."""
    low, high = max(min(view[0], view[-1]), start), min(max(view[0], view[-1]) + 1, start + length)
    if low >= high:
        return 0, slice(0)
    if view.step > 0:
        return low - view.start, slice(low - start, high - start)
    return view.start - (high - 1), slice(high - 1 - start, low - 1 - start if low > start else None, -1)
