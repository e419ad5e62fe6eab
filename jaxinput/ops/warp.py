"""Geometry as a value."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from jaxinput.errors import MAX_PIXELS, ConfigError
from jaxinput.ops import warp_parts as parts
from jaxinput.ops.image import Fill
from jaxinput.ops.picture import Size
from jaxinput.ops.projection import inverse, product
from jaxinput.ops.sampling import Method
from jaxinput.ops.warp_parts import P, Part

_METHODS = [method for method in get_args(Method) if method != "corners"]


class Warp(NamedTuple):
    """A series of flips, crops, resizes, pads and projections of a picture.

    Sizes are (height, width) and places are (y, x), in pixels. Each constructor starts from a size, or continues
    a warp: `Warp.resize(size, (256, 256)).crop(16, 16, 224, 224).flip()`.

    Attributes:
        size: Of the picture that goes in.
    """

    size: Size
    parts: tuple[Part, ...] = ()
    #: The factor that a resize reports as `image_scales`, and the size that it reports in `image_info`.
    reported_scale: np.float32 | None = None
    reported_size: tuple[Any, Any] | None = None

    def identity(self: "Warp | Size") -> "Warp":
        """Moves nothing."""
        return self if isinstance(self, Warp) else Warp(_size(self))

    def flip(self: "Warp | Size", *, vertical: bool = False) -> "Warp":
        """Mirrors left to right, or top to bottom."""
        warp = Warp.identity(self)
        return warp._and(parts.Flip(warp.output_size, 0 if vertical else 1))

    def crop(self: "Warp | Size", top: int, left: int, height: int, width: int) -> "Warp":
        """Keeps a window, which must lie inside the picture. Instances that are left without area are dropped."""
        warp = Warp.identity(self)
        size, corner, window = warp.output_size, _whole((top, left)), _size((height, width))
        if min(corner) < 0 or corner[0] + window[0] > size[0] or corner[1] + window[1] > size[1]:
            raise ConfigError(
                f"A crop of {height} x {width} at ({top}, {left}) leaves a picture of {size[0]} x {size[1]}. "
                "Pad the picture first, or make the window smaller."
            )
        return warp._and(parts.Crop(size, corner, window, window))

    def resize(self: "Warp | Size", new_size: Size, interpolation: str = "bilinear") -> "Warp":
        """Stretches to `new_size`, by "bilinear", "antialias", "bicubic", "nearest" or "legacy" sampling."""
        warp = Warp.identity(self)
        return warp._and(parts.Resize(warp.output_size, _size(new_size), _method(interpolation, _METHODS)))

    def pad(self: "Warp | Size", canvas: Size, top: int = 0, left: int = 0, *, fill: Fill = None) -> "Warp":
        """Puts the picture at (top, left) of a canvas.

        `fill` is a grey level or an RGB colour in 0..255, and is normalised like the pixels, before or after. By
        default the padding is 0 as the image stands: black before `Normalize`, and the mean colour after it.
        """
        warp = Warp.identity(self)
        size, canvas, corner = warp.output_size, _size(canvas), _whole((top, left))
        if min(corner) < 0 or corner[0] + size[0] > canvas[0] or corner[1] + size[1] > canvas[1]:
            raise ConfigError(
                f"A picture of {size[0]} x {size[1]} at ({top}, {left}) does not fit a canvas of {canvas[0]} x "
                f"{canvas[1]}. Resize or crop it first."
            )
        return warp._and(parts.Pad(size, canvas, corner, _fill(fill)))

    def projective(
        self: "Warp | Size",
        matrix: Any,
        canvas: Size | None = None,
        *,
        interpolation: str = "bilinear",
        fill: Fill = None,
    ) -> "Warp":
        """Takes each place to `matrix @ (y, x, 1)`, by "bilinear", "bicubic" or "nearest" sampling.

        `matrix` is [3, 3], or [2, 3] for an affine one. The canvas is by default the picture's size, and `fill` is
        as in `pad`. A box becomes the bounds of its moved outline, so turning loosens it.
        """
        warp, entries = Warp.identity(self), np.array(matrix, np.float64, order="C")
        size, method = warp.output_size, _method(interpolation, ["bilinear", "bicubic", "nearest"])
        entries = np.vstack([entries, (0, 0, 1)]) if entries.shape == (2, 3) else entries
        if entries.shape != (3, 3) or not np.isfinite(inverse(entries)).all():
            raise ConfigError(f"A projective warp needs an invertible [3, 3] or [2, 3] matrix, not {entries.tolist()}.")
        if entries[2, 0] * size[0] + entries[2, 1] * size[1] + 2 * entries[2, 2] < 0:  # Any multiple is the same warp.
            entries = -entries
        flat = tuple(entries.ravel().tolist())
        return warp._and(parts.Projective(size, flat, _size(canvas or size), method, _fill(fill)))

    def quarter_turns(self: "Warp | Size", count: int = 1) -> "Warp":
        """Turns anticlockwise by `count` times 90 degrees, as `np.rot90` does."""
        warp, count = Warp.identity(self), operator.index(count) % 4
        if count % 2 == 0:
            return warp.flip().flip(vertical=True) if count else warp
        height, width = warp.output_size
        rows = (0, -1, width, 1, 0, 0) if count == 1 else (0, 1, 0, -1, 0, height)
        return warp._and(
            parts.Projective((height, width), tuple(map(float, (*rows, 0, 0, 1))), (width, height), None, None)
        )

    def then(self, other: "Warp") -> "Warp":
        """This warp followed by `other`."""
        if other.size != self.output_size:
            raise ConfigError(
                f"A warp that gives {self.output_size} cannot be followed by one that takes {other.size}."
            )
        return Warp(self.size, self.parts + other.parts)

    @property
    def output_size(self) -> Size:
        """Of the picture that comes out."""
        return self.parts[-1].output if self.parts else self.size

    @property
    def matrix(self) -> np.ndarray:
        """[3, 3]: the whole warp, on (y, x, 1)."""
        return functools.reduce(lambda matrix, part: product(part.matrix(), matrix), self.parts, np.eye(3))

    def _and(self, part: Part) -> "Warp":
        return Warp(self.size, (*self.parts, part))


def move_picture(warp: Warp, picture: P) -> P:
    for part in warp.parts:
        picture = part.picture(picture)
    return picture


def move_boxes(warp: Warp, boxes: np.ndarray) -> parts.Moved:
    """The float64 [N, 4] boxes that are left, and their rows if those are not all."""
    rows = None
    for part in warp.parts:
        boxes, kept = part.boxes(boxes)
        if kept is not None and len(kept) < len(boxes):
            boxes, rows = boxes.take(kept, 0), kept if rows is None else rows[kept]
    return boxes, rows


def boxes_back(warp: Warp, boxes: np.ndarray) -> np.ndarray:
    """[..., 4] boxes on the warp's output, on its input. One that is inside out stays so, and so matches nothing."""
    bounds = parts.corner_bounds(inverse(warp.matrix), boxes)
    inverted = (boxes[..., 2:] < boxes[..., :2])[..., [0, 1, 0, 1]]
    return np.where(inverted, bounds[..., [2, 3, 0, 1]], bounds)


