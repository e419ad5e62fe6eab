"""A JPEG decoder that makes only the pixels that are shown, and makes them as libjpeg-turbo does, bit for bit.

The whole file is read and checked at once, so whether it fails never depends on a crop. Anything but a flawless
ordinary JPEG is left to `codecs.decode`, whose verdict stands.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxinput.ops import codecs
from jaxinput.ops.jpeg import pixels
from jaxinput.ops.jpeg.entropy import Scan, read_scan
from jaxinput.ops.jpeg.header import Header, read_header

#: (top, left, bottom, right), without the last two.
Box = tuple[int, int, int, int]

#: In a smaller file, building the tables costs more than is saved.
MIN_BYTES = 1 << 14


class Jpeg:
    """The uint8 [H, W, 3] pixels of a JPEG. Each is made when it is first asked for, and then kept."""

    dtype = np.dtype(np.uint8)

    def __init__(self, header: Header, scan: Scan) -> None:
        self.shape = (header.layout.height, header.layout.width, 3)
        self._header, self._scan = header, scan
        self._made: tuple[np.ndarray, Box] | None = None

    @staticmethod
    def read(data: bytes) -> "Jpeg | None":
        """None unless it is a flawless ordinary JPEG."""
        unread = Unread.of(data)
        return unread and unread.read()

    def region(self, top: int, left: int, bottom: int, right: int) -> np.ndarray:
        """An array of the whole picture's shape that is set inside this box, which may reach past the edges."""
        height, width, _ = self.shape
        top, left = min(max(top, 0), height), min(max(left, 0), width) // pixels.ALIGNMENT * pixels.ALIGNMENT
        bottom, right = min(max(bottom, top), height), min(max(right + -right % pixels.ALIGNMENT, left), width)
        if self._made is None:
            out, box = np.empty(self.shape, self.dtype), (top, left, bottom, right)
            missing = [box]
        else:
            out, (y0, x0, y1, x1) = self._made
            box = top, left, bottom, right = min(top, y0), min(left, x0), max(bottom, y1), max(right, x1)
            missing = [(top, left, y0, right), (y0, left, y1, x0), (y0, x1, y1, right), (y1, left, bottom, right)]
        for part in missing:
            if part[0] < part[2] and part[1] < part[3]:
                pixels.draw(self._scan, self._header, part, out)
        self._made = out, box  # As one, since threads may share the picture.
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.region(0, 0, *self.shape[:2]), dtype, copy=copy)


class Unread(NamedTuple):
    """An ordinary JPEG of which only the header has been read."""

    data: bytes
    header: Header

    @staticmethod
    def of(data: bytes) -> "Unread | None":
        header = read_header(data) if codecs.jpeg_size(data, strict=True) else None
        return header and Unread(data, header)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.header.layout.height, self.header.layout.width, 3

    def read(self) -> Jpeg | None:
        """None unless it is flawless."""
        scan = read_scan(self.data, self.header)
        return scan and Jpeg(self.header, scan)


def decode(data: bytes, *, orientation: int = 1) -> np.ndarray | Jpeg:
    """As `codecs.decode`, but most JPEGs come with their pixels yet to be made."""
    jpeg = Jpeg.read(data) if len(data) >= MIN_BYTES else None
    if jpeg is None:
        return codecs.decode(data, orientation=orientation)
    return jpeg if orientation == 1 else codecs.upright(np.asarray(jpeg), orientation)
