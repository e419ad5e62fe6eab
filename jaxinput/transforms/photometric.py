"""Random changes of the pixels alone: blur, grey, solarize and erasing."""

import abc
import dataclasses
import functools
import math
import statistics
from typing import Annotated, Literal

import msgspec
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.blur import gaussian_blur
from jaxinput.ops.clipped_jitter import greyed
from jaxinput.ops.compositing import retoned, untoned
from jaxinput.ops.image import DeferredImage
from jaxinput.settings import Colour, Count, Positive, Probability, Threshold, check_range
from jaxinput.transforms.access import image_of
from jaxinput.transforms.base import RandomMap
from jaxinput.transforms.values import IMAGENET_MEAN, IMAGENET_STDDEV

Sigma = Annotated[float, msgspec.Meta(ge=0.001, le=1000)]
_TRIES, _QUANTILES = 10, 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class Repaint(RandomMap):
    """Changes a share of the images, and leaves their padding and every other field alone.

    It sees pixels in 0..255, also after `Normalize`. Those that were stored as bytes are rounded to whole levels.
    """

    probability: Probability = 0.5

    @abc.abstractmethod
    def _painted(self, pixels: np.ndarray, image: DeferredImage, rng: np.random.Generator) -> np.ndarray:
        """`pixels` is a uint8 or float32 copy of `image`, which may be overwritten."""

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        if rng.random() >= self.probability:
            return example
        image = image_of(example)
        (plain,), tone = untoned([image])
        return {**example, "image": retoned(self._painted(np.asarray(plain), image, rng), tone, [plain], image)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GaussianBlur(Repaint):
    """Blurs the image, as torchvision's transform of that name does.

    Attributes:
        probability: The share of images that are blurred.
        sigma_range: The deviation in pixels, drawn uniformly.
        kernel_size: An odd side in pixels. By default the kernel reaches three deviations.
    """

    name: str = "blur"
    sigma_range: tuple[Sigma, Sigma] = (0.1, 2.0)
    kernel_size: Count | None = None

    def validate(self) -> None:
        check_range(self, "sigma_range")
        if self.kernel_size and self.kernel_size % 2 == 0:
            raise ConfigError(f"kernel_size={self.kernel_size} has no centre. Give an odd number.")

    def _painted(self, pixels: np.ndarray, image: DeferredImage, rng: np.random.Generator) -> np.ndarray:
        sigma = Draws(rng).uniform(*self.sigma_range)
        return gaussian_blur(pixels, sigma, self.kernel_size or 2 * math.ceil(3 * sigma) + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomGrayscale(Repaint):
    """Puts each pixel's grey into all three channels.

    Attributes:
        probability: The share of images that become grey.
    """

    name: str = "grayscale"
    probability: Probability = 0.1

    def _painted(self, pixels: np.ndarray, image: DeferredImage, rng: np.random.Generator) -> np.ndarray:
        return greyed(pixels)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomSolarize(Repaint):
    """Inverts the bright values of each channel.

    Attributes:
        probability: The share of images that are solarized.
        threshold: The lowest level, in 0..255, that is inverted.
    """

    name: str = "solarize"
    threshold: Annotated[int, msgspec.Meta(ge=0, le=255)] = 128

    def _painted(self, pixels: np.ndarray, image: DeferredImage, rng: np.random.Generator) -> np.ndarray:
        bright = pixels >= self.threshold
        return pixels ^ -bright.view(np.uint8) if pixels.dtype == np.uint8 else np.where(bright, 255 - pixels, pixels)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomErasing(Repaint):
    """Paints over a rectangle of random area and shape. After ten that do not fit, the image stays as it is.

    Attributes:
        probability: The share of images that get one.
        area_range: Its share of the image, drawn uniformly.
        aspect_range: Its height over its width, drawn uniformly in the logarithm.
        fill: A grey level or RGB in 0..255. None is 0 as the image stands: black before `Normalize`, and the mean
            colour after it. "noise" is normal, with the mean and the deviation of an earlier `Normalize` or else
            ImageNet's, and is cut to 0..255.
    """

    name: str = "erase"
    area_range: tuple[Threshold, Threshold] = (0.02, 0.33)
    aspect_range: tuple[Positive, Positive] = (0.3, 3.3)
    fill: Colour | Literal["noise"] | None = None

    def validate(self) -> None:
        check_range(self, "area_range", "aspect_range")

    def _painted(self, pixels: np.ndarray, image: DeferredImage, rng: np.random.Generator) -> np.ndarray:
        draws, (height, width), (flattest, tallest) = Draws(rng), pixels.shape[:2], self.aspect_range
        for _ in range(_TRIES):
            area = height * width * draws.uniform(*self.area_range)
            aspect = flattest * (tallest / flattest) ** rng.random()
            rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if rows < height and columns < width:
                top, left = draws.integer(0, height - rows), draws.integer(0, width - columns)
                self._fill(pixels[top : top + rows, left : left + columns], image, rng)
                break
        return pixels

    def _fill(self, patch: np.ndarray, image: DeferredImage, rng: np.random.Generator) -> None:
        mean, stddev = -image.tone[1] / image.tone[0], 1 / image.tone[0]
        if self.fill == "noise":
            mean, stddev = (mean, stddev) if image.normalized else np.array([IMAGENET_MEAN, IMAGENET_STDDEV])
            levels = _normal_quantiles() * stddev[:, None] + mean[:, None]
        else:
            levels = np.broadcast_to(mean if self.fill is None else self.fill, 3)[:, None]
        levels = np.rint(levels).clip(0, 255).astype(np.uint8) if patch.dtype == np.uint8 else levels
        if self.fill != "noise":
            patch[...] = levels[:, 0]
            return
        # One draw has 53 random bits: enough for all three channels.
        bits = (rng.random(patch.shape[:2]) * _QUANTILES**3).astype(np.int64)
        for channel in range(3):
            patch[..., channel] = levels[channel].take((bits >> 12 * channel) & (_QUANTILES - 1))


@functools.cache
def _normal_quantiles() -> np.ndarray:
    return np.array([statistics.NormalDist().inv_cdf((n + 0.5) / _QUANTILES) for n in range(_QUANTILES)], np.float32)
