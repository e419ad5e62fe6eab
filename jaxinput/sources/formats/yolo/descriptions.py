"""The file that describes a YOLO dataset: Ultralytics' YAML, or Darknet's obj.data."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from jaxinput import yaml_text
from jaxinput.errors import MAX_CONFIG_BYTES, DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import class_lists, pairing, split_names, text
from jaxinput.sources.discovery.classes import CategoryId, category_id
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.indexing.table import MAX_KEYPOINTS
from jaxinput.sources.storage import Entry

_YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_KEY = re.compile(r"""(^|[{,\r])[^\S\r\n]*["']?(names|nc)["']?\s*:""", re.MULTILINE)
# The file of a classifier has "labels" where that of a detector has "names".
_DARKNET_KEY = re.compile(r"(^|\r)\s*names\s*=|\A(?!(?s:.*)^labels\s*=)(?s:.*)(^|\r)[ \t]*train\s*=", re.MULTILINE)
_MOST_CLASSES = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    path: str
    is_darknet: bool = False
    #: The folders that its paths may start from, the likeliest first.
    bases: list[str]
    #: Each split's folders, images and lists of images.
    parts: dict[str, Any]
    names: dict[CategoryId, str]
    num_classes: int | None
    has_keypoints: bool = False
    #: The number of keypoints, and of numbers for each.
    keypoint_shape: tuple[int, int] | None = None
    keypoint_names: tuple[str, ...] | None = None
    flip_idx: tuple[int, ...] | None = None


def among(listing: Listing, files: Sequence[Entry]) -> list[Entry]:
    """The YAML descriptions among `files`, or else Darknet's."""
    for suffixes, key in ((_YAML_SUFFIXES, _NAMES_KEY), ((".data",), _DARKNET_KEY)):
        named = [file for file in files if not file.is_dir and paths.suffix(file.path) in suffixes][:16]
        starts = {file: listing.storage.read_range(file.path, 0, MAX_CONFIG_BYTES) for file in named if file.size}
        if found := [file for file, start in starts.items() if key.search(text.decode(start))]:
            return found
    return []


def nearest(listing: Listing, deepest: int) -> list[Entry]:
    """The descriptions that are the fewest levels down."""
    for depth in sorted({1, min(2, deepest), deepest}):
        if found := among(listing, listing.with_suffix(*_YAML_SUFFIXES, ".data", depth=depth)):
            return found
    return []


def find(listing: Listing) -> Description | None:
    files = nearest(listing, listing.reach)
    if (
        not files
        and len(listing.entries) == 1
        and not listing.folder
        and paths.suffix(listing.name) in (*_YAML_SUFFIXES, ".data")
    ):
        files = listing.entries
    found = [read(listing, file) for file in files[:8]]
    if any(not each.is_darknet or (each.parts, each.names) != (found[0].parts, found[0].names) for each in found[1:]):
        listed = ", ".join(file.path for file in files[:8])
        kind = "Darknet" if found[0].is_darknet else "YAML"
        raise DataError(f"This has several {kind} files: {listed}. Open one of them.", listing.name)
    return found[0] if found else None


def read(listing: Listing, file: Entry) -> Description:
    content = listing.read_text(file.path, MAX_CONFIG_BYTES)
    return _darknet(listing, file.path, content) if paths.suffix(file.path) == ".data" else _yaml(file.path, content)


def _yaml(path: str, content: str) -> Description:
    try:
        settings = yaml_text.parse(content.replace("\x1a", ""), typed=False)
    except yaml_text.YamlError as error:
        raise DataError(f"This is {error}", f"{path}, line {error.line}" if error.line else path) from None
    if not isinstance(settings, dict):
        raise DataError("This does not describe a YOLO dataset, with train:, val: and names:.", path)
    settings = {str(key): value for key, value in settings.items() if value not in ("null", "Null", "NULL", "~")}
    bases = [paths.parent(path)]
    if isinstance(settings.get("path"), str):
        bases.insert(0, paths.join(bases[0], pairing.portable(settings["path"])))
    keypoint_names = settings.get("kpt_names")
    if isinstance(keypoint_names, dict) and len(set(map(str, keypoint_names.values()))) == 1:
        keypoint_names = next(iter(keypoint_names.values()))  # Each class has its own list.
    return Description(
        path=path,
        bases=list(dict.fromkeys(bases)),
        parts={key: value for key, value in settings.items() if split_names.is_split(key) and value},
        names=_names(settings.get("names"), path),
        num_classes=_count(settings.get("nc")),
        has_keypoints=bool(settings.get("kpt_shape")),
        keypoint_shape=_keypoint_shape(settings.get("kpt_shape")),
        keypoint_names=tuple(map(str, keypoint_names)) if isinstance(keypoint_names, list) else None,
        flip_idx=_flip_idx(settings.get("flip_idx"), path),
    )


def _darknet(listing: Listing, path: str, content: str) -> Description:
    pairs = (line.partition("=") for line in text.lines(content))
    settings = {key.strip().lower(): value.strip().strip("\"'") for key, _, value in pairs}
    folder, names = paths.parent(path), {}
    bases = [folder, paths.parent(folder)]
    if name := settings.get("names"):
        if (file := pairing.find_by_end(listing, bases, name)) and not file.is_dir:
            names = class_lists.by_line(listing.read_text(file.path))
        else:
            listing.note(
                "class_list_missing", f"{listing.relative(path)} names the class list {name!r}, which is not there."
            )
    return Description(
        path=path,
        is_darknet=True,
        bases=bases,
        parts={key: value for key, value in settings.items() if key in ("train", "valid", "val", "test") and value},
        names=names,
        num_classes=_count(settings.get("classes")),
    )


def _count(value: Any) -> int | None:
    is_count = isinstance(value, str) and re.fullmatch("[0-9]{1,7}", value) and 0 < int(value) <= _MOST_CLASSES
    return int(value) if is_count else None


def _flip_idx(values: Any, where: str) -> tuple[int, ...] | None:
    if not values:
        return None
    if not isinstance(values, list) or not all(
        isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) for value in values
    ):
        raise DataError("flip_idx: must be a list of the keypoints' numbers.", where)
    return tuple(map(int, values))


def _names(names: Any, where: str) -> dict[CategoryId, str]:
    if not names:
        return {}
    pairs = list(enumerate(names) if isinstance(names, list) else names.items() if isinstance(names, dict) else [])
    if not pairs or not all(isinstance(name, str) and re.fullmatch("[0-9]{1,9}", str(key)) for key, name in pairs):
        raise DataError("names: must be a list of class names, or a mapping from number to name.", where)
    return {category_id(key): name for key, name in pairs}


def _keypoint_shape(value: Any) -> tuple[int, int] | None:
    numbers = [int(word) for word in re.findall(r"[0-9]{1,9}", str(value))] if isinstance(value, list | str) else []
    is_valid = len(numbers) == 2 and 0 < numbers[0] <= MAX_KEYPOINTS and numbers[1] in (2, 3)
    return (numbers[0], numbers[1]) if is_valid else None
