"""Checks a list of transforms against its source and its own order, and gives it what only those can tell."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.fields import STANDARD, Declared, Points
from jaxinput.source import Source
from jaxinput.transforms.access import matching
from jaxinput.transforms.albumentations import Albumentations
from jaxinput.transforms.anchor_free import LabelCenters, LabelLocations
from jaxinput.transforms.base import Combine, Transform
from jaxinput.transforms.blending import Blend
from jaxinput.transforms.box_formats import FormatBoxes
from jaxinput.transforms.class_map import MapClasses, highest_class
from jaxinput.transforms.colour_jitter import ColorJitter
from jaxinput.transforms.declaring import DeclareFields
from jaxinput.transforms.decode import ChooseFields, Decode
from jaxinput.transforms.flips import RandomFlip
from jaxinput.transforms.head_targets import CropMasks
from jaxinput.transforms.instances import CleanBoxes, GroundTruth, PadInstances
from jaxinput.transforms.label_maps import CleanLabelMap
from jaxinput.transforms.labels import Labeller
from jaxinput.transforms.pads import Pad
from jaxinput.transforms.photometric import Repaint
from jaxinput.transforms.resizes import Squeeze
from jaxinput.transforms.small_boxes import DropSmallBoxes
from jaxinput.transforms.user import is_users
from jaxinput.transforms.values import Normalize
from jaxinput.transforms.warping import Geometric

_LABELLERS = (Labeller, LabelLocations, LabelCenters, FormatBoxes)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_OTHER_SIDE = {"left": "right", "l": "r"}
_PAIRS_ADVICE = (
    'Name the pairs, as in fields={"keypoints": fields.Points(flip_pairs=[(1, 2)], per_instance=True)}, or give '
    "flip_pairs=() if there are none."
)


def prepared(
    transforms: Sequence[Transform], source: Source, declaration: DeclareFields, *, labelled: bool
) -> list[Transform]:
    """The list as a loader runs it. `declaration` holds what the recipe says of its fields."""
    for number, transform in enumerate(transforms):
        transform.check(source, transforms[:number])
        _check_place(transform, transforms[:number])
    if declaration._kept or any(is_users(each) or isinstance(each, DeclareFields) for each in transforms):
        own = transforms[1:] if transforms and transforms[0].name == declaration.name else transforms
        if own is not transforms and isinstance(first := transforms[0], DeclareFields):
            fields, keys = {**declaration.fields, **first.fields}, declaration.instance_keys + first.instance_keys
            transforms = [dataclasses.replace(declaration, fields=fields, instance_keys=keys), *own]
        else:
            transforms = [declaration, *transforms]
    result = [_bound(each, source, transforms[at + 1 :], labelled=labelled) for at, each in enumerate(transforms)]
    for at, each in enumerate(result):
        if isinstance(each, LabelCenters) and each.num_classes is None:
            result[at] = dataclasses.replace(each, num_classes=highest_class(result[:at], source.class_names))
    _check_flip_pairs(result)
    return result


def asking(transforms: Sequence[Transform], keys: Sequence[str]) -> list[Transform]:
    """The list, set to keep those of a source's optional annotations that are among `keys` or that it reads."""
    asked = {*keys, *(key for each in transforms for key in each.reads)}
    for each in transforms:
        if isinstance(each, DeclareFields):
            asked.update(each.fields, each.instance_keys)
        elif isinstance(each, Decode):
            asked.update(each.fields)
    fields = tuple(sorted(asked))
    if "[!_]*" in keys and not any(isinstance(each, Decode) for each in transforms):  # Every field reaches the batch.
        first = int(bool(transforms) and isinstance(transforms[0], DeclareFields))
        return [*transforms[:first], ChooseFields(fields=fields), *transforms[first:]]
    return [dataclasses.replace(each, fields=fields) if isinstance(each, Decode) else each for each in transforms]


def warn_of_two_scales(transforms: Sequence[Transform], outputs: Sequence[str]) -> None:
    """A recipe's `image_scales` is one factor, which cannot undo a squeeze."""
    for each in transforms if "image_scales" in outputs else ():
        if isinstance(each, Squeeze):
            logger.warning(
                "Squeeze (%r) scales height and width by different factors, so `image_scales` is absent, or holds for "
                "the height alone, and `groundtruth_data` is not in the original's pixels. Use "
                "loader.to_original(batch, boxes=boxes) or CocoEvaluator.",
                each.name,
            )


