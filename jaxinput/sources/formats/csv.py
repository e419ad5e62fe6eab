"""Boxes in CSV, a row for each: Roboflow's and TensorFlow's, Keras RetinaNet's, and Open Images."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from jaxinput.errors import DataError
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.annotated_images import AnnotatedImages, FractionImages
from jaxinput.sources.discovery import classes, delimited, image_files, named_images, pairing, split_names, splits, text
from jaxinput.sources.discovery.listing import ANY_DEPTH, OTHER_SPLIT, Listing, PathLike, Reason, spread
from jaxinput.sources.formats import shapes_table
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.storage import Entry

_MAX_BYTES = 4 << 30
_NOT_LABELS = re.compile("submission|prediction|result", re.IGNORECASE)
_ROWS_AT_ONCE = 1 << 16
_THOUSANDS = re.compile(r"[1-9]\d?,\d{3}")
_MASK_NAME = re.compile(r"\w+_[mg]\w+_[0-9a-f]{8}\.png")
_MASKS = Reason("unread_masks", "Open Images' masks", "To train on them, export the dataset as COCO JSON.")


def recognises(listing: Listing) -> bool:
    tables = _tables(listing)
    return bool(tables) and not (listing.folder and all(_only_locates(listing, file) for file in tables[:8]))


def _only_locates(listing: Listing, file: Entry) -> bool:
    """Whether the table has no classes and the images lie in class folders, which then give the labels."""
    header = next(delimited.rows(text.decode(listing.head(file)), file.path))[1]
    if (found := delimited.box_columns(header)) and "class" in found[0]:
        return False
    pictures = spread(listing.with_suffix(*image_files.SUFFIXES, depth=ANY_DEPTH), 256)
    folders = {paths.basename(paths.parent(picture.path)) for picture in pictures}
    return len(folders - set(split_names.among(folders))) > 1


def open(
    listing: Listing,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    exif: str = "auto",
    check_sizes: bool = True,
) -> Source:
    orientation.check_setting(exif)
    if not (every := _tables(listing)):
        raise DataError(
            "This holds no CSV file with columns such as filename, xmin, ymin, xmax and ymax.", listing.name
        )
    file = splits.one_file(listing, every, split)
    root, elsewhere = paths.parent(file.path), set[str]()

    def indexed(own: Entry) -> index_store.Index:
        def build() -> shapes_table.Built:
            return parse(delimited.rows(delimited.text_of(listing, own, _MAX_BYTES), own.path), own.path)

        folder = paths.parent(own.path)
        return index_store.load(
            "csv-3", build, storage=listing.storage, root=folder, files=[own], settings=listing.encoding
        )

    def of_all_splits() -> Iterable[classes.CategoryId]:
        shapes_table.note_lost_tables(listing, file, others := shapes_table.other_tables(listing, file, every))
        for other in others:
            listing.watch(other.path)
            try:
                theirs = indexed(other)
            except DataError:
                shapes_table.note_lost_classes(listing, other.path)
                continue
            yield from theirs.metadata["used"]
            elsewhere.update(map(named_images.key, theirs.texts("files")))

    index = indexed(file)
    listing.describe([file.path])
    used = index.metadata["used"]
    if described := _descriptions(listing, root):
        _set_aside_masks(listing)
        class_map = classes.resolve(described, where=file.path, used=used, class_names=class_names)
    else:
        class_map = shapes_table.class_map(listing, [root, listing.root], used, class_names, of_all_splits)
    pictures = named_images.find(listing, named_images.with_suffixes(listing, index.texts("files")), file.path, images)
    if elsewhere:  # The splits may share a folder of images.
        present = listing.in_scope(*image_files.SUFFIXES)
        listing.set_aside((each.path for each in present if named_images.key(each.name) in elsewhere), OTHER_SPLIT)
    kind = FractionImages if index.metadata["in_fractions"] else AnnotatedImages
    return kind.of(
        listing, index, pictures, name=file.path, root=root, classes=class_map, exif=exif, check_sizes=check_sizes
    )


def parse(rows: Iterable[tuple[int, Sequence[str]]], where: str) -> shapes_table.Built:
    """A row without a box is an image without objects. A faulty row marks its image as bad."""
    rows = iter(rows)
    first = next(rows, (0, []))
    if (layout := delimited.box_columns(first[1])) is None:
        raise DataError("There are no columns such as filename, xmin, ymin, xmax and ymax.", where)
    (places, has_header), records = layout, table.Table()
    is_sized = not {"right", "bottom"} <= places.keys()
    roles = ("left", "top", *(("box_width", "box_height") if is_sized else ("right", "bottom")))
    numbers: dict[str, int] = {}
    grouped: set[bool] = set()
    objects: list[tuple[int, list[float], str, bool]] = []

    def flush() -> None:
        owners, boxes, names, flags = zip(*objects, strict=True)
        records.add_instances(owners, table.corners(boxes, "xywh" if is_sized else "xyxy"), names, is_crowd=flags)
        objects.clear()

    for source in (() if has_header else (first,), rows):
        for line, row in source:
            cells = {role: row[place] if place < len(row) else "" for role, place in places.items()}
            if not (name := cells["file"]):
                raise DataError(f"Line {line} names no image. Correct or remove it.", where)
            if (record := numbers.get(name)) is None:
                size = {side: cells.get(side, "").replace(",", ".") for side in ("height", "width")}
                record = numbers[name] = records.add_image(name, pairing.portable(name), **size)
            try:
                if len(row) > len(first[1]) and any(row[len(first[1]) :]):
                    raise DataError("It has more cells than the first line.")
                if any(cells[role] for role in roles) or cells.get("class"):
                    box = [text.number(cells[role]) for role in roles]
                    grouped.update(bool(_THOUSANDS.fullmatch(cells[role])) for role in roles if "," in cells[role])
                    if cells.get("class") == "":
                        raise DataError("The box has no class.")
                    objects.append(
                        (record, box, cells.get("class", "object"), cells.get("is_crowd", "").lower() in ("1", "true"))
                    )
            except DataError as error:
                records.problems.setdefault(record, f"Line {line}: {error.cause} Correct or remove it.")
            if len(objects) == _ROWS_AT_ONCE:
                flush()
    if objects:
        flush()
    try:
        columns, metadata = records.finish()
    except DataError as error:
        raise error.at(where) from None
    finite = columns["boxes"][np.isfinite(columns["boxes"])]
    in_fractions = bool(
        finite.any() and np.abs(finite).max() <= table.LARGEST_FRACTION and ((finite % 1).any() or "XMin" in first[1])
    )
    unread = ", ".join(name[:40] for at, name in enumerate(first[1][:40]) if name and at not in places.values())
    if unread and "class" in places:
        records.notes["other_keys"] = f"Columns are not read: {unread}."
    elif unread:
        records.notes["unread_fields"] = f"All boxes are of one class. If one of {unread} holds classes, name it class."
    if grouped == {True}:
        records.notes["decimal_commas"] = "Numbers such as 1,250 are read as 1.25. If that is wrong, remove the commas."
    if not in_fractions:
        records.notes.update(table.box_format_notes(columns, "xywh" if is_sized else "xyxy"))
    return columns, {**metadata, "in_fractions": in_fractions}


def _tables(listing: Listing) -> list[Entry]:
    files = [
        file for file in listing.with_suffix(".csv", ".tsv") if not (listing.folder and _NOT_LABELS.search(file.name))
    ]
    return [file for file in files[:256] if delimited.has_boxes(listing, file)]


def _descriptions(listing: Listing, folder: str) -> dict[str, str]:
    """Open Images' names for its ids. The list of the classes with boxes comes first."""
    files = [file for file in listing.listdir(folder) if "class-descriptions" in file.name and not file.is_dir]
    for file in sorted(files, key=lambda file: "boxable" not in file.name)[:1]:
        rows = (row for _, row in delimited.rows(listing.read_text(file.path), file.path))
        return {row[0]: row[1] for row in rows if len(row) > 1 and row[0] != "LabelName"}
    return {}


def _set_aside_masks(listing: Listing) -> None:
    """Open Images has a PNG for each object, and tables that list them."""
    tables = [file.path for file in listing.with_suffix(".csv") if "object-segmentation" in file.name]
    pictures = (file.path for file in listing.with_suffix(".png", depth=ANY_DEPTH) if _MASK_NAME.fullmatch(file.name))
    listing.set_aside([*tables, *pictures], _MASKS)
