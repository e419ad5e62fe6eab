"""Four images in one."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, select_instances, with_instance_field
from jaxinput.ops import boxes as box_ops
from jaxinput.ops import warp_parts as parts
from jaxinput.ops.compositing import PatchedMasks, Tile, Tiles, retoned, tiled_map, untoned
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.picture import Size
from jaxinput.ops.warp import Warp
from jaxinput.settings import Positive, Probability, check_range
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import Combine
from jaxinput.transforms.joining import MIN_SIDE, check_before_targets, joinable, joined, unpadded, with_patches
from jaxinput.transforms.warping import warped

_WHOLE = "_whole_areas"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mosaic(Combine):
    """Fills the four corners around a random centre with this image and three others. Put it after the resize.

    The mosaic is as high and as wide as the highest and the widest of the four, so it fits the recipe's canvas.
    Instances and maps follow; a `segment_map` and points that belong to no instance are refused.

    Attributes:
        probability: The share of examples that become mosaics.
        center_range: Where the centre falls on each axis, as fractions of the mosaic.
        scale_range: Each image is scaled by a draw from this range, or by more if it would not cover its corner.
            A random window of it is shown.
        min_visibility: An instance is dropped if the window shows less than this share of it.
    """

    name: str = "mosaic"
    probability: Probability = 1.0
    center_range: tuple[Probability, Probability] = (0.25, 0.75)
    scale_range: tuple[Positive, Positive] = (0.5, 1.0)
    min_visibility: Probability = 0.3

    check = check_before_targets

    @property
    def num_extra(self) -> int:
        return 3

    def validate(self) -> None:
        check_range(self, "center_range", "scale_range")
        if self.scale_range[1] > 100:
            raise ConfigError(f"Mosaic: scale_range={self.scale_range} is too large: give factors, such as (0.5, 1).")

    def combine(self, example: Example, rng: np.random.Generator, extra: Callable[[int], Example]) -> Example:
        chance, down, across, turn, *draws = rng.random(16).tolist()
        example, maps = joinable(self, example, image_points=False)
        if chance >= self.probability:
            return example
        examples = [example, extra(0), extra(1), extra(2)]
        originals = [image_of(each) for each in examples]
        images, tone = untoned(originals)
        height, width = (max(image.size[axis] for image in originals) for axis in (0, 1))
        y, x = (round(side * _between(self.center_range, draw)) for side, draw in ((height, down), (width, across)))
        corners = [(0, 0, y, x), (0, x, y, width - x), (y, 0, height - y, x), (y, x, height - y, width - x)]
        tiles = []
        for number, (each, image) in enumerate(zip(examples, images, strict=True)):
            corner = corners[(number + int(turn * 4)) % 4]
            if corner[2] and corner[3]:
                own_draws = draws[3 * number : 3 * number + 3]
                tiles.append(self._tile(unpadded(each, image), corner, (height, width), own_draws))
        result = joined(self, example, tiles, maps, tiled_map)
        pixels = Tiles([Tile(tile["image"].unpadded(), *tile["image"].origin) for tile in tiles], (height, width))
        result["image"] = retoned(pixels, tone, images, originals[0])
        if "masks" in result:
            result["masks"] = PatchedMasks(result["masks"], (height, width))
        if "image_info" in result:
            result["image_info"] = np.array([height, width, *example["image_info"][2:]], np.float32)
        return result

    def _tile(self, example: Example, corner: tuple[int, int, int, int], canvas: Size, draws: list[float]) -> Example:
        """The example on its corner of the canvas."""
        (top, left, height, width), image, before = corner, image_of(example), boxes_of(example)
        old = image.size
        scale = max(_between(self.scale_range, draws[0]), height / old[0], width / old[1])
        new = max(math.floor(old[0] * scale), height), max(math.floor(old[1] * scale), width)
        y, x = int(draws[1] * (new[0] - height + 1)), int(draws[2] * (new[1] - width + 1))
        window = height, width
        moves = (
            parts.Zoom(old, new, "half_pixel"),
            parts.Crop(new, (y, x), window, window),
            parts.Pad(window, canvas, (top, left), None),
        )
        tile = warped(with_instance_field(example, _WHOLE, _whole_areas(example, before, image)), Warp(old, moves))
        boxes = tile["boxes"]
        shown = box_ops.areas(boxes) * (old[0] * old[1] / (new[0] * new[1]))
        kept = (shown >= self.min_visibility * tile[_WHOLE]) & box_ops.thick(boxes, MIN_SIDE, np.inf)
        return with_patches(tile if np.count_nonzero(kept) == len(kept) else select_instances(tile, kept.nonzero()[0]))


def _whole_areas(example: Example, boxes: np.ndarray, image: DeferredImage) -> np.ndarray:
    """The boxes' areas, or for one that the recipe's own crop may have cut, the annotated area if that is more."""
    areas = box_ops.areas(boxes)
    if "areas" not in example or image.rows.method is None:
        return areas
    zoom = math.prod(
        axis.size / (len(axis.source) * (axis.window[1] - axis.window[0])) for axis in (image.rows, image.columns)
    )
    at_edge = box_ops.at_edge(boxes, *image.size)
    return np.where(at_edge, np.fmax(areas, np.asarray(example["areas"]) * zoom), areas)


def _between(limits: tuple[float, float], draw: float) -> float:
    return limits[0] + draw * (limits[1] - limits[0])
