"""COCO and LVIS: one JSON file of images, annotations and categories, and the image files that it names."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.progress import progress
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.annotated_images import AnnotatedImages
from jaxinput.sources.discovery import (
    class_lists,
    classes,
    image_files,
    named_images,
    signatures,
    split_names,
    splits,
    text,
)
from jaxinput.sources.discovery.listing import ANY_DEPTH, UNUSED_IMAGES, Listing, PathLike, Reason, by_folder, spread
from jaxinput.sources.formats.coco import coco_json, further
from jaxinput.sources.image_sources import LabelledImages
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.storage import Entry

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])[^\0]{0,8}($|[^\0])')
_TELLING_NAME = re.compile("annotations|instances|labels|coco|lvis", re.IGNORECASE)
_MOST_FILES_A_FOLDER = 64
_END_BYTES = 1 << 20
_NOT_NAMED = Reason("unused_images", "Images that this annotation file does not name")
_OTHER_TASK = re.compile("(captions|person_keypoints|stuff|panoptic|image_info)_")
_OTHER_TASKS = Reason("other_annotations", "COCO files for other tasks")
#: Other splits' files are indexed, to see which images they name, while they are no larger than this in all.
_MOST_OTHER_BYTES = 1 << 28
_OTHER_FILES = Reason("other_annotations", "Other COCO files", "Open one by its own path to read it.")


def recognises(listing: Listing) -> bool:
    return bool(_annotation_files(listing))


def open(
    listing: Listing,
    *,
    images: PathLike | None = None,
    maps: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    class_offset: int | None = None,
    box_format: str = "xywh",
    ignore_as_crowd: bool = False,
    drop_duplicates: bool = False,
    exif: str = "auto",
    check_sizes: bool = True,
) -> Source:
    orientation.check_setting(exif)
    table.check_box_format(box_format)
    file, training, others = _choose(listing, split)
    index = _index(listing, file, box_format, bool(ignore_as_crowd), bool(drop_duplicates))
    listing.describe([file.path])
    spellings = [index.texts(column) for column in ("files", "urls") if column in index]

    def names_of(other: str) -> set[str] | None:
        return _names_in(listing, [each for name, each in others.items() if split_names.mentioned(name) == other])

    pictures = named_images.find(listing, spellings, file.path, images, names_of)
    if others and listing.folder:
        _report_unannotated(listing, pictures, list(others.values()))
    facts = index.metadata
    class_map = classes.resolve(
        dict(facts["declared"]),
        where=file.path,
        used=facts["used"],
        parents=facts["parents"],
        class_offset=class_offset,
        class_names=class_names,
    )
    if class_names is None and training and (theirs := _training_classes(listing, training, class_offset)):
        class_map = class_lists.follow_training(listing, class_map, theirs, training.path)
    segments = {}
    if "segment_ids" in index:
        segments["segment_map"] = further.segment_maps(listing, index.texts("segment_files"), file.path, maps)
    source = (LabelledImages if facts.get("only_captions") else AnnotatedImages).of(
        listing,
        index,
        pictures,
        name=file.path,
        root=paths.parent(file.path),
        classes=class_map,
        exif=exif,
        check_sizes=check_sizes,
        maps=segments,
    )
    ids = class_map.pipeline_ids
    source.thing_classes = frozenset(ids[key] for key in facts["things"] if key in ids) if segments else None
    source.class_frequencies = {ids[key]: value for key, value in facts.get("frequencies", ()) if key in ids}
    source.keypoint_names = tuple(facts.get("keypoint_names") or ()) or None
    return source


def _index(listing: Listing, file: Entry, box_format: str, ignore_as_crowd: bool, drop_duplicates: bool) -> Index:
    options: dict[str, Any] = {
        "box_format": box_format,
        "ignore_as_crowd": ignore_as_crowd,
        "drop_duplicates": drop_duplicates,
    }

    def chunks() -> Iterator[bytes]:
        with progress(label=f"Indexing {file.name}", total=file.size, unit="B") as bar:
            for chunk in listing.storage.chunks(file, 4 << 20):
                yield chunk
                bar.update(len(chunk))

    def parse() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        with contextlib.suppress(UnicodeDecodeError):
            return coco_json.parse(text.as_utf8(chunks()), **options)
        samples = list(itertools.islice((chunk for chunk in chunks() if not chunk.isascii()), 4))
        code_page = listing.encoding or text.guess(samples)
        columns, metadata = coco_json.parse(text.as_utf8(chunks(), code_page), **options)
        if not listing.encoding:
            metadata["notes"]["encoding"] = text.guess_note(file.name, code_page, samples[0])
        return columns, metadata

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        try:
            return parse()
        except DataError as error:
            raise error.at(file.path) from None

    is_plain = not (ignore_as_crowd or drop_duplicates or listing.encoding)
    missed = (
        "read no keypoints or LVIS's lists, did not apply CVAT's rotations, and read all legacy text as Windows-1252"
    )
    return index_store.load(
        "coco-3",
        build,
        storage=listing.storage,
        root=paths.parent(file.path),
        files=[file],
        settings=[options, listing.encoding],
        former=index_store.Former("coco-1", box_format, missed=lambda old: missed) if is_plain else None,
    )


def _names_in(listing: Listing, files: Sequence[Entry]) -> set[str] | None:
    """The keys of the images that other annotation files name. None if there are none, or they are too large."""
    if not files or sum(file.size for file in files) > _MOST_OTHER_BYTES:
        return None
    names: set[str] = set()
    for file in files:
        listing.watch(file.path)
        try:
            index = _index(listing, file, "xywh", False, False)
        except DataError:
            return None
        names.update(named_images.key(name) for key in ("files", "urls") if key in index for name in index.texts(key))
    return names


def _report_unannotated(listing: Listing, pictures: Sequence[Entry], others: Sequence[Entry]) -> None:
    """Of the images that this split's file does not name, those are left over that no other file names either."""
    used, own = set(pictures), {paths.parent(picture.path) for picture in pictures}
    spare = by_folder(file for file in listing.with_suffix(*image_files.SUFFIXES, depth=ANY_DEPTH) if file not in used)
    if not (folders := sorted(own & spare.keys())):
        return
    named = _names_in(listing, others)
    for folder in folders:
        if named is not None or (listing.split and split_names.in_path(f"{folder}/.") == listing.split):
            lone = (file.path for file in spare[folder] if named_images.key(file.name) not in (named or ()))
            listing.set_aside(lone, UNUSED_IMAGES)


