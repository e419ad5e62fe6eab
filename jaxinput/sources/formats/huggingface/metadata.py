"""Image folders with a `metadata.jsonl` or `metadata.csv`, which has a row for each image."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.sources.discovery import delimited, pairing
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.formats.huggingface.columns import Roles
from jaxinput.sources.indexing import index_file, table
from jaxinput.sources.storage import Entry

_NAMES = ("metadata.jsonl", "metadata.csv")
_FILE_NAME = re.compile(rb"file_name\"?\s*[:,;\t\r\n]")
_MAX_BYTES = 4 << 30


def files(listing: Listing) -> list[Entry]:
    named = [
        file for file in listing.with_suffix(".jsonl", ".csv") if file.name.lower() in _NAMES or not listing.folder
    ]
    is_meant = listing.format_given and not listing.folder
    found = [file for file in named if is_meant or _FILE_NAME.search(listing.head(file).replace(b"\0", b""))]
    return sorted(file for file in found if not delimited.has_boxes(listing, file))


def adds_to_folders(listing: Listing, file: Entry) -> bool:
    """False where the images are in class folders, and the file has no labels but those."""
    try:
        rows = _rows(listing, file)
        roles = _roles(rows, None)
    except DataError:
        return True
    folders = [
        str(row.get(roles.columns["image"])).partition("/")[0] * ("/" in str(row.get(roles.columns["image"])))
        for row in rows
    ]
    if "objects" in roles.columns or len(set(folders)) < 2:
        return True
    labels = [str(row.get(roles.columns.get("label", ""), folder)) for row, folder in zip(rows, folders, strict=True)]
    return not len(set(labels)) == len(set(folders)) == len(set(zip(labels, folders, strict=True)))


def build(
    listing: Listing, file: Entry, others: Sequence[Entry], keys: Any, box_format: str
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    rows, records = _rows(listing, file), table.Table()
    roles = _roles(rows, keys)
    for row in rows:
        name, identity = (
            pairing.portable(str(row.get(roles.columns["image"]) or "")),
            row.get(roles.columns.get("id", "")),
        )
        record = records.add_image(identity if isinstance(identity, int | str) else name, name)
        roles.add(records, record, row, box_format)
        if not name:
            records.problems[record] = "The row has no file_name. Add it."
    records.notes |= roles.note()
    columns, metadata = roles.finish(records, box_format)
    for role in roles.columns.keys() & {"label_map", "depth"}:
        columns |= index_file.pack(
            f"{role}.files", (pairing.portable(str(row.get(roles.columns[role]) or "")) for row in rows)
        )
    if any(isinstance(each, str) for each in metadata["used"]):  # The splits must agree on their numbers.
        for row in (row for other in others for row in _rows(listing, other)):
            roles.add(records, 0, row, box_format)
    return columns, {**metadata, "roles": roles.columns, "names": [], "every": records.categories()}


def _roles(rows: list[dict[str, Any]], keys: Any) -> Roles:
    names = list(dict.fromkeys(name for row in rows for name in row))
    given = keys.get("image") if isinstance(keys, dict) else None
    return Roles.of(names, [name for name in names if name.endswith("file_name") or name == given], {}, keys)


def _rows(listing: Listing, file: Entry) -> list[dict[str, Any]]:
    content, rows = delimited.text_of(listing, file, _MAX_BYTES), []
    if file.name.lower().endswith(".csv"):
        (_, header), *lines = list(delimited.rows(content, file.path)) or [(0, [])]
        for number, cells in lines:
            if any(cells[len(header) :]):
                raise DataError(f"Line {number} has more cells than the first. Put its text in quotes.", file.path)
        rows = [{name: cell for name, cell in zip(header, cells, strict=False) if name} for _, cells in lines]
        return [{**row, "objects": _parsed(row["objects"])} if "objects" in row else row for row in rows]
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            if not isinstance(row := _parsed(line), dict):
                raise DataError(f"Line {number} is not a JSON object. Correct or remove it.", file.path)
            rows.append(row)
    return rows


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
