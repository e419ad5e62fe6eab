"""Text files with a row for each image, in CSV, JSON or plain columns: what they say beside the images' names."""

import contextlib
import csv
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxinput.sources import paths
from jaxinput.sources.discovery import class_folders, image_files, pairing, signatures, text
from jaxinput.sources.discovery.listing import Listing, spread
from jaxinput.sources.storage import Entry

_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".json", ".jsonl", ".odgt")
_LABEL_COLUMN = re.compile(rf"{signatures.LABEL_COLUMN.pattern}|dx|diagnosis|targets?|.*[ _]labels?", re.IGNORECASE)
_SAMPLED_ROWS = 2000
_MAX_JSON_BYTES = 8 << 20

Row = dict[str, str]


class Names:
    """The images under a folder by the names that a table may give them, and the first folder of each."""

    def __init__(self, root: str, pictures: Sequence[Entry]) -> None:
        self._folders: dict[str, set[str]] = {}
        for picture in pictures:
            folder = class_folders.class_of(paths.relative(picture.path, root))
            self._folders.setdefault(image_files.stem_key(picture), set()).add(folder)

    def __contains__(self, stem: str) -> bool:
        return stem in self._folders

    def folders(self, name: str) -> set[str]:
        """Of the images that `name` may mean; "" stands for the folder itself."""
        parts = pairing.folded(name.replace("\\", "/")).split("/")
        found = self._folders.get(paths.stem(parts[-1])) or self._folders.get(parts[-1], set())
        if len(found) > 1:  # The same name is in several folders, which the rest of the path may tell apart.
            return next(({self._spellings[part]} for part in parts[:-1] if self._spellings.get(part) in found), found)
        return found

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        return {pairing.folded(folder): folder for folder in set().union(*self._folders.values())}


@dataclasses.dataclass(frozen=True)
class Table:
    #: The column of the images' names; "" if it has no heading.
    key: str
    #: Each other column's values, with the folder of the row's image where that is sure.
    columns: dict[str, set[tuple[str, str]]]
    #: The columns that are headed as labels.
    labels: list[str]
    is_labels: bool
    has_boxes: bool

    def repeats_folders(self, *, by_name: bool) -> bool:
        """Whether the labels are the folders: by their names, or unless `by_name` by any one value for each."""
        for column in self.labels or self.columns:
            if not (pairs := self.columns[column]):
                continue
            if all(folder in re.split(r"[\s/]", value) or folder == value for value, folder in pairs):
                return True
            if not by_name and len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs}):
                return True
        return False

    def crosses_folders(self) -> bool:
        """Whether it has labels that neither divide the folders nor group them."""
        columns = [self.columns[name] for name in self.labels or (self.columns if self.is_labels else ())]
        is_plain = bool(self.labels) or len(columns) == 1
        return is_plain and all(
            len(dict(pairs)) < len(pairs) > len({folder for _, folder in pairs}) for pairs in columns
        )


def read(listing: Listing, file: Entry, names: Names, *, is_labels: bool) -> Table | None:
    """The table, if a column of the file names some of these images. `is_labels` is what the file's name says."""
    if paths.suffix(file.path) not in _SUFFIXES:
        return None
    rows = list(_rows(listing, file, names))
    headings = list(dict.fromkeys(column for row in rows for column in row))[:256]
    hits = {column: [row for row in spread(rows, 200) if names.folders(row.get(column, ""))] for column in headings}
    labels = [column for column in headings if _LABEL_COLUMN.fullmatch(column)]
    for key in sorted(filter(hits.get, headings), key=lambda column: -len(hits[column])):
        # Any log has a column that counts, as the names of some datasets' images do.
        if not (is_labels or labels) and all(row[key].isdigit() and row[key][0] != "0" for row in hits[key][-1:]):
            continue
        named = [(row, min(found)) for row in rows if len(found := names.folders(row.get(key, ""))) == 1]
        columns = {
            column: {(row[column], folder) for row, folder in named if column in row}
            for column in headings
            if column != key
        }
        labels = [column for column in labels if column in columns]
        has_boxes = any(map(signatures.BOX_COLUMN.fullmatch, columns))
        return Table("" if key.isdigit() else key, columns, labels, is_labels or bool(labels), has_boxes)
    return None


def _rows(listing: Listing, file: Entry, names: Names) -> Iterator[Row]:
    """A sample of the rows. Columns without a heading have their numbers."""
    suffix = paths.suffix(file.path)
    if suffix == ".json":
        with contextlib.suppress(ValueError, RecursionError):
            content = json.loads(listing.peek_text(file.path)) if file.size <= _MAX_JSON_BYTES else None
            yield from map(_cells, spread(list(_items(content)), _SAMPLED_ROWS))
        return
    lines = text.lines(listing.peek_text(file.path))
    if suffix in (".jsonl", ".odgt"):
        for line in spread(lines, _SAMPLED_ROWS):
            with contextlib.suppress(ValueError, RecursionError):
                yield _cells(json.loads(line))
    elif lines and (suffix in (".csv", ".tsv") or re.search("[,;\t]", lines[0])):
        delimiter = max(",;\t", key=lines[-1].count)
        start = next((number for number, line in enumerate(lines[:4]) if delimiter in line), 0)
        with contextlib.suppress(csv.Error):
            rows = list(csv.reader(spread(lines[start:], _SAMPLED_ROWS), delimiter=delimiter, skipinitialspace=True))
            if any(signatures.IMAGE_NAME.search(cell) or cell.isdigit() for cell in rows[0][:2]) or len(rows) == 1:
                yield from map(_cells, rows)
            else:
                yield from (_cells(dict(zip(rows[0], row, strict=False))) for row in rows[1:])
    else:
        yield from (_cells(_words(line, names)) for line in spread(lines, _SAMPLED_ROWS))


def _words(line: str, names: Names) -> list[str]:
    """A line's columns. It may start with a name that has spaces."""
    words = line.split()
    ends = (end for end in range(2, min(len(words), 8) + 1) if names.folders(" ".join(words[:end])))
    end = 1 if names.folders(words[0]) or words[0].isdigit() else next(ends, 1)
    return [" ".join(words[:end]), *words[end:]]


def _items(content: Any) -> Iterator[Any]:
    """The rows of a list, of a mapping from names, or of a mapping to lists."""
    if isinstance(content, list):
        yield from content
    for key, value in content.items() if isinstance(content, dict) else ():
        if isinstance(value, list) and value and isinstance(value[0], list) and _LABEL_COLUMN.fullmatch(key):
            yield from (dict(zip(("0", key), each, strict=False)) for each in value if isinstance(each, list))
        else:
            yield from ({"999": key, **_cells(each)} for each in (value if isinstance(value, list) else [value]))


def _cells(row: Any) -> Row:
    pairs = row.items() if isinstance(row, dict) else enumerate(row if isinstance(row, list) else [row])
    return {str(column).strip(): str(value).strip()[:1000] for column, value in pairs}
