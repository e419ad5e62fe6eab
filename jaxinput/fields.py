"""The kinds of field: what an array in an example means, and so how it follows the image.

Declare them in a recipe, as in `RetinaNet(fields={"heat": fields.Dense()})`, and they reach the batch. These keys
need no declaration, only `keep=`: `label_map`, `segment_map`, `depth`, `keypoints` and `quads`.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError
from jaxinput.example import shape_of
from jaxinput.ops.maps import DeferredMap
from jaxinput.ops.picture import Size
from jaxinput.ops.warp import Warp, move_picture
from jaxinput.settings import Natural, Settings, unknown_name

__all__ = ["Dense", "Kind", "LabelMap", "Plain", "Points", "Target"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind(Settings):
    """The base of the kinds."""

    #: Whether the field lies on the image, so that geometry concerns it.
    moves: ClassVar[bool] = True
    #: A loader sets it on a standard key's kind that it has completed from the dataset, and nobody has declared.
    _implied: bool = dataclasses.field(default=False, repr=False)

    def problem(self, value: Any, size: Size) -> str | None:
        """Why `value` cannot be of this kind on an image of `size`, if it cannot."""
        return None

    def warped(self, key: str, value: Any, warp: Warp) -> Any:
        """The field `key` after `warp`."""
        return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plain(Kind):
    """Anything that has no place on the image. It is never moved, and never warned of."""

    moves: ClassVar[bool] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target(Kind):
    """What was worked out from the final image, such as a heat map. Geometry after it is an error."""

    def warped(self, key: str, value: Any, warp: Warp) -> Any:
        raise ConfigError(
            f"{key!r} is a target, and cannot follow a later flip, crop, resize or pad. Put the transform that makes "
            "it after those."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense(Kind):
    """[H, W] or [H, W, C] values, one for each pixel, such as depth. Colour transforms skip it, and its dtype stays.

    Only places change. Values that are lengths or directions, such as optical flow, are not scaled or turned.

    Attributes:
        fill: The value where the image does not reach, and in padding rows.
        interpolation: "image" resamples it as the image is, and "nearest" blends no values.
    """

    fill: float = 0
    interpolation: Literal["image", "nearest"] = "image"

    def problem(self, value: Any, size: Size) -> str | None:
        shape = shape_of(value)
        if shape[:2] != size or len(shape) > 3 or 0 in shape:
            return f"it is {_described(value)}, and the image is {list(size)}. Give it the upright image's size"
        return _fill_problem(_dtype(value), self.fill, "biufV", "numbers")

    def warped(self, key: str, value: Any, warp: Warp) -> Any:
        if not isinstance(value, DeferredMap):
            values = _narrowed(np.asarray(value))
            value = DeferredMap(values, self.fill, nearest=self.interpolation == "nearest" or values.dtype == bool)
        return move_picture(warp, value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelMap(Kind):
    """[H, W] integers, one class or id for each pixel. It is resampled by nearest neighbour, and its dtype stays.

    Attributes:
        fill: The value where the image does not reach, and in padding rows.
    """

    fill: int = 255

    def problem(self, value: Any, size: Size) -> str | None:
        if shape_of(value) != size:
            return f"it is {_described(value)}, and the image is {list(size)}. Give it the upright image's size"
        return _fill_problem(_dtype(value), self.fill, "biu", "integers. For other values, use fields.Dense()")

    def warped(self, key: str, value: Any, warp: Warp) -> Any:
        if not isinstance(value, DeferredMap):
            value = DeferredMap(_narrowed(np.asarray(value)), self.fill, nearest=True)
        return move_picture(warp, value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Points(Kind):
    """[..., 2] places as (y, x) in pixels, or [..., 3] with a visibility, which becomes 0 outside the image.

    They are measured like the corners of boxes: the first pixel's centre is (0.5, 0.5). They become float32.

    Attributes:
        flip_pairs: The pairs of points that change places in a mirror, such as the left and the right eye, by their
            numbers on the last axis but one. `keypoints` takes them from the dataset if it can. () says there are none.
        per_instance: Whether the first axis has one entry per box, to be filtered and padded with it.
    """

    flip_pairs: tuple[tuple[Natural, Natural], ...] | None = None
    per_instance: bool = False

    def validate(self) -> None:
        numbers = [number for pair in self.flip_pairs or () for number in pair]
        if len(set(numbers)) < len(numbers):
            raise ConfigError(f"flip_pairs={self.flip_pairs} names a point twice. Give each pair once.")

    def problem(self, value: Any, size: Size) -> str | None:
        shape = shape_of(value)
        empty = ". For no instances, give the shape [0, K, 3]" if shape == (0,) else ""
        if len(shape) <= self.per_instance or shape[-1] not in (2, 3) or _dtype(value).kind not in "iuf":
            return f"it is {_described(value)}. Give numbers [..., 2] as (y, x), or [..., 3] with a visibility" + empty
        if self.flip_pairs and (len(shape) < 2 + self.per_instance or np.max(self.flip_pairs) >= shape[-2]):
            return f"it is {_described(value)}, which has no point {np.max(self.flip_pairs)}. Correct flip_pairs"
        return None

    def warped(self, key: str, value: Any, warp: Warp) -> Any:
        points = np.array(value, np.float64)
        places, visible = points[..., :2], (points[..., 2:] > 0).all(axis=-1)
        in_view, mirrored = np.ones(visible.shape, bool), np.zeros(visible.shape, bool)
        for part in warp.parts:
            places, inside, turned = part.points(places)
            in_view, mirrored = in_view & inside, mirrored ^ turned
        points = np.concatenate([places, points[..., 2:] * in_view[..., None]], axis=-1).astype(np.float32)
        if points.ndim < 2 or not mirrored.any():
            return points
        # A policy may mirror the inside of one box, and with it only that instance.
        whole = np.asarray((mirrored | ~visible).all(axis=-1) & mirrored.any(axis=-1))
        return np.where(whole[..., None, None], self.swapped(key, points), points)

    def swapped(self, key: str, points: np.ndarray) -> np.ndarray:
        """The points with each of `flip_pairs` exchanged."""
        if self.flip_pairs is None and key == "keypoints" and points.shape[-2] > 1:
            counters.count(
                "keypoints_without_flip_pairs",
                "Keypoints were mirrored, and none changed places. If some that you use are left and right, say so: "
                'fields={"keypoints": fields.Points(flip_pairs=[(1, 2)], per_instance=True)}. '
                "If not, give flip_pairs=().",
            )
        order = np.arange(points.shape[-2])
        for first, second in self.flip_pairs or ():
            order[first], order[second] = second, first
        return points[..., order, :]


STANDARD: Mapping[str, Kind] = {
    "label_map": LabelMap(),
    "segment_map": LabelMap(fill=0),
    "depth": Dense(interpolation="nearest"),
    "keypoints": Points(),
    "quads": Points(flip_pairs=()),
}
_BY_NAME: Mapping[str, type[Kind]] = {kind.__name__: kind for kind in (Dense, LabelMap, Plain, Points, Target)}
_BUILT_IN = ("image", "video", "boxes", "classes", "is_crowd", "areas", "masks")


class Declared(dict[str, Kind]):
    """Fields by key, as a setting of a frozen dataclass."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def declared(fields: Any) -> Declared:
    """Checks a value of `fields=`. As in a config, a kind may also be its name, or `{name: settings}`."""
    if not isinstance(fields, Mapping) or not all(isinstance(key, str) for key in fields):
        raise ConfigError(f'fields={fields!r} is not valid. Give keys with kinds, as in {{"heat": fields.Dense()}}.')
    for key in fields.keys() & _BUILT_IN:
        raise ConfigError(f"fields= names {key!r}, whose kind is fixed. To have it in the batch, name it in keep=.")
    return Declared({key: _kind(key, kind) for key, kind in fields.items()})


