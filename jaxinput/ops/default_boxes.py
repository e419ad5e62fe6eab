"""SSD's anchors, which its paper calls default boxes, in fractions of the image."""

import functools
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxinput.ops.anchors import Anchors
from jaxinput.ops.targets import AnchorTargets, Assignment, Coded, Matches


class DefaultBoxSet(NamedTuple):
    """One set of boxes in both orders. Within a level, shape-major goes by shape, row and column."""

    shape_major: Anchors
    cell_major: Anchors
    cell_major_row: np.ndarray  # int32 [A]: where each shape-major box is in the other order.


@functools.lru_cache(maxsize=16)
def default_boxes(
    image_size: int, steps: tuple[int, ...], scales: tuple[float, ...], aspect_ratios: tuple[tuple[float, ...], ...]
) -> DefaultBoxSet:
    """Centres and sides are limited to [0, 1], but corners are not. They are computed in float64 and rounded once."""
    levels, level_shapes, sources, start = [], {}, [], 0
    for level, (step, ratios) in enumerate(zip(steps, aspect_ratios, strict=True)):
        side, larger = scales[level] / image_size, scales[level + 1] / image_size
        shapes = [(side, side), (math.sqrt(side * larger),) * 2]
        for root in map(math.sqrt, ratios):
            shapes += [(side / root, side * root), (side * root, side / root)]
        radii = np.clip(shapes, 0, 1)[:, None] / 2
        cells = -(-image_size // step)
        along = ((np.arange(cells) + 0.5) / (image_size / step)).clip(0, 1)
        centres = np.stack(np.meshgrid(along, along, indexing="ij"), axis=-1).reshape(-1, 2)
        levels.append(np.concatenate([centres - radii, centres + radii], axis=-1).reshape(-1, 4))
        level_shapes[level] = (cells, cells, len(shapes))
        sources.append(start + np.arange(len(levels[-1])).reshape(len(shapes), -1).T.ravel())
        start += len(levels[-1])
    boxes, source = np.concatenate(levels), np.concatenate(sources)
    return DefaultBoxSet(
        Anchors(boxes, level_shapes, shape_major=True),
        Anchors(boxes[source], level_shapes),
        np.argsort(source).astype(np.int32),
    )


class DecodedTargets(AnchorTargets):
    """float32 [A, 4], what the box targets decode to: a matched anchor's box, and any other anchor itself."""

    def __init__(self, assignment: Assignment) -> None:
        """No anchor of `assignment` may be IGNORED."""
        super().__init__(Coded(assignment, _MatchedBoxes()), assignment.anchors.boxes.shape)

    def write(self, out: np.ndarray) -> None:
        out[:] = self.coded.assignment.anchors.boxes
        out[self.coded.assignment.index] = self.coded.values()


class _MatchedBoxes:
    dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    width: ClassVar[int] = 4
    background = 0.0

    def sparse(self, assignment: Assignment) -> np.ndarray:
        return assignment.boxes[assignment.owner]

    def dense(self, matches: Matches, anchors: np.ndarray) -> list[Any]:
        xp = matches.owner.__array_namespace__()
        return [xp.where(matches.owner >= 0, matches.boxes[c], anchors[:, c]) for c in range(4)]