def points_back(warp: Warp, points: np.ndarray) -> np.ndarray:
    for part in reversed(warp.parts):
        points = part.points_back(points)
    return points


def _whole(pair: Sequence[Any]) -> Size:
    try:
        first, second = pair
        return operator.index(first), operator.index(second)
    except (TypeError, ValueError):
        raise ConfigError(f"A warp takes sizes and corners as two whole numbers, not {pair!r}. Round them.") from None


def _size(pair: Sequence[Any]) -> Size:
    height, width = size = _whole(pair)
    if height < 1 or width < 1 or height * width > MAX_PIXELS:
        raise ConfigError(f"A warp cannot take or give a picture of {height} x {width}: 1 to {MAX_PIXELS:,} pixels.")
    return size


def _method(name: str, choices: Sequence[str]) -> Any:
    if name not in choices:
        raise ConfigError(f"interpolation={name!r} is not valid. Expected one of {', '.join(map(repr, choices))}.")
    return name


def _fill(fill: Any) -> Fill:
    if fill is None:
        return None
    colour = np.ravel(fill).tolist()
    if len(colour) not in (1, 3) or not all(isinstance(level, int | float) and 0 <= level <= 255 for level in colour):
        raise ConfigError(f"fill={fill!r} is not valid. Give a grey level or an RGB colour in 0..255.")
    return tuple(map(float, colour * (3 // len(colour))))
