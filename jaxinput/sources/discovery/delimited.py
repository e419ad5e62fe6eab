"""Reading CSV files, and telling which of their columns hold boxes."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from jaxinput.errors import DataError
from jaxinput.sources.discovery import signatures, text
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.storage import Entry

_USUAL = {
    "file": (
        "filename",
        "imagepath",
        "filepath",
        "imagename",
        "imagefile",
        "image",
        "path",
        "file",
        "imageid",
        "frame",
    ),
    "class": ("class", "labelname", "classname", "label", "category", "categoryname", "name", "classid", "categoryid"),
    "left": ("xmin", "x1", "left", "xtl", "bboxx", "x"),
    "top": ("ymin", "y1", "top", "ytl", "bboxy", "y"),
    "right": ("xmax", "x2", "right", "xbr"),
    "bottom": ("ymax", "y2", "bottom", "ybr"),
    "box_width": ("bboxwidth", "boxwidth", "bboxw"),
    "box_height": ("bboxheight", "boxheight", "bboxh"),
    "width": ("imagewidth", "imgwidth", "width"),
    "height": ("imageheight", "imgheight", "height"),
    "is_crowd": ("isgroupof", "iscrowd"),
}
#: Keras RetinaNet's files have no header.
_HEADLESS = {"file": 0, "left": 1, "top": 2, "right": 3, "bottom": 4, "class": 5}
_COORDINATE = re.compile(r"[-\d.]*+([eE][-+]?\d+)?")


def text_of(listing: Listing, file: Entry, limit: int) -> str:
    """As `listing.read_text`, without claiming the file."""
    data = listing.storage.read(file.path, limit=limit)
    if listing.encoding or not text.is_legacy(data):
        return text.decode(data, listing.encoding or "")
    code_page = text.guess([data[: 1 << 20]])
    listing.note("encoding", text.guess_note(listing.relative(file.path), code_page, data[: 1 << 20]))
    return text.decode(data, code_page)


def rows(content: str, where: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers. The first line tells the delimiter."""
    content = content.replace("\x1a", "").lstrip()
    content = re.sub(r"\Asep=.\r?\n?", "", content)  # Excel's hint.
    first = re.split("[\r\n]", content[:65536], maxsplit=1)[0]
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=max(",;\t", key=first.count), skipinitialspace=True, strict=True
    )
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"Line {reader.line_num} is not valid CSV ({error}). Correct it.", where) from None


def box_columns(first: Sequence[str]) -> tuple[dict[str, int], bool] | None:
    """The place of each role if a table with this first row has boxes, and whether that row is a header."""
    names = [re.sub(r"[\W_]", "", name).lower() for name in first]
    found = {role: names.index(name) for role, usual in _USUAL.items() for name in reversed(usual) if name in names}
    has_size = {"right", "bottom"} <= found.keys() or {"box_width", "box_height"} <= found.keys()
    if has_size and {"file", "left", "top"} <= found.keys():
        return found, True
    has_six = len(first) >= 6 and not any(first[6:])
    is_headless = has_six and signatures.IMAGE_NAME.search(first[0]) and not first[5][:1].isdigit()
    return (_HEADLESS, False) if is_headless and all(map(_COORDINATE.fullmatch, first[1:5])) else None


def has_boxes(listing: Listing, file: Entry) -> bool:
    try:
        return box_columns(next(rows(text.decode(listing.head(file)), file.path), (0, []))[1]) is not None
    except DataError:
        return False
