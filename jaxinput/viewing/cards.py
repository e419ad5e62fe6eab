"""A row of a batch as a picture with marks on it, which the page and the contact sheet both draw."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxinput.errors import ConfigError
from jaxinput.ops.mask_crops import BORDER
from jaxinput.transforms.base import Transform
from jaxinput.transforms.box_formats import format_of
from jaxinput.transforms.default_boxes import TargetsAsBoxes
from jaxinput.viewing import overlays, pictures
from jaxinput.viewing.labellers import Canvas, Labeller, Matches, name_of
from jaxinput.viewing.pictures import Tag, colour
from jaxinput.viewing.rows import Fields

LONGEST_SIDE = 800
_MASK_OPACITY = 115


class Marks(NamedTuple):
    """[N, 4] boxes in the canvas's pixels, and their classes."""

    boxes: np.ndarray
    classes: np.ndarray


NO_MARKS = Marks(np.zeros((0, 4)), np.zeros(0, np.int64))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Card:
    """
    Attributes:
        picture, masks: RGB and RGBA, perhaps smaller than the `canvas` that they and the marks share. `masks` also
            shows maps and points.
        instances: The batch's ground truth, or where it has none, `targets`.
        anchors, targets: The positive anchors, and the distinct boxes that their targets decode to.
    """

    title: str
    detail: str = ""
    where: str = ""
    canvas: Canvas
    picture: Image.Image
    masks: Image.Image | None = None
    instances: Marks = NO_MARKS
    anchors: Marks = NO_MARKS
    targets: Marks = NO_MARKS
    tags: Sequence[Tag] = ()


def card_of(title: str, fields: Fields, steps: Sequence[Transform], names: Mapping[int, str]) -> Card:
    tags: list[Tag] = []
    if "images" in fields:
        picture = pictures.photograph(fields["images"], steps)
    elif "videos" in fields:
        picture, tags = pictures.film(fields["videos"], steps)
    elif "spectrograms" in fields:
        picture, tags = pictures.spectrogram(fields["spectrograms"], steps)
    else:
        raise ConfigError(f"There is no image, video or spectrogram to draw. The batch has: {', '.join(fields)}.")
    canvas = picture.height, picture.width
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    card = Card(title=title, detail=labels_of(fields, names), canvas=canvas, picture=picture, tags=tags)
    if "images" not in fields:
        return card
    card = _with_instances(card, fields, steps, names)
    form = format_of(steps, fields, canvas)
    layer = overlays.overlay(fields, overlays.kinds_among(steps), canvas, picture.size, form)
    if layer is not None and card.masks is not None:
        layer = Image.alpha_composite(card.masks, layer)
    return dataclasses.replace(card, masks=layer or card.masks)


def _with_instances(card: Card, fields: Fields, steps: Sequence[Transform], names: Mapping[int, str]) -> Card:
    labeller, table = Labeller.among(steps), _ground_truth(fields, steps, card.canvas)
    if labeller is None and table is None:
        return card
    anchors = targets = NO_MARKS
    if labeller is not None:
        matches = labeller.decoded(fields, card.canvas)
        matched = _nearest_classes(matches, table or NO_MARKS) if matches.classes is None else matches.classes
        anchors, targets = Marks(matches.anchors, matched), _distinct(Marks(matches.boxes, matched))
    instances = targets if table is None else table
    classes = instances.classes.tolist()
    counts = [_counted(len(instances.boxes), "box", "boxes")]
    counts += [_counted(len(anchors.boxes), "anchor", "anchors")] if labeller else []
    return dataclasses.replace(
        card,
        detail=" · ".join(filter(None, [card.detail, *counts])),
        masks=None if table is None else _masks(fields, table, card),
        instances=instances,
        anchors=anchors,
        targets=targets,
        tags=[
            Tag(name_of(classes[row], names), instances.boxes[row, 0], instances.boxes[row, 1], colour(classes[row]))
            for row in _largest_first(instances)
        ],
    )


def _ground_truth(fields: Fields, steps: Sequence[Transform], canvas: Canvas) -> Marks | None:
    """The instances in the row's padded table, if it has one."""
    if "groundtruth_data" in fields:
        scale = fields.get("image_scales", fields["image_info"][2] if "image_info" in fields else 1)
        boxes, classes = fields["groundtruth_data"][:, :4] / scale, fields["groundtruth_data"][:, 6]
    elif {"boxes", "classes"} <= fields.keys() and not any(isinstance(step, TargetsAsBoxes) for step in steps):
        boxes, classes = format_of(steps, fields, canvas).boxes_to_pixels(fields["boxes"]), fields["classes"].ravel()
    else:
        return None
    count = np.count_nonzero(classes > 0)
    return Marks(boxes[:count], classes[:count].astype(np.int64))


def _largest_first(marks: Marks) -> list[int]:
    return np.argsort(-(marks.boxes[:, 2:] - marks.boxes[:, :2]).prod(axis=1), kind="stable").tolist()


def _nearest_classes(matches: Matches, table: Marks) -> np.ndarray:
    if not len(table.boxes):
        return np.ones(len(matches.boxes), np.int64)
    return table.classes[np.abs(matches.boxes[:, None] - table.boxes).max(axis=2).argmin(axis=1)]


def _distinct(marks: Marks) -> Marks:
    """One of each group of boxes that differ only by the rounding of their targets, which may be 16-bit."""
    kept, left = [], np.ones(len(marks.boxes), bool)
    while left.any():
        kept.append(first := int(left.argmax()))
        box = marks.boxes[first]
        apart = np.abs(marks.boxes - box).max(axis=1) > 0.5 + 0.02 * (box[2:] - box[:2]).max()
        left &= apart | (marks.classes != marks.classes[first])
    return Marks(marks.boxes[kept], marks.classes[kept])


def _masks(fields: Fields, instances: Marks, card: Card) -> Image.Image | None:
    key = next((key for key in ("cropped_gt_masks", "image_masks", "masks") if np.ndim(fields.get(key, 0)) == 3), None)
    if key is None:
        return None
    overlay = Image.new("RGBA", card.canvas[::-1])
    for row in (row for row in _largest_first(instances) if row < len(fields[key])):
        mask, box, number = fields[key][row], instances.boxes[row].round().astype(int), instances.classes[row]
        corner, cropped = (0, 0), key == "cropped_gt_masks"
        shape = Image.fromarray((mask.astype(np.float32).clip(0, 1) * 255).astype(np.uint8))
        shape = shape if cropped else shape.resize(overlay.size)  # They may have been downsampled.
        if cropped:
            top, left, bottom, right = box.tolist()
            inside = shape.crop((BORDER, BORDER, shape.width - BORDER, shape.height - BORDER))
            corner = (left, top)
            shape = inside.resize((max(right - left, 1), max(bottom - top, 1)), Image.Resampling.BILINEAR)
        overlay.paste(f"{colour(number)}{_MASK_OPACITY:02x}", corner, shape.point(lambda value: 255 * (value > 127)))
    return overlay.resize(card.picture.size, Image.Resampling.NEAREST)


def labels_of(fields: Fields, names: Mapping[int, str]) -> str:
    weights = fields.get("soft_labels", fields.get("labels"))
    if weights is None or weights.ndim > 1:
        return ""
    if weights.ndim == 0:
        return name_of(int(weights), names) if weights >= 0 else "no label"
    weights = weights.astype(np.float64)
    largest = [number for number in np.argsort(-weights, kind="stable")[:3].tolist() if weights[number] >= 0.005]
    return ", ".join(f"{name_of(number, names)} ({weights[number]:.0%})" for number in largest)


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