def _check_place(transform: Transform, earlier: Sequence[Transform]) -> None:
    if isinstance(transform, (*_LABELLERS, GroundTruth, CropMasks, DropSmallBoxes)):
        for other in (each for each in earlier if isinstance(each, FormatBoxes)):
            raise ConfigError(
                f"{transform.name!r} takes boxes in pixels, but {other.name!r} has converted them. Put it earlier."
            )
    if isinstance(transform, (*_LABELLERS, PadInstances)):
        for blend in (each for each in earlier if isinstance(each, Blend)):
            raise ConfigError(f"{blend.name!r} blends images, but not their boxes. For a detector, use Mosaic.")
    if isinstance(transform, Normalize) and np.min(transform.stddev_rgb) > 2:
        for other in (each for each in earlier if isinstance(each, Albumentations) and each._normalizes):
            raise ConfigError(
                f"{transform.name!r} takes pixels in 0..255, but {other.name!r} has normalised them already. Leave "
                "Normalize and ToFloat out of the Compose."
            )
    if not isinstance(transform, Geometric | Blend):
        return
    for targets in earlier:
        if targets.makes_targets and not (targets.allows_padding and isinstance(transform, Pad)):
            places = [each.name for each in earlier if isinstance(each, Geometric) and each.name in ("resize", "pad")]
            raise ConfigError(
                f"{type(transform).__name__} ({transform.name!r}) comes after {targets.name!r}, whose targets would "
                f'not follow the image. Put it earlier, as with insert(..., before="{[*places, targets.name][0]}").'
            )


def _bound(transform: Transform, source: Source, later: Sequence[Transform], *, labelled: bool) -> Transform:
    if isinstance(transform, CleanBoxes) and transform.required and not labelled:
        return dataclasses.replace(transform, required=False)
    if isinstance(transform, MapClasses):
        return dataclasses.replace(transform, class_ids=transform.ids_for(source.class_names))
    if isinstance(transform, CleanLabelMap):
        return transform.for_source(source)
    if isinstance(transform, ColorJitter) and not _only_flips_then_pads(later):
        return dataclasses.replace(transform, _on_host=True)
    if isinstance(transform, DeclareFields):
        return dataclasses.replace(transform, fields=_with_flip_pairs(transform, source))
    return transform


def _only_flips_then_pads(later: Sequence[Transform]) -> bool:
    moves = [each for each in later if isinstance(each, Geometric | Combine | Repaint)]
    flips = moves[:-1] if moves and isinstance(moves[-1], Pad) and moves[-1].fill is None else moves
    return all(isinstance(each, RandomFlip) for each in flips)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Unpaired(Points):
    """Keypoints whose names say nothing of left and right."""

    def swapped(self, key: str, points: np.ndarray) -> np.ndarray:
        raise ConfigError(f"The dataset's named keypoints were mirrored, and it gives no flip pairs. {_PAIRS_ADVICE}")


def _with_flip_pairs(declaration: DeclareFields, source: Source) -> Declared:
    fields = declaration.fields
    kind = fields.get("keypoints", STANDARD["keypoints"])
    if type(kind) is not Points or kind.flip_pairs is not None or not (source.flip_idx or source.keypoint_names):
        return fields
    pairs, wanted = _flip_pairs(source), "keypoints" in fields or matching(declaration._kept, ("keypoints",))
    paired = _Unpaired if pairs is None and wanted else Points
    implied = "keypoints" not in fields
    return Declared(fields, keypoints=paired(flip_pairs=pairs, per_instance=kind.per_instance, _implied=implied))


def _flip_pairs(source: Source) -> tuple[tuple[int, int], ...] | None:
    if order := source.flip_idx:
        if not all(0 <= other < len(order) and order[other] == own for own, other in enumerate(order)):
            raise ConfigError(f"The dataset's flip_idx {list(order)} does not swap points in pairs. {_PAIRS_ADVICE}")
        return tuple((own, other) for own, other in enumerate(order) if own < other)
    words = [[word.lower() for word in _WORDS.findall(name)] for name in source.keypoint_names or ()]
    names = ["".join(name) for name in words]
    pairs: tuple[tuple[int, int], ...] = ()
    for own, name in enumerate(names):
        # As a word, as in "left_eye" and "EyeL", or run together, as in "leftwrist" and "lwrist".
        mirrors = ["".join(_OTHER_SIDE.get(word, word) for word in words[own]), name.replace("left", "right")]
        others = [each for each in (*mirrors, re.sub("^l", "r", name)) if each != name and each in names]
        pairs += ((own, names.index(others[0])),) if others else ()
    return pairs or (() if len(names) == 1 else None)


def _check_flip_pairs(transforms: Sequence[Transform]) -> None:
    """Other transforms that mirror are refused when they first do."""
    kind, wanted = None, False
    for transform in transforms:
        if isinstance(transform, DeclareFields):
            kind = transform.fields.get("keypoints", kind)
            wanted |= "keypoints" in transform._kept
        elif isinstance(transform, RandomFlip) and transform.probability and wanted and isinstance(kind, _Unpaired):
            raise ConfigError(
                f"{transform.name!r} mirrors the image, but the names of the dataset's `keypoints` do not say which "
                f"are left and right, and it has no flip_idx. {_PAIRS_ADVICE}"
            )
