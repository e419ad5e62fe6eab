"""What the transforms that put several examples into one image share."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, instance_keys, noted, require
from jaxinput.fields import Kind, Points, Target
from jaxinput.ops import boxes as box_ops
from jaxinput.ops import warp_parts
from jaxinput.ops.compositing import Patch
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.warp import Warp
from jaxinput.source import Source
from jaxinput.transforms.access import image_of
from jaxinput.transforms.base import Transform
from jaxinput.transforms.instances import GroundTruth
from jaxinput.transforms.warping import is_kept, located_fields, warped

#: Pixels. Resampling blurs anything thinner into its surroundings.
MIN_SIDE = 2.0


def unpadded(example: Example, image: DeferredImage) -> Example:
    """The example without its padding, showing `image`, which has none. As a part, it needs no way back."""
    padded, example = image_of(example), noted(example, warps=())
    if padded.extent == padded.size:
        return {**example, "image": image}
    unpad = warp_parts.Unpad(padded.size, padded.origin, padded.extent, padded.size)
    return warped(example, Warp(padded.size, (unpad,)), moved=image)


def with_patches(example: Example) -> Example:
    """The example with its `masks` as a list of patches, which `joined` takes."""
    if "masks" not in example:
        return example
    masks = DeferredMasks.of(example["masks"], image_of(example).size)
    inside = masks.unpadded()
    return {**example, "masks": [Patch(inside[row], *masks.origin) for row in np.arange(len(masks))[:, None]]}


def joinable(transform: Transform, example: Example, *, image_points: bool) -> tuple[Example, list[str]]:
    """The example less the fields that cannot be joined, and the keys of its maps. Asking for such a field is refused.

    `image_points` says whether points that belong to no instance can stay.
    """
    kinds, per_instance = located_fields(example, image_of(example).size), instance_keys(example)
    unfit = {key: reason for key in kinds if (reason := _unfit(key, kinds[key], image_points or key in per_instance))}
    for key, reason in unfit.items():
        if is_kept(example, key):
            raise ConfigError(f"{type(transform).__name__} cannot join the field {key!r} of two images: {reason}.")
    maps = [key for key, kind in kinds.items() if not isinstance(kind, Points) and key not in unfit]
    return {key: value for key, value in example.items() if key not in unfit} if unfit else example, maps


def joined(
    transform: Transform,
    example: Example,
    parts: Sequence[Example],
    maps: Sequence[str],
    join_map: Callable[[list], np.ndarray],
    boxes: np.ndarray | None = None,
) -> Example:
    """`example` with the instances and the `maps` of all `parts`, which lie on one canvas.

    The parts' `masks` are lists of patches. `boxes`, if given, replace theirs. `areas` are the new boxes'.
    """
    result = noted(example, combined_by=transform.name)
    for key in maps:
        result[key] = join_map([require(part, key, "Joining examples") for part in parts])
    for key in instance_keys(example):
        if key == "masks":
            if any("masks" not in part for part in parts):
                raise DataError("An example without masks was drawn to join one that has them. Give all of them masks.")
            result[key] = [patch for part in parts for patch in part[key]]
        elif key == "boxes" and boxes is not None:
            result[key] = boxes
        elif key == "areas":
            result[key] = box_ops.areas(result["boxes"]) * np.float32(example.get("image_scales", 1)) ** 2
        else:
            columns = [np.asarray(require(part, key, "Joining examples")) for part in parts]
            result[key] = np.concatenate([column for column in columns if len(column)] or columns[:1])
    return result


def check_before_targets(step: Transform, source: Source, earlier: Sequence[Transform]) -> None:
    """Refuses a dataset without boxes, and a place in the list at which the targets have been made already."""
    kind = type(step).__name__
    if source.known_to_lack("boxes"):
        raise ConfigError(f"{kind} needs boxes, and this dataset has none. For classification, use MixUp or CutMix.")
    for other in earlier:
        if other.makes_targets or isinstance(other, GroundTruth) or other.name == "label_anchors":
            raise ConfigError(
                f"{kind} comes after the step {other.name!r}, which has used the boxes already. Insert it with "
                'after="resize".'
            )


def _unfit(key: str, kind: Kind, points_can_stay: bool) -> str | None:
    if isinstance(kind, Target):
        return "it is a target. Make it in a later transform"
    if isinstance(kind, Points) and not points_can_stay:
        return "its points belong to no instance. If they do, declare it with per_instance=True"
    return "the ids of their segments would clash. Use `masks`" if key == "segment_map" else None
