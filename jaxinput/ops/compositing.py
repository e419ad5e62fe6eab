"""Pictures made of other pictures: tiles that are rendered straight into the batch row, and their masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxinput.ops.deferred import Deferred
from jaxinput.ops.image import PLAIN, DeferredImage, Encoded
from jaxinput.ops.mask_windows import Window
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.picture import Picture
from jaxinput.ops.sampling import Axis

P = TypeVar("P", bound=Picture)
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
        if not isinstance(self.pixels, Tiles) or self.rows.method is not None:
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
            part = mask_part(patch.mask, 0, rows, columns) if deferred else patch.mask[rows, columns]
            canvas[y : y + part.shape[0], x : x + part.shape[1]] = part
        return canvas


def mask_part(masks: DeferredMasks, row: int, rows: slice, columns: slice) -> np.ndarray:
    """`masks[row, rows, columns]`, as far as the picture reaches, decoding no more of the mask than that needs."""
    y, x = masks.rows.nearest()[rows], masks.columns.nearest()[columns]
    top, left = int(y.min()), int(x.min())
    stored = masks.stored(row, (top, left, int(y.max()) + 1, int(x.max()) + 1))
    return stored.take(x - left, axis=1).take(y - top, axis=0)


def untoned(images: Sequence[DeferredImage]) -> tuple[list[DeferredImage], np.ndarray]:
    """The images without their padding, in one dtype, and a tone that is still to be applied to them all.

    They stay uint8 where they can, so that what is made of them still has a compact form.
    """
    tone = images[0].tone
    if not all(image.tone is tone or np.array_equal(image.tone, tone) for image in images):
        images, tone = [DeferredImage(np.asarray(unpadded(each).astype(_FLOAT32))) for each in images], PLAIN
    stored_as_bytes = all(isinstance(image.pixels, Encoded) or image.pixels.dtype == _UINT8 for image in images)
    dtype = _UINT8 if stored_as_bytes else _FLOAT32
    return [unpadded(image)._changed(tone=PLAIN, dtype=dtype) for image in images], tone


def retoned(pixels: np.ndarray | Tiles, tone: np.ndarray, like: DeferredImage) -> DeferredImage:
    """The inverse of `untoned`: an image of `pixels` with the dtype of `like`, padded to its size if that is more."""
    image = TiledImage(pixels) if isinstance(pixels, Tiles) else DeferredImage(pixels)  # type: ignore[arg-type]
    size = max(image.size[0], like.size[0]), max(image.size[1], like.size[1])
    return image._changed(tone=tone, size=size, dtype=pixels.dtype if like.dtype == _UINT8 else like.dtype)


def unpadded(picture: P) -> P:
    return picture._changed(size=picture.extent)


def zoomed(picture: P, height: int, width: int) -> P:
    """The picture resized to (height, width), by changing any earlier resize rather than adding a second."""
    return picture._changed(
        rows=_zoomed(picture.rows, height), columns=_zoomed(picture.columns, width), size=(height, width)
    )


def _zoomed(axis: Axis, length: int) -> Axis:
    shown, factor = axis.shown, length / len(axis.shown)
    size = max(round(axis.size * factor), length)
    first = min(round(min(shown[0], shown[-1]) * factor), size - length)
    return axis._replace(
        size=size, shown=range(first, first + length)[:: shown.step], method=axis.method or "half_pixel"
    )


def _seen(view: range, start: int, length: int) -> tuple[int, slice]:
    """Where the samples from `start` on appear in a `view` of the canvas, and which of the `length` they are."""
    low, high = max(min(view[0], view[-1]), start), min(max(view[0], view[-1]) + 1, start + length)
    if low >= high:
        return 0, slice(0)
    if view.step > 0:
        return low - view.start, slice(low - start, high - start)
    return view.start - (high - 1), slice(high - 1 - start, low - 1 - start if low > start else None, -1)
