"""The base of the geometric transforms, and the one function that moves an example's fields."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import grain
import numpy as np

from jaxinput import counters, fields
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import (
    GEOMETRY,
    INSTANCE_KEYS,
    Example,
    geometry_of,
    instance_keys,
    is_declared,
    original_size,
    select_instances,
    shape_of,
)
from jaxinput.ops import warp_parts as parts
from jaxinput.ops.deferred import Padded
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.picture import Size
from jaxinput.ops.video import DeferredClip, move_frames
from jaxinput.ops.warp import Warp, move_boxes, move_picture
from jaxinput.transforms.access import boxes_of, frames_of, image_of, matching
from jaxinput.transforms.base import RandomMap, Transform

_KINDS = "fields.LabelMap(), fields.Dense() or fields.Points() to move it, or fields.Plain() to leave it"
_TABLES = ("boxes", "image_masks", "cropped_gt_masks")
_LEAST_RANGE = 8  # Float pixels that all lie below it are hardly in 0..255.
_Drawn = tuple[Example, Warp, DeferredImage | np.ndarray]  # With its image, or the frames of its video.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Geometric(RandomMap):
    """A transform that flips, crops, resizes, pads or turns. It implements `warp`, and every field follows."""

    #: The field that is moved. An example without an image has its video moved instead.
    subject: ClassVar[str] = "image"

    @abc.abstractmethod
    def warp(self, size: Size, example: Example, rng: np.random.Generator) -> Warp:
        """The warp for a picture of `size`, (height, width). It may look at `example`, but not change it."""

    if TYPE_CHECKING:

        @property
        def output_size(self) -> Size | None: ...

    else:  # No property, so that a subclass may have a setting of this name.
        #: The size that it brings images to, if there is one. A detector takes its anchors' canvas from it.
        output_size = None

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        return _move_fields(_move_image(_draw(self, example, rng)))


class Deterministic(Geometric, grain.transforms.Map):
    """A geometric transform that draws nothing, and so needs no generator."""

    @property
    def is_random(self) -> bool:
        return False

    def map(self, example: Example) -> Example:
        return Geometric.random_map(self, example, None)  # type: ignore[arg-type]

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        return self.map(example)


def stages(transform: Transform) -> tuple[Callable[..., Any], ...] | None:
    """A geometric transform's `map` or `random_map` as functions that each take the last one's result.

    None for any other transform, and for one that has changed those methods.
    """
    kind: Any = type(transform)
    if isinstance(transform, Deterministic):
        usual = kind.map is Deterministic.map
    else:
        usual = isinstance(transform, Geometric) and kind.random_map is Geometric.random_map
    return (functools.partial(_draw, transform), _move_image, _move_fields) if usual else None


def warped(example: Example, warp: Warp, *, moved: Any = None) -> Example:
    """A new example with every field moved by its kind. `moved` is the image, if the caller has moved it."""
    in_place = _pads_in_place(warp)
    result = _followed(example, warp, in_place)
    if warp.parts:
        result["image"] = _moved_image(example, warp, image_of(example)) if moved is None else moved
        if not in_place:
            _report(result, result[GEOMETRY].warps)
    return result


def _draw(transform: Any, example: Example, rng: np.random.Generator | None = None) -> _Drawn:
    is_clip = transform.subject == "video" or ("image" not in example and "video" in example)
    subject: Any = frames_of(example) if is_clip else image_of(example)
    size = subject.shape[1:3] if is_clip else subject.size
    warp = transform.warp(size, example, rng)
    if not isinstance(warp, Warp) or warp.size != size:
        found = f"a Warp from {warp.size}" if isinstance(warp, Warp) else type(warp).__name__
        raise ConfigError(
            f"{transform.name!r}: warp() returned {found}. It must return a Warp that starts from `size`."
        )
    return example, warp, subject


def _move_image(drawn: _Drawn) -> _Drawn:
    example, warp, subject = drawn
    if isinstance(subject, np.ndarray) or not warp.parts:
        return drawn
    return example, warp, _moved_image(example, warp, subject)


def _move_fields(drawn: _Drawn) -> Example:
    example, warp, subject = drawn
    return (
        _warped_clip(example, warp, subject)
        if isinstance(subject, np.ndarray)
        else warped(example, warp, moved=subject)
    )


def _moved_image(example: Example, warp: Warp, image: DeferredImage) -> DeferredImage:
    return move_picture(warp if image.from_bytes else _filled(warp, example, image.pixels), image)


def _warped_clip(example: Example, warp: Warp, frames: np.ndarray) -> Example:
    moved = {"video": move_frames(frames, _filled(warp, example, frames))} if warp.parts else {}
    if "image" in example:  # The other fields are the image's.
        return {**example, **moved}
    if ("boxes" in example or "masks" in example) and not _has_clip_boxes(example):
        example = dict(example)
        for key in ("boxes", "masks"):
            if key in example:
                moved[key] = example.pop(key)
                if warp.parts and is_kept(example, key):
                    message = f"{key!r} does not follow the video: it is not one row per instance."
                    counters.count(f"{key}_not_moved", message)
    return {**_followed(example, warp, _pads_in_place(warp)), **moved}


def _followed(example: Example, warp: Warp, in_place: bool) -> Example:
    """The example with all but its image or video moved. It is a new one if the warp has parts."""
    geometry, kinds = geometry_of(example), located_fields(example, warp.size)
    if not (warp.parts or kinds):
        return example
    if (targets := geometry.labelled_by or _padded_table(example, in_place)) is not None:
        raise ConfigError(
            f"The targets of {targets!r} cannot follow a later flip, crop, resize or pad. Put that transform earlier."
        )
    result = dict(example)
    for key, kind in kinds.items():
        if not (in_place and type(example[key]) is Padded):
            result[key] = kind.warped(key, example[key], warp)
    if not warp.parts:
        return result
    if geometry.kept:
        warn_of_undeclared(example, warp, kinds, in_place=in_place)
    if "masks" in result:
        result["masks"] = move_picture(warp, DeferredMasks.of(example["masks"], warp.size))
    earlier = geometry.warps if geometry.warps and geometry.warps[-1].output_size == warp.size else ()
    result[GEOMETRY] = geometry._replace(warps=(*earlier, warp))
    if "boxes" not in result or in_place:
        return result
    before = result["boxes"] = boxes_of(example)
    boxes, rows = move_boxes(warp, before)
    result = result if rows is None else select_instances(result, rows)
    result["boxes"] = boxes
    return result


def located_fields(example: Example, size: Size) -> dict[str, fields.Kind]:
    """The fields that lie on the image, besides boxes and masks. A declared one that does not fit is an error."""
    declared = geometry_of(example).kinds
    if not declared and fields.STANDARD.keys().isdisjoint(example):
        return {}
    located = {}
    for key, kind in {**fields.STANDARD, **declared}.items():
        if key in example and kind.moves:
            problem = kind.problem(example[key], size)
            if problem is None:
                located[key] = kind
            elif is_declared(example, key):
                raise DataError(f"The field {key!r} is declared as {type(kind).__name__}, but {problem}.")
    return located


def is_kept(example: Example, key: str) -> bool:
    """Whether the user has asked for the field."""
    return is_declared(example, key) or bool(matching(geometry_of(example).kept, (key,)))


def _pads_in_place(warp: Warp) -> bool:
    """Whether the warp only adds to the bottom and the right, so that no coordinate changes."""
    for part in warp.parts:  # noqa: SIM110  (A generator costs more than the test.)
        if type(part) is not parts.Pad or part.corner != (0, 0):
            return False
    return True


def _padded_table(example: Example, in_place: bool) -> str | None:
    for key in ("masks",) if in_place else _TABLES:
        if key in example and type(example[key]) is not np.ndarray and isinstance(example[key], Padded):
            return key
    return None


def _report(example: Example, warps: tuple[Warp, ...]) -> None:
    """Derives `image_scales` and `image_info` from all the warps, once one of them has reported its own."""
    last, scale, any_scale, any_size = warps[-1], 1.0, False, False
    for warp in warps:
        any_scale, any_size = any_scale or warp.reported_scale is not None, any_size or warp.reported_size is not None
    if not any_scale:
        return
    if last.reported_scale is None:
        # A mirror keeps what is reported, unless it takes padding to the other side.
        kinds = (parts.InsideMove,) if any(map(_pads, warps)) else (parts.InsideMove, parts.Flip)
        if all(type(part) in kinds for part in last.parts):
            return
    for warp in warps:
        scale *= _scale_back(warp) if warp.reported_scale is None else float(warp.reported_scale)
    original = original_size(example, warps[0].size)
    scale *= max(original) / max(warps[0].size)
    example["image_scales"] = np.float32(scale)
    if any_size:
        size = last.reported_size or [span.stop for span in image_of(example).inside]
        example["image_info"] = np.array((*size, scale, *original), np.float32)


def _pads(warp: Warp) -> bool:
    return any(type(part) is parts.Pad and part.canvas != part.size for part in warp.parts)


def _filled(warp: Warp, example: Example, pixels: Any) -> Warp:
    """The warp with its colours in the units of `pixels`, which may have been normalised and rendered."""
    if all(getattr(part, "fill", None) is None for part in warp.parts) or not isinstance(pixels, np.ndarray):
        return warp
    levels = geometry_of(example).levels
    if isinstance(clip := example.get("video"), DeferredClip) and pixels.ndim == 4:
        levels = clip.scaling.levels
    if levels is None:
        if pixels.dtype.kind == "f" and 0 < pixels[..., ::8, :].max() < _LEAST_RANGE:
            counters.count(
                "fill_out_of_range",
                "A transform's fill is a level of 0..255, but the image's pixels are far smaller, as after scaling of "
                "your own. Put the transform before that scaling, or give fill=None.",
            )
        return warp

    def converted(part: Any) -> parts.Part:
        fill = getattr(part, "fill", None)
        return part if fill is None else dataclasses.replace(part, fill=tuple(np.multiply(fill, levels[0]) + levels[1]))

    return warp._replace(parts=tuple(map(converted, warp.parts)))


def _has_clip_boxes(example: Example) -> bool:
    """Whether a video's boxes, if it has any, are one row per instance and not per frame."""
    shape = shape_of(example.get("boxes", np.empty((0, 4))))
    counts = (shape_of(example[key])[:1] for key in instance_keys(example) if key != "masks") if shape else ()
    return len(shape) == 2 and shape[1] == 4 and ("boxes" not in example or all(count == shape[:1] for count in counts))


