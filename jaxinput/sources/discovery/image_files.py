"""Finds image files: which of a folder's files are images, and where the ones that a dataset names lie."""

import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import splits
from jaxinput.sources.discovery.listing import PathLike, Target
from jaxinput.sources.indexing.index_store import Index
from jaxinput.sources.storage import Entry

#: The names that tools give to a folder of images, in lower case.
IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img", "image", "data")

_LABEL_FOLDERS = ("annotations", "annotation", "annots", "labels", "label", "xml", "xmls")
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
_TEXT_SUFFIXES = {".txt", ".xml", ".json", ".yaml", ".yml", ".csv", ".md", ".names"}
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*", re.DOTALL)
_PASS_IMAGES = "Pass their folder as images= (--images on the command line)."
_SAMPLES = 32
_DEEPEST_TAIL = 4


class Location(NamedTuple):
    """Turns a name from the index's `column` into a path: its last `tail` parts (0: all), under `folder`."""

    folder: str
    column: str = "files"
    tail: int = 0

    def path(self, name: str) -> str:
        return paths.join(self.folder, "/".join(name.split("/")[-self.tail :]) if self.tail else name)


def suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def portable(name: str) -> str:
    """An annotated path with forward slashes. Of a URL only the path stays: nothing is fetched."""
    name = name.replace("\\", "/")
    if "://" in name:
        name = name.rpartition("://")[2].partition("?")[0]
    if len(name) > 60 and (len(name) > 900 or max(len(part.encode()) for part in name.split("/")) > 255):
        raise DataError(f"The name {name[:60]!r}... is too long to be that of a file. Correct it.")
    return name


def is_image(target: Target, entry: Entry) -> bool:
    """By the suffix where that is a known one, so that a damaged image is reported and not left out."""
    kind = suffix(entry.name)
    if entry.is_dir or kind in _TEXT_SUFFIXES:
        return False
    if kind in _IMAGE_SUFFIXES:
        return True
    return entry.size > 0 and _IMAGE_START.match(target.storage.read_range(entry.path, 0, 12)) is not None


def subfolders(target: Target, folder: str) -> dict[str, str]:
    """The name and the path of each folder in `folder`."""
    return {entry.name: entry.path for entry in target.listdir(folder) if entry.is_dir}


def by_folder(files: Iterable[Entry]) -> dict[str, list[Entry]]:
    folders: dict[str, list[Entry]] = {}
    for file in files:
        folders.setdefault(paths.parent(file.path), []).append(file)
    return folders


def files_under(target: Target, folder: str) -> list[Entry]:
    """The files at any depth. The top two levels come from the listings that `target` remembers."""
    files = []
    for entry in target.listdir(folder):
        inside = target.listdir(entry.path) if entry.is_dir else [entry]
        files += target.storage.walk(entry.path) if any(item.is_dir for item in inside) else inside
    return files


