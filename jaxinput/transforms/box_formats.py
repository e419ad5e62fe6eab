"""The last steps on instances, which give them the form that a model takes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, geometry_of, noted, shape_of
from jaxinput.fields import STANDARD, Points
from jaxinput.ops.box_formats import BoxFormat, Order
from jaxinput.ops.deferred import Padded
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.picture import Size
from jaxinput.settings import Count
from jaxinput.source import Source
from jaxinput.transforms.access import image_of
from jaxinput.transforms.base import Map, Transform


@dataclasses.dataclass(frozen=True, kw_only=True)
class FormatBoxes(Map):
    """Converts `boxes`, and every field of points, from (y, x) in pixels. It comes after `PadInstances`.

    `loader.to_original` and the evaluators then take predictions in the same form.

    Attributes:
        box_format: "yxyx", "xyxy" or "cxcywh". With the last two, points become (x, y).
        normalized_boxes: Give fractions of the canvas. After `PadWithSizes` they are fractions of `image_sizes`, the
            image without its padding, as DETR has them.
    """

    name: str = "format_boxes"
    box_format: Order = "yxyx"
    normalized_boxes: bool = False

    makes_targets: ClassVar[bool] = True

    def check(self, source: Source, earlier: Sequence[Transform]) -> None:
        for other in earlier:
            if other.fractional_boxes:
                raise ConfigError(f"{self.name!r} takes boxes in pixels, but {other.name!r} has converted them.")

    def map(self, example: Example) -> Example:
        form, result = format_of([self], example, image_of(example).size), noted(example, labelled_by=self.name)
        if "boxes" in example:
            result["boxes"] = _converted(example["boxes"], form.boxes_from_pixels)
        for key, kind in {**STANDARD, **geometry_of(example).kinds}.items():
            if isinstance(kind, Points) and key in example and shape_of(example[key])[-1:] in ((2,), (3,)):
                result[key] = _converted(example[key], form.points_from_pixels)
        return result


def format_of(steps: Sequence[Transform], fields: Mapping[str, Any], canvas: Size) -> BoxFormat:
    """The form in which `steps` leave the boxes of an example, or of a batch's row, that has these `fields`."""
    for step in steps:
        if isinstance(step, FormatBoxes):
            unit = np.asarray(fields.get("image_sizes", canvas)).tolist() if step.normalized_boxes else (1, 1)
            return BoxFormat(step.box_format, unit, unit)
    return BoxFormat(box_unit=canvas) if any(step.fractional_boxes for step in steps) else BoxFormat()


def _converted(value: Any, convert: Callable[[np.ndarray], np.ndarray]) -> Any:
    """The padding stays as it is."""
    if isinstance(value, Padded):
        return Padded(_converted(value.values, convert), len(value), value.fill)
    values = np.asarray(value, np.float64)
    return (convert(values) if values.size else values).astype(np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DownsampleMasks(Map):
    """Keeps one sample of `masks` for each square of `stride` pixels, that at its centre. It follows the geometry."""

    name: str = "downsample_masks"
    stride: Count = 4

    makes_targets: ClassVar[bool] = True

    def map(self, example: Example) -> Example:
        if "masks" not in example:
            return example
        size = image_of(example).size
        masks, (height, width) = DeferredMasks.of(example["masks"], size), (-(-side // self.stride) for side in size)
        whole = height * self.stride, width * self.stride
        masks = masks if whole == size else masks.padded(*whole)
        return {**noted(example, labelled_by=self.name), "masks": masks.resized(height, width, "half_pixel")}
