"""Finds a YOLO dataset's images, label files and class names, with a YAML file or without one."""

import functools
import re
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError

from jaxinput.errors import MAX_CONFIG_BYTES, DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, splits, text
from jaxinput.sources.discovery.classes import CategoryId, category_id
from jaxinput.sources.discovery.image_files import stem, suffix
from jaxinput.sources.discovery.listing import PathLike, Target
from jaxinput.sources.storage import Entry

_LABEL_LINE = re.compile(r"^[ \t]*\d++(\.0*)?([ \t,;]++[-+]?[\d.]++(,\d++(?![.\d]))?([eE][-+]?\d++)?){4}", re.MULTILINE)
_NAMES_KEY = re.compile(r"""(^|[{,\r])[ \t]*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


class Layout(NamedTuple):
    root: str
    #: Each image, with its label file if it has one.
    pairs: list[tuple[Entry, Entry | None]]
    spare_labels: list[str]
    names: dict[CategoryId, str]
    has_keypoints: bool


def is_present(target: Target) -> bool:
    return bool(_descriptions(target, target.files(depth=1)) or _label_folders(target))


def find(target: Target, split: str | None, images: PathLike | None) -> Layout:
    descriptions = _descriptions(target, target.files(depth=1)) or _descriptions(target, target.files(depth=2))
    if not descriptions and len(target.entries) == 1 and suffix(target.name) in (".yaml", ".yml"):
        descriptions = target.entries
    if len(descriptions) > 1:
        listed = ", ".join(entry.path for entry in descriptions[:8])
        raise DataError(f"This has several YAML files: {listed}. Open one of them.", target.name)
    if descriptions:
        root, settings = paths.parent(descriptions[0].path), _settings(target, descriptions[0])
    else:
        root, settings = target.folder or paths.common_folder(entry.path for entry in target.entries), {}
    parts = {key: value for key, value in settings.items() if splits.is_split(str(key)) and value}
    if parts and images is None:
        pictures = _declared_images(target, root, settings, splits.choose(parts, split, descriptions[0].path))
        groups = [(found, _label_folder(target, at)) for at, found in image_files.by_folder(pictures).items()]
    else:
        folders = splits.choose(splits.group(_label_folders(target, root), root) or {"": []}, split, target.name)
        groups = [(image_files.beside(target, folder, images), folder) for folder in folders]
    pairs, spare = _paired(target, groups)
    if not any(label for _, label in pairs):
        raise DataError(
            "No image has a YOLO label file: a .txt of the same name, beside it or in a 'labels' folder "
            "beside 'images'. For the images alone, open their folder with format='folder'.",
            target.name,
        )
    if not descriptions:  # One split's folder was named: the class names are further up.
        above = [paths.parent(root), paths.parent(paths.parent(root))]
        nearby = [entry for folder in above for entry in _descriptions(target, target.listdir(folder))]
        if nearby and any(map(splits.is_split, root.split("/")[-2:])):
            settings = _settings(target, nearby[0])
    names = _names(settings.get("names"), target.name) or _listed_names(target, root, groups[0][1])
    return Layout(root, pairs, spare, names, bool(settings.get("kpt_shape")))


def _descriptions(target: Target, entries: list[Entry]) -> list[Entry]:
    found = [entry for entry in entries if not entry.is_dir and suffix(entry.path) in (".yaml", ".yml")]
    starts = {
        entry: target.storage.read_range(entry.path, 0, min(entry.size, MAX_CONFIG_BYTES)) for entry in found[:16]
    }
    return [entry for entry, start in starts.items() if _NAMES_KEY.search(text.decode(start))]


def _label_folders(target: Target, root: str | None = None) -> list[str]:
    entries = target.files(depth=3) if root is None or target.folder else target.storage.walk(root, depth=3)
    texts = image_files.by_folder(entry for entry in entries if entry.size and entry.path[-4:].lower() == ".txt")
    return [
        folder
        for folder, files in texts.items()
        if any(_LABEL_LINE.search(text.decode(target.head(file))) for file in files[:4])
    ]


def _settings(target: Target, file: Entry) -> dict[Any, Any]:
    content = text.decode(target.storage.read(file.path, limit=MAX_CONFIG_BYTES))
    try:
        # The base loader builds nothing but strings, lists and mappings, so a class named "no" stays one.
        settings = YAML(typ="base").load(content)
    except (YAMLError, RecursionError, ValueError, TypeError, AssertionError, OverflowError) as error:
        raise DataError(f"This is not valid YAML: {error!s:.400}", file.path) from None
    if not isinstance(settings, dict):
        raise DataError("This does not describe a YOLO dataset, with train:, val: and names:.", file.path)
    return {key: value for key, value in settings.items() if value not in ("null", "Null", "NULL", "~")}


def _names(names: Any, where: str) -> dict[CategoryId, str]:
    if not names:
        return {}
    pairs = list(enumerate(names) if isinstance(names, list) else names.items() if isinstance(names, dict) else [])
    if not pairs or not all(isinstance(name, str) and re.fullmatch("[0-9]{1,9}", str(key)) for key, name in pairs):
        raise DataError("names: must be a list of class names, or a mapping from number to name.", where)
    return {category_id(key): name for key, name in pairs}


def _listed_names(target: Target, root: str, labels: str) -> dict[CategoryId, str]:
    for folder in (root, labels, paths.parent(labels)):
        for entry in target.listdir(folder):
            if entry.name in _CLASS_LISTS:
                # A class's number is that of its line, so blank lines count and there are no comments.
                lines = text.decode(target.storage.read(entry.path, limit=text.MAX_TEXT_BYTES)).splitlines()
                return {number: name for number, line in enumerate(lines) if (name := line.strip())}
    return {}


def _declared_images(target: Target, root: str, settings: dict[Any, Any], part: Any) -> list[Entry]:
    """The images of a split, which is a folder, a text file that lists images, or a list of those."""
    bases = [root]
    if isinstance(settings.get("path"), str):
        bases.append(paths.join(root, image_files.portable(settings["path"])))
    pictures = []
    for name in part if isinstance(part, list) else [part]:
        if not isinstance(name, str):
            raise DataError("A split must be a path or a list of paths.", target.name)
        entry = _found(target, bases, name)
        if entry is None:
            raise DataError(f"The split's path {name!r} is not in {root}. Correct it in the YAML file.", target.name)
        if entry.is_dir:
            files = image_files.files_under(target, entry.path)
            pictures += [file for file in files if image_files.is_image(target, file)]
            continue
        folder = paths.parent(entry.path)
        lines = text.read_lines(target.storage, entry.path)
        found = target.storage.map(functools.partial(_found, target, [folder, *bases]), lines, near=root)
        pictures += [
            picture or Entry(paths.join(folder, image_files.portable(line)), 0, "", False)
            for line, picture in zip(lines, found, strict=True)
        ]
    return pictures


def _found(target: Target, bases: list[str], name: str) -> Entry | None:
    """Tries ever shorter ends of `name`: exports hold their author's absolute paths, or a stray "../"."""
    parts = image_files.portable(name).split("/")
    for start in range(max(len(parts) - 1, 1))[:32]:
        for base in bases:
            if entry := target.storage.find(paths.join(base, "/".join(parts[start:]))):
                return entry
    return None


def _label_folder(target: Target, images: str) -> str:
    return next(image_files.mirrors(target, images, image_files.IMAGE_FOLDERS, ["labels"]), images)


def _paired(
    target: Target, groups: list[tuple[list[Entry], str]]
) -> tuple[list[tuple[Entry, Entry | None]], list[str]]:
    pairs, spare = [], []
    for pictures, folder in groups:
        files = [entry for entry in target.listdir(folder) if suffix(entry.name) == ".txt"]
        labels = {stem(file.name).lower(): file for file in files} | {stem(file.name): file for file in files}
        stems = [stem(picture.name) for picture in pictures]
        pairs += [
            (picture, labels.get(name) or labels.get(name.lower()))
            for picture, name in zip(pictures, stems, strict=True)
        ]
        # A list may name only some of a folder's images, so spare labels are judged by the whole folder.
        present = {
            stem(entry.name).lower()
            for entry in target.listdir(paths.parent(pictures[0].path))
            if suffix(entry.name) != ".txt"
        }
        spare += [
            file.name
            for file in files
            if stem(file.name).lower() not in present and _LABEL_LINE.search(text.decode(target.head(file)))
        ]
    return pairs, spare
