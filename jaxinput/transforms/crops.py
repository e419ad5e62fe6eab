"""The crops of ImageNet training and evaluation."""

import dataclasses
import math

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.settings import Positive, Size, Threshold, height_width
from jaxinput.transforms.base import Map, RandomMap
from jaxinput.transforms.geometry import Interpolation, boxes_of, edited, image_of, resized

_TRIES = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomResizedCrop(RandomMap):
    """Cuts a window of random area and shape, and resizes it to `image_size`. Boxes and masks follow.

    After ten windows that do not fit, it takes the largest central one of an allowed shape.

    Attributes:
        area_range: The window's share of the image, drawn uniformly.
        aspect_range: Its width over its height, drawn uniformly in the logarithm.
    """

    name: str = "crop"
    image_size: Size = 224
    area_range: tuple[Threshold, Threshold] = (0.08, 1.0)
    aspect_range: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "antialias"

    def validate(self) -> None:
        height_width(self.image_size)
        for name, (low, high) in (("area_range", self.area_range), ("aspect_range", self.aspect_range)):
            if low > high:
                raise ConfigError(f"{name}={(low, high)} runs backwards. Give the lower bound first.")

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        top, left, height, width = self._window(*image_of(example).size, rng)
        example = edited(example, lambda picture: picture.cropped(top, left, height, width))
        if "boxes" in example:
            example["boxes"] = boxes_of(example) - (top, left, top, left)
        size = height_width(self.image_size)
        return resized(example, size, self.interpolation, (0, 0), size, limit=size)

    def _window(self, height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        (least, most), (narrowest, widest) = self.area_range, self.aspect_range
        down, across, *draws = rng.random(2 + 2 * _TRIES).tolist()
        for share, shape in zip(draws[::2], draws[1::2], strict=True):
            area = height * width * (least + share * (most - least))
            aspect = narrowest * (widest / narrowest) ** shape
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns
        rows, columns = min(max(round(width / narrowest), 1), height), min(max(round(height * widest), 1), width)
        return (height - rows) // 2, (width - columns) // 2, rows, columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizedCenterCrop(Map):
    """Resizes the image to cover `image_size / crop_fraction`, and cuts `image_size` from its centre.

    The defaults bring the short side to 256 and cut 224 x 224. Boxes and masks follow.
    """

    name: str = "crop"
    image_size: Size = 224
    crop_fraction: Threshold = 0.875
    interpolation: Interpolation = "antialias"

    def validate(self) -> None:
        if max(height_width(self.image_size)) > self.crop_fraction * 2**24:
            raise ConfigError(f"crop_fraction={self.crop_fraction} is too small: it is a share, such as 0.875.")

    def map(self, example: Example) -> Example:
        window = height_width(self.image_size)
        frame = round(window[0] / self.crop_fraction), round(window[1] / self.crop_fraction)
        size = covering(image_of(example).size, frame)
        offset = round((size[0] - window[0]) / 2), round((size[1] - window[1]) / 2)  # Rounded as torchvision does.
        return resized(example, size, self.interpolation, offset, window, limit=window)


def covering(size: tuple[int, int], frame: tuple[int, int]) -> tuple[int, int]:
    """`size` scaled until it just covers `frame`, with the overhanging side rounded down."""
    height, width = size
    return max(frame[0], frame[1] * height // width), max(frame[1], frame[0] * width // height)