def _kind(key: str, kind: Any) -> Kind:
    if isinstance(kind, Kind):
        return kind
    name, settings = next(iter(kind.items())) if isinstance(kind, Mapping) and len(kind) == 1 else (kind, None)
    if not isinstance(name, str) or not isinstance(settings, Mapping | None):
        raise ConfigError(
            f"The kind of {key!r} is {kind!r}. Give an instance, such as fields.Dense(). In a config, write `Dense` or "
            "`{Dense: {fill: 0}}`."
        )
    for known, make in _BY_NAME.items():
        if known.lower() == name.replace("_", "").lower():
            try:
                return make(**{str(setting): value for setting, value in (settings or {}).items()})
            except ConfigError as error:
                raise ConfigError(f"The field {key!r}: {error}") from None
    raise unknown_name(f"The field {key!r} has the unknown kind", name, _BY_NAME)


def _dtype(value: Any) -> np.dtype:
    return value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype


def _described(value: Any) -> str:
    return f"{_dtype(value)} {list(shape)}" if (shape := shape_of(value)) else type(value).__name__


@functools.lru_cache(maxsize=64)
def _fill_problem(dtype: np.dtype, fill: float, kinds: str, wanted: str) -> str | None:
    if dtype.kind not in kinds:
        return f"it is {dtype}. Give {wanted}"
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not (max(low, -(2**31)) <= fill <= min(high, 2**32 - 1) and fill == int(fill)):
            return f"it is {dtype}, which cannot hold fill={fill}. Choose another fill, or a wider dtype"
    return None


def _narrowed(values: np.ndarray) -> np.ndarray:
    """64-bit values in the 32 bits that a batch holds. Integers that would wrap stay, to be refused there."""
    if values.itemsize < 8:
        return values
    narrow = values.astype(f"{values.dtype.kind}4")
    return narrow if values.dtype.kind == "f" or np.array_equal(narrow, values) else values
