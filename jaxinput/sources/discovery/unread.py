"""Keeps images from opening as class folders, or as unlabelled, when labels of theirs lie beside them."""

import contextlib
import csv
import json
from collections.abc import Iterator, Sequence
from typing import Any

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import class_folders, image_files, pairing, signatures, split_names, text
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, spread
from jaxinput.sources.storage import Entry

_SUFFIXES = sorted({suffix for each in signatures.SIGNATURES if each.is_format for suffix in each.suffixes})
_PICTURE_FOLDERS = {*image_files.IMAGE_FOLDERS, "leftimg8bit"}
_NOT_LABELS = ("submission", "prediction", "result")
_SAMPLED_FILES, _SAMPLED_ROWS = 32, 2000
# Fewer files than one for this many images are strays.
_IMAGES_A_FILE = 10


def refuse_labels(listing: Listing, root: str, pictures: Sequence[Entry]) -> None:
    """Raises if the `pictures` under `root` have labels in a format that is not read, unless the folders agree."""
    _refuse_masks(listing, root)
    files = listing.with_suffix(*_SUFFIXES, depth=ANY_DEPTH)
    if listing.split:
        files = [file for file in files if split_names.mentioned(listing.relative(file.path)) in ("", listing.split)]
    if not files:
        return
    folders: dict[str, set[str]] = {}
    for picture in pictures:
        folder = class_folders.class_of(paths.relative(picture.path, root))
        folders.setdefault(image_files.stem_key(picture), set()).add(folder)
    own = [file for file in files if image_files.stem_key(file) in folders]
    others = [file for file in files if image_files.stem_key(file) not in folders]
    for file in spread(own, _SAMPLED_FILES) if len(own) * _IMAGES_A_FILE >= len(pictures) else ():
        head = text.decode(listing.head(file))
        if not any(
            folder and (f'"{folder}"' in head or f" {folder} " in head)
            for folder in folders[image_files.stem_key(file)]
        ):
            _refuse(listing, file)
    for file in spread(others, _SAMPLED_FILES):
        signature = signatures.signature_of(listing, file)
        if not signature or signature.per_image or any(word in file.name.lower() for word in _NOT_LABELS):
            continue
        if signature.is_format and _labels_these(listing, file, folders):
            _refuse(listing, file)


def _refuse(listing: Listing, file: Entry) -> None:
    if (signature := signatures.signature_of(listing, file)) and signature.is_format:
        raise DataError(
            f"{listing.relative(file.path)} holds labels that are not read ({signature.reason.text}). "
            f"{signature.reason.advice} For the images without these labels, pass format='folder'.",
            listing.name,
        )


def _refuse_masks(listing: Listing, root: str) -> None:
    inside = listing.subfolders(root)
    pictures = [path for name, path in inside.items() if name.lower() in _PICTURE_FOLDERS]
    masks = [path for name, path in inside.items() if signatures.is_for_masks(name)]
    if pictures and (masks := [folder for folder in masks if image_files.images(listing, listing.walk(folder))]):
        raise DataError(
            f"{listing.relative(masks[0])} looks like label maps for {listing.relative(pictures[0])}, but they do not "
            "have the images' names, or look like photographs. To read them, pass format='label_maps'. "
            f"For the images alone, open {pictures[0]}; if both are classes, pass format='folder'.",
            listing.name,
        )


def _labels_these(listing: Listing, file: Entry, folders: dict[str, set[str]]) -> bool:
    """Whether a file for many images has labels for those in `folders` which their folders do not give."""
    if paths.suffix(file.path) in (".xml", ".json"):
        return True
    rows = list(_rows(listing, file))

    def class_in(cell: Any) -> set[str] | None:
        name = pairing.folded(paths.basename(str(cell).replace("\\", "/")))
        return folders.get(paths.stem(name)) or folders.get(name)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    key = max(columns, key=lambda column: sum(class_in(row.get(column)) is not None for row in rows), default="")
    named = [(row, found) for row in rows if (found := class_in(row.get(key)))]
    if not named:
        return False
    if set().union(*folders.values()) == {""}:
        return True
    labels = [column for column in columns if signatures.LABEL_COLUMN.fullmatch(column.strip()) and column != key]
    for column in labels:
        pairs = {(str(row.get(column)), *found) for row, found in named if len(found) == 1}
        if len(pairs) == len({label for label, _ in pairs}) == len({folder for _, folder in pairs}):
            return False
    return bool(labels) or "objects" in columns


def _rows(listing: Listing, file: Entry) -> Iterator[dict[str, Any]]:
    lines = text.lines(listing.peek_text(file.path))
    if paths.suffix(file.path) == ".jsonl":
        for line in spread(lines, _SAMPLED_ROWS):
            with contextlib.suppress(ValueError, RecursionError, TypeError):
                yield {**json.loads(line)}
    elif lines:
        delimiter = max(",;\t", key=lines[-1].count)
        header = next((number for number, line in enumerate(lines[:4]) if delimiter in line), 0)
        with contextlib.suppress(csv.Error):
            names, *rows = csv.reader([lines[header], *spread(lines[header:], _SAMPLED_ROWS)], delimiter=delimiter)
            yield from (dict(zip(names, row, strict=False)) for row in rows)
