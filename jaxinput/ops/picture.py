"""The geometry that a deferred image and its masks share."""

import abc
from typing import Self

from jaxinput.ops.deferred import Deferred
from jaxinput.ops.sampling import Axis, Method


class Picture(Deferred):
    """Stored samples seen through flips, crops and one resize, at the top left of a canvas.

    Each edit returns a new description and touches no pixel. An edit that cannot be described, such as a second
    resize or a flip after padding, first writes out the pixels as they stand.
    """

    rows: Axis
    columns: Axis
    size: tuple[int, int]  # Of the canvas.

    @abc.abstractmethod
    def _flattened(self) -> Self:
        """The same picture with its edits written out."""

    @property
    def extent(self) -> tuple[int, int]:
        """The height and width of the part of the canvas that is not padding."""
        return len(self.rows.shown), len(self.columns.shown)

    def flipped(self) -> Self:
        """Mirrored left to right."""
        picture = self if self.extent == self.size else self._flattened()
        return picture._changed(columns=picture.columns.sliced(slice(None, None, -1)))

    def cropped(self, top: int, left: int, height: int, width: int) -> Self:
        """The window at (top, left), as far as the picture reaches. That corner must lie inside the picture."""
        if not (0 <= top < self.size[0] and 0 <= left < self.size[1] and height > 0 and width > 0):
            raise ValueError(f"A {height} x {width} window at ({top}, {left}) misses a picture of {self.size}.")
        picture = self if self.extent == self.size else self._flattened()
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
        return picture._changed(
            rows=Axis(picture.rows.source, height, range(height), method, (top, bottom)),
            columns=Axis(picture.columns.source, width, range(width), method, (left, right)),
            size=(height, width),
        )

    def padded(self, height: int, width: int) -> Self:
        """On a larger canvas, whose new part is 0."""
        if height < self.size[0] or width < self.size[1]:
            raise ValueError(f"A canvas of {height} x {width} cannot hold a picture of {self.size}.")
        return self._changed(size=(height, width))
