"""Parses COCO JSON, in the dialects that labelling tools write, into the columns of an index."""

import array
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from jaxinput.errors import DataError
from jaxinput.ops import mask_codecs
from jaxinput.sources.discovery.classes import CategoryId, category_id
from jaxinput.sources.discovery.listing import some
from jaxinput.sources.discovery.pairing import portable
from jaxinput.sources.formats.coco import further, json_stream
from jaxinput.sources.indexing import index_file
from jaxinput.sources.indexing.table import Table, as_blobs, box_format_notes, corners, quads_of, turned

Id = int | float | str | None

_SHORTEST_MASK = len("[1,1,1,1]")  # Anything shorter is a way to write "none": null, [], [[]], "" or {}.
_FLAGS = {None: False, "": False, "false": False, "true": True}
_CATEGORIES = re.compile(r'"categories"\s*:\s*(?=\[)')


class _Image(msgspec.Struct, gc=False):
    id: Id = None
    file_name: str | None = None
    coco_url: Any = None
    height: Any = None
    width: Any = None
    neg_category_ids: Any = None
    not_exhaustive_category_ids: Any = None


class _Attributes(msgspec.Struct, gc=False):
    rotation: Any = None  # CVAT's, in degrees about the box's centre.


class _Annotation(msgspec.Struct, gc=False):
    id: Any = None
    image_id: Id = None
    category_id: Any = None
    bbox: Any = None
    area: Any = None
    iscrowd: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"")
    attributes: _Attributes | list[Any] | str | float | bool | None = None
    ignore: Any = None
    keypoints: msgspec.Raw = msgspec.Raw(b"")
    segments_info: "list[_Annotation] | None" = None
    file_name: Any = None
    caption: Any = None


class _Category(msgspec.Struct):
    id: int | float | str
    name: Id = None
    supercategory: Any = None
    keypoints: Any = None
    isthing: Any = None
    frequency: Any = None


_DECODERS: dict[str, msgspec.json.Decoder] = {
    "images": msgspec.json.Decoder(list[_Image] | None),
    "annotations": msgspec.json.Decoder(list[_Annotation] | None),
    "categories": msgspec.json.Decoder(list[_Category] | None),
}


