"""Image files alone. Where they lie in subfolders, each subfolder is a class."""

import functools
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import Example
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery import classes, image_files, splits
from jaxinput.sources.discovery.listing import Target
from jaxinput.sources.image_sources import ImageFiles
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.storage import Entry


class _FolderImages(ImageFiles):
    """The index holds a labelled image's class as its one instance."""

    def read(self, index: int) -> Example:
        example = self._read_image(index)[0]
        if len(self._pipeline_ids):
            labels = self._pipeline_ids.take(self.index["categories"][self._rows(index)])
            example["label"] = labels[0] if len(labels) else np.int32(-1)
        return example

    @functools.cached_property
    def fields(self) -> frozenset[str]:
        return frozenset(["image", "label"] if len(self._pipeline_ids) else ["image"])

    def instance_counts(self) -> np.ndarray:
        return np.zeros(len(self), np.int32)


def recognises(target: Target) -> bool:
    return any(image_files.is_image(target, entry) for depth in (1, 2, 3, 4) for entry in target.files(depth)[:256])


def open(
    target: Target,
    *,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    exif: str = "auto",
) -> Source:
    orientation.check_setting(exif)
    if target.folder:
        root = _chosen_folder(target, target.folder, split)
        files = image_files.files_under(target, root)
        own = list(image_files.subfolders(target, root))
    else:
        root = paths.common_folder(entry.path for entry in target.entries)
        splits.choose(splits.group([root], root), split, target.name)
        files = [
            file
            for entry in target.entries
            for file in (image_files.files_under(target, entry.path) if entry.is_dir else [entry])
        ]
        own = [_class_of(paths.relative(file.path, root)) for file in files]
    index = index_store.load(
        "folder-1", lambda: _build(target, root, files), storage=target.storage, root=root, listed=files
    )
    used = index.metadata["used"]
    names = _class_list(target, root, set(own) - {""}) if used else []
    declared = {name: name for name in names}
    return _FolderImages(
        index=index,
        storage=target.storage,
        name=root,
        root=root,
        location=image_files.Location(root),
        classes=classes.resolve(declared, where=root, used=used, class_names=class_names, first=0),
        exif=exif,
    )


def _chosen_folder(target: Target, folder: str, split: str | None) -> str:
    """Steps into the split's folder, and through any lone folder that only wraps the rest."""
    for _ in range(4):
        inside = image_files.subfolders(target, folder)
        parts = {name: path for name, path in inside.items() if splits.is_split(name)}
        if len(parts) > 1 or len(parts) == len(inside) > 0:
            folder, split = splits.choose(parts, split, target.name), None
        elif len(inside) == 1 and not any(image_files.is_image(target, entry) for entry in target.listdir(folder)):
            ((name, only),) = inside.items()
            is_class = any(image_files.is_image(target, entry) for entry in target.listdir(only))
            if name.lower() not in image_files.IMAGE_FOLDERS and (is_class or splits.siblings(target, folder)):
                break
            folder = only
        elif split is not None and split in inside:
            folder, split = inside[split], None
        else:
            break
    splits.choose(splits.group([folder], folder), split, target.name)
    return folder


def _class_of(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def _build(target: Target, root: str, files: list[Entry]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    found, others = table.Table(), []
    for file in files:
        name = paths.relative(file.path, root)
        if image_files.is_image(target, file):
            found.add_image(name, name)
        else:
            others.append(name)
    if not found.ids:
        raise DataError("This holds no JPEG, PNG, WebP, GIF, BMP or TIFF images.", root)
    labels = {record: label for record, name in enumerate(found.files) if (label := _class_of(name))}
    found.add_instances(labels, np.zeros((len(labels), 4)), labels.values())
    if others:
        found.notes["other_files"] = (
            f"Files that are not JPEG, PNG, WebP, GIF, BMP or TIFF are left out ({len(others)}: {table.some(others)})."
        )
    if 0 < len(labels) < len(found.ids):
        loose = [name for name in found.files if not _class_of(name)]
        found.notes["images_without_class"] = (
            f"Images outside the class folders have the label -1 ({len(loose)}: {table.some(loose)})."
        )
    return found.finish()


def _class_list(target: Target, root: str, own: set[str]) -> list[str]:
    """The training split's classes and then any others, so that a split that lacks some still agrees."""
    training = [path for path in splits.siblings(target, root) if paths.basename(path).lower().startswith("train")]
    first = set(image_files.subfolders(target, training[0])) if training else set()
    if paths.basename(root).lower().startswith("train") or not first & own:
        first = own
    return _ordered(first) + _ordered(own - first)


def _ordered(names: set[str]) -> list[str]:
    return sorted(sorted(names), key=int if all(name.isdecimal() for name in names) else str)
