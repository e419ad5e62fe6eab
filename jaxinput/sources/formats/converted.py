"""The folders that `jaxinput convert` writes: ArrayRecord shards of tf.Examples, a plan and a manifest.

The plan is written first and the manifest last, so a folder with a plan alone is half-written.
"""

import dataclasses
import io
import json
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from PIL import Image

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import INSTANCE_KEYS, Example
from jaxinput.image_paths import with_image_read
from jaxinput.ops import boxes
from jaxinput.source import Source, image_size
from jaxinput.sources import paths
from jaxinput.sources.discovery import classes, image_files, splits, text
from jaxinput.sources.discovery.classes import ClassNames
from jaxinput.sources.discovery.listing import NEAR, Listing
from jaxinput.sources.formats.records import indexing, layouts, packed_fields, tfrecord
from jaxinput.sources.formats.records.files import CONVERTED_PREFIX
from jaxinput.sources.formats.records.record_sources import ExampleSource, Records
from jaxinput.sources.formats.records.tf_example import serialise_example
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.storage import Entry, Storage

T = TypeVar("T")

#: A conversion of shrunk images has the second, which keeps out readers that would take its pixels for the original's.
FORMAT_VERSION, SHRUNK_VERSION = 1, 2
PLAN_NAME, MANIFEST_NAME = "jaxinput-plan.json", "jaxinput-manifest.json"
_STANDARD_ROLES = ("image", "id", "height", "width", *layouts.CORNERS, "classes", "is_crowd", "areas")
_NUMBERED_BY_CLASS = ("label_map", "negative_classes", "not_exhaustive_classes")
_KEYS = {
    **{role: layouts.KEYS[role][0] for role in _STANDARD_ROLES},
    "label": "label",
    **layouts.CONVERTED_KEYS,
}


class _Versioned(msgspec.Struct, kw_only=True):
    version: int


class Plan(_Versioned, omit_defaults=True):
    """What is being converted, so that a later run, or another machine, can tell that it is the same."""

    source_fingerprint: str
    source_records: int
    num_shards: int
    #: 1 where `source_fingerprint` is the source's `fingerprint_v1`.
    fingerprint_version: int = 1
    source_stamps: str | None = None
    max_side: int | None = None
    quality: int | None = None
    #: The name of the kind of each of the user's own fields.
    fields: dict[str, str] = {}

    def shard_name(self, number: int) -> str:
        return f"{CONVERTED_PREFIX}{number:05}-of-{self.num_shards:05}"


class Manifest(_Versioned, omit_defaults=True):
    records: int
    #: File name to size.
    shards: dict[str, int]
    class_names: dict[int, str]
    category_ids: dict[int, int | str]
    keypoint_names: tuple[str, ...] | None = None
    flip_idx: tuple[int, ...] | None = None
    thing_classes: list[int] | None = None
    class_frequencies: dict[int, str] = {}


def recognises(listing: Listing) -> bool:
    if listing.folder:
        return _is_conversion(listing, listing.folder) or bool(_converted_splits(listing, listing.folder))
    files = listing.files(depth=1)
    return bool(files) and all(
        entry.name.startswith(CONVERTED_PREFIX) or entry.name in (PLAN_NAME, MANIFEST_NAME) for entry in files
    )


def open(listing: Listing, *, split: str | None = None, class_names: ClassNames | None = None) -> Source:
    """Opens a converted folder, some of its shards, or a folder that holds one for each split."""
    if listing.folder and (parts := _converted_splits(listing, listing.folder)):
        top = parts[splits.select(listing, {name: [path] for name, path in parts.items()}, split)]
        files, split = [entry for entry in listing.listdir(top) if not entry.is_dir], None
    else:
        files = listing.files(depth=1)
    folders = {paths.parent(entry.path) for entry in files} or {listing.name}
    if len(folders) > 1:
        raise DataError("These are several converted datasets. Open each by itself.", listing.name)
    (folder,) = folders
    splits.require(listing, folder, split)
    manifest = read_note(listing.storage, folder, MANIFEST_NAME, Manifest)
    if manifest is None:
        raise DataError(
            f"There is no {MANIFEST_NAME}, so the conversion or the copy has not finished. Run the same "
            "`jaxinput convert` again to finish it, or copy the whole folder.",
            folder,
        )
    entries = _checked_shards(listing, folder, manifest)
    if not listing.folder:
        entries = [entry for entry in entries if entry in files] or entries
    listing.claim([*entries, *(entry for entry in files if entry.name in (PLAN_NAME, MANIFEST_NAME))])
    index = load_index(listing.storage, entries)
    facts, declared = index.metadata, manifest.class_names if class_names is not None else {}

    def resolved(used: list[int], first: int, is_named: bool) -> classes.ClassMap:
        listed, imposed = (declared, class_names) if is_named else ({}, None)
        return classes.resolve(listed, where=folder, used=used, class_offset=0, class_names=imposed, first=first)

    has_objects = "boxes" in facts["fields"]
    maps = [resolved(facts["classes"], 1, has_objects), resolved(facts["labels"], 0, not has_objects)]
    named = maps[not has_objects]
    if class_names is None:
        named = dataclasses.replace(named, names=manifest.class_names, original_ids=manifest.category_ids)
    maps[not has_objects] = named if class_names is None else classes.through(named, manifest.category_ids)
    source = ExampleSource(Records(listing.storage, entries, index), layouts.Layout(_KEYS), *maps)
    if class_names is not None and not source.fields.isdisjoint(_NUMBERED_BY_CLASS):
        raise ConfigError("class_names= cannot renumber this dataset's label maps or lists. Use source.map_classes.")
    source.keypoint_names, source.flip_idx = manifest.keypoint_names, manifest.flip_idx
    source.thing_classes = None if manifest.thing_classes is None else frozenset(manifest.thing_classes)
    source.class_frequencies = manifest.class_frequencies
    return source


