"""Pascal VOC: an XML file for each image."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np

from jaxinput.errors import DataError
from jaxinput.progress import progress
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery import classes, image_files, splits, text
from jaxinput.sources.discovery.image_files import stem
from jaxinput.sources.discovery.listing import PathLike, Target
from jaxinput.sources.image_sources import AnnotatedImages
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.storage import Entry, Storage

_ROOT_ELEMENT = re.compile(r"<(\w+:)?annotation[\s>]")
_DECLARATION = re.compile(r"\s*<\?xml[^>]*>")
_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([-\w]{1,20})""")
_CLASS_LISTS = ("class_names.txt", "labelmap.txt", "classes.txt", "labels.txt", "predefined_classes.txt")
_CHALLENGE_CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
)


def recognises(target: Target) -> bool:
    return bool(_annotation_files(target))


def open(
    target: Target,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    difficult_as_crowd: bool = False,
    box_format: str = "xyxy",
    exif: str = "auto",
    check_sizes: bool = True,
) -> Source:
    orientation.check_setting(exif)
    table.check_box_format(box_format)
    every_file = _annotation_files(target)
    if not every_file:
        raise DataError("This holds no Pascal VOC files: XML whose root is <annotation>.", target.name)
    root = target.folder or paths.common_folder(entry.path for entry in every_file)
    files = _in_split(target, root, every_file, split)
    pictures = {folder: image_files.beside(target, folder, images) for folder in image_files.by_folder(files)}

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        found = table.Table()
        by_name = {folder: _by_name(entries) for folder, entries in pictures.items()}
        for file, annotation in _parsed(target.storage, files):
            _add(
                found,
                root,
                file,
                annotation,
                by_name[paths.parent(file.path)],
                box_format,
                difficult_as_crowd,
            )
        every_picture = {paths.relative(entry.path, root) for entries in pictures.values() for entry in entries}
        if files == every_file and target.folder and (spare := sorted(every_picture - set(found.files))):
            found.notes["images_without_annotations"] = (
                f"Images without an XML file are left out ({len(spare)}: {table.some(spare)}). To train on "
                "one as background, give it an XML file without objects."
            )
        columns, metadata = found.finish()
        found.notes.update(table.box_format_notes(columns, box_format))
        return columns, metadata

    index = index_store.load(
        "voc-1",
        build,
        storage=target.storage,
        root=root,
        files=files,
        listed=[entry for entries in pictures.values() for entry in entries],
        settings=[box_format, bool(difficult_as_crowd), files == every_file and bool(target.folder)],
    )
    used = index.metadata["used"]
    names = sorted(used) if class_names is not None else _class_list(target, root, every_file, files, used)
    return AnnotatedImages(
        index=index,
        storage=target.storage,
        name=target.name,
        root=root,
        location=image_files.Location(root),
        classes=classes.resolve({name: name for name in names}, where=target.name, used=used, class_names=class_names),
        exif=exif,
        check_sizes=check_sizes,
    )


def _annotation_files(target: Target) -> list[Entry]:
    return _voc_files(target, target.files(depth=3))


def _voc_files(target: Target, entries: list[Entry]) -> list[Entry]:
    """The XML files of those folders whose first few show them to be VOC."""
    folders = image_files.by_folder(entry for entry in entries if entry.path[-4:].lower() == ".xml")
    return [
        file
        for files in folders.values()
        if any(_ROOT_ELEMENT.search(text.decode(target.head(file))) for file in files[:4])
        for file in files
    ]


def _in_split(target: Target, root: str, files: list[Entry], split: str | None) -> list[Entry]:
    """Splits are folders, or else the lists in ImageSets/Main."""
    folders = image_files.by_folder(files)
    lists: dict[str, list[tuple[str, str]]] = {}
    for folder in folders:
        if split is not None or paths.parent(folder).startswith(root):
            for entry in target.listdir(paths.join(folder, "..", "ImageSets", "Main")):
                # The challenge also has a list for each class, such as cat_train.txt.
                if entry.name.endswith(".txt") and ("_" not in entry.name or stem(entry.name) == split):
                    lists.setdefault(stem(entry.name), []).append((folder, entry.path))
    parts = splits.group(folders, root)
    if len(parts) > 1 or not lists:
        return [file for folder in splits.choose(parts, split, target.name) for file in folders[folder]]
    chosen = []
    for folder, path in splits.choose(lists, split, target.name):
        by_stem = {stem(file.name): file for file in folders[folder]}
        for line in text.read_lines(target.storage, path):
            name = next((name for name in (line, stem(line), line.split()[0]) if name in by_stem), line)
            chosen.append(by_stem.get(name) or Entry(paths.join(folder, f"{name}.xml"), 0, "", False))
    if not chosen:
        raise DataError("The split's list in ImageSets/Main is empty.", target.name)
    return chosen


def _parsed(storage: Storage, files: list[Entry]) -> Iterator[tuple[Entry, ElementTree.Element | DataError]]:
    def parse(file: Entry) -> ElementTree.Element | DataError:
        try:
            return _parse(storage.read(file.path, limit=text.MAX_TEXT_BYTES))
        except DataError as error:  # It is kept in the index, which must not depend on where the data lies.
            return DataError(error.cause.replace(file.path, file.name))

    results = storage.map(parse, files, near=files[0].path)
    return zip(files, progress(results, label="Indexing XML", total=len(files)), strict=True)


