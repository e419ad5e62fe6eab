"""The geometry that a deferred image, its masks and its maps share."""

import abc
from typing import Any, Self

import numpy as np

from jaxinput.ops.deferred import Deferred
from jaxinput.ops.projection import Projection
from jaxinput.ops.sampling import Axis, Method

Size = tuple[int, int]
#: Rows and columns of a picture.
Region = tuple[slice, slice]


class Picture(Deferred):
    """Stored samples seen through a projection, flips, crops and one resize, on a padded canvas.

    Each edit returns a new description and touches no pixel. An edit that cannot be described, such as a second
    resize or a flip after padding, first writes out the pixels as they stand.
    """

    rows: Axis
    columns: Axis
    size: Size  # Of the canvas.
    origin: Size = (0, 0)  # Where the part that is not padding begins.
    projection: Projection | None = None  # If there is one, the axes count its samples and not the stored ones.

    @abc.abstractmethod
    def _flattened(self) -> Self:
        """The same picture with its edits written out."""

    @property
    def extent(self) -> Size:
        """The height and width of the part of the canvas that is not padding."""
        return len(self.rows.shown), len(self.columns.shown)

    def flipped(self, axis: int = 1) -> Self:
        """Mirrored left to right, or with `axis` 0, top to bottom."""
        picture = self._without_padding()
        if axis:
            return picture._changed(columns=picture.columns.sliced(slice(None, None, -1)))
        return picture._changed(rows=picture.rows.sliced(slice(None, None, -1)))

    def cropped(self, top: int, left: int, height: int, width: int) -> Self:
        """The window at (top, left), as far as the picture reaches. That corner must lie inside the picture."""
        if not (0 <= top < self.size[0] and 0 <= left < self.size[1] and height > 0 and width > 0):
            raise ValueError(f"A {height} x {width} window at ({top}, {left}) misses a picture of {self.size}.")
        picture = self._without_padding()
        rows = picture.rows.sliced(slice(top, top + height))
        columns = picture.columns.sliced(slice(left, left + width))
        return picture._changed(rows=rows, columns=columns, size=(len(rows.shown), len(columns.shown)))

    def resized(
        self, height: int, width: int, method: Method, window: tuple[float, ...] = (0.0, 0.0, 1.0, 1.0)
    ) -> Self:
        """Resampled to the given size. `window`, a box in fractions, is for the method "corners"."""
        if height < 1 or width < 1:
            raise ValueError(f"Cannot resize to {height} x {width}.")
        picture = self if self.rows.method is None and self.extent == self.size else self._flattened()
        top, left, bottom, right = map(float, window)
        rows = Axis(picture.rows.source, height, range(height), method, (top, bottom))
        columns = Axis(picture.columns.source, width, range(width), method, (left, right))
        if picture.projection is not None and not (rows.is_bilinear and columns.is_bilinear):
            return picture._flattened().resized(height, width, method, window)
        return picture._changed(rows=rows, columns=columns, size=(height, width))

    def zoomed(self, height: int, width: int) -> Self:
        """Resized by changing any earlier resize rather than adding a second. There must be no padding."""
        return self._changed(rows=self.rows.zoomed(height), columns=self.columns.zoomed(width), size=(height, width))

    def padded(self, height: int, width: int, origin: Size = (0, 0), fill: Any = None) -> Self:
        """At `origin` of a larger canvas. `fill` is for images; the other pictures know their own."""
        if min(origin) < 0 or height < origin[0] + self.size[0] or width < origin[1] + self.size[1]:
            raise ValueError(f"A canvas of {height} x {width} cannot hold a picture of {self.size} at {origin}.")
        return self._changed(size=(height, width), origin=(self.origin[0] + origin[0], self.origin[1] + origin[1]))

    def unpadded(self) -> Self:
        return self._changed(size=self.extent, origin=(0, 0))

    def projected(self, sources: np.ndarray, size: Size, method: Method | None, fill: Any = None) -> Self:
        """A picture of `size` whose sample (y, x) is this one's at `sources @ (y, x, 1)`.

        Without a `method`, the matrix only moves whole pixels. `fill` is as in `padded`.
        """
        simple = self.projection is None and self.rows.is_bilinear and self.columns.is_bilinear
        picture = self._without_padding() if simple else self._flattened()
        projection = Projection.through(picture.rows, picture.columns, sources, method or "bilinear")
        return picture._changed(
            projection=projection, rows=Axis.of(range(size[0])), columns=Axis.of(range(size[1])), size=size
        )

    def rearranged(self, region: Region, sources: np.ndarray) -> Self:
        """With each sample of `region` taken from its flat index in `sources`, or filled where that is -1.

        The policies use it for masks and maps. They move the image themselves, between changes of its colour.
        """
        raise NotImplementedError

    def _without_padding(self) -> Self:
        return self if self.extent == self.size else self._flattened()

    @property
    def inside(self) -> Region:
        """The part of the canvas that is not padding."""
        (top, left), (height, width) = self.origin, self.extent
        return slice(top, top + height), slice(left, left + width)


def fill_outside(canvas: np.ndarray, inside: Region, value: Any) -> None:
    """Sets the [H, W, ...] `canvas` to `value`, but for the region `inside`."""
    rows, columns = inside
    line = np.empty(canvas.shape[1:], canvas.dtype)
    line[...] = value
    canvas[: rows.start] = canvas[rows.stop :] = line
    canvas[rows, : columns.start], canvas[rows, columns.stop :] = line[: columns.start], line[columns.stop :]
