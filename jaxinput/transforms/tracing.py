"""Runs a record's transforms again to learn its geometry, and notices what users' functions change without a warp."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import GEOMETRY, Example, geometry_of, noted, shape_of
from jaxinput.ops.picture import Size
from jaxinput.ops.warp import Warp
from jaxinput.source import image_size
from jaxinput.transforms.base import BatchStep, Combine, RandomMap, Transform
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.user import is_users
from jaxinput.transforms.warping import Geometric

SIZE, BOXES, CLASSES = "changed the image's size", "moved boxes", "changed classes"
_PIXEL_TOLERANCE = 0.01  # Float32 rounding.


def traced(transforms: Sequence[Transform]) -> list[Transform]:
    """The part of a list that decides the geometry. It decodes no image unless a user's transform may look at it."""
    steps: list[Transform] = []
    after_targets = False
    for step in transforms:
        after_targets |= step.makes_targets
        if is_users(step) and not isinstance(step, Geometric | Combine | BatchStep):
            steps.append(_Watched(name=step.name, until_step=step.until_step, step=step, after_targets=after_targets))
        else:
            steps.append(step)
            if step.makes_targets and not step.allows_padding:
                break
    if any(is_users(step) or isinstance(step, _Watched) for step in steps):
        return steps
    return [dataclasses.replace(step, scaled=True) if isinstance(step, Decode) else step for step in steps]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Watched(RandomMap):
    """Notes in the example's `Geometry` what `step` changes."""

    step: Any
    #: From then on a step may put images and boxes into any form, as long as it does not change both.
    after_targets: bool

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        step = self.step
        result = step.map(example) if isinstance(step, grain.transforms.Map) else step.random_map(example, rng)
        result = {GEOMETRY: geometry_of(example), **result}
        rows, before, after = _rows_before(example, result), _size(example), _size(result)
        if self.after_targets:
            change = BOXES if rows is None and _repainted(example, result) else None
            if before != after and _values(example) != _values(result):  # A change of layout keeps them all.
                change = SIZE
            elif not change and _renumbered(example, result, rows):
                change = CLASSES
        elif before and after and before != after:
            if rows is not None and _padded(example, result):
                return noted(result, warps=(*geometry_of(result).warps, Warp(before).pad(after)))
            change = SIZE
        else:
            change = BOXES if rows is None else CLASSES if _renumbered(example, result, rows) else None
        return noted(result, unexplained=(*geometry_of(result).unexplained, (self.name, change))) if change else result


def _size(example: Example) -> Size | None:
    try:
        return image_size(example) if isinstance(example.get("image"), bytes) else _two(shape_of(example.get("image")))
    except DataError:  # A format that the user decodes.
        return None


def _two(shape: tuple[int, ...]) -> Size | None:
    return (shape[0], shape[1]) if len(shape) > 1 else None


def _rows_before(example: Example, result: Example) -> np.ndarray | None:
    """bool [M, N]: which box before each box afterwards is, whole or clipped. None if one is none of them."""
    if "boxes" not in example or "boxes" not in result:
        return np.ones((0, 0), bool)
    before, after = (np.asarray(each["boxes"], np.float64) for each in (example, result))
    if before.size % 4 or after.size % 4:
        return None
    before, after = before.reshape(-1, 4), after.reshape(-1, 1, 4)
    clipped = before.clip(0, size * 2) if (size := _size(example)) else before
    whole = np.isclose(after, before, 0, _PIXEL_TOLERANCE, equal_nan=True)
    rows = (whole | ((before != clipped) & np.isclose(after, clipped, 0, 1))).all(axis=2)
    return rows if rows.any(axis=1).all() else None


def _renumbered(example: Example, result: Example, rows: np.ndarray | None) -> bool:
    before, after = (np.asarray(each.get("classes", ())).ravel() for each in (example, result))
    rows = np.eye(len(before), dtype=bool) if rows is None else rows  # Boxes in a new format keep their order.
    if rows.shape != (len(after), len(before)) or before.dtype.kind not in "iuf":
        return False
    padding = (after[:, None] < 1) & (before < 1)
    return not (rows & ((after[:, None] == before) | padding)).any(axis=1).all()


def _values(example: Example) -> int:
    return math.prod(shape_of(example.get("image")))


def _repainted(example: Example, result: Example) -> bool:
    return not np.array_equal(np.asarray(example.get("image")), np.asarray(result.get("image")))


def _padded(example: Example, result: Example) -> bool:
    before, after = np.asarray(example["image"]), np.asarray(result["image"])
    return before.ndim > 1 and np.array_equal(before, after[: before.shape[0], : before.shape[1]])