def load_index(storage: Storage, entries: Sequence[Entry]) -> Index:
    return indexing.load(storage, entries, _KEYS, "auto", exact=True)


def read_note(storage: Storage, folder: str, name: str, kind: type[T]) -> T | None:
    """The folder's plan or manifest, if it has one."""
    path = paths.join(folder, name)
    if not storage.exists(path):
        return None
    content = text.decode(storage.read(path))
    try:
        version = msgspec.json.decode(content, type=_Versioned).version
        if version in (FORMAT_VERSION, SHRUNK_VERSION):
            return msgspec.json.decode(content, type=kind)
    except (ValueError, RecursionError) as error:
        raise DataError(f"This is damaged ({error}). Copy it again, or convert the dataset again.", path) from None
    raise DataError(
        f"This has format version {version}, but this jaxinput reads versions 1 to {SHRUNK_VERSION}. Upgrade it.",
        path,
    )


def write_note(storage: Storage, folder: str, name: str, note: Plan | Manifest) -> None:
    storage.write(paths.join(folder, name), json.dumps(msgspec.to_builtins(note), indent=2).encode() + b"\n")


def encode(example: Example, identity: int | str) -> bytes:
    """An example as a record. An encoded image keeps its bytes."""
    example = with_image_read(example)
    rest = dict(example)
    values: dict[str, Any] = {"id": str(identity).encode(errors="replace")}
    values["exact_id"] = packed_fields.pack_id(identity)
    if isinstance(rest.get("image"), bytes | bytearray | memoryview):
        values["height"], values["width"] = image_size(example)
        values["image"] = bytes(rest.pop("image"))
        if "orientation" in rest:
            values["orientation"] = rest.pop("orientation")
    if instances := {key: rest.pop(key) for key in INSTANCE_KEYS if key in rest}:
        values.update(_instance_values(instances, image_size(example)))
    if "label" in rest:
        label = values["label"] = np.asarray(rest.pop("label"))
        if label.ndim or label.dtype.kind not in "iu" or label < -1:
            raise DataError(f"`label` must be one integer from 0, or -1, not {label}. Give it another name.")
    if rest:
        values["packed"] = packed_fields.pack(rest)
    record = serialise_example({_KEYS[role]: value for role, value in values.items()})
    tfrecord.check_length(len(record))
    return record


def _is_conversion(listing: Listing, folder: str) -> bool:
    return any(entry.name in (PLAN_NAME, MANIFEST_NAME) for entry in listing.listdir(folder))


def _converted_splits(listing: Listing, folder: str) -> dict[str, str]:
    """The name and path of each subfolder, if the folder holds nothing but conversions; or else of any further in."""
    inside = [entry for entry in listing.listdir(folder) if not entry.name.upper().startswith(("README", "LICENSE"))]
    if all(entry.is_dir and _is_conversion(listing, entry.path) for entry in inside):
        return {entry.name: entry.path for entry in inside}
    if listing.reach == NEAR or _is_conversion(listing, folder) or image_files.count_named(listing):
        return {}
    plans = [file for file in listing.with_suffix(".json") if file.name == PLAN_NAME]
    return {listing.relative(paths.parent(file.path)): paths.parent(file.path) for file in plans}


def _instance_values(instances: Example, size: tuple[int, int]) -> dict[str, Any]:
    if not {"boxes", "classes"} <= instances.keys() or len({len(value) for value in instances.values()}) > 1:
        lengths = {key: len(value) for key, value in instances.items()}
        raise DataError(f"Every object needs a box and a class, but the lengths are {lengths}.")
    fractions = boxes.to_fractions(np.asarray(instances["boxes"], np.float64).reshape(-1, 4), *size)
    values: dict[str, Any] = dict(zip(layouts.CORNERS, fractions.T, strict=True))
    dtypes = {"classes": np.int64, "is_crowd": np.bool_, "areas": np.float32}
    values.update({key: np.asarray(instances[key], dtype) for key, dtype in dtypes.items() if key in instances})
    if (values["classes"] < 1).any():
        raise DataError(f"Classes count from 1, but the example has {values['classes'].min()}.")
    if "masks" in instances:
        values["masks"] = [_mask_bytes(mask) for mask in instances["masks"]]
    return values


def _mask_bytes(mask: Any) -> bytes:
    if mask is None or isinstance(mask, bytes | bytearray | memoryview):
        return bytes(mask or b"")
    if not isinstance(mask, np.ndarray):
        return json.dumps(
            mask, default=lambda value: value.decode() if isinstance(value, bytes) else value.tolist()
        ).encode()
    file = io.BytesIO()
    Image.fromarray(mask != 0).save(file, "PNG")
    return file.getvalue()


def _checked_shards(listing: Listing, folder: str, manifest: Manifest) -> list[Entry]:
    present = {entry.name: entry for entry in listing.listdir(folder) or listing.entries}  # Listing may be refused.
    for name, size in manifest.shards.items():
        if name not in present or present[name].size != size:
            found = f"has {present[name].size:,} bytes" if name in present else "is missing"
            raise DataError(f"The shard {name} {found}, but the manifest says {size:,}. Copy it again.", folder)
    if not manifest.shards:
        raise DataError("The manifest lists no shards. Convert the dataset again.", folder)
    return [present[name] for name in manifest.shards]
