"""Refuses a dataset that lacks what a recipe needs, and names the presets that it would fit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxinput.errors import ConfigError
from jaxinput.source import Source
from jaxinput.transforms.user import is_users

if TYPE_CHECKING:
    from jaxinput.recipes.base import Mode, Recipe

#: Presets, by the fields of which they need one.
_PRESETS = {
    ("boxes",): "yolo, detr, rt_detr, fcos, centernet, efficientdet_d0, retinanet, ssd",
    ("keypoints",): "yolo_pose",
    ("quads",): "yolo_obb",
    ("masks",): "mask_rcnn",
    ("label_map", "masks"): "segmentation",
    ("segment_map", "masks"): "panoptic",
    ("depth",): "depth",
    ("text",): "clip",
    ("label",): "classification_imagenet, deit",
    ("image",): "simclr, dino",
    ("video",): "video_clips",
    ("audio",): "gansynth",
}


def require_one_of(source: Source, fields: Sequence[str], recipe: "Recipe", mode: "Mode") -> None:
    """A user's own transform may make the field. A list with one is refused only when a record turns out to lack it."""
    if not all(map(source.known_to_lack, fields)):
        return
    if any(is_users(each) and each.name != "tokenize" for each in recipe.transforms(mode)):
        return
    present = ", ".join(sorted(name for name in source.fields if not name.startswith("_")))
    raise ConfigError(
        f"{type(recipe).__name__} needs {' or '.join(map(repr, fields))}, but this dataset has only: {present}. "
        f'{source.unread_labels() or fitting_presets(source)} Unlabelled images need mode="predict".'
    )


def fitting_presets(source: Source) -> str:
    """A sentence of advice."""
    names = [names for fields, names in _PRESETS.items() if source.fields.intersection(fields)]
    return f"These presets would fit: {', '.join(names)}." if names else "No preset would fit."
