"""Runs an albumentations pipeline on an example. The library is imported only by those who use it."""

import copy
import dataclasses
import random
import re
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxinput import fields
from jaxinput.errors import ConfigError
from jaxinput.example import Example, geometry_of, select_instances
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.picture import Size
from jaxinput.ops.warp import Warp
from jaxinput.source import Source
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import RandomMap, Transform
from jaxinput.transforms.values import Normalize
from jaxinput.transforms.warping import located_fields, warn_of_undeclared

#: These make new values in a mask, or take further images, so the fields could not follow them.
_UNSUPPORTED = {"Morphological", "Mosaic", "OverlayElements", "ToTensorV2", "ToTensor3D"}
_ORIGINS = ("origin_rows", "origin_columns")


class _Copies(threading.local):
    """A pipeline holds its generators and its last draws, so each thread has its own."""

    def __init__(self) -> None:
        self.of: weakref.WeakKeyDictionary[Any, dict[tuple[bool, bool], Any]] = weakref.WeakKeyDictionary()


_copies = _Copies()


@dataclasses.dataclass(frozen=True)
class Albumentations(RandomMap):
    """Runs an albumentations `Compose`, or one of its transforms, with the draws of the row's position.

    Boxes, masks, points and maps follow its spatial transforms. Of its `bbox_params` only the thresholds count, and
    its `keypoint_params` and `seed` do not. It records no `Warp`, so `to_original` cannot undo its geometry.
    """

    compose: Any
    _: dataclasses.KW_ONLY
    name: str = "albumentations"

    runs_users_code: ClassVar[bool] = True

    def validate(self) -> None:
        if not hasattr(self.compose, "set_random_state") or isinstance(self.compose, type):
            raise ConfigError(
                f"Albumentations takes a Compose or a transform of albumentations 2, not {repr(self.compose)[:80]}."
            )
        import albumentations

        if isinstance(self.compose, albumentations.ReplayCompose):
            raise ConfigError("Albumentations cannot run a ReplayCompose. Use Compose: a row's draws always repeat.")
        leaves = list(_leaves(self.compose))
        for leaf in leaves:
            if type(leaf).__name__ in _UNSUPPORTED or isinstance(leaf, albumentations.Transform3D):
                raise ConfigError(f"Albumentations cannot run {type(leaf).__name__} on an example. Leave it out.")
        object.__setattr__(self, "_spatial", any(isinstance(each, albumentations.DualTransform) for each in leaves))

    @property
    def is_spatial(self) -> bool:
        return vars(self)["_spatial"]

    @property
    def _normalizes(self) -> bool:
        """Whether its pixels are no longer in 0..255."""
        names = {type(leaf).__name__ for leaf in _leaves(self.compose)}
        return "Normalize" in names or ("ToFloat" in names and "FromFloat" not in names)

    @property
    def is_random(self) -> bool:
        return True

    def changed_settings(self) -> dict[str, Any]:
        described = re.sub(r" at 0x[0-9a-f]+|\s+", "", repr(self.compose))
        return {**super().changed_settings(), "compose": described}

    def check(self, source: Source, earlier: Sequence[Transform]) -> None:
        for each in earlier:
            if isinstance(each, Normalize) or (each.makes_targets and self.is_spatial):
                reason = "the targets could not follow it" if each.makes_targets else "it takes pixels in 0..255"
                raise ConfigError(f"{self.name!r} cannot come after {each.name!r}: {reason}. Insert it before that.")

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        image, as_floats = _pixels(example)
        size = image.shape[0], image.shape[1]
        kinds = located_fields(example, size) if self.is_spatial else {}
        data = {"image": image, **(_targets(example, kinds, size) if self.is_spatial else {})}
        compose = self._own_copy("bboxes" in data, "keypoints" in data)
        compose.set_random_state(rng, random.Random(int(rng.random() * 2**53)))
        moved = compose(**data)
        image = moved["image"].astype(np.float32) if as_floats else moved["image"]
        return (
            _followed(example, kinds, size, moved) | {"image": image}
            if self.is_spatial
            else {**example, "image": image}
        )

    def _own_copy(self, boxes: bool, points: bool) -> Any:
        import albumentations

        made = _copies.of.setdefault(self.compose, {})
        if (boxes, points) not in made:
            own = copy.deepcopy(self.compose)
            whole = isinstance(own, albumentations.Compose)
            given = own.processors.get("bboxes") if whole else None
            box_params = given.params if given else albumentations.BboxParams("albumentations")
            box_params.format, box_params.label_fields = "albumentations", None
            with warnings.catch_warnings(action="ignore"):  # Of targets that none of the transforms takes.
                made[boxes, points] = albumentations.Compose(
                    own.transforms if whole else [own],
                    bbox_params=box_params if boxes else None,
                    keypoint_params=albumentations.KeypointParams("yx", remove_invisible=False) if points else None,
                    additional_targets=dict.fromkeys(_ORIGINS, "mask"),
                    p=own.p if whole else 1,
                    mask_interpolation=0,  # OpenCV's INTER_NEAREST.
                )
        return made[boxes, points]


def _leaves(transform: Any) -> Iterator[Any]:
    if not hasattr(transform, "transforms"):
        yield transform
    for each in getattr(transform, "transforms", ()):
        yield from _leaves(each)


