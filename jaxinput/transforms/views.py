"""Several augmented views of one decoded image."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import grain
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, geometry_of, noted
from jaxinput.ops.stacks import Stack
from jaxinput.source import Source
from jaxinput.transforms.access import image_of
from jaxinput.transforms.base import BatchStep, Combine, RandomMap, Transform
from jaxinput.transforms.colour_jitter import ColorJitter
from jaxinput.transforms.user import as_transform, is_users
from jaxinput.transforms.warping import is_kept, located_fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class Views(RandomMap):
    """Runs several lists of transforms on the image, each with its own draws, and stacks the results as [V, H, W, 3].

    Attributes:
        views: A list of transforms for each view. They see the image alone, and all end with one size and dtype.
        key: The field that is made. "images" takes the place of `image`, so it comes last.
    """

    name: str = "views"
    views: Any
    key: str = "images"

    makes_targets: ClassVar[bool] = True

    def validate(self) -> None:
        lists = self.views if isinstance(self.views, list | tuple) else ()
        if not lists or not all(isinstance(each, list | tuple) for each in lists):
            raise ConfigError("Give Views a list of transforms for each view, as in views=[[crop], [crop, blur]].")
        views = tuple(tuple(_in_view(as_transform(each)) for each in view if each is not None) for view in lists)
        object.__setattr__(self, "views", views)
        if self.until_step is not None:
            raise ConfigError("Views cannot stop at a step, since the batch needs them.")

    def changed_settings(self) -> dict[str, Any]:
        views = [[{type(each).__name__: each.changed_settings()} for each in view] for view in self.views]
        return {**super().changed_settings(), "views": views}

    @property
    def runs_users_code(self) -> bool:  # type: ignore[override]
        return any(is_users(each) for view in self.views for each in view)

    def check(self, source: Source, earlier: Sequence[Transform]) -> None:
        if any(isinstance(each, Views) and each.key == "images" for each in earlier):
            raise ConfigError(f"{self.name!r} needs `image`, which the views called `images` replace. Put it earlier.")

    def outputs(self) -> tuple[str, ...]:
        return (self.key,)

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        image, images = image_of(example), []
        for key in ("boxes", "masks", *located_fields(example, image.size)):
            if key in example and is_kept(example, key):
                raise ConfigError(f"The field {key!r} cannot follow several views of the image. Leave it out.")
        for view in self.views:
            result = {"image": image}
            for each in view:
                result = each.map(result) if isinstance(each, grain.transforms.Map) else each.random_map(result, rng)
            images.append(image_of(result))
        if len(forms := sorted({f"{each.dtype} {list(each.shape)}" for each in images})) > 1:
            raise ConfigError(f"The views of {self.name!r} are {' and '.join(forms)}. Give each size its own Views.")
        example = noted(example, unexplained=(*geometry_of(example).unexplained, (self.name, "cut views")))
        if self.key == "images":
            del example["image"]
        return {**example, self.key: Stack(images)}


def _in_view(transform: Transform) -> Transform:
    if isinstance(transform, Combine | BatchStep | Views) or transform.until_step is not None:
        raise ConfigError(f"{transform.name!r} cannot be part of a view, which sees one image and not the step.")
    return dataclasses.replace(transform, _on_host=True) if isinstance(transform, ColorJitter) else transform
