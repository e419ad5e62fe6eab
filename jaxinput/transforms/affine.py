"""Random rotation, scale, shear, translation and perspective, in one resampling."""

import dataclasses
import math
from typing import Annotated, Literal

import msgspec
import numpy as np

from jaxinput.example import Example, select_instances, with_instance_field
from jaxinput.ops.boxes import areas, moved_areas
from jaxinput.ops.picture import Size as Shape
from jaxinput.ops.warp import Warp
from jaxinput.ops.warp_parts import Projective
from jaxinput.settings import Colour, Probability, Size, check_range, height_width
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.warping import Geometric, warped

Scale = Annotated[float, msgspec.Meta(ge=0.001, le=1000)]
Degrees = Annotated[float, msgspec.Meta(ge=0, le=180)]
_Pair = tuple[float, float]
_WHOLE = "_whole_areas"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomAffine(Geometric):
    """Turns, scales, shears, shifts and tilts the image about its centre, each by a uniform draw.

    A box becomes the bounds of its moved outline, so turning loosens it. Nothing is antialiased: to shrink by much
    more than half, resize first.

    Attributes:
        image_size: The canvas, which the image is first fitted to. It then takes the place of a resize and a pad, and
            adds `image_scales` and `image_info`. By default the image keeps its size.
        fit: Whether it is fitted to that canvas, or only centred on it.
        degrees: The largest turn, either way.
        scale_range: The range of the factor of the size.
        shear: The largest shear of each axis, in degrees.
        translate: The largest shift on each axis, as a share of the canvas.
        perspective: The largest tilt about each axis: the share by which the far edge is further than the centre.
        fill: A grey level or RGB in 0..255 for what the image does not cover, or None for 0 as the image stands.
        min_visibility: An instance is dropped if the canvas shows less than this share of its moved box.
    """

    name: str = "affine"
    image_size: Size | None = None
    fit: bool = True
    degrees: Degrees = 0.0
    scale_range: tuple[Scale, Scale] = (1.0, 1.0)
    shear: Annotated[float, msgspec.Meta(ge=0, lt=45)] = 0.0
    translate: Probability = 0.0
    perspective: Annotated[float, msgspec.Meta(ge=0, lt=0.5)] = 0.0
    fill: Colour | None = 114.0
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    min_visibility: Probability = 0.0

    def validate(self) -> None:
        height_width(self.image_size or 1)
        check_range(self, "scale_range")

    @property
    def output_size(self) -> Shape | None:
        return height_width(self.image_size) if self.image_size else None

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        if not (self.min_visibility and "boxes" in example and "image" in example):
            return super().random_map(example, rng)
        warp = self.warp(image_of(example).size, example, rng)
        whole = moved_areas(warp.parts[0].matrix(), boxes_of(example))
        result = warped(with_instance_field(example, _WHOLE, whole), warp)
        visible = areas(result["boxes"]) >= self.min_visibility * result.pop(_WHOLE)
        return result if np.count_nonzero(visible) == len(visible) else select_instances(result, visible.nonzero()[0])

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        zoom, turn, shear_y, shear_x, tilt_y, tilt_x, down, across = [2 * draw - 1 for draw in rng.random(8).tolist()]
        (height, width), (least, most) = self.output_size or size, self.scale_range
        fitted = min(height / size[0], width / size[1]) if self.fit else 1
        scale = fitted * (least + (zoom + 1) / 2 * (most - least))
        angle = math.radians(turn * self.degrees)
        entries = _entries(
            size,
            (2 * tilt_y * self.perspective / size[0], 2 * tilt_x * self.perspective / size[1]),
            (scale * math.cos(angle), scale * math.sin(angle)),
            (math.tan(math.radians(shear_y * self.shear)), math.tan(math.radians(shear_x * self.shear))),
            ((0.5 + down * self.translate) * height, (0.5 + across * self.translate) * width),
        )
        fill = self.fill if self.fill is None or isinstance(self.fill, tuple) else (self.fill,) * 3
        moves = (Projective(size, entries, (height, width), self.interpolation, fill),)
        if self.image_size is None:
            return Warp(size, moves)
        return Warp(size, moves, np.float32(1 / scale), (height, width))


def _entries(size: Shape, tilt: _Pair, turn: _Pair, shear: _Pair, shift: _Pair) -> tuple[float, ...]:
    """The matrix, row by row, that moves the centre to 0, and then tilts, turns and scales, shears and shifts."""
    (cos, sin), (slope_y, slope_x), (down, across), y, x = turn, shear, shift, -size[0] / 2, -size[1] / 2
    depth = *tilt, tilt[0] * y + tilt[1] * x + 1
    (a, b, c), (d, e, f), (g, h, i) = (cos, -sin, cos * y - sin * x), (sin, cos, sin * y + cos * x), depth
    first = a + slope_y * d + down * g, b + slope_y * e + down * h, c + slope_y * f + down * i
    second = slope_x * a + d + across * g, slope_x * b + e + across * h, slope_x * c + f + across * i
    return (*first, *second, *depth)