def _scale_back(warp: Warp) -> float:
    """The height on the warp's input of one pixel of its output."""
    scale = 1.0
    for part in warp.parts:
        if type(part) is not parts.Flip and isinstance(part, parts.Resize | parts.Projective):
            matrix = part.matrix()
            scale *= matrix[2, 2] / math.hypot(*matrix[:2, 0])
    return scale


def warn_of_undeclared(example: Example, warp: Warp, moved: dict[str, fields.Kind], *, in_place: bool) -> None:
    for key in matching(geometry_of(example).kept, tuple(example)):
        if key in moved or is_declared(example, key) or key in INSTANCE_KEYS or key in ("image", "video"):
            continue
        shape = shape_of(example[key])
        if key in fields.STANDARD and shape:
            reason = f"{fields.STANDARD[key].problem(example[key], warp.size)}, or declare it in fields="
        elif warp.size in (shape[:2], shape[-2:]):
            reason = "it has no kind, though it has the image's size. Declare it in fields="
        elif not in_place and len(shape) > 1 and shape[-1] in (2, 3) and key in instance_keys(example):
            reason = "it has no kind, though it looks like points. Declare it in fields="
        else:
            continue
        counters.count(f"{key}_not_moved", f"The field {key!r} does not follow the image: {reason} as {_KINDS}.")