def _parse(data: bytes) -> ElementTree.Element:
    content = text.decode(data)
    if declared := _ENCODING.match(data):
        with contextlib.suppress(LookupError, ValueError):  # Editors save without changing the declaration.
            encoding = declared[1].decode()
            content = data.decode(encoding) if "<".encode(encoding) == b"<" else content
    if "<!ENTITY" in content:
        raise DataError("The XML declares entities, which are not expanded here. Write their text out.")
    try:
        declaration = _DECLARATION.match(content)
        root = ElementTree.fromstring(content[declaration.end() :] if declaration else content)
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"The XML is not well formed ({error}). Fix it, or export it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise DataError(f"The XML's root is <{root.tag:.40}>, not <annotation>. Move the file elsewhere.")
    return root


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _by_name(pictures: list[Entry]) -> dict[str, str]:
    """Each image's path under its name, its stem, and those in lower case; the more exact spelling wins."""
    spellings = (lambda name: stem(name).lower(), str.lower, stem, str)
    return {spell(entry.name): entry.path for spell in spellings for entry in pictures}


def _add(
    found: table.Table,
    root: str,
    file: Entry,
    annotation: ElementTree.Element | DataError,
    pictures: dict[str, str],
    box_format: str,
    difficult_as_crowd: bool,
) -> None:
    element = ElementTree.Element("annotation") if isinstance(annotation, DataError) else annotation
    own, named = stem(file.name), re.split(r"[/\\]", _text(element, "filename"))[-1]
    # <filename> goes stale when files are renamed, so the XML file's own name comes first.
    guesses = [named if stem(named) == own else own, own, own.lower(), named, named.lower(), stem(named)]
    picture = next((pictures[name] for name in guesses if name in pictures), None)
    origin = paths.relative(file.path, root)
    record = found.add_image(
        own,
        paths.relative(picture, root) if picture else own,
        height=_text(element, "size/height").replace(",", "."),
        width=_text(element, "size/width").replace(",", "."),
        origin=origin,
    )
    try:
        if isinstance(annotation, DataError):
            raise annotation
        objects = [_object(item, number) for number, item in enumerate(element.findall("object"), 1)]
        if picture is None:
            raise DataError(f"There is no image named {named or own!r:.200} or like the XML file. Restore it.")
    except DataError as error:
        found.problems[record] = error.cause
        return
    if objects:
        names, boxes, difficult = zip(*objects, strict=True)
        is_crowd = difficult if difficult_as_crowd else False
        found.add_instances([record] * len(names), table.corners(boxes, box_format), names, is_crowd=is_crowd)


def _object(item: ElementTree.Element, number: int) -> tuple[str, list[float], bool]:
    tags = ("name", "bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
    name, *box = values = [_text(item, tag) for tag in tags]
    if "" in values:
        raise DataError(f"Object {number} has no {tags[values.index('')]}. Add it, or remove the object.")
    if unclear := [value for value in box if re.fullmatch(r"[1-9][0-9]?,[0-9]{3}", value)]:
        raise DataError(f"In object {number}, {unclear[0]} may have decimals or thousands. Write it without a comma.")
    try:
        return name, list(map(text.number, box)), _text(item, "difficult").lower() in ("1", "true")
    except DataError as error:
        raise DataError(f"In the box of object {number}, {error.cause} Correct it.") from None


def _class_list(target: Target, root: str, every_file: list[Entry], files: list[Entry], used: list[str]) -> list[str]:
    """The list that lies with the data, or else the names in all of the splits, so that the splits agree."""
    for folder in (root, paths.parent(files[0].path), paths.parent(paths.parent(files[0].path))):
        present = {entry.name: entry.path for entry in target.listdir(folder)}
        for name in filter(present.__contains__, _CLASS_LISTS):
            # CVAT writes "name:colour::", and labelme starts with "__ignore__" and "_background_".
            lines = [re.sub(r":[\d,]*:.*:.*", "", line) for line in text.read_lines(target.storage, present[name])]
            names = [line for line in lines if line in used or line.strip("_") not in ("background", "ignore")]
            if not used or set(names) & set(used):
                return names
    for sibling in splits.siblings(target, root):
        every_file = every_file + _voc_files(target, target.storage.walk(sibling, depth=2))
    if every_file != files:
        used = _names_in(target.storage, root, every_file)
    challenge = _CHALLENGE_CLASSES.split()
    is_challenge = paths.basename(paths.parent(files[0].path)) == "Annotations" and set(used) <= set(challenge)
    return challenge if is_challenge else sorted(used)


def _names_in(storage: Storage, root: str, files: list[Entry]) -> list[str]:
    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        elements = (item for _, item in _parsed(storage, files) if not isinstance(item, DataError))
        names = {_text(item, "name") for element in elements for item in element.findall("object")}
        return {}, {"names": sorted(names - {""})}

    return index_store.load("voc-names-1", build, storage=storage, root=root, files=files).metadata["names"]