def _training_classes(listing: Listing, file: Entry, class_offset: int | None) -> classes.ClassMap | None:
    """The training split's file may be large, and writers put the categories at one of its ends."""
    with class_lists.comparing(listing, file.path):
        facts = coco_json.categories_in(listing.peek_text(file.path, _END_BYTES))
        if facts is None and file.size > _END_BYTES:
            with contextlib.suppress(OSError):  # An object that is stored compressed has no ranges.
                end = listing.storage.read_range(file.path, file.size - _END_BYTES, _END_BYTES).lstrip(
                    bytes(range(128, 256))
                )
                facts = None if text.is_legacy(end) else coco_json.categories_in(text.decode(end))
        facts = facts or _index(listing, file, "xywh", False, False).metadata
        declared = dict(facts["declared"])
        return classes.resolve(
            declared, where=file.path, parents=facts["parents"], class_offset=class_offset, quiet=True
        )
    return None


def _annotation_files(listing: Listing) -> list[Entry]:
    """The named files that are JSON, or else the COCO files nearest to the top of the named folders."""
    named = listing.files(0)
    if len(listing.entries) > 1:
        named = [file for file in named if paths.suffix(file.path) == ".json"]
    named = [file for file in named[:_MOST_FILES_A_FOLDER] if not signatures.RECORD_NAME.search(file.name)]
    if named := [file for file in named if _JSON_START.match(_head(listing, file))]:
        if len(listing.entries) > 1:
            return [file for file in named if _is_coco(listing, file)]
        signature = signatures.signature_of(listing, named[0])
        return [] if signature and signature.is_format and not _is_coco(listing, named[0]) else named
    levels: dict[int, list[Entry]] = {}
    for folder, files in by_folder(listing.with_suffix(".json")).items():
        largest = max(files, key=lambda file: file.size)
        candidates = sorted(
            {
                *spread(files, _MOST_FILES_A_FOLDER),
                largest,
                *(file for file in files[:4096] if _TELLING_NAME.search(file.name)),
            }
        )
        levels.setdefault(folder.count("/"), []).extend(candidates)
    for _, candidates in sorted(levels.items()):
        if found := [file for file in spread(candidates, 512) if _is_coco(listing, file)]:
            return found
    return []


def _is_coco(listing: Listing, entry: Entry) -> bool:
    # Passing over a failed copy would open the images as a dataset without annotations.
    if not listing.head(entry).strip(b"\0"):
        return _TELLING_NAME.search(entry.name) is not None or split_names.is_split(paths.stem(entry.name))
    keys = signatures.COCO_KEY.findall(_head(listing, entry))
    # Label Studio's YOLO export has a notes.json of categories alone.
    may_follow = entry.size > len(listing.head(entry)) and entry.name != "notes.json"
    return "images" in keys or (bool(keys) and may_follow)


def _head(listing: Listing, entry: Entry) -> str:
    return text.decode(listing.head(entry))


def _choose(listing: Listing, split: str | None) -> tuple[Entry, Entry | None, dict[str, Entry]]:
    """The file to read; the training split's, if that is another; and the other files by their splits' names."""
    every = _annotation_files(listing) or listing.files(0)
    if not every:
        raise DataError("This holds no COCO annotation file. Name the JSON file itself.", listing.name)
    # The official download also has captions and keypoints.
    parts = _by_split([entry for entry in every if entry.name.lower().startswith("instances")] or every)
    if not splits.matching(parts, split):
        parts = _by_split(every)
    others = {name: [file.path] if split_names.mentioned(name) else [] for name, file in parts.items()}
    file = parts[splits.select(listing, others, split)]
    listing.other_splits = {name: changes for name, changes in listing.other_splits.items() if others[name]}
    listing.set_aside((each.path for each in every if _OTHER_TASK.match(each.name)), _OTHER_TASKS)
    listing.set_aside((entry.path for entry in every), _OTHER_FILES)
    if len(every) > 1 or not listing.folder:
        listing.unused_images = _NOT_NAMED
    beside = splits.counterparts(listing, file.path)
    training = beside.get("train")
    if training is None and listing.split not in ("", "train") and len(named := splits.matching(parts, "train")) == 1:
        training = parts[named[0]].path
    rest = {name: each for name, each in parts.items() if each != file}
    rest = rest or {name: each for name, path in beside.items() if (each := listing.find(path))}
    return file, listing.find(training) if training else None, rest


def _by_split(files: list[Entry]) -> dict[str, Entry]:
    top = paths.common_folder(entry.path for entry in files)
    if len(files) == 1:
        top = paths.parent(top)
    names = [paths.stem(paths.relative(entry.path, top)) for entry in files]
    folders = [name.rpartition("/")[0] for name in names]
    if len(set(folders)) == len(files) > 1:
        names = [folder or name for folder, name in zip(folders, names, strict=True)]
    return dict(zip(names, files, strict=True))
