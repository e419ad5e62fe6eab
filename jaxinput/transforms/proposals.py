"""Training targets for the region proposal network of a two-stage detector."""

import dataclasses
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, noted
from jaxinput.ops.anchor_sampling import sample_balanced
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.ops.deferred import Expander, Scatter, widening
from jaxinput.ops.targets import BoxTargets, level_targets
from jaxinput.settings import Count, Positive, Probability, Threshold
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import RandomMap
from jaxinput.transforms.labels import Aspects, Labeller, Level, Pyramid, assign

RPN_BOX_CODER = BoxCoder(add_epsilon=True)
_BOX_TARGETS = BoxTargets(coder=RPN_BOX_CODER)
_NOT_SAMPLED = -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Proposals(Pyramid):
    """The settings of a region proposal network, which its labeller and recipes share.

    Attributes:
        rpn_positive_overlap, rpn_negative_overlap: Anchors whose best IoU lies between them are never sampled.
        rpn_batch_size_per_im: How many anchors of an image are sampled.
        rpn_fg_fraction: The most of those that may be positive.
    """

    min_level: Level = 2
    max_level: Level = 6
    num_scales: Count = 1
    aspect_ratios: Aspects = ((1.0, 1.0), (1.4, 0.7), (0.7, 1.4))
    anchor_scale: Positive | tuple[Positive, ...] = 8.0
    rpn_positive_overlap: Threshold = 0.7
    rpn_negative_overlap: Threshold = 0.3
    rpn_batch_size_per_im: Count = 256
    rpn_fg_fraction: Probability = 0.5

    def validate(self) -> None:
        super().validate()
        if self.rpn_negative_overlap > self.rpn_positive_overlap:
            raise ConfigError(
                f"rpn_negative_overlap={self.rpn_negative_overlap} is above "
                f"rpn_positive_overlap={self.rpn_positive_overlap}. Lower it to that at most."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelProposals(Proposals, Labeller, RandomMap):
    """Matches boxes to the anchors of the image's canvas, so it comes after `Pad`, and samples those anchors.

    Adds, per level, `score_targets_<l>` (1 for a sampled positive, 0 for a sampled negative, otherwise -1) and
    `box_targets_<l>`, which is set for every positive, sampled or not.

    Attributes:
        flat_targets: One row per anchor, in place of the level's grid.
    """

    name: str = "label_anchors"
    flat_targets: bool = False

    @property
    def box_coder(self) -> BoxCoder:
        return RPN_BOX_CODER

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        anchors = self.anchors_for(image_of(example).size)
        matches = assign(example, boxes_of(example), anchors, self.rpn_positive_overlap, self.rpn_negative_overlap)
        positive = matches.owner >= 0
        positives = matches._replace(index=matches.index[positive], owner=matches.owner[positive])
        foreground, background = sample_balanced(
            positives.index,
            matches.index,
            len(anchors),
            count=self.rpn_batch_size_per_im,
            positive_share=self.rpn_fg_fraction,
            uniform=rng.random,
        )
        sampled = np.concatenate([foreground, background])
        scores = np.zeros((len(sampled), 1), np.int32)
        scores[: len(foreground)] = 1
        example = noted(example, labelled_by=self.name)
        example |= level_targets("box_targets", positives, _BOX_TARGETS, flat=self.flat_targets)
        for level, (rows, columns, slots) in anchors.level_shapes.items():
            shape = (rows * columns * slots, 1) if self.flat_targets else (rows, columns, slots)
            start = anchors.level_starts[level]
            example[f"score_targets_{level}"] = _Scores(shape, _NOT_SAMPLED, sampled, scores, start)
        return example

    def padding(self, key: str) -> int | None:
        return _NOT_SAMPLED if key.startswith("score_targets_") else None


class _Scores(Scatter):
    """Score targets, which travel as int8 in compact batches."""

    def compact(self, key: str, capacity: int) -> dict[str, Any]:
        return {key: self.astype(np.int8)}

    def expander(self, key: str) -> Expander:
        return widening(key, self.dtype)
