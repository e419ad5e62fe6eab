"""Objects cut out of one image by their masks, and pasted onto another."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, require, select_instances
from jaxinput.fields import Points
from jaxinput.ops import warp_parts as parts
from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.compositing import Patch, PatchedMasks, retoned, untoned
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.warp import Warp
from jaxinput.settings import Probability, Threshold
from jaxinput.source import Source
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import Combine, Transform
from jaxinput.transforms.joining import MIN_SIDE, check_before_targets, joinable, joined, unpadded
from jaxinput.transforms.user import Apply
from jaxinput.transforms.warping import located_fields, warped


@dataclasses.dataclass(frozen=True, kw_only=True)
class CopyPaste(Combine):
    """Pastes some objects of another image onto this one. Put it after the resize, which scales the two apart.

    The other image is shrunk if it does not fit this one, and put at a random place. What its objects cover is
    taken out of this image's masks, whose boxes shrink to what is left. Maps take the pasted values, and covered
    points become not visible. Crowds are not pasted.

    Attributes:
        probability: The share of examples that are pasted onto.
        instance_probability: The chance of each of the other image's objects. At least one is taken.
        min_visibility: An instance is dropped if less than this share of its mask stays uncovered.
    """

    name: str = "copy_paste"
    probability: Probability = 1.0
    instance_probability: Threshold = 0.5
    min_visibility: Probability = 0.1

    needs_masks: ClassVar[bool] = True

    @property
    def num_extra(self) -> int:
        return 1

    def check(self, source: Source, earlier: Sequence[Transform]) -> None:
        check_before_targets(self, source, earlier)
        made_later = any(isinstance(step, Apply) and step.key is None for step in earlier)  # By a user's own step.
        if "masks" not in source.fields and (not made_later or source.known_to_lack("masks")):
            raise ConfigError(
                "CopyPaste cuts objects out by their masks, but this dataset has only: "
                f"{', '.join(sorted(source.fields))}. Use a dataset with masks, or Mosaic, which needs none."
            )

    def combine(self, example: Example, rng: np.random.Generator, extra: Callable[[int], Example]) -> Example:
        draws = Draws(rng)
        example, maps = joinable(self, example, image_points=True)
        if not draws.chance(self.probability):
            return example
        other, original = extra(0), image_of(example)
        (image, donor), tone = untoned([original, image_of(other)])
        old, scale = donor.size, min(1.0, image.size[0] / donor.size[0], image.size[1] / donor.size[1])
        height, width = (max(math.floor(side * scale), 1) for side in old)
        top, left = draws.integer(0, image.size[0] - height), draws.integer(0, image.size[1] - width)

        other = warped(unpadded(other, donor), Warp(old, (parts.Zoom(old, (height, width), "half_pixel"),)))
        (y, x), boxes, masks = original.origin, boxes_of(other), _masks(other)
        cover, rows, patches = np.zeros(original.size, bool), [], []
        for row in self._chosen(other, rng):
            patch = _tight(_cut(masks, row, boxes[row]))
            if patch is not None:
                rows.append(row)
                patches.append(Patch(patch.mask, y + top + patch.top, x + left + patch.left))
                _under(cover, patches[-1])[...] |= patch.mask
        pixels = np.asarray(image)
        if (area := _tight(Patch(cover[original.inside], 0, 0))) is not None:
            window = other["image"].cropped(area.top - top, area.left - left, *area.mask.shape)
            np.copyto(_under(pixels, area), np.asarray(window), where=area.mask[..., None])

        pasted = select_instances(other, np.array(rows, np.int64))
        pasted = warped(pasted, Warp((height, width)).pad(original.size, y + top, x + left))
        own = self._uncovered(example, cover)
        both = own, {**pasted, "boxes": _boxes(patches), "masks": patches}
        result = joined(self, own, both, maps, functools.partial(_pasted_map, cover))
        result["image"] = retoned(pixels, tone, [image, donor], original)
        result["masks"] = PatchedMasks(result["masks"], original.size)
        return result

    def _chosen(self, example: Example, rng: np.random.Generator) -> list[int]:
        count = len(example["boxes"])
        rows = np.flatnonzero(np.logical_not(example.get("is_crowd", np.zeros(count, bool))))
        draws = rng.random(len(rows))
        return rows[(draws < self.instance_probability) | (draws == draws.min(initial=1))].tolist()

    def _uncovered(self, example: Example, cover: np.ndarray) -> Example:
        """The example's own instances and points, less what `cover` hides."""
        masks, boxes, rows, patches = _masks(example), boxes_of(example), [], []
        for row, box in enumerate(boxes):
            patch = _cut(masks, row, box)
            annotated = patch.mask.any() or masks.stored(row).any()
            # An instance without a mask is taken to fill its box, and still has no mask afterwards.
            before = patch if annotated else _filled(_cut(masks, row, box, margin=0))
            after = before.mask & ~_under(cover, before)
            count, whole = np.count_nonzero(after), np.count_nonzero(before.mask)
            left = _tight(before._replace(mask=after))
            if left is None or count < self.min_visibility * whole:
                continue
            if count < whole:
                boxes[row] = _boxes([left])[0]
            rows.append(row)
            patches.append(left if annotated else patch)
        result = {**select_instances({**example, "boxes": boxes}, np.array(rows, np.int64)), "masks": patches}
        for key, kind in located_fields(example, image_of(example).size).items():
            if isinstance(kind, Points):
                points = result[key] = np.array(result[key], np.float32)
                y, x = (np.nan_to_num(points[..., axis]).clip(0, cover.shape[axis] - 1).astype(int) for axis in (0, 1))
                points[..., 2:] *= ~cover[y, x][..., None]
        return result


def _pasted_map(cover: np.ndarray, maps: list) -> np.ndarray:
    own, pasted = np.array(maps[0]), np.asarray(maps[1])
    own[cover] = pasted[cover]
    return own


def _masks(example: Example) -> DeferredMasks:
    masks = DeferredMasks.of(require(example, "masks", "CopyPaste"), image_of(example).size)
    return (masks if masks.origin == (0, 0) else masks.axis_aligned()).unpadded()


def _cut(masks: DeferredMasks, row: int, box: np.ndarray, margin: int = 1) -> Patch:
    """One mask as flags, within the pixels that its box touches and a margin."""
    top, left = (min(max(math.floor(box[axis]) - margin, 0), masks.size[axis] - 1) for axis in (0, 1))
    bottom, right = max(math.ceil(box[2]) + margin, top + 1), max(math.ceil(box[3]) + margin, left + 1)
    return Patch(masks.shown(row, slice(top, bottom), slice(left, right)) != 0, top, left)


def _filled(patch: Patch) -> Patch:
    return patch._replace(mask=np.ones(patch.mask.shape, bool))


def _tight(patch: Patch) -> Patch | None:
    """The patch without its empty margins; None if what is in it is too thin to be seen."""
    mask = patch.mask
    rows, columns = np.flatnonzero(mask.any(axis=1)).tolist(), np.flatnonzero(mask.any(axis=0)).tolist()
    if min(len(rows), len(columns)) < MIN_SIDE:
        return None
    return Patch(
        mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], patch.top + rows[0], patch.left + columns[0]
    )


def _under(canvas: np.ndarray, patch: Patch) -> np.ndarray:
    height, width = patch.mask.shape
    return canvas[patch.top : patch.top + height, patch.left : patch.left + width]


def _boxes(patches: Sequence[Patch]) -> np.ndarray:
    corners = [(top, left, top + mask.shape[0], left + mask.shape[1]) for mask, top, left in patches]
    return np.array(corners, np.float64).reshape(-1, 4)
