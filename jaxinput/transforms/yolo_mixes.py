"""YOLO's ways to put several images, with their instances, into one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated

import msgspec
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, geometry_of, select_instances
from jaxinput.ops.collage import Collage, CollageImage, within
from jaxinput.ops.compositing import PatchedMasks, Tile, retoned, untoned
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.maps import DeferredMap
from jaxinput.ops.picture import Size as Shape
from jaxinput.ops.warp import Warp
from jaxinput.ops.warp_parts import Crop, Pad, cropped_and_padded
from jaxinput.settings import Colour, Probability, Size, check_range, height_width
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import Combine
from jaxinput.transforms.joining import check_before_targets, joinable, joined, unpadded, with_patches
from jaxinput.transforms.warping import is_kept, located_fields, warped


@dataclasses.dataclass(frozen=True, kw_only=True)
class YoloMosaic(Combine):
    """Puts this image and three others, as they are, corner to corner at a random point of a larger canvas.

    A `RandomAffine` with `fit=False` then picks the view. Instances and maps follow as in `Mosaic`.

    Attributes:
        image_size: The canvas, usually twice the images' long side. What overhangs it is cut.
        probability: The share of examples that become mosaics. The others keep their size.
        center_range: Where the four meet on each axis, as fractions of the canvas.
        fill: A grey level or RGB in 0..255 for what they leave uncovered.
    """

    name: str = "mosaic"
    image_size: Size = 1280
    probability: Probability = 1.0
    center_range: tuple[Probability, Probability] = (0.25, 0.75)
    fill: Colour = 114.0

    check = check_before_targets

    @property
    def num_extra(self) -> int:
        return 3

    def validate(self) -> None:
        check_range(self, "center_range")
        if min(height_width(self.image_size)) < 2:
            raise ConfigError(f"image_size={self.image_size} has no room for four images.")

    def combine(self, example: Example, rng: np.random.Generator, extra: Callable[[int], Example]) -> Example:
        chance, down, across = rng.random(3).tolist()
        example, maps = joinable(self, example, image_points=False)
        if chance >= self.probability:
            return example
        examples, canvas = [example, *map(extra, range(3))], height_width(self.image_size)
        low, high = self.center_range
        y = min(max(int((low + down * (high - low)) * canvas[0]), 1), canvas[0] - 1)
        x = min(max(int((low + across * (high - low)) * canvas[1]), 1), canvas[1] - 1)
        originals = [image_of(each) for each in examples]
        images, tone = untoned(originals)
        tiles = [
            Tile(image, y - image.size[0] * (number < 2), x - image.size[1] * (number % 2 == 0))
            for number, image in enumerate(images)
        ]
        if all(map(_has_only_boxes, examples, originals)):
            result = self._with_all_boxes(examples, tiles, canvas)
        else:
            parts = [_placed(each, tile, canvas) for each, tile in zip(examples, tiles, strict=True)]
            result = joined(self, example, parts, maps, _side_by_side)
        fill = self.fill if isinstance(self.fill, tuple) else (self.fill,) * 3
        collage = Collage(tiles, canvas, fill, shared=(self.partner_group or 1) > 1)
        dtype = collage.dtype if (own := originals[0].dtype) == np.uint8 else own
        from_bytes = all(image.from_bytes for image in images)
        result["image"] = CollageImage(collage)._changed(tone=tone, dtype=dtype, from_bytes=from_bytes)  # type: ignore[arg-type]
        if "masks" in result:
            result["masks"] = PatchedMasks(result["masks"], canvas)
        return result

    def _with_all_boxes(self, examples: list[Example], tiles: list[Tile], canvas: Shape) -> Example:
        """Joins examples that have only boxes, as `_placed` would leave them, in half the time."""
        tables, moves = [boxes_of(each) for each in examples], []
        for table, tile in zip(tables, tiles, strict=True):
            corner, hidden, window = within(tile, canvas)
            moves.append((len(table), *hidden, *window, *corner))
        boxes, kept = cropped_and_padded(np.concatenate(tables), np.array(moves, np.int64))
        result = joined(self, examples[0], examples, (), _side_by_side, boxes)
        return result if len(kept) == len(boxes) else select_instances(result, kept)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoxMixUp(Combine):
    """Blends the image with another of the same size, and keeps the instances of both. Maps are refused.

    Attributes:
        probability: The share of examples that are blended.
        alpha: The weight is drawn from Beta(alpha, alpha).
    """

    name: str = "mix_up"
    probability: Probability = 0.1
    alpha: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 32

    check = check_before_targets

    @property
    def num_extra(self) -> int:
        return 1

    def combine(self, example: Example, rng: np.random.Generator, extra: Callable[[int], Example]) -> Example:
        example, maps = joinable(self, example, image_points=False)
        for key in filter(lambda key: is_kept(example, key), maps):
            raise ConfigError(f"{self.name!r} blends two images, and their {key!r} cannot be blended. Use Mosaic.")
        example = {key: value for key, value in example.items() if key not in maps}
        if rng.random() >= self.probability:
            return example
        weight = np.float32(np.median(rng.random(2 * self.alpha - 1)))  # That median has the Beta distribution.
        examples = [example, extra(0)]
        own, other = (image_of(each) for each in examples)
        if own.size != other.size:
            raise ConfigError(
                f"{self.name!r} blends images of one size, not {own.size} and {other.size}. Put it later."
            )
        result = joined(self, example, [with_patches(each) for each in examples], (), _side_by_side)
        result["image"] = _blended(own, other, weight)
        if "masks" in result:
            result["masks"] = PatchedMasks(result["masks"], own.size)
        return result


def _placed(example: Example, tile: Tile, canvas: Shape) -> Example:
    """The example's fields on the canvas, less what overhangs it. The `Collage` places the image."""
    size, (corner, hidden, window) = tile.image.size, within(tile, canvas)
    warp = Warp(size, (Crop(size, hidden, window, window), Pad(window, canvas, corner, None)))
    return with_patches(warped(unpadded(example, tile.image), warp))


def _has_only_boxes(example: Example, image: DeferredImage) -> bool:
    """Whether `warped` would find nothing else to move, to refuse or to warn of."""
    geometry = geometry_of(example)
    if "masks" in example or geometry.kept or geometry.labelled_by or image.extent != image.size:
        return False
    return type(example.get("boxes")) is np.ndarray and not located_fields(example, image.size)


def _blended(own: DeferredImage, other: DeferredImage, weight: np.float32) -> DeferredImage:
    images, tone = untoned([own._without_padding(), other._without_padding()])
    pixels, second = (np.asarray(image.astype(np.float32)) for image in images)
    pixels -= second
    pixels *= weight
    pixels += second
    if own.from_bytes and other.from_bytes:
        pixels = np.rint(pixels, out=pixels).clip(0, 255, out=pixels).astype(np.uint8)
    return retoned(pixels, tone, images, own._changed(origin=(0, 0)))


def _side_by_side(tiles: Sequence[DeferredMap]) -> np.ndarray:
    canvas = np.full(tiles[0].shape, tiles[0].fill, tiles[0].dtype)
    for tile in tiles:
        canvas[tile.inside] = tile.unpadded()
    return canvas