def mirrors(target: Target, folder: str, old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    """The existing folders whose path differs from `folder` by one of the names `new` for one of `old`."""
    above, rest = folder, ""
    for _ in range(4):
        name, above = paths.basename(above), paths.parent(above)
        if name.lower() in old:
            twins = {twin.lower(): path for twin, path in subfolders(target, above).items()}
            yield from (twins[twin] + rest for twin in new if twin in twins and target.listdir(twins[twin] + rest))
        rest = f"/{name}{rest}"


def beside(target: Target, labels: str, images: PathLike | None) -> list[Entry]:
    """The images that go with a folder that has an annotation file for each."""
    if images is not None:
        given = _given_folder(target, images, labels)
        folders = [paths.join(given, paths.basename(labels)), given]
    else:
        nearby = [*subfolders(target, labels).items(), *subfolders(target, paths.parent(labels)).items()]
        folders = [labels, *mirrors(target, labels, _LABEL_FOLDERS, IMAGE_FOLDERS)]
        folders += [path for name, path in nearby if name.lower() in IMAGE_FOLDERS] + [paths.parent(labels)]
    for folder in folders:
        if found := [entry for entry in target.listdir(folder) if is_image(target, entry)]:
            return found
    raise DataError(f"There are no images in {' or '.join(dict.fromkeys(folders))}. {_PASS_IMAGES}", labels)


def _given_folder(target: Target, images: PathLike, base: str) -> str:
    """The user's `images=`, relative to the working folder, to `base` or to the one above that."""
    tried = [
        paths.normalise(images),
        *(paths.join(start, str(images)) for start in (base, paths.parent(base))),
    ]
    for folder in tried:
        if (entry := target.storage.find(folder)) and entry.is_dir:
            return folder
    raise DataError(f"The image folder {tried[0]} does not exist. Check images=.")


def locate(target: Target, index: Index, annotations: str, images: PathLike | None) -> Location:
    """Where the images named by the file `annotations` are, judged by a sample of them."""
    rows = np.unique(np.linspace(0, len(index["sizes"]) - 1, _SAMPLES).astype(int)).tolist()
    columns = [column for column in ("files", "urls") if column in index]
    samples = {column: [name for row in rows if (name := index.text(column, row))] for column in columns}
    base = paths.parent(annotations)
    if images is None:
        groups = _likely_folders(target, base, stem(paths.basename(annotations)))
    else:
        groups = iter([[_given_folder(target, images, base)]])
    best: list[Location] = []
    most, tried = 0, {}
    for group in groups:
        scores = [_best_reading(target, index, folder, samples) for folder in group if folder not in tried]
        tried.update(dict.fromkeys(group))
        if (found := max((score for score, _ in scores), default=0)) > most:
            most, best = found, [location for score, location in scores if score == found]
        if 2 * most > len(rows):
            break
    if len(best) == 1:
        return best[0]
    if best:
        folders = " and ".join(location.folder for location in best[:5])
        raise DataError(f"Images of these names are in {folders}. Pass the right one as images=.", annotations)
    example = next(itertools.chain(*samples.values()), "")
    raise DataError(
        f"The images, such as {example!r}, are not in {' or '.join(list(tried)[:6])}. {_PASS_IMAGES}",
        annotations,
    )


def _likely_folders(target: Target, base: str, name: str) -> Iterator[Sequence[str]]:
    """Groups of equally likely folders for the file `name` in `base`, the likeliest first.

    The usual places are asked for by name, since listing a folder of a million images takes long.
    """
    ends = [name[match.end() :] for match in re.finditer(r"^|[-_. ]", name)]
    hints = [hint for hint in dict.fromkeys(ends + re.split(r"[-_. ]", name)) if hint.strip(".")][:12]
    usual = [form.format(hint) for hint in hints for form in ("{}", "images/{}", "{}/images", "{}_images")]
    for top in (base, paths.parent(base)):
        folders = [paths.join(top, folder) for folder in (*usual, ".", "images", "JPEGImages", "data")]
        found = list(target.storage.map(target.storage.find, folders, near=top))
        yield from ([entry.path] for entry in found if entry and entry.is_dir)
    is_apart = re.search("annot|label|json|meta", paths.basename(base).lower())
    others = list(subfolders(target, base).values())
    others += subfolders(target, paths.parent(base)).values() if is_apart else ()
    for folder in [folder for folder in others if paths.basename(folder).lower() in IMAGE_FOLDERS]:
        others += subfolders(target, folder).values()
    yield [folder for folder in others if any(splits.means(hint, paths.basename(folder)) for hint in hints)]
    yield others[:64]


def _best_reading(target: Target, index: Index, folder: str, samples: dict[str, list[str]]) -> tuple[int, Location]:
    """How many of the samples can be found in `folder`, and by which reading of their names."""
    best = 0, Location(folder)
    for column, names in samples.items():
        depth = max((name.count("/") for name in names), default=0)
        for tail in (0, *range(min(depth, _DEEPEST_TAIL), 0, -1)):
            location = Location(folder, column, tail)
            found = sum(target.storage.map(target.storage.exists, map(location.path, names), near=folder))
            if found > best[0] and not (tail and _confuses(index, location)):
                best = found, location
            if best[0] == len(names) > 0:
                return best
    return best


def _confuses(index: Index, location: Location) -> bool:
    """Whether cutting the names short would give two images one file."""
    names = {index.text(location.column, row) for row in range(len(index["sizes"]))}
    return len({tuple(name.split("/")[-location.tail :]) for name in names}) < len(names)
