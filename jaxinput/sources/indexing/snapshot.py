"""What opening a large dataset of image files gave, stored by `jaxinput index` so that it need not be listed again.

Listing takes microseconds a file, which for millions is too long. A snapshot is used while every folder has the same
names in it, and every file that describes the dataset and a sample of the others are unchanged. The source checks
each of the remaining files when it reads it.
"""

import contextlib
import json
import os
import stat
import zlib
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from jaxinput.counters import logger
from jaxinput.file_usage import FileUsage
from jaxinput.source import Source
from jaxinput.sources import paths
from jaxinput.sources.annotated_images import AnnotatedImages, FractionImages
from jaxinput.sources.discovery.classes import ClassMap
from jaxinput.sources.discovery.listing import Listing, spread
from jaxinput.sources.image_sources import ImageFiles, LabelledImages, version_of
from jaxinput.sources.indexing import index_file, index_store
from jaxinput.sources.indexing.index_file import Index

#: A dataset of fewer files is listed every time.
LEAST_FILES = 50_000

_SAMPLED_FILES = 2000
_SOURCES = {kind.__name__: kind for kind in (LabelledImages, AnnotatedImages, FractionImages)}


def store(listing: Listing, arguments: Any, source: Source) -> bool:
    """Stores a snapshot of `source` if it is of a kind and a size that needs one, and says whether it did."""
    path = _path(listing, arguments)
    if path is None or not isinstance(source, ImageFiles) or _SOURCES.get(type(source).__name__) is not type(source):
        return False
    files = [entry for entries in listing.listed.values() for entry in entries if not entry.is_dir]
    if len(files) < LEAST_FILES or source.remote or listing.refused or source.maps or source.contents:
        return False
    origins = [origin and paths.join(source.root, origin) for origin in source.index.texts("origins")]
    columns = {**source.index.columns, **source.files.columns, "measured_sizes": source.image_sizes()}
    columns["label_versions"] = np.array([version_of(origin) if origin else 0 for origin in origins], np.int64)
    os.makedirs(paths.parent(path), exist_ok=True)  # This changes the time of the folder above.

    folders = list(listing.listed)
    versions = [version_of(folder) for folder in folders]
    names = [_hash_names(entry.name for entry in listing.listed[folder]) for folder in folders]
    watched = [entry.path for entry in (*listing.entries, *spread(files, _SAMPLED_FILES)) if not entry.is_dir]
    watched += [*listing.descriptions, *listing.probed]
    columns |= index_file.pack("folders", map(listing.relative, folders))
    columns |= index_file.pack("watched", map(listing.relative, watched))
    columns["folder_versions"], columns["folder_names"] = np.array(versions, np.int64), np.array(names, np.int64)
    columns["watched_versions"] = np.array(list(map(_file_version, watched)), np.int64)
    if names != list(map(_names_now, folders)):
        logger.warning("%s changed while it was indexed. Run `jaxinput index` again.", listing.name)
        return False
    classes = source.classes
    facts = {
        "source": type(source).__name__,
        "places": [listing.relative(source.name), listing.relative(source.root)],
        "options": {"exif": source.exif, "check_sizes": source.check_sizes},
        "classes": [list(part.items()) for part in (classes.names, classes.pipeline_ids, classes.problems)],
        "category_ids": list(classes.category_ids.items()),
        "keypoints": [source.keypoint_names, source.flip_idx],
        "class_frequencies": list(source.class_frequencies.items()),
        "notes": dict(source.notes),
        "file_usage": msgspec.to_builtins(source.file_usage),
        "other_splits": {
            name: {**changes, "path": listing.relative(changes["path"])} if "path" in changes else changes
            for name, changes in listing.other_splits.items()
        },
        "used": source.index.metadata["used"],
    }
    index_store.store(listing.storage, path, index_file.serialise(columns, facts, ""))
    return True


def reopen(listing: Listing, arguments: Any) -> Source | None:
    """The source of a snapshot that is still true. It also restores the listing's `other_splits`."""
    path = _path(listing, arguments)
    index = index_file.mapped(path) if path else None
    if index is None:
        return None
    if changed := _first_change(listing, index):
        logger.warning("%s has changed since `jaxinput index` was run. Run it again to open quickly.", changed)
        return None
    facts = index.metadata
    name, root = (paths.join(listing.root, place) for place in facts["places"])
    names, pipeline_ids, problems = map(dict, facts["classes"])
    originals = {number: number for number in names} | dict(facts["category_ids"])
    classes = ClassMap(names=names, pipeline_ids=pipeline_ids, problems=problems, original_ids=originals)
    source = _SOURCES[facts["source"]](
        index=index, files=index, storage=listing.storage, name=name, root=root, classes=classes, **facts["options"]
    )
    source.keypoint_names, source.flip_idx = (values and tuple(values) for values in facts["keypoints"])
    source.notes, source.file_usage = facts["notes"], msgspec.convert(facts["file_usage"], FileUsage)
    source.file_stamps, source.class_frequencies = None, dict(facts.get("class_frequencies", ()))
    for split, changes in facts["other_splits"].items():
        moved = {"path": paths.join(listing.root, changes["path"])} if "path" in changes else {}
        listing.other_splits[split] = changes | moved
    return source


def _path(listing: Listing, arguments: Any) -> str | None:
    if len(listing.entries) > 1 or paths.is_remote(listing.root):
        return None
    with contextlib.suppress(TypeError, ValueError):  # Arguments that are not plain values get no snapshot.
        key = json.dumps([listing.relative(listing.entries[0].path), arguments], sort_keys=True, default=os.fspath)
        return paths.join(listing.root, index_store.FOLDER_NAME, f"snapshot-1-{index_file.short_hash(key)}.index")
    return None


def _first_change(listing: Listing, index: Index) -> str | None:
    for name, version in zip(index.texts("watched"), index["watched_versions"].tolist(), strict=True):
        if _file_version(path := paths.join(listing.root, name)) != version:
            return path
    facts = zip(index.texts("folders"), index["folder_versions"].tolist(), index["folder_names"].tolist(), strict=True)
    for name, version, names in facts:
        if version_of(path := paths.join(listing.root, name)) != version and _names_now(path) != names:
            return path
    return None


def _file_version(path: str) -> int:
    """Of a folder, only that it is there."""
    with contextlib.suppress(OSError, ValueError):
        return 1 if stat.S_ISDIR(os.stat(path).st_mode) else version_of(path)
    return 0


def _names_now(folder: str) -> int:
    try:
        return _hash_names(sorted(name for name in os.listdir(folder) if not paths.is_hidden(name)))
    except (OSError, ValueError):
        return _hash_names([])


def _hash_names(names: Iterable[str]) -> int:
    return zlib.crc32(os.fsencode("/".join(names)))
