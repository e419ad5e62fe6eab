"""What the usual columns of a Hugging Face dataset mean."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources.discovery import class_lists, classes
from jaxinput.sources.discovery.classes import CategoryId, ClassMap, category_id
from jaxinput.sources.indexing import table

_USUAL = {
    "image": ("image", "img", "jpg", "png", "pixel_values", "file_name", "image_file_name"),
    "objects": ("objects", "annotations", "faces"),
    "label": ("label", "labels", "fine_label", "class", "category", "cls"),
    "text": ("text", "caption", "captions", "txt", "sentences", "prompt"),
    "label_map": ("label_map", "mask", "annotation", "segmentation", "label", "mask_file_name", "label_file_name"),
    "depth": ("depth", "depth_map", "depth_file_name"),
    "id": ("image_id", "id", "__key__"),
}
_PICTURES = ("image", "label_map", "depth")
_CATEGORY = ("category", "category_id", "categories", "label", "labels", "class", "class_id", "category_name", "name")
_BOXES = ("bbox", "bboxes", "box", "boxes")
_OF_OBJECTS = {*_CATEGORY, *_BOXES, "id", "image_id", "bbox_id", "area", "iscrowd", "is_crowd"}

Row = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Roles:
    #: Each role's column.
    columns: dict[str, str]
    #: The names that the dataset gives to its classes 0, 1, 2 and so on.
    names: list[str]
    unread: list[str]

    @classmethod
    def of(cls, names: Collection[str], pictures: Collection[str], features: Row, keys: Any) -> "Roles":
        """From the `names` of all columns, those that hold `pictures`, the dataset's `features` and the user's keys."""
        if not isinstance(keys := keys or {}, Mapping) or keys.keys() - _USUAL.keys():
            raise ConfigError(f"keys= maps some of {', '.join(_USUAL)} to columns, unlike {keys!r:.200}.")
        for role, name in keys.items():
            if name is not None and name not in (pictures if role in _PICTURES else names):
                raise ConfigError(f"There is no column {name!r} for {role}. The columns are: {', '.join(names)}.")
        columns = dict(keys)
        for role, usual in _USUAL.items():
            free = [
                name for name in names if (name in pictures) == (role in _PICTURES) and name not in columns.values()
            ]
            own = free if role == "image" else [name for name in free if role == "label" and _names(features.get(name))]
            columns.setdefault(role, next((name for name in usual if name in free), own[0] if len(own) == 1 else None))
        if not columns["image"]:
            raise DataError(
                f"No single column holds the images. The columns are: {', '.join(names)}. Name it, as in "
                "keys={'image': ...}. URLs are not fetched."
            )
        if columns["objects"]:
            columns["label"] = None
        found = {role: name for role, name in columns.items() if name}
        named = features.get(found.get("objects") or found.get("label", ""))
        return cls(found, _names(named), [name for name in names if name not in found.values()])

    def note(self) -> dict[str, str]:
        if not self.unread:
            return {}
        kind = "unread_keys" if self.columns.keys() <= {"image", "id"} else "other_keys"
        return {
            kind: f"Columns are not read: {', '.join(self.unread)}. If one holds labels, pass keys={{'label': NAME}}."
        }

    def add(self, records: table.Table, record: int, row: Row, box_format: str) -> None:
        """Adds a row's annotations. A fault marks the record as bad."""
        try:
            if "objects" in self.columns:
                boxes, categories, is_crowd, areas = objects(row.get(self.columns["objects"]), box_format)
                records.add_instances([record] * len(boxes), boxes, categories, is_crowd=is_crowd, areas=areas)
                if len(boxes) and "unread_fields" not in records.notes:
                    records.notes |= _unread(row[self.columns["objects"]])
            elif (found := label(row.get(self.columns.get("label", "")))) is not None:
                records.add_instances([record], np.zeros(4), [found])
            if "text" in self.columns:
                records.further[record] = {"text": caption(row.get(self.columns["text"]))}
        except DataError as error:
            records.problems[record] = error.cause

    def finish(self, records: table.Table, box_format: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        columns, metadata = records.finish()
        if "objects" in self.columns:
            records.notes.update(table.box_format_notes(columns, box_format))
        return columns, metadata

    def class_map(self, used: Iterable[CategoryId], where: str, class_names: Any, class_offset: int | None) -> ClassMap:
        """Hugging Face counts classes from 0. `used` must be of all splits if it has names."""
        used, has_objects = list(used), "objects" in self.columns
        declared: dict[Any, str] = dict(enumerate(self.names))
        if not declared and any(isinstance(each, str) for each in used):
            declared = {category_id(name): name for name in class_lists.ordered([str(each) for each in used])}
        offset = int(has_objects) if class_offset is None else class_offset
        first = int(has_objects)
        return classes.resolve(
            declared, where=where, used=used, class_names=class_names, class_offset=offset, first=first
        )


def label(value: Any) -> CategoryId | None:
    if value is None or (isinstance(value, str | int) and value in ("", -1, "-1")):
        return None
    if not isinstance(value, int | str) and not (isinstance(value, float) and value.is_integer()):
        raise DataError(f"The label {value!r:.60} is not one class. To pass over it, give keys={{'label': None}}.")
    return category_id(value)


def caption(value: Any) -> str | list[str]:
    if isinstance(value, list):
        return [each.strip().encode(errors="replace").decode() for each in value if isinstance(each, str)]
    return [] if value is None else str(value).strip().encode(errors="replace").decode()


def objects(value: Any, box_format: str) -> tuple[np.ndarray, list[CategoryId], np.ndarray, np.ndarray]:
    """Corners, categories, crowd flags and areas, from a dict of lists or a list of dicts."""
    try:
        if not isinstance(value, Mapping):
            value = {key: [each.get(key) for each in value] for key in value[0]} if value else {"bbox": []}
        stored = np.array(next(value[key] for key in _BOXES if key in value) or [], np.float64)
        count = len(stored)
        categories = next((value[key] for key in _CATEGORY if key in value), [0] * count) or []
        flags = [bool(each) for each in value.get("iscrowd") or value.get("is_crowd") or [False] * count]
        areas = np.array(value.get("area") or [math.nan] * count, np.float64)
        if (count and stored.shape[1:] != (4,)) or {len(categories), len(flags), areas.size, len(areas)} != {count}:
            raise ValueError
        return table.corners(stored, box_format), list(map(category_id, categories)), np.array(flags, bool), areas
    except (TypeError, ValueError, AttributeError, StopIteration, OverflowError):
        raise DataError(
            f"The objects are {value!r:.120}, not a bbox of four numbers and a category for each. To pass over them, "
            "give keys={'objects': None}."
        ) from None


def _unread(value: Any) -> dict[str, str]:
    """A note on the parts of some sound objects that are not read."""
    own = value if isinstance(value, Mapping) else value[0]
    if not (names := [f"{key:.40}" for key in own if key not in _OF_OBJECTS and own[key]][:20]):
        return {}
    classless = " All are of one class, since none is named 'category'." * own.keys().isdisjoint(_CATEGORY)
    return {"unread_fields": f"Parts of the objects are not read: {', '.join(names)}.{classless}"}


def _names(feature: Any, depth: int = 0) -> list[str]:
    """Those of a ClassLabel, or of the one that a feature of objects has for its categories."""
    if isinstance(feature, list) and feature and depth < 8:
        return _names(feature[0], depth + 1)
    if not isinstance(feature, Mapping) or depth >= 8:
        return []
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return [str(name) for name in feature["names"]]
    return _names(next((feature[key] for key in ("feature", *_CATEGORY) if key in feature), None), depth + 1)
