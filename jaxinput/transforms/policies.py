"""Augmentation policies for detection. They act on pixels of 0..255, so they come before `Normalize`."""

import dataclasses
from typing import Annotated, Literal

import msgspec
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.ops import boxes as box_ops
from jaxinput.ops.augment import gridmask, policies
from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.augment.operations import Scene
from jaxinput.ops.augment.tables import POLICIES
from jaxinput.ops.image import PLAIN, DeferredImage
from jaxinput.ops.warp import Warp
from jaxinput.settings import Probability, unknown_name
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import RandomMap
from jaxinput.transforms.warping import warped

Policy = Literal["v0", "v1", "v2", "v3", "test"]
Repeats = Annotated[int, msgspec.Meta(ge=1, le=100)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoAugment(RandomMap):
    """Runs one sub-policy of a learned policy. Every field follows, and a box that leaves is dropped.

    Attributes:
        keep_border_strips: Bring a box that leaves the image back as a strip 5% wide on the border, which
            counts as an object. That is a fault of the EfficientDet reader, offered to repeat its results.
    """

    name: str = "auto_augment"
    policy: Policy = "v0"
    keep_border_strips: bool = False

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        scene = _scene(example, self.name, self.keep_border_strips)
        return _showing(example, policies.auto_augment(scene, POLICIES[self.policy], Draws(rng)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandAugment(RandomMap):
    """Applies `num_layers` of ten operations, picked uniformly. The defaults are the EfficientDet reader's.

    Attributes:
        magnitude: The level of every operation. The learned policies use 0 to 10.
        keep_border_strips: See `AutoAugment`.
    """

    name: str = "rand_augment"
    num_layers: Repeats = 1
    magnitude: Annotated[float, msgspec.Meta(ge=0, le=30)] = 15.0
    keep_border_strips: bool = False

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        scene = _scene(example, self.name, self.keep_border_strips)
        result = policies.rand_augment(scene, Draws(rng), num_layers=self.num_layers, magnitude=self.magnitude)
        return _showing(example, result)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugMix(RandomMap):
    """Mixes the image with augmented copies of itself. None is moved as a whole, so boxes and masks stay.

    Attributes:
        width: The number of copies.
        depth: How often each copy goes through the sub-policy that is picked; below 1, one to three times.
        alpha: The parameter of the Dirichlet weights of the copies, and of their Beta share of the result.
    """

    name: str = "aug_mix"
    policy: Policy = "v0"
    width: Repeats = 3
    depth: Annotated[int, msgspec.Meta(le=100)] = -1
    alpha: Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)] = 1.0

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        scene, policy = _scene(example, self.name), POLICIES[self.policy]
        image = policies.aug_mix(scene, policy, Draws(rng), width=self.width, depth=self.depth, alpha=self.alpha)
        return {**example, "image": repainted(example, image)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridMask(RandomMap):
    """Blackens the squares between the bands of a tilted grid. Boxes and masks stay.

    The defaults are what the EfficientDet reader really does when it asks for 0.5 and for up to 10 degrees.

    Attributes:
        probability: The share of images that are masked.
        ratio: The part of the grid's period that a band covers.
        degrees, angle_distribution: The tilt is "normal" with mean `-degrees` and deviation `degrees`, or
            "uniform" between `-degrees` and `degrees`.
    """

    name: str = "grid_mask"
    probability: Probability = 0.691
    ratio: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.6
    degrees: Annotated[float, msgspec.Meta(ge=0, le=360)] = 10.0
    angle_distribution: Literal["normal", "uniform"] = "normal"

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        draws = Draws(rng)
        if not draws.chance(self.probability):
            return example
        tilt = draws.normal() - 1 if self.angle_distribution == "normal" else draws.uniform(-1, 1)
        grid = gridmask.draw_grid(*image_of(example).size, tilt * self.degrees, draws)
        if grid is None:
            return example
        masked = gridmask.grid_mask(pixels_of(example, self.name), grid, ratio=self.ratio)
        return {**example, "image": repainted(example, masked)}


def policy_transform(name: str) -> RandomMap:
    """The transform that a value of the EfficientDet reader's `autoaugment_policy` stands for."""
    if name == "randaug":
        return RandAugment()
    if name not in POLICIES:
        raise unknown_name("There is no autoaugment_policy", name, [*POLICIES, "randaug"])
    return AutoAugment(policy=name)  # type: ignore[arg-type]


def pixels_of(example: Example, step: str) -> np.ndarray:
    """The image as it stands, rounded to uint8 if it has been resized."""
    image = image_of(example)
    if image.normalized or not image.from_bytes:
        raise ConfigError(
            f"The step {step!r} needs uint8 pixels, but the image is normalised or has become {image.dtype}. "
            'Put the step earlier, as with insert(step, before="flip").'
        )
    if image.unmoved and image.size == image.stored_size and type(image.pixels) is np.ndarray and image.stored_as_bytes:
        return np.require(image.pixels, requirements=["C", "W"])  # Numba compiles anew for read-only arrays.
    return np.asarray(image.astype(np.uint8))


def _scene(example: Example, step: str, keep_border_strips: bool = False) -> Scene:
    image = pixels_of(example, step)
    boxes = boxes_of(example) if "boxes" in example else np.empty((0, 4))
    return Scene(image, box_ops.to_fractions(boxes, *image.shape[:2]), keep_border_strips)


def repainted(example: Example, pixels: np.ndarray) -> np.ndarray | DeferredImage:
    """The example's new image. The colour of its padding stays on record, so that all have one compact form."""
    image = image_of(example)
    return pixels if image.tone is PLAIN else image.showing(pixels)


def _showing(example: Example, scene: Scene) -> Example:
    image = repainted(example, scene.image)
    return {**warped(example, Warp(image_of(example).size, scene.moves), moved=image), "image": image}
