"""Image files that hold a number for each pixel: label maps, panoptic ids and depth."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Literal

import numpy as np

from jaxinput import counters
from jaxinput.errors import DataError
from jaxinput.ops import codecs

IGNORED = 255
_BLACK_AND_WHITE = (
    "A label map holds only 0 and 255, and 255 marks ignored pixels. If it is the foreground, use "
    "source.map(lambda example: {**example, 'label_map': example['label_map'] // 255})."
)


def pixels(data: bytes, *, colours: bool = False) -> np.ndarray:
    """[H, W] grey values or palette indexes as they are stored, or [H, W, 3] if any pixel has a colour.

    With `colours`, a palette is applied.
    """
    with codecs._opened(data) as image:
        if image.mode not in ("1", "L", "LA", "P", "PA", "I", "F", "RGB", "RGBA") and not image.mode.startswith("I;16"):
            raise DataError(f"The map's pixels are {image.mode}. Save it as a grey, palette or RGB PNG.")
        image.load()
        image.info.pop("transparency", None)
        mode = "L" if image.mode == "1" else "RGB" if colours and image.mode[0] == "P" else None
        values = np.array(image.convert(mode) if mode else image)
    if values.ndim == 3 and values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
        return values[..., :3]
    values = values if values.ndim == 2 else values[..., 0]
    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))


def packed(values: np.ndarray) -> np.ndarray:
    """int32 [H, W]: R + 256 G + 65536 B. A grey value counts as a colour."""
    if values.ndim == 2:
        return values.astype(np.int32) * 0x010101
    return values[..., 0] | values[..., 1].astype(np.int32) << 8 | values[..., 2].astype(np.int32) << 16


def pack_colour(red: int, green: int, blue: int) -> int:
    return red | green << 8 | blue << 16


def colour_of(number: int) -> tuple[int, int, int]:
    return number & 255, number >> 8 & 255, number >> 16


def translated(values: np.ndarray, table: Mapping[int, int], other: int) -> np.ndarray:
    """int32: each value's entry in `table`, or `other`. Maps have long runs, so each run is looked up once."""
    old, flat = np.array(sorted(table) or [-1], np.int64), values.ravel()
    new = np.array([table.get(key, other) for key in old.tolist()], np.int32)
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    places = np.searchsorted(old, flat[starts]).clip(max=len(old) - 1)
    runs = np.where(old[places] == flat[starts], new[places], np.int32(other))
    return np.repeat(runs, np.diff(starts, append=len(flat))).reshape(values.shape)


@dataclasses.dataclass(frozen=True)
class Coding:
    """How a dataset's files hold their numbers."""

    #: "stored" is "indexes" for a dataset whose maps have not been looked at together.
    kind: Literal["indexes", "stored", "binary", "threshold", "colours", "segments", "depth"]
    #: Packed colour to index.
    colours: tuple[tuple[int, int], ...] = ()
    #: Index to class id, if they differ. Any other index is then an error.
    classes: tuple[tuple[int, int], ...] = ()
    wide: bool = False

    def decode(self, data: bytes) -> np.ndarray:
        values = pixels(data, colours=self.kind not in ("indexes", "stored", "depth"))
        if self.kind == "segments":
            is_grey = values.ndim == 2 and not codecs.has_colour_channels(data)
            return values.astype(np.int32) if is_grey else packed(values)
        if self.kind == "colours":
            values = self._looked_up(packed(values), self._colours, "colour")
        elif self.kind == "threshold":
            values = (values if values.ndim == 2 else values.max(axis=2)) > 127
        elif values.ndim == 3:
            raise DataError("The map has colours, unlike the dataset's other maps or depth. Save it as they are.")
        elif self.kind in ("stored", "depth"):
            if self.kind == "stored" and values.max() == IGNORED and not (values % IGNORED).any():
                counters.count("black_and_white_maps", _BLACK_AND_WHITE)
            return values
        elif self.kind == "binary":
            if len(others := values[(values != 0) & (values != 255)]):
                raise DataError(
                    f"The map has the value {others[0]}, but those that were sampled have only 0 and 255. Pass "
                    "coding='indexes' to read values as classes, or coding='threshold' to divide them at 128."
                )
            values = values != 0
        if self.classes:
            values = self._looked_up(values, dict(self.classes), "value")
        narrow = values.astype(np.uint16 if self.wide else np.uint8, copy=False)
        if narrow is not values and not np.array_equal(narrow, values):
            raise DataError(
                f"The map has values from {values.min()} to {values.max()}, which {narrow.dtype} cannot hold."
            )
        return narrow

    @functools.cached_property
    def _colours(self) -> dict[int, int]:
        return dict(self.colours)

    def _looked_up(self, values: np.ndarray, table: Mapping[int, int], what: str) -> np.ndarray:
        found = translated(values, table, -1)
        if found.min() < 0:
            value = int(values[found < 0][0])
            raise DataError(
                f"The map has the {what} {colour_of(value) if what == 'colour' else value}, which is no class's. Add "
                "it to the list of classes; or, if the map was resized or saved as JPEG, restore it."
            )
        return found
