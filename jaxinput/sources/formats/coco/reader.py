"""COCO and LVIS: one JSON file of images, annotations and categories, and the image files that it names."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.progress import progress
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery import classes, image_files, splits, text
from jaxinput.sources.discovery.listing import PathLike, Target
from jaxinput.sources.formats.coco import coco_json
from jaxinput.sources.image_sources import AnnotatedImages
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.storage import Entry

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])[^\0]{0,8}($|[^\0])')
_COCO_KEY = re.compile(r'"(images|annotations|categories|licenses|info)"\s*:')
_TELLING_NAME = re.compile("annotations|instances|labels|coco|lvis", re.IGNORECASE)
_MOST_FILES_A_FOLDER = 64


def recognises(target: Target) -> bool:
    return bool(_annotation_files(target))


def open(
    target: Target,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    class_offset: int | None = None,
    box_format: str = "xywh",
    exif: str = "auto",
    check_sizes: bool = True,
) -> Source:
    orientation.check_setting(exif)
    table.check_box_format(box_format)
    file = _choose(target, split)
    root = paths.parent(file.path)

    def chunks() -> Iterator[bytes]:
        with progress(label=f"Indexing {file.name}", total=file.size, unit="B") as bar:
            for chunk in target.storage.chunks(file, 4 << 20):
                yield chunk
                bar.update(len(chunk))

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        try:
            return coco_json.parse(chunks(), box_format)
        except DataError as error:
            raise error.at(file.path) from None

    index = index_store.load("coco-1", build, storage=target.storage, root=root, files=[file], settings=box_format)
    return AnnotatedImages(
        index=index,
        storage=target.storage,
        name=file.path,
        root=root,
        location=image_files.locate(target, index, file.path, images),
        classes=classes.resolve(
            dict(index.metadata["declared"]),
            where=file.path,
            used=index.metadata["used"],
            parents=index.metadata["parents"],
            class_offset=class_offset,
            class_names=class_names,
        ),
        exif=exif,
        check_sizes=check_sizes,
    )


def _annotation_files(target: Target) -> list[Entry]:
    """The named files that are JSON, or else the COCO files nearest to the top of the named folders."""
    if named := [entry for entry in target.files(0)[:_MOST_FILES_A_FOLDER] if _JSON_START.match(_head(target, entry))]:
        return named if len(target.entries) == 1 else [e for e in named if _is_coco(target, e)]
    for depth in (1, 2, 3):
        folders = image_files.by_folder(entry for entry in target.files(depth) if entry.path[-5:].lower() == ".json")
        candidates = [entry for entries in folders.values() for entry in entries[:_MOST_FILES_A_FOLDER]]
        if found := [entry for entry in candidates if _is_coco(target, entry)]:
            return found
    return []


def _is_coco(target: Target, entry: Entry) -> bool:
    # Passing over a failed copy would open the images as a dataset without annotations.
    if not target.head(entry).strip(b"\0"):
        return _TELLING_NAME.search(entry.name) is not None
    keys = _COCO_KEY.findall(_head(target, entry))
    # Label Studio's YOLO export has a notes.json of categories alone.
    may_follow = entry.size > len(target.head(entry)) and entry.name != "notes.json"
    return "images" in keys or (bool(keys) and may_follow)


def _head(target: Target, entry: Entry) -> str:
    return text.decode(target.head(entry))


def _choose(target: Target, split: str | None) -> Entry:
    files = _annotation_files(target) or target.files(0)
    if not files:
        raise DataError("This holds no COCO annotation file. Name the JSON file itself.", target.name)
    # The official download also has captions and keypoints.
    files = [entry for entry in files if entry.name.startswith("instances")] or files
    top = paths.common_folder(entry.path for entry in files)
    if len(files) == 1:
        top = paths.parent(top)
    names = [image_files.stem(paths.relative(entry.path, top)) for entry in files]
    folders = [name.rpartition("/")[0] for name in names]
    if len(set(folders)) == len(files) > 1:
        names = [folder or name for folder, name in zip(folders, names, strict=True)]
    return splits.choose(dict(zip(names, files, strict=True)), split, target.name)