def _pixels(example: Example) -> tuple[np.ndarray, bool]:
    """The library takes floats to be in 0..1. So those in 0..255, as a resize leaves them, are rounded to bytes."""
    deferred = image_of(example)
    image = np.asarray(deferred)
    if image.dtype == np.uint8:
        return image, False
    image = image.astype(np.float32, copy=False)
    if not deferred.from_bytes and 0 < image.max() <= 1:
        return image, True
    return np.rint(image).clip(0, 255).astype(np.uint8), True


def _targets(example: Example, kinds: Mapping[str, fields.Kind], size: Size) -> dict[str, np.ndarray]:
    """Boxes and points, each with its number, and for all masks and maps the place that each pixel comes from."""
    if labeller := geometry_of(example).labelled_by:
        raise ConfigError(f"The targets of {labeller!r} cannot follow albumentations' geometry. Put that earlier.")
    for key, kind in kinds.items():
        if isinstance(kind, fields.Target):
            kind.warped(key, example[key], Warp(size))
    warn_of_undeclared(example, Warp(size), dict(kinds), in_place=False)
    targets = {}
    if "boxes" in example:
        corners = (boxes_of(example) / (size * 2)).astype(np.float32).clip(0, 1)
        rows = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(axis=1))
        targets["bboxes"] = np.column_stack([corners[rows][:, [1, 0, 3, 2]], rows]).astype(np.float32)
    points = [np.asarray(example[key], np.float32) for key, kind in kinds.items() if isinstance(kind, fields.Points)]
    if points:
        # The library puts the first pixel's centre at 0.
        places = np.nan_to_num(np.concatenate([each[..., :2].reshape(-1, 2) for each in points])) - 0.5
        targets["keypoints"] = np.column_stack([places, np.arange(len(places))]).astype(np.float32)
    if kinds or "masks" in example:
        # The half tells a place from a whole number that a transform has filled in.
        targets |= zip(_ORIGINS, np.indices(size, np.float32) + np.float32(0.5), strict=True)
    if "label_map" in kinds:  # For the transforms that look for objects.
        targets["mask"] = np.asarray(example["label_map"]).astype(np.float32)
    return targets


def _followed(example: Example, kinds: Mapping[str, fields.Kind], size: Size, moved: Mapping[str, Any]) -> Example:
    result, new_size = dict(example), moved["image"].shape[:2]
    if _ORIGINS[0] in moved:
        origins = np.stack([moved[key] for key in _ORIGINS])
        inside = (origins % 1 == 0.5).all(axis=0)
        rows, columns = np.where(inside, origins, 0).astype(np.intp)
        for key, kind in kinds.items():
            if isinstance(kind, fields.Dense | fields.LabelMap):
                result[key] = np.asarray(example[key])[rows, columns]
                result[key][~inside] = kind.fill
        if "masks" in example:
            result["masks"] = np.asarray(DeferredMasks.of(example["masks"], size))[:, rows, columns] * inside
        if "keypoints" in moved:
            result |= _moved_points(example, kinds, moved["keypoints"], new_size, _is_mirrored(origins, inside))
    if "boxes" in example:
        table = np.asarray(moved["bboxes"], np.float64).reshape(-1, 5)
        kept = table[:, 4].astype(np.intp)
        result = select_instances({**result, "boxes": boxes_of(example)}, kept)
        result["boxes"] = table[:, [1, 0, 3, 2]] * (new_size * 2)
        if "masks" in result and len(set(kept.tolist())) < len(kept):  # Reflected borders repeat instances.
            result["masks"] = result["masks"] * _in_boxes(result["boxes"], new_size)
    return result


def _moved_points(
    example: Example, kinds: Mapping[str, fields.Kind], table: np.ndarray, size: Size, mirrored: bool
) -> Example:
    fields_of_points = {key: kind for key, kind in kinds.items() if isinstance(kind, fields.Points)}
    points = {key: np.array(example[key], np.float32) for key in fields_of_points}
    table = np.asarray(table, np.float32).reshape(-1, 3) if len(table) else np.empty((0, 3), np.float32)
    numbers = table[:, 2].astype(np.intp)
    if len(set(numbers.tolist())) < len(numbers):
        raise ConfigError("A reflected border has repeated points. Use border_mode=cv2.BORDER_CONSTANT.")
    places = np.full((sum(each[..., 0].size for each in points.values()), 2), -1, np.float32)
    places[numbers] = table[:, :2] + 0.5
    for key, kind in fields_of_points.items():
        each, count = points[key], points[key][..., 0].size
        own, places = places[:count].reshape(each[..., :2].shape), places[count:]
        each[..., :2] = np.where(np.isfinite(each[..., :2]), own, each[..., :2])
        each[..., 2:] *= ((own >= 0) & (own <= size)).all(axis=-1, keepdims=True)
        points[key] = kind.swapped(key, each) if mirrored and each.ndim > 1 else each
    return points


def _is_mirrored(origins: np.ndarray, inside: np.ndarray) -> bool:
    """From the sign of the map's mean Jacobian."""
    down = np.diff(origins, axis=1)[:, inside[1:] & inside[:-1]].sum(axis=1, dtype=np.float64)
    across = np.diff(origins, axis=2)[:, inside[:, 1:] & inside[:, :-1]].sum(axis=1, dtype=np.float64)
    return bool(down[0] * across[1] < down[1] * across[0])


def _in_boxes(boxes: np.ndarray, size: Size) -> np.ndarray:
    top, left, bottom, right = boxes.T[:, :, None, None]
    rows, columns = np.ogrid[: size[0], : size[1]]
    return (top < rows + 1) & (rows < bottom) & (left < columns + 1) & (columns < right)
