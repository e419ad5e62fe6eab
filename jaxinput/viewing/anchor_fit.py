"""Do the anchors fit the data? Measured on the boxes as the labeller gets them."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxinput.loading.loader import Loader
from jaxinput.viewing.grids import Grids
from jaxinput.viewing.labellers import Canvas, Labeller, class_names, name_of
from jaxinput.viewing.rows import Labelled, sampled_boxes
from jaxinput.viewing.suggestions import best_settings

SAMPLE_SIZE = 1000
#: Proposal networks ask for 0.7 and let most boxes claim their best anchor, so the verdict asks no more than this.
VERDICT_IOU = 0.5
_GOOD, _POOR = 0.5, 0.3
NORMAL = "On COCO, the published detectors reach 53% to 85% at 0.5."
_LEAST_GAIN = 0.03
_SIZE_EDGES = (8, 16, 32, 64, 128, 256, 512)
_CHUNK = 1 << 14


class Group(NamedTuple):
    """Some of the boxes, and how many of them reach no anchor's threshold."""

    name: str
    boxes: int
    missed: int


class Suggestion(NamedTuple):
    """Recipe settings, the share of the boxes that would reach an anchor's threshold, and the anchors an image."""

    settings: dict[str, Any]
    matched_share: float
    num_anchors: int

    @property
    def flags(self) -> str:
        """The settings for the command line."""
        values = {name: json.dumps(value, separators=(",", ":")) for name, value in self.settings.items()}
        return " ".join(
            f"--set '{name}={text}'" if "[" in text else f"--set {name}={text}" for name, text in values.items()
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AnchorFit:
    """A box that reaches no anchor's threshold still claims its best anchor, and so trains with one poor match.

    Attributes:
        sides, ious: Of each sampled box: its height and width in canvas pixels, and its best IoU.
        anchor_sides: The height and width of each shape of anchor.
        by_size: By the square root of the area.
        positives: Per level, the mean number of positive anchors an image.
        suggestions: Cheapest first. Each is clearly better than the one before it.
    """

    examples: int
    threshold: float
    num_anchors: int
    sides: np.ndarray = dataclasses.field(repr=False)
    ious: np.ndarray = dataclasses.field(repr=False)
    anchor_sides: np.ndarray = dataclasses.field(repr=False)
    by_size: list[Group]
    by_class: list[Group]
    positives: dict[int, float]
    suggestions: list[Suggestion]

    @property
    def matched_share(self) -> float:
        """The share of the boxes that reach some anchor's threshold."""
        return float(np.mean(self.ious >= self.threshold))

    @property
    def grade(self) -> Literal["good", "fair", "poor"]:
        share = np.mean(self.ious >= min(self.threshold, VERDICT_IOU))
        return "good" if share >= _GOOD else "fair" if share >= _POOR else "poor"

    @property
    def verdict(self) -> str:
        return {
            "good": "The anchors fit this data.",
            "fair": "The anchors fit this data in part.",
            "poor": "The anchors don't fit this data.",
        }[self.grade]

    @property
    def evidence(self) -> str:
        text = f"{self.matched_share:.0%} of {len(self.ious):,} boxes reach an anchor at IoU {self.threshold:g}"
        if self.threshold > VERDICT_IOU:
            text += f", and {np.mean(self.ious >= VERDICT_IOU):.0%} at {VERDICT_IOU}"
        return f"{text}."


def measure_fit(loader: Loader) -> AnchorFit | None:
    steps = loader.recipe.transforms(loader.mode)
    labeller = Labeller.among(steps)
    if labeller is None:
        return None
    earlier = steps[: steps.index(labeller.step)]
    sample = sorted(sampled_boxes(loader, earlier, SAMPLE_SIZE), key=lambda each: each.canvas)
    if not any(len(each.boxes) for each in sample):
        return None
    boxes, classes = np.concatenate([each.boxes for each in sample]), np.concatenate([each.classes for each in sample])
    canvas = collections.Counter(each.canvas for each in sample).most_common(1)[0][0]
    anchors, unit = labeller.anchors(canvas)
    sides, ious = boxes[:, 2:] - boxes[:, :2], _best_ious(labeller, sample)
    missed, names = ious < labeller.threshold, class_names(loader.source, earlier)

    edges = ("", *_SIZE_EDGES, "")
    sizes = {n: f"{edges[n]} to {edges[n + 1]}" for n in range(1, len(_SIZE_EDGES))}
    sizes |= {0: f"under {_SIZE_EDGES[0]}", len(_SIZE_EDGES): f"{_SIZE_EDGES[-1]} or more"}
    positives = np.mean([labeller.positives(each.canvas, each.boxes) for each in sample], axis=0)
    return AnchorFit(
        examples=len(sample),
        threshold=labeller.threshold,
        num_anchors=len(anchors),
        sides=sides,
        ious=ious,
        anchor_sides=Grids.of(anchors, unit).sides,
        by_size=_groups(np.digitize(np.sqrt(sides.prod(axis=1)), _SIZE_EDGES), missed, sizes),
        by_class=sorted(_groups(classes, missed, names), key=lambda group: (-group.missed, -group.boxes)),
        positives=dict(zip(anchors.level_shapes, positives.tolist(), strict=True)),
        suggestions=_suggestions(labeller, sample, canvas, boxes, 1 - float(missed.mean())),
    )


def _best_ious(labeller: Labeller, sample: Sequence[Labelled]) -> np.ndarray:
    """Of the boxes of a sample that is sorted by canvas."""
    ious = []
    for canvas in dict.fromkeys(each.canvas for each in sample):
        grids = Grids.of(*labeller.anchors(canvas))
        boxes = np.concatenate([each.boxes for each in sample if each.canvas == canvas])
        ious += [grids.ious(boxes[at : at + _CHUNK]).max(axis=0) for at in range(0, len(boxes), _CHUNK)]
    return np.concatenate(ious)


def _suggestions(
    labeller: Labeller, sample: Sequence[Labelled], canvas: Canvas, boxes: np.ndarray, share: float
) -> list[Suggestion]:
    """The search works on a model of the grids and some of the boxes, so its finds are measured again here."""
    found = []
    for settings in best_settings(labeller, canvas, boxes):
        changed = labeller.changed(settings)
        reached = float(np.mean(_best_ious(changed, sample) >= labeller.threshold))
        if reached >= share + _LEAST_GAIN:
            found.append(Suggestion(settings, reached, len(changed.anchors(canvas)[0])))
            share = reached
    return found


def _groups(keys: np.ndarray, missed: np.ndarray, names: Mapping[int, str]) -> list[Group]:
    distinct, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return [
        Group(name_of(int(key), names), int(count), int(lost))
        for key, count, lost in zip(distinct, counts, np.bincount(which, missed), strict=True)
    ]
