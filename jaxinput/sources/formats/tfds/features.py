"""Which of a TFDS dataset's features are its image, boxes, classes, masks and video, by their declared types."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.formats.records import layouts

_FILE_NAME = "features.json"
_WRAPPERS = ("Sequence", "Dataset", "Optional")
_CLASS_NAMES = ("label", "type", "category", "class", "category_id", "class_id", "name", "fine_label")
_MAP_NAME = re.compile("seg|mask|annot|label|semantic|panoptic")
_NO_PICTURE = re.compile("depth|disparity|normal|flow|instance")


class Feature(NamedTuple):
    #: TFDS's class, such as "Image".
    kind: str
    #: How many sequences it lies in.
    depth: int
    settings: Mapping[str, Any]

    def setting(self, *spellings: str) -> Any:
        return next((self.settings[name] for name in spellings if name in self.settings), None)

    def number(self, *spellings: str) -> int | None:
        value = str(self.setting(*spellings))
        return int(value) if re.fullmatch("[0-9]{1,18}", value) else None


def read(listing: Listing, folder: str) -> dict[str, Feature]:
    """The features by their keys in the records, from either generation of the file.

    Without the file, only those are known that have a list of labels.
    """
    path = paths.join(folder, _FILE_NAME)
    if not listing.find(path):
        keys = [
            file.name.removesuffix(".labels.txt")
            for file in listing.listdir(folder)
            if file.name.endswith(".labels.txt")
        ]
        return {key.replace("-", "/"): Feature("ClassLabel", key.count("-"), {}) for key in keys}
    try:
        return dict(_leaves(json.loads(listing.read_text(path)), "", 0))
    except (ValueError, RecursionError) as error:
        raise DataError(f"This is not valid JSON: {error}. Prepare the dataset again.", path) from None


def roles(features: Mapping[str, Feature], given: Mapping[str, str | None]) -> dict[str, str | None]:
    """The user's `keys=`, with a key for each role that the usual names do not settle."""
    found = dict(given)
    for role, field in layouts.DECODED_ROLES.items():
        if field in found and (found[field] is None or _kind(features, found[field]) in ("Video", "Image")):
            found[role] = found.pop(field)

    def offer(role: str, candidates: Sequence[str], preferred: Sequence[str] = ()) -> None:
        """Takes the usual key, or else a preferred one, or else the only one."""
        usual = next((key for key in layouts.KEYS.get(role, ()) if key in features), None)
        if role not in found and usual not in candidates and candidates:
            best = [key for name in preferred for key in candidates if paths.basename(key) == name]
            if best or len(candidates) == 1:
                found[role] = (best or candidates)[0]

    def key_of(role: str) -> str | None:
        return found[role] if role in found else next((key for key in layouts.KEYS[role] if key in features), None)

    def keys(kind: str, depth: int, group: str | None = None) -> list[str]:
        inside = (key for key in sorted(features) if group is None or key.rpartition("/")[0] == group)
        return [key for key in inside if features[key][:2] == (kind, depth)]

    maps = [key for key in keys("Image", 0) if _MAP_NAME.search(key) and not _NO_PICTURE.search(key)]
    pictures = [key for key in keys("Image", 0) if key not in maps and not _NO_PICTURE.search(key)]
    offer("image", pictures, ("image", "image_left", "left_image", "img", "rgb"))
    if not key_of("image"):
        offer("video_frames", keys("Video", 0), ("video",))
    if not (key_of("image") or found.get("video_frames")) and _any_typed(features):
        return found

    has_label = _kind(features, key_of("label")) not in (None, "Image")
    if not has_label:
        offer("boxes", keys("BBoxFeature", 1), ("bbox",))
    boxes = key_of("boxes")
    for group in [boxes.rpartition("/")[0]] if boxes else ["objects"] * (not _any_typed(features)):
        offer("classes", keys("ClassLabel", 1, group), _CLASS_NAMES)
        offer("masks", keys("Image", 1, group), ("segmentation", "mask"))
        offer("is_crowd", [key for key in (f"{group}/is_crowd", f"{group}/iscrowd") if key in features])
        offer("areas", [key for key in [f"{group}/area"] if key in features])
        # A class, a flag or an area of other objects than these must not be taken for theirs.
        for role in ("classes", "is_crowd", "areas", "masks"):
            if role not in found and (usual := key_of(role)) and usual.rpartition("/")[0] != group:
                found[role] = None
        if boxes and not key_of("classes") and not has_label and not keys("ClassLabel", 1, group):
            found.setdefault("classes", None)
    if not has_label and not boxes:
        offer("label", keys("ClassLabel", 0), _CLASS_NAMES)
        if key_of("image"):
            offer(
                "label_image", maps, ("segmentation_label", "segmentation_mask", "segmentation", "annotation", "label")
            )
    return {role: key for role, key in found.items() if key or role not in layouts.DECODED_ROLES}


def box_form(features: Mapping[str, Feature], roles: Mapping[str, str | None], dataset: str) -> layouts.BoxForm:
    key = roles.get("boxes") or next((key for key in layouts.KEYS["boxes"] if key in features), "")
    declared = str((key in features and features[key].setting("bboxFormat", "bbox_format")) or "REL_YXYX").lower()
    if declared.removeprefix("rel_") not in ("yxyx", "xyxy", "xywh"):
        raise DataError(
            f"The boxes {key!r} have the format {declared!r}, which is not known. Pass parse= to read them."
        )
    # TFDS's kitti counts y from the bottom edge.
    return layouts.BoxForm(declared.removeprefix("rel_"), not declared.startswith("rel_"), dataset == "kitti")


def _kind(features: Mapping[str, Feature], key: str | None) -> str | None:
    return features[key].kind if key and key in features else None


def _any_typed(features: Mapping[str, Feature]) -> bool:
    """Whether the features come from `features.json`."""
    return any(feature.kind != "ClassLabel" for feature in features.values())


def _leaves(node: Any, key: str, depth: int) -> Iterator[tuple[str, Feature]]:
    if not isinstance(node, dict):
        return
    field, body = next(((name, value) for name, value in node.items() if isinstance(value, dict)), ("", {}))
    kind = str(node.get("pythonClassName") or node.get("type") or field[:1].upper() + field[1:]).rpartition(".")[2]
    if kind in _WRAPPERS:
        yield from _leaves(body.get("feature"), key, depth + (kind != "Optional"))
    elif kind == "FeaturesDict":
        inner = body.get("features")
        is_wrapped = len(body) == 1 and isinstance(inner, dict) and not isinstance(inner.get("type"), str)
        for name, child in (inner if is_wrapped and inner else body).items():
            yield from _leaves(child, f"{key}/{name}".removeprefix("/"), depth)
    else:
        yield key, Feature({"LabeledImage": "Image", "BoundingBox": "BBoxFeature"}.get(kind, kind), depth, body)
