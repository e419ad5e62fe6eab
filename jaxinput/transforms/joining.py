"""What the steps that put several examples' instances into one image share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, instance_keys, require
from jaxinput.ops import boxes as box_ops
from jaxinput.ops.compositing import Patch
from jaxinput.source import Source
from jaxinput.transforms.base import Transform

#: Pixels. Resampling blurs anything thinner into its surroundings.
MIN_SIDE = 2.0
#: The steps after which every detector is done with its boxes.
_TARGET_STEPS = ("label_anchors", "ground_truth", "pad_instances")


class Part(NamedTuple):
    """The instances at `rows` of `example`, with their boxes and masks in the new image."""

    example: Example
    rows: np.ndarray
    boxes: np.ndarray
    masks: list[Patch] | None


def joined(example: Example, parts: Sequence[Part]) -> Example:
    """`example` with the instances of all `parts` in place of its own. `areas` become those of the new boxes."""
    result = {**example, "boxes": np.concatenate([part.boxes for part in parts])}
    for key in instance_keys(example):
        if key == "masks":
            if any(part.masks is None for part in parts):
                raise DataError("An example without masks was drawn to join one that has them. Give all of them masks.")
            result[key] = [patch for part in parts for patch in part.masks or ()]
        elif key == "areas":
            result[key] = box_ops.areas(result["boxes"]) * np.float32(example.get("image_scales", 1)) ** 2
        elif key != "boxes":
            columns = [np.asarray(require(part.example, key, "Joining examples"))[part.rows] for part in parts]
            result[key] = np.concatenate([column for column in columns if len(column)] or columns[:1])
    return result


def check_before_targets(step: Transform, source: Source, earlier: Sequence[Transform]) -> None:
    """Refuses a dataset without boxes, and a place in the list at which the targets have been made already."""
    kind = type(step).__name__
    if source.known_to_lack("boxes"):
        raise ConfigError(f"{kind} needs boxes, and this dataset has none. For classification, use MixUp or CutMix.")
    for other in earlier:
        if other.name in _TARGET_STEPS:
            raise ConfigError(
                f"{kind} comes after the step {other.name!r}, which has used the boxes already. Insert it with "
                'after="resize".'
            )
