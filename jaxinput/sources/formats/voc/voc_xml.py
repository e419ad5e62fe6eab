"""Parses the XML file of one image."""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from jaxinput.errors import DataError
from jaxinput.progress import progress
from jaxinput.sources.discovery import text
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.storage import Entry

_DECLARATION = re.compile(r"\s*<\?xml[^>]*>")
_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([-\w]{1,20})""")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_UNREAD_TAGS = ("part", "polygon", "segmentation", "keypoints", "robndbox")


class Object(NamedTuple):
    name: str
    box: list[float]
    rotation: float
    difficult: bool


class Annotation(NamedTuple):
    filename: str = ""
    height: str = ""
    width: str = ""
    objects: Sequence[Object] = ()
    #: The class names that occur, also in a file with a `problem`.
    names: frozenset[str] = frozenset()
    unread_tags: frozenset[str] = frozenset()
    problem: str = ""


def read(listing: Listing, files: Sequence[Entry]) -> tuple[list[Annotation], str | None]:
    """Each file's annotation; and a note if a code page had to be guessed, which is done once for all of them."""

    def one(file: Entry) -> Annotation | bytes:
        try:
            data = listing.storage.read(file.path, limit=text.MAX_TEXT_BYTES)
        except DataError as error:  # It is kept in the index, which must not depend on where the data lies.
            return Annotation(problem=error.cause.replace(file.path, file.name))
        content = _as_declared(data)
        return data if content is None else _parse(content)

    results = listing.storage.map(one, files, near=files[0].path)
    parsed = list(progress(results, label="Indexing XML", total=len(files)))
    legacy = {file: data for file, data in zip(files, parsed, strict=True) if isinstance(data, bytes)}
    code_page, note = listing.encoding or "", None
    if legacy and not code_page:
        code_page, (file, data) = text.guess(legacy.values()), next(iter(legacy.items()))
        note = text.guess_note(file.name + f" (and {len(legacy) - 1:,} more)" * (len(legacy) > 1), code_page, data)
    return [_parse(text.decode(each, code_page)) if isinstance(each, bytes) else each for each in parsed], note


def _as_declared(data: bytes) -> str | None:
    """The text, unless it is in a code page that it does not name."""
    if declared := _ENCODING.match(data):
        with contextlib.suppress(LookupError, ValueError):  # Editors save without changing the declaration.
            if "<".encode(encoding := declared[1].decode()) == b"<":
                return data.decode(encoding)
    return None if text.is_legacy(data) else text.decode(data)


def _parse(content: str) -> Annotation:
    try:
        root = _root(content)
    except DataError as error:
        return Annotation(problem=error.cause)
    items = root.findall("object")
    annotation = Annotation(
        filename=re.split(r"[/\\]", _text(root, "filename"))[-1],
        height=_text(root, "size/height").replace(",", "."),
        width=_text(root, "size/width").replace(",", "."),
        names=frozenset(_text(item, "name") for item in items) - {""},
        unread_tags=frozenset(
            child.tag for item in items for child in item if child.tag in _UNREAD_TAGS and len(child)
        ),
    )
    try:
        if not items and root.find(".//bndbox") is not None:
            raise DataError("The boxes are not in <object> elements directly under <annotation>. Export it again.")
        objects = [each for number, item in enumerate(items, 1) for each in _objects(item, number)]
    except DataError as error:
        return annotation._replace(problem=error.cause)
    return annotation._replace(objects=objects)


def _root(content: str) -> ElementTree.Element:
    if "<!ENTITY" in content:
        raise DataError("The XML declares entities, which are not expanded here. Write their text out.")
    try:
        declaration = _DECLARATION.match(content)
        root = ElementTree.fromstring(content[declaration.end() if declaration else 0 :].rstrip("\x1a"))
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"The XML is not well formed ({error}). Fix it, or export it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise DataError(f"The XML's root is <{root.tag:.40}>, not <annotation>. Move the file elsewhere.")
    return root


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _objects(item: ElementTree.Element, number: int) -> list[Object]:
    """Some tools write one <object> for each class, with all of its boxes."""
    if not (name := _text(item, "name")):
        raise DataError(f"Object {number} has no name. Add it, or remove the object.")
    attributes = {_text(each, "name"): _text(each, "value") for each in item.findall("attributes/attribute")}
    difficult = _text(item, "difficult").lower() in ("1", "true")
    objects = []
    for element in item.findall("bndbox") or [ElementTree.Element("bndbox")]:
        box = [_text(element, corner) for corner in _CORNERS]
        if "" in box:
            raise DataError(f"Object {number} has no bndbox/{_CORNERS[box.index('')]}. Add it, or remove the object.")
        if unclear := [value for value in box if re.fullmatch(r"[1-9][0-9]?,[0-9]{3}", value)]:
            raise DataError(
                f"In object {number}, {unclear[0]} may have decimals or thousands. Write it without a comma."
            )
        try:
            rotation = text.number(attributes.get("rotation") or "0")  # CVAT's, in degrees about the box's centre.
            objects.append(Object(name, list(map(text.number, box)), rotation, difficult))
        except DataError as error:
            raise DataError(f"In the box of object {number}, {error.cause} Correct it.") from None
    return objects
