"""Windows of the image: plain ones, ImageNet's, and SSD's."""

import dataclasses
import math
from typing import Annotated, Literal

import msgspec
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.ops import boxes as box_ops
from jaxinput.ops import iou_crop
from jaxinput.ops import warp_parts as parts
from jaxinput.ops.crop_windows import NUM_DRAWS, random_windows
from jaxinput.ops.label_maps import largest_share, strided
from jaxinput.ops.picture import Size as Shape
from jaxinput.ops.warp import Warp
from jaxinput.settings import Positive, Probability, Size, Threshold, check_range, height_width
from jaxinput.transforms.access import boxes_of, kind_of
from jaxinput.transforms.resizes import Interpolation, Resize, covering
from jaxinput.transforms.warping import Deterministic, Geometric

_TRIES, _GRID = 10, 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomCrop(Geometric):
    """Cuts a window of `image_size` at a random place, without resizing. A smaller image stays whole: `Pad` it.

    Attributes:
        max_class_share: Below 1, up to ten further windows are tried until no class of `label_map` has this share of
            the pixels that are not ignored. The shares are counted on a grid of at least 64 x 64 pixels.
    """

    name: str = "crop"
    image_size: Size
    max_class_share: Threshold = 1.0

    def validate(self) -> None:
        height_width(self.image_size)

    @property
    def output_size(self) -> Shape:
        return height_width(self.image_size)

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        height, width = map(min, size, self.output_size)
        choosy = self.max_class_share < 1 and "label_map" in example and (height, width) != size
        step = max(min(height, width) // _GRID, 1)
        labels = strided(example["label_map"], step) if choosy else None
        ignored = getattr(kind_of(example, "label_map"), "fill", None)
        for down, across in rng.random((1 + _TRIES * choosy, 2)).tolist():
            top, left = int(down * (size[0] - height + 1)), int(across * (size[1] - width + 1))
            if labels is not None:
                window = labels[
                    -(-top // step) : -(-(top + height) // step), -(-left // step) : -(-(left + width) // step)
                ]
                if largest_share(window, ignored) < self.max_class_share:
                    break
        return Warp(size).crop(top, left, height, width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ResizedCrop(Resize):
    name: str = "crop"
    image_size: Size = 224
    interpolation: Interpolation = "antialias"

    @property
    def output_size(self) -> Shape:
        return height_width(self.image_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomResizedCrop(_ResizedCrop):
    """Cuts a window of random area and shape, and resizes it to `image_size`.

    After ten windows that do not fit, it takes the largest central one of an allowed shape.

    Attributes:
        area_range: The window's share of the image, drawn uniformly.
        aspect_range: Its width over its height, drawn uniformly in the logarithm.
    """

    area_range: tuple[Threshold, Threshold] = (0.08, 1.0)
    aspect_range: tuple[Positive, Positive] = (3 / 4, 4 / 3)

    def validate(self) -> None:
        super().validate()
        check_range(self, "area_range", "aspect_range")

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        draws = rng.random(NUM_DRAWS)[None]
        top, left, *sides = random_windows(np.array([size]), draws, self.area_range, self.aspect_range)[0].tolist()
        window = sides[0], sides[1]
        return Warp(size, (parts.Crop(size, (top, left), window, window), *self._cut(window, self.output_size).parts))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizedCenterCrop(_ResizedCrop, Deterministic):
    """Resizes the image to cover `image_size / crop_fraction`, and cuts `image_size` from its centre.

    The defaults bring the short side to 256 and cut 224 x 224.

    Attributes:
        rounding: Whose. "timm" rounds that quotient down, so that 224 / 0.95 is 235. "transformers" rounds the
            window's corner down.
        squash: Resize to the quotient on both axes, whatever the image's shape.
    """

    crop_fraction: Threshold = 0.875
    rounding: Literal["torchvision", "timm", "transformers"] = "torchvision"
    squash: bool = False

    def validate(self) -> None:
        if max(height_width(self.image_size)) > self.crop_fraction * 2**24:
            raise ConfigError(f"crop_fraction={self.crop_fraction} is too small: it is a share, such as 0.875.")

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        window, whole = self.output_size, math.floor if self.rounding == "timm" else round
        frame = whole(window[0] / self.crop_fraction), whole(window[1] / self.crop_fraction)
        new = frame if self.squash else covering(size, frame)
        if self.rounding == "timm" and frame[0] != frame[1] and not self.squash:
            ratio = min(size[0] / frame[0], size[1] / frame[1])
            new = round(size[0] / ratio), round(size[1] / ratio)
        whole = math.floor if self.rounding == "transformers" else round
        corner = whole((new[0] - window[0]) / 2), whole((new[1] - window[1]) / 2)
        return self._cut(size, new, window, corner)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomIoUCrop(Geometric):
    """SSD's crop: stretches a random window that overlaps every box to `image_size`, by corner-aligned sampling.

    Each round picks, with equal chances, one of `min_ious` or the whole image. For an IoU it tries
    `num_candidates` windows, and if none passes another round begins. A window passes if its IoU with every box is
    above the pick and it holds a box's centre. Instances whose centres lie outside it are dropped, and the other
    boxes are cut to it. An image without boxes stays whole.

    Attributes:
        min_side: A window's least height and width, as fractions of the image's.
        max_aspect: The ratio of those two fractions stays below this, either way round.
    """

    name: str = "resize"
    image_size: Size
    min_ious: tuple[Probability, ...] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
    num_candidates: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 50
    min_side: Annotated[float, msgspec.Meta(ge=0.001, le=1)] = 0.3
    max_aspect: float = 2.0

    def validate(self) -> None:
        height_width(self.image_size)
        if self.max_aspect <= 1:
            raise ConfigError(f"max_aspect={self.max_aspect} lets no window pass. Give a ratio above 1, such as 2.")

    @property
    def output_size(self) -> Shape:
        return height_width(self.image_size)

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        window = self._window(box_ops.to_fractions(boxes_of(example), *size), rng)
        return Warp(size, (parts.Stretch(size, self.output_size, "corners", window),))

    def _window(self, boxes: np.ndarray, rng: np.random.Generator) -> iou_crop.Window | None:
        while (pick := int(rng.random() * (len(self.min_ious) + 1))) < len(self.min_ious):
            draws = rng.random(4 * self.num_candidates)
            if window := iou_crop.search(draws, boxes, self.min_ious[pick], self.min_side, self.max_aspect):
                return window
        return None
