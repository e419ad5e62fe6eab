"""The detectors' labellers, seen alike: their anchors in pixels, their threshold, and the way back from targets."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput.ops import matching
from jaxinput.ops.anchors import Anchors
from jaxinput.source import Source
from jaxinput.transforms.base import Transform
from jaxinput.transforms.class_map import MapClasses, MergeClasses
from jaxinput.transforms.default_boxes import LabelDefaultBoxes
from jaxinput.transforms.labels import LabelAnchors
from jaxinput.transforms.proposals import LabelProposals

Canvas = tuple[int, int]


class Matches(NamedTuple):
    """One image's positive anchors, [P, 4] in pixels, with the boxes and classes that their targets stand for."""

    anchors: np.ndarray
    boxes: np.ndarray
    classes: np.ndarray | None  # A region proposal network's targets have none.


@dataclasses.dataclass(frozen=True)
class Labeller:
    step: LabelAnchors | LabelProposals | LabelDefaultBoxes

    @staticmethod
    def among(steps: Sequence[Transform]) -> "Labeller | None":
        kinds = (LabelAnchors, LabelProposals, LabelDefaultBoxes)
        return next((Labeller(step) for step in steps if isinstance(step, kinds)), None)

    @property
    def threshold(self) -> float:
        step = self.step
        return step.rpn_positive_overlap if isinstance(step, LabelProposals) else step.matched_threshold

    def changed(self, settings: Mapping[str, Any]) -> "Labeller":
        return Labeller(dataclasses.replace(self.step, **settings))

    def anchors(self, canvas: Canvas) -> tuple[Anchors, np.ndarray]:
        """The anchors, and the four factors that bring their corners to pixels."""
        if isinstance(self.step, LabelDefaultBoxes):
            return self.step.anchors, np.array(canvas * 2, np.float32)
        return self.step.anchors_for(canvas), np.ones(4, np.float32)

    def positives(self, canvas: Canvas, boxes: np.ndarray) -> np.ndarray:
        """How many anchors of each level the matcher gives to these pixel boxes."""
        anchors, unit = self.anchors(canvas)
        index, _ = matching.match(
            (boxes / unit).astype(np.float32),
            anchors,
            matched_threshold=self.threshold,
            unmatched_threshold=self.threshold,
        )
        starts = list(anchors.level_starts.values())
        return np.bincount(np.searchsorted(starts, index, "right") - 1, minlength=len(starts))

    def decoded(self, fields: Mapping[str, np.ndarray], canvas: Canvas) -> Matches:
        """Reads one row's targets back."""
        anchors, unit = self.anchors(canvas)

        def joined(name: str) -> np.ndarray:
            return np.concatenate([fields[f"{name}_{level}"].ravel() for level in anchors.level_shapes])

        classes: np.ndarray | None
        if isinstance(self.step, LabelDefaultBoxes):
            keys = ("box_targets", "cls_targets") if "box_targets" in fields else ("boxes", "classes")
            targets, classes = fields[keys[0]], fields[keys[1]]
        elif isinstance(self.step, LabelAnchors):
            targets, classes = joined("box_targets").reshape(-1, 4), joined("cls_targets") + 1
        else:
            targets, classes = joined("box_targets").reshape(-1, 4), None
        # Every positive of a proposal network has a box target, but only the sampled ones have a score.
        rows = np.flatnonzero(targets.any(axis=1) | (joined("score_targets") == 1) if classes is None else classes > 0)
        boxes = self.step.box_coder.decode(targets[rows], anchors.boxes[rows])
        return Matches(anchors.boxes[rows] * unit, boxes * unit, None if classes is None else classes[rows])


def class_names(source: Source, steps: Sequence[Transform]) -> Mapping[int, str]:
    """The names of the classes as `steps` leave them numbered."""
    names = source.class_names
    for step in steps:
        if isinstance(step, MapClasses):
            names = {new: names.get(old, f"class {old}") for new, old in enumerate(step.ids_for(source.class_names), 1)}
        elif isinstance(step, MergeClasses):
            names = {1: "object"}
    return names


def name_of(number: int, names: Mapping[int, str]) -> str:
    return str(names.get(number, f"class {number}"))
