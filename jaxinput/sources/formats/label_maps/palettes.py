"""The classes and colours of well-known datasets, and the files in which others list theirs."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxinput.errors import DataError
from jaxinput.ops.map_codecs import IGNORED, pack_colour
from jaxinput.sources.discovery import delimited, text
from jaxinput.sources.discovery.listing import Listing

_LIST_NAME = re.compile(
    r"(objectinfo150|_?classes|class_?(names|dict|list)|labels|label_?(map|colou?rs|names))\.(txt|csv)", re.IGNORECASE
)
_SEPARATOR = r"\s*[,;:\s]\s*"
_COLOUR = _SEPARATOR.join([r"(\d{1,3})"] * 3)
_NAME_THEN_COLOUR = re.compile(rf"([^:\t]{{1,200}}?){_SEPARATOR}{_COLOUR}(?:[:\t].*)?")
_COLOUR_THEN_NAME = re.compile(rf"{_COLOUR}{_SEPARATOR}(\D.{{0,200}})")
_NUMBER_THEN_NAME = re.compile(r"(\d{1,5})(?:\t[\d.]+(?:\t\d+){2,3}\t|\s*[,;:\s]\s*)(\D.{0,400})")
_MAX_BYTES = 1 << 20

CITYSCAPES_NAMES = dict(
    enumerate(
        [
            "road",
            "sidewalk",
            "building",
            "wall",
            "fence",
            "pole",
            "traffic light",
            "traffic sign",
            "vegetation",
            "terrain",
            "sky",
            "person",
            "rider",
            "car",
            "truck",
            "bus",
            "train",
            "motorcycle",
            "bicycle",
        ]
    )
)
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
#: A value of `labelIds` to the train id.
CITYSCAPES_TRAIN_IDS = dict.fromkeys([*range(34), IGNORED], IGNORED) | {old: n for n, old in enumerate(_CITYSCAPES_IDS)}
_VOC_CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
)
VOC_NAMES = dict(enumerate(_VOC_CLASSES.split(), 1))


def _voc_colour(index: int) -> int:
    """The index's bits are dealt out to red, green and blue, from the highest bit of each down."""
    return pack_colour(*(sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3)))


#: Packed colour to index.
VOC_COLOURS = {_voc_colour(index): index for index in range(256)}


class ClassList(NamedTuple):
    names: dict[int, str]
    #: Packed colour to index; empty if the list has no colours.
    colours: dict[int, int]


def class_list(listing: Listing, folders: Iterable[str]) -> ClassList | None:
    """The first list of classes in these folders. It is claimed."""
    for folder in dict.fromkeys(folders):
        for entry in listing.listdir(folder):
            if not entry.is_dir and entry.size <= _MAX_BYTES and _LIST_NAME.fullmatch(entry.name):
                content = listing.read_text(entry.path)
                if entry.name.lower().endswith(".csv"):
                    content = "\n".join("\t".join(row) for _, row in delimited.rows(content, entry.path))
                try:
                    listed = parse(content)
                except DataError as error:
                    raise error.at(entry.path) from None
                if listed.colours or "\t" not in next(iter(listed.names.values()), ""):
                    return listed
                listing.note(
                    "unread_class_list",
                    f"{listing.relative(entry.path)} is not read. Each line but a header must be a name, a number and "
                    "a name, or a name and a colour.",
                )
    return None


def parse(content: str) -> ClassList:
    """Lines are a name with a colour, a number with a name, or a name. The first may be a header."""
    lines = [line for line in text.lines(content) if not line.startswith("#")]
    for body in (lines, lines[1:]):
        for pattern, at in ((_NAME_THEN_COLOUR, 0), (_COLOUR_THEN_NAME, 3)):
            matches = [match for line in body if (match := pattern.fullmatch(line[:500]))]
            if body and len(matches) == len(body):
                rows = [list(match.groups()) for match in matches]
                return of_colours([(row.pop(at).strip('" '), tuple(map(int, row))) for row in rows])
        numbered = [match for line in body if (match := _NUMBER_THEN_NAME.fullmatch(line[:500]))]
        if body and len(numbered) == len(body):
            return ClassList({int(match[1]): match[2].strip('" ') for match in numbered}, {})
    return ClassList(dict(enumerate(line for line in lines if line != "__ignore__")), {})


def of_colours(classes: list[tuple[str, tuple[int, ...]]]) -> ClassList:
    """Numbered from 0, but for 255. CVAT's background is 0 wherever it is listed."""
    classes = sorted(classes, key=lambda each: each[0] != "background")
    names, colours = {}, {}  # type: ignore[var-annotated]
    for number, (name, colour) in enumerate(classes):
        number += number >= IGNORED
        if len(colour) != 3 or not all(0 <= value < 256 for value in colour):
            raise DataError(f"The colour of {name!r}, {colour}, is not three numbers from 0 to 255.")
        if (earlier := colours.setdefault(pack_colour(*colour), number)) != number:
            raise DataError(f"{names[earlier]!r} and {name!r} both have the colour {colour}. Give each its own.")
        names[number] = name
    return ClassList(names, colours)
