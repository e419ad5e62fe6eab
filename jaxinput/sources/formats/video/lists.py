"""Lists of videos: lines of a path and perhaps a label, or a table whose header names its column of labels."""

import re
from typing import NamedTuple

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import delimited, signatures, text
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.storage import Entry

SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi")
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_PATH = rf"[^\0]{{1,1000}}?(?:{'|'.join(map(re.escape, SUFFIXES))})"
_WITH_SPACES = re.compile(rf'({_PATH})"?(?:\s+"?(.*?)"?)?', re.IGNORECASE)
_MENTION = re.compile(rf"\w({'|'.join(map(re.escape, SUFFIXES))})\b", re.IGNORECASE)
_NUMBERS = re.compile(r"[\d.]+\s[\d.\s]+")
_LABEL_COLUMNS = ("tag", "action", "target", "gloss")


class Listed(NamedTuple):
    names: list[str]
    #: "" for none.
    labels: list[str]
    unread_columns: list[str]


def is_list(listing: Listing, file: Entry) -> bool:
    if file.is_dir or paths.suffix(file.path) not in LIST_SUFFIXES:
        return False
    return any(map(_MENTION.search, text.lines(text.decode(listing.head(file)))[:3]))


def peek(listing: Listing, path: str) -> Listed:
    """A list that is not being opened, as far as it can be read."""
    try:
        return parse(listing.peek_text(path), path, strict=False)
    except DataError:
        return Listed([], [], [])


def parse(content: str, where: str, *, strict: bool = True) -> Listed:
    rows = [_cells(row) for _, row in delimited.rows("\n".join(text.lines(content)), where)]
    header = rows.pop(0) if rows and not re.search(r"[\d/.]", "".join(rows[0])) else []
    header = header[0].split() if len(header) == 1 else header
    column = next((at for at, name in enumerate(header) if _is_for_labels(name)), None)
    found, used = Listed([], [], []), {column}
    for cells in rows:
        at = next((at for at, cell in enumerate(cells) if re.fullmatch(_PATH, cell, re.IGNORECASE)), None)
        others = [cell for place, cell in enumerate(cells) if place != at and cell and (not header or place == column)]
        if at is None or any(cells[len(header) or 2 :]) or len(others) > 1 or _NUMBERS.fullmatch("".join(others)):
            if strict:
                line = ",".join(cells)
                raise DataError(f"The line {line!r:.80} is not a video's path and one label. Correct it.", where)
            continue
        used.add(at)
        found.names.append(cells[at].replace("\\", "/"))
        found.labels.append("" if others in ([], ["-1"]) else others[0])
    if not found.names:
        raise DataError("The list names no video.", where)
    return found._replace(unread_columns=[name for at, name in enumerate(header) if name and at not in used])


def _cells(row: list[str]) -> list[str]:
    """A line without a delimiter is divided after its path."""
    match = _WITH_SPACES.fullmatch(row[0]) if len(row) == 1 and len(row[0]) < 2000 else None
    return [cell for cell in match.groups() if cell] if match else row


def _is_for_labels(name: str) -> bool:
    return name.lower() in _LABEL_COLUMNS or signatures.LABEL_COLUMN.fullmatch(name) is not None
