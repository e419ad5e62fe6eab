"""Several views of each image, for self-supervised learning."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Annotated

import msgspec

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.recipes.base import Mode
from jaxinput.recipes.images import ImageRecipe
from jaxinput.settings import Probability, Size, Threshold
from jaxinput.transforms.base import Transform
from jaxinput.transforms.colour_jitter import HueShift, Spread
from jaxinput.transforms.resizes import Interpolation

Chances = tuple[Probability, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiView(ImageRecipe):
    """Gives `images` as [B, views, H, W, 3], and on request `local_images`, from one decode. The defaults are SimCLR's.

    Evaluation and prediction give one view, the central crop.

    Attributes:
        num_views, image_size, area_range: Of the views in `images`; see `transforms.RandomResizedCrop`.
        num_local_views, local_size, local_area_range: Of those in `local_images`.
        color_jitter, jitter_probability: Brightness, contrast, saturation and hue as torchvision means them, and the
            share of views that get them.
        grayscale_probability: The share of views that become grey.
        blur_probabilities, solarize_probabilities: For each view in turn. A short list repeats.
        local_blur_probability: For every local view. Those are not solarized.
        crop_fraction: The share of the short side that the central crop covers.
    """

    num_views: Annotated[int, msgspec.Meta(ge=1, le=64)] = 2
    image_size: Size = 224
    area_range: tuple[Threshold, Threshold] = (0.08, 1.0)
    num_local_views: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0
    local_size: Size = 96
    local_area_range: tuple[Threshold, Threshold] = (0.05, 0.4)
    color_jitter: tuple[Spread, Spread, Spread, HueShift] = (0.8, 0.8, 0.8, 0.2)
    jitter_probability: Probability = 0.8
    grayscale_probability: Probability = 0.2
    blur_probabilities: Chances = (0.5,)
    solarize_probabilities: Chances = (0.0,)
    local_blur_probability: Probability = 0.5
    crop_fraction: Threshold = 0.875
    interpolation: Interpolation = "bicubic"

    def validate(self) -> None:
        for name in ("blur_probabilities", "solarize_probabilities"):
            if not getattr(self, name):
                raise ConfigError(f"{name} is empty. Give one for each view, or one for all, such as [0].")
        for name in self.changed_settings().keys() & {"layout", "space_to_depth", "merge_rows"}:
            raise ConfigError(f"MultiView gives [B, views, H, W, 3] only. Leave {name} out, and reshape in the model.")
        if self.scaled_decoding:
            raise ConfigError("scaled_decoding would decode the image once for each view. Leave it out.")
        super().validate()

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        size, method = self.image_size, self.interpolation
        if mode != "train":
            crop = t.ResizedCenterCrop(image_size=size, interpolation=method, crop_fraction=self.crop_fraction)
            return [t.Decode(), t.Views(views=[[crop, self._normalize(), t.Cast(dtype=self.dtype)]])]
        chances = zip(itertools.cycle(self.blur_probabilities), itertools.cycle(self.solarize_probabilities))
        views = [self.view(size, self.area_range, *each) for each in itertools.islice(chances, self.num_views)]
        local = [self.view(self.local_size, self.local_area_range, self.local_blur_probability, 0)]
        return [
            t.Decode(),
            t.Views(name="local_views", key="local_images", views=local * count)
            if (count := self.num_local_views)
            else None,
            t.Views(views=views),
        ]

    def view(self, size: Size, area_range: tuple[float, float], blur: float, solarize: float) -> list[Transform | None]:
        """The transforms of one training view. A subclass may change them."""
        brightness, contrast, saturation, hue = self.color_jitter
        return [
            t.RandomResizedCrop(image_size=size, interpolation=self.interpolation, area_range=area_range),
            t.RandomFlip() if self.input_rand_hflip else None,
            t.TorchvisionColorJitter(
                brightness=brightness,
                contrast=contrast,
                saturation=saturation,
                hue=hue,
                probability=self.jitter_probability,
            ),
            t.RandomGrayscale(probability=self.grayscale_probability),
            t.GaussianBlur(probability=blur),
            t.RandomSolarize(probability=solarize),
            self._normalize(),
            t.Cast(dtype=self.dtype),
        ]

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return ()