def parse(
    chunks: Iterable[bytes], *, box_format: str, ignore_as_crowd: bool, drop_duplicates: bool
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Takes UTF-8. A fault in one image's entries marks that record as bad; any other is a `DataError`."""
    parser = _Parser(box_format, ignore_as_crowd)
    adders: dict[str, Any] = {
        "images": parser.add_images,
        "annotations": parser.add_annotations,
        "categories": parser.categories.extend,
    }
    keys: dict[str, None] = {}
    for key, piece in json_stream.members(chunks):
        keys[key] = None
        if key in adders:
            try:
                items = json_stream.loads(piece, _DECODERS[key])
            except DataError as error:
                raise DataError(f"In {key!r}: {error.cause}") from None
            adders[key](items or [])
    if "images" not in keys:
        raise DataError(f"This is not COCO JSON: it has no 'images'. Its keys are: {some(list(keys)) or 'none'}.")
    if "annotations" not in keys:
        parser.table.notes["no_annotations"] = f"There are no 'annotations', only {some(list(keys))}."
    return parser.finish(drop_duplicates)


def categories_in(part: str) -> dict[str, Any] | None:
    """The `declared` classes and their `parents`, if this part of a file has the whole list."""
    for found in _CATEGORIES.finditer(part):
        try:
            categories = msgspec.convert(json.JSONDecoder().raw_decode(part, found.end())[0], list[_Category])
        except (ValueError, RecursionError):
            continue
        if categories:
            return _class_facts(categories)
    return None


class _Parser:
    def __init__(self, box_format: str, ignore_as_crowd: bool) -> None:
        self.box_format, self.ignore_as_crowd = box_format, ignore_as_crowd
        self.table = Table()
        self.categories: list[_Category] = []
        self._urls: list[str] = []
        self._records: dict[Id, int] = {}
        self._repeated_images: list[Id] = []
        # Annotations may come before the images, so each image id that they name gets a number for now.
        self._owners: dict[Id, int] = {}
        self._problems: dict[int, str] = {}
        self._annotation_ids = array.array("q")
        self._text_ids: dict[str, int] = {}
        self._good = self._ignored = 0
        self._bad_keypoints: list[Any] = []
        # By owner.
        self._captions: dict[int, list[str]] = {}
        self._segment_files: dict[int, str] = {}

    def add_images(self, images: list[_Image]) -> None:
        table = self.table
        for image in images:
            try:
                file, problem = portable(image.file_name or ""), "The image has no file_name. Add it."
                url = "/".join(portable(image.coco_url).split("/")[-2:]) if isinstance(image.coco_url, str) else ""
            except DataError as error:
                file, url, problem = "", "", error.cause
            image_id = category_id(image.id) if isinstance(image.id, float) else image.id
            earlier = self._records.get(image_id)
            if earlier is not None and (table.files[earlier], self._urls[earlier]) == (file, url):
                self._repeated_images.append(image_id)
                continue
            record = table.add_image(
                file if image_id is None else image_id, file, height=image.height, width=image.width
            )
            self._urls.append(url)
            lists = {"negative": image.neg_category_ids, "not_exhaustive": image.not_exhaustive_category_ids}
            for name, values in lists.items():
                if isinstance(values, list):
                    ids = (category_id(each) for each in values if isinstance(each, int | float | str))
                    known = [each for each in ids if isinstance(each, str) or abs(each) < 2**63]
                    table.further.setdefault(record, {})[f"{name}_classes"] = known
            if not file and not url:
                table.problems[record] = problem
            if earlier is not None:
                table.problems[record] = table.problems[earlier] = (
                    f"{table.files[earlier]!r} and {file!r} have the same image id, so their annotations "
                    "cannot be told apart. Give each image its own id."
                )
            elif image_id is not None:
                self._records[image_id] = record

    def add_annotations(self, annotations: list[_Annotation]) -> None:
        if any(item.caption is not None or item.segments_info is not None for item in annotations):
            annotations = [item for item in annotations if not self._added_to_image(item)]
        try:
            self._annotation_ids.extend(array.array("q", [item.id for item in annotations]))
        except (TypeError, OverflowError):
            self._annotation_ids.extend(self._id_number(item.id) for item in annotations if item.id is not None)
        try:
            self._add_regular(annotations)
        except (TypeError, ValueError, OverflowError):
            self._add_regular([item for item in annotations if self._made_regular(item)])

    def finish(self, drop_duplicates: bool) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        table = self.table
        if self._problems and not self._good:
            raise DataError(
                f"No annotation is that of an object. {next(iter(self._problems.values()))} If they are the classes "
                "of whole images, read them yourself and call jaxinput.as_source."
            )
        records = self._match_images()
        for owner, problem in self._problems.items():
            if records[owner] >= 0:
                table.problems.setdefault(int(records[owner]), problem)
        if self._repeated_images:
            table.notes["repeated_images"] = (
                f"Images are listed more than once, and are read once: ids {some(self._repeated_images)}."
            )
        if self._ignored and not self.ignore_as_crowd:
            table.notes["ignored_objects"] = (
                f"Objects that are marked 'ignore' are read as ordinary ones, as by pycocotools ({self._ignored:,}). "
                "Pass ignore_as_crowd=True to have training drop them and scoring ignore them."
            )
        if self._bad_keypoints:
            table.notes["unread_fields"] = (
                "Keypoints that are not triples of x, y and visibility are read as unlabelled "
                f"({len(self._bad_keypoints):,}: annotations {some(self._bad_keypoints)})."
            )
        for owner, captions in self._captions.items():
            if records[owner] >= 0:
                table.further.setdefault(int(records[owner]), {}).setdefault("text", []).extend(captions)
        self._note_repeated_annotation_ids()
        columns, metadata = table.finish(records, drop_duplicates=drop_duplicates)
        table.notes.update(box_format_notes(columns, self.box_format))
        if any(self._urls):
            columns.update(index_file.pack("urls", self._urls))
        if files := {int(records[owner]): name for owner, name in self._segment_files.items() if records[owner] >= 0}:
            columns.update(
                index_file.pack("segment_files", (files.get(record, "") for record in range(len(table.ids))))
            )
        return columns, {
            **metadata,
            **_class_facts(self.categories),
            "only_captions": bool(self._captions and not self._good),
        }

    def _added_to_image(self, item: _Annotation) -> bool:
        """Takes an annotation that is a caption, or all the segments of an image."""
        if item.bbox is not None or (item.caption is None and item.segments_info is None):
            return False
        owner = self._owners.setdefault(item.image_id, len(self._owners))
        if isinstance(item.caption, str):
            self._captions.setdefault(owner, []).append(item.caption.strip().encode(errors="replace").decode())
        elif item.segments_info is None:
            self._problems.setdefault(owner, f"The caption {item.caption!r:.60} is not text. Fix or remove it.")
        elif owner in self._segment_files or not item.file_name or not isinstance(item.file_name, str):
            self._problems.setdefault(owner, "The image needs one panoptic annotation, with the file_name of its PNG.")
        elif not all(isinstance(each.id, int) and 0 < each.id < 2**31 for each in item.segments_info):
            self._problems.setdefault(owner, "A segment's id is not a whole number from 1. Correct it.")
        else:
            self._segment_files[owner] = portable(item.file_name)
            for each in item.segments_info:
                each.image_id = item.image_id
            segments = [each for each in item.segments_info if self._made_regular(each)]
            self._add_regular(segments, {"segment_ids": [np.int32(each.id).tobytes() for each in segments]})
        return True

    def _add_regular(self, annotations: list[_Annotation], blobs: dict[str, list[bytes]] | None = None) -> None:
        """The fast path. It raises, before it has added anything, if an annotation needs `_made_regular`."""
        if not annotations:
            return
        values = np.array([item.bbox for item in annotations], np.float64)
        areas = np.array([item.area for item in annotations], np.float64)
        is_crowd = np.array([item.iscrowd or 0 for item in annotations], np.float64)
        categories = [item.category_id for item in annotations]
        if values.shape[1:] != (4,) or areas.ndim + is_crowd.ndim != 2 or set(map(type, categories)) - {int, str}:
            raise ValueError("irregular annotations")
        boxes, blobs = corners(values, self.box_format), dict(blobs or {})
        if any(item.attributes for item in annotations):
            degrees = np.array([_rotation(item) for item in annotations], np.float64)
            blobs |= {"quads": as_blobs(quads_of(boxes, degrees))} if degrees.any() else {}
            boxes = turned(boxes, degrees)
        ignored = np.array([_is_set(item.ignore) if item.ignore else False for item in annotations]) & (is_crowd == 0)
        self._ignored += int(ignored.sum())
        if any(item.keypoints for item in annotations):
            points = [further.keypoints(item.keypoints) if item.keypoints else b"" for item in annotations]
            self._bad_keypoints += [item.id for item, each in zip(annotations, points, strict=True) if each is None]
            blobs["keypoints"] = [each or b"" for each in points]
        known = {value: category_id(value) for value in set(categories)}
        owners = self._owners
        self.table.add_instances(
            [owners.setdefault(item.image_id, len(owners)) for item in annotations],
            boxes,
            map(known.__getitem__, categories),
            is_crowd=(is_crowd != 0) | (ignored & self.ignore_as_crowd),
            areas=areas,
            masks=[mask if len(mask := item.segmentation) >= _SHORTEST_MASK else b"" for item in annotations],
            further=blobs,
        )
        self._good += len(annotations)

    def _made_regular(self, item: _Annotation) -> bool:
        """Mends an annotation in place, or notes why its image cannot be read."""
        field = "bbox"
        try:
            if item.bbox in (None, []) and len(item.segmentation) >= _SHORTEST_MASK:
                field = "segmentation"
                left, top, right, bottom = mask_codecs.bounds(msgspec.json.decode(item.segmentation))
                item.bbox = [
                    left,
                    top,
                    *((right - left, bottom - top) if self.box_format == "xywh" else (right, bottom)),
                ]
            item.bbox = np.array(item.bbox, np.float64).reshape(4).tolist()
            field = "category_id"
            item.category_id = category_id(item.category_id)
            field = "iscrowd"
            flag = item.iscrowd.lower() if isinstance(item.iscrowd, str) else item.iscrowd
            item.iscrowd = float(_FLAGS.get(flag, flag))
            field = "area"
            item.area = None if item.area in (None, "") else float(item.area)
            field = "attributes"
            _rotation(item)
            return True
        except (TypeError, ValueError, OverflowError, AttributeError, RecursionError):
            value = getattr(item, field)
            value = bytes(value)[:60].decode(errors="replace") if field == "segmentation" else value
            form = "four numbers" if field == "bbox" else "a valid value"
            found = f"no {field}" if value is None else f"the {field} {value!r:.60}, which is not {form}"
            owner = self._owners.setdefault(item.image_id, len(self._owners))
            self._problems.setdefault(owner, f"The annotation with id {item.id!r:.40} has {found}. Fix or remove it.")
            return False

    def _match_images(self) -> np.ndarray:
        """Each owner's record, or -1. An id with no exact match is also tried as a number or as text."""
        records = [self._records.get(image_id, -1) for image_id in self._owners]
        if -1 in records:
            respelled = {category_id(key): record for key, record in self._records.items() if key is not None}
            records = [
                respelled.get(category_id(key), -1) if record < 0 and key is not None else record
                for key, record in zip(self._owners, records, strict=True)
            ]
        if unknown := [key for key, record in zip(self._owners, records, strict=True) if record < 0]:
            message = f"Annotations name image ids that are not among the images ({len(unknown)}: {some(unknown)})"
            if len(unknown) == len(records) and self.table.ids:
                raise DataError(f"{message}, which have the ids {some(self.table.ids)}. Make them agree.")
            self.table.notes["unknown_image_ids"] = f"{message}, and are left out. List those images, or remove them."
        return np.array(records, np.int32)

    def _id_number(self, value: Any) -> int:
        """An annotation id as an int64; any other kind gets a place at the low end of the range."""
        if isinstance(value, int) and abs(value) < 2**62:
            return value
        return self._text_ids.setdefault(str(value), len(self._text_ids) - 2**63)

    def _note_repeated_annotation_ids(self) -> None:
        numbers = np.sort(np.frombuffer(self._annotation_ids, np.int64))
        repeated = np.unique(numbers[1:][numbers[1:] == numbers[:-1]])
        if len(repeated):
            texts = {number: value for value, number in self._text_ids.items()}
            self.table.notes["repeated_annotation_ids"] = (
                f"Annotation ids occur more than once ({len(repeated)}: "
                f"{some([texts.get(number, number) for number in repeated[:11].tolist()])}). All are "
                "read here, but pycocotools mixes them up, so renumber them before you evaluate with it."
            )


def _is_set(flag: Any) -> bool:
    return str(flag).lower() not in ("0", "false")


def _rotation(item: _Annotation) -> float:
    """The box of an object with a mask is that of the mask, which is turned already."""
    if not isinstance(item.attributes, _Attributes) or len(item.segmentation) >= _SHORTEST_MASK:
        return 0.0
    return float(item.attributes.rotation or 0)


def _class_facts(categories: Sequence[_Category]) -> dict[str, Any]:
    declared: dict[CategoryId, str] = {}
    for category in categories:
        key, name = category_id(category.id), str(category.id if category.name is None else category.name)
        if declared.setdefault(key, name) != name:
            raise DataError(f"The categories {declared[key]!r} and {name!r} both have the id {key!r}. Renumber one.")
    # Roboflow's category 0 only groups the others.
    parents = []
    for first in (category for category in categories if category_id(category.id) == 0):
        others = [category for category in categories if category is not first]
        if others and all(category.supercategory == first.name != first.supercategory for category in others):
            parents.append(str(first.name))
    skeletons = {tuple(map(str, each.keypoints)) for each in categories if isinstance(each.keypoints, list)} - {()}
    keypoint_names = list(skeletons.pop()) if len(skeletons) == 1 else None
    return {
        "declared": list(declared.items()),
        "parents": parents,
        "keypoint_names": keypoint_names,
        "things": [category_id(each.id) for each in categories if each.isthing is None or _is_set(each.isthing)],
        "frequencies": [
            (category_id(each.id), each.frequency) for each in categories if each.frequency in ("r", "c", "f")
        ],
    }
