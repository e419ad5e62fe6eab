"""YOLO: a text file for each image, with a line for each object: its class, then fractions of the image."""

from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.progress import progress
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.annotated_images import FractionImages
from jaxinput.sources.discovery import class_lists, classes, splits, text
from jaxinput.sources.discovery.listing import Listing, PathLike, some
from jaxinput.sources.formats.yolo import layout, lines
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.storage import Entry

_CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def recognises(listing: Listing) -> bool:
    return layout.is_present(listing)


def open(
    listing: Listing,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    line_format: str = "auto",
    drop_duplicates: bool = False,
    ids: str = "stem",
    exif: str = "auto",
) -> Source:
    orientation.check_setting(exif)
    lines.check_line_format(line_format)
    table.check_ids(ids)
    found = layout.find(listing, split, images)
    has_keypoints = bool(found.description and found.description.has_keypoints)
    if has_keypoints and line_format == "auto":
        line_format = "pose"
    index = _index(listing, found, line_format, bool(drop_duplicates), ids)
    listing.claim(label for _, label in found.pairs if label)
    if bare := [picture.path for picture, label in found.pairs if label is None and picture.size >= 0]:
        listing.note(
            "images_without_labels",
            f"Images without a label file are read as background ({len(bare):,}: "
            f"{some([listing.relative(path) for path in bare[:11]])}). An empty .txt file says that this is meant.",
        )
    class_map = _classes(listing, found, index.metadata["used"], class_names)
    pictures = [picture for picture, _ in found.pairs]
    source = FractionImages.of(
        listing, index, pictures, name=listing.name, root=found.root, classes=class_map, exif=exif
    )
    if found.description:
        source.keypoint_names, source.flip_idx = found.description.keypoint_names, found.description.flip_idx
    return source


def _index(listing: Listing, found: layout.Layout, line_format: str, drop_duplicates: bool, ids: str) -> Index:
    root, storage = found.root, listing.storage
    shape = found.description.keypoint_shape if found.description else None
    pictures, labels = [picture for picture, _ in found.pairs], [label for _, label in found.pairs]

    def read(label: Entry | None) -> bytes | DataError:
        try:
            return storage.read(label.path, limit=text.MAX_TEXT_BYTES) if label else b""
        except DataError as error:  # It is kept in the index, which must not depend on where the data lies.
            return DataError(error.cause.replace(f"{root}/", ""))

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        records = table.Table()
        parsed = lines.Lines(records, line_format, shape)
        contents = progress(storage.map(read, labels, near=root), label="Indexing labels", total=len(labels))
        record_ids = table.record_ids([picture.path for picture in pictures], ids)
        for record_id, (picture, label), content in zip(record_ids, found.pairs, contents, strict=True):
            origin = paths.relative(label.path, root) if label else ""
            record = records.add_image(record_id, paths.relative(picture.path, root), origin=origin)
            if isinstance(content, DataError):
                records.problems[record] = content.cause
            else:
                parsed.add(record, text.decode(content))
        parsed.finish()
        table.note_repeated_ids(records)
        return records.finish(drop_duplicates=drop_duplicates)

    has_keypoints = bool(found.description and found.description.has_keypoints)
    former = index_store.Former(
        "yolo-1",
        [has_keypoints, []],
        usable=lambda old: not len(old["problems"]),
        missed=lambda old: "read no keypoints or turned boxes" if has_keypoints or "masks" in old else "",
    )
    is_plain = line_format == ("pose" if has_keypoints else "auto") and not drop_duplicates and ids == "stem"
    return index_store.load(
        "yolo-3",
        build,
        storage=storage,
        root=root,
        files=[label for label in labels if label],
        listed=pictures,
        settings=[line_format, drop_duplicates, ids, shape],
        former=former if is_plain else None,
    )


def _classes(
    listing: Listing, found: layout.Layout, used: list[int], imposed: classes.ClassNames | None
) -> classes.ClassMap:
    """By the description, or else a list that lies with the data, or else the number of classes."""

    def resolve(names: dict[classes.CategoryId, str], used: list[int]) -> classes.ClassMap:
        return classes.resolve(names, where=listing.name, used=used, class_names=imposed, counts_from_zero=True)

    description = found.description
    labels = next(paths.parent(label.path) for _, label in found.pairs if label)
    folders = [found.root, labels, paths.parent(labels)]
    names, count = (description.names, description.num_classes) if description else ({}, None)
    if description and names and count not in (None, len(names)):
        where = listing.relative(description.path)
        listing.note("class_count", f"{where} counts {count} classes, but names {len(names)}. The names are followed.")
    class_map = resolve(names, used)
    if not names and (file := _class_list(listing, folders, used)):
        names = class_lists.by_line(listing.read_text(file.path))
        _refuse_other_lists(listing, found, file, names)
        class_map = resolve(names, used)
        if imposed is None and (training := splits.counterparts(listing, file.path).get("train")):
            listing.watch(training)
            theirs = resolve(class_lists.by_line(listing.peek_text(training)), [])
            class_map = class_lists.follow_training(listing, class_map, theirs, training)
    if imposed is not None:
        return class_map
    if not names and count:
        return resolve({number: str(number) for number in range(count)}, used)
    if not names:
        listing.note(
            "class_list_missing",
            "No file names the classes, so they have numbers only. Add classes.txt or data.yaml, or pass class_names=.",
        )
    class_lists.compare(listing, folders, class_map.names, "If that list is the true one, correct or remove the other.")
    return class_map


def _refuse_other_lists(
    listing: Listing, found: layout.Layout, file: Entry, names: dict[classes.CategoryId, str]
) -> None:
    """Batches that were labelled apart may each have a list, and number the classes in other ways."""
    folders = dict.fromkeys(paths.parent(label.path) for _, label in found.pairs if label)
    for folder in list(folders)[1:256]:
        other = next(class_lists.nearby(listing, [folder, paths.parent(folder)], _CLASS_LISTS), None)
        theirs = class_lists.by_line(listing.read_text(other.path)) if other and other.path != file.path else {}
        if other and any(names.get(number, name).casefold() != name.casefold() for number, name in theirs.items()):
            raise DataError(
                f"{listing.relative(file.path)} and {listing.relative(other.path)} number the classes differently. "
                "Open each folder by itself, with the same class_names=, and join them with jaxinput.mix.",
                listing.name,
            )


def _class_list(listing: Listing, folders: list[str], used: list[int]) -> Entry | None:
    """A list of one of YOLO's usual names; or else any that has all the classes that occur."""
    if usual := next(class_lists.nearby(listing, folders, _CLASS_LISTS), None):
        return usual
    others = (file for file in class_lists.nearby(listing, folders) if paths.suffix(file.path) != ".pbtxt")
    return next(
        (file for file in others if class_lists.by_line(listing.peek_text(file.path)).keys() >= set(used)), None
    )
