"""Which files are images, and where the images are that go with a folder of annotation files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.ops import codecs
from jaxinput.sources import paths
from jaxinput.sources.discovery import pairing
from jaxinput.sources.discovery.listing import OTHER_SPLIT, Listing, PathLike, Reason
from jaxinput.sources.indexing import index_store
from jaxinput.sources.storage import Entry

#: The names that tools give to a folder of images, and to one of annotations, in lower case.
IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img", "image", "data")
LABEL_FOLDERS = ("labels", "annotations", "annotation", "annots", "label", "xml", "xmls")
SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jfif",
        ".mpo",
        ".png",
        ".webp",
        ".avif",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".jp2",
        ".j2k",
        ".jpx",
        ".ppm",
        ".pgm",
        ".pbm",
        ".pnm",
    ]
)
PASS_IMAGES = "Pass their folder as images= (--images on the command line)."

# Files that are never looked into to see whether they are images.
_OTHER_SUFFIXES = frozenset(
    [
        ".txt",
        ".xml",
        ".json",
        ".jsonl",
        ".yaml",
        ".yml",
        ".csv",
        ".md",
        ".names",
        ".py",
        ".npy",
        ".cache",
        ".wav",
        ".h5",
        ".hdf5",
        ".mp4",
        ".tfrecord",
        ".record",
    ]
)
_SNIFFED_AT_EVERY_OPENING = 64


def images(listing: Listing, files: Sequence[Entry]) -> list[Entry]:
    """The images among `files`. A known suffix decides, so that a damaged image is reported and not left out."""
    kinds = ["" if file.is_dir else paths.suffix(file.path) or "." for file in files]
    unknown = set(kinds) - SUFFIXES - _OTHER_SUFFIXES - {""}
    if unknown:
        _sniff(listing, [file for file, kind in zip(files, kinds, strict=True) if kind in unknown])
    return [
        file
        for file, kind in zip(files, kinds, strict=True)
        if kind in SUFFIXES or (kind in unknown and listing.sniffed[file.path])
    ]


def images_in(listing: Listing, folder: str) -> list[Entry]:
    return images(listing, listing.listdir(folder))


def count_named(listing: Listing, depth: int | None = None) -> int:
    """How many of the listing's files have the suffix of an image."""
    return sum(len(files) for suffix, files in listing.by_suffix(depth).items() if suffix in SUFFIXES)


def others(listing: Listing) -> list[Entry]:
    """The listing's files that do not have the suffix of an image."""
    return [file for suffix, files in listing.by_suffix().items() if suffix not in SUFFIXES for file in files]


def stem_key(file: Entry) -> str:
    """What an image and its annotation file have in common."""
    name = file.path.rpartition("/")[2]
    return pairing.folded(name.rpartition(".")[0] or name)


def stems_in(listing: Listing, folder: str, *, nested: bool = False) -> set[str]:
    """The `stem_key` of each image in a folder, and if `nested` in its subfolders."""
    if (folder, nested) not in listing.image_stems:
        files = listing.walk(folder) if nested else listing.listdir(folder)
        listing.image_stems[folder, nested] = set(map(stem_key, images(listing, files)))
    return listing.image_stems[folder, nested]


def mirrors(listing: Listing, folder: str, old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    """The folders whose path differs from `folder` by one of the words `new` for one of `old`, innermost first."""
    above, rest = folder, ""
    while (name := paths.basename(above)) and (above := paths.parent(above)) and name not in ("", above):
        words = re.split(r"([-_ ])", name.lower())
        if any(word in old and (word != "data" or len(words) == 1) for word in words):
            names = ("".join(other if word in old else word for word in words) for other in new)
            for twin in (twin for name in names for twin in listing.subfolders_named(above, [name])):
                if (found := pairing.find(listing, twin, rest or ".")) and found.is_dir:
                    yield found.path
        rest = f"{name}/{rest}".rstrip("/")
        if above == paths.parent(above) or (not paths.is_inside(above, listing.root) and rest.count("/") >= 3):
            break


def folders_for(listing: Listing, labels: str, given: PathLike | None) -> list[str]:
    """Where the images may be that go with a folder that has an annotation file for each, the likeliest first."""
    if given is not None:
        top = given_folder(listing, given, labels)
        names = labels.split("/")
        return [*(paths.join(top, *names[-count:]) for count in (3, 2, 1) if count < len(names) - 1), top]
    above = paths.parent(labels)
    folders = [labels, *mirrors(listing, labels, LABEL_FOLDERS, IMAGE_FOLDERS)]
    folders += [
        *listing.subfolders_named(labels, IMAGE_FOLDERS),
        *listing.subfolders_named(above, IMAGE_FOLDERS),
        above,
    ]
    while paths.is_inside(above, listing.root) and above != listing.root:
        folders += mirrors(listing, above, LABEL_FOLDERS, IMAGE_FOLDERS)
        above = paths.parent(above)
    return list(dict.fromkeys(folders))


def beside(listing: Listing, labels: str, files: Sequence[Entry], given: PathLike | None) -> str | None:
    """The folder of the images for the annotation `files` in the folder `labels`. They may lie in its subfolders."""
    folders, wanted = folders_for(listing, labels, given), set(map(stem_key, files))
    with_images = None
    for folder in folders:
        if stems := stems_in(listing, folder):
            if not wanted.isdisjoint(stems):
                return folder
            with_images = with_images or folder
    # The folder above is searched only within what the user named, or it might be a whole disk.
    for folder in folders:
        is_searched = folder != paths.parent(labels) or paths.is_inside(folder, listing.root)
        if is_searched and not wanted.isdisjoint(stems_in(listing, folder, nested=True)):
            return folder
    return with_images


def no_images(listing: Listing, labels: str, given: PathLike | None) -> DataError:
    return DataError(
        f"There are no images in {' or '.join(folders_for(listing, labels, given))}. {PASS_IMAGES}", labels
    )


def elsewhere(listing: Listing, annotations: Sequence[Entry], pictures: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """Pairs annotation files and images that found no partner in the usual place, across levels of folders."""
    if not annotations or not pictures:
        return []

    def names(files: Iterable[Entry]) -> list[str]:
        parts = (paths.stem(listing.relative(file.path)).split("/") for file in files)
        usual = {*IMAGE_FOLDERS, *LABEL_FOLDERS, ".."}
        return ["/".join([*(name for name in path[:-1] if name.lower() not in usual), path[-1]]) for path in parts]

    places = pairing.match(names(annotations), names(pictures), listing.split)
    return [(file, pictures[place]) for file, place in zip(annotations, places, strict=True) if place is not None]


def set_aside_with(listing: Listing, annotations: Sequence[Entry]) -> None:
    """An image whose annotation file is left for a reason is left for the same."""
    reasons = {
        stem_key(file): listing.reasons[file.path]
        for file in annotations
        if file.path in listing.reasons and file.path not in listing.claimed
    }
    covered = [entry for folder in dict.fromkeys(listing.covered) for entry in listing.listdir(folder)]
    for file in (*listing.files(), *covered) if reasons else ():
        if paths.suffix(file.path) in SUFFIXES and (reason := reasons.get(stem_key(file))):
            listing.set_aside([file.path], reason if reason == OTHER_SPLIT else Reason(reason.kind, "Their images"))


def given_folder(listing: Listing, given: PathLike, base: str) -> str:
    """The user's `images=`, relative to the working folder, to `base` or to the one above that."""
    tried = [paths.normalise(given), *(paths.join(start, str(given)) for start in (base, paths.parent(base)))]
    for folder in tried:
        if (entry := listing.find(folder)) and entry.is_dir:
            return folder
    if paths.is_remote(tried[0]) and not listing.listdir(tried[0]) and tried[0] in listing.refused:
        return tried[0]  # In a bucket, only a listing shows a folder.
    raise DataError(f"The image folder {tried[0]} does not exist. Check images=.")


def _sniff(listing: Listing, files: list[Entry]) -> None:
    files, storage = [file for file in files if file.path not in listing.sniffed], listing.storage

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        heads = storage.map(lambda file: file.size and storage.read_range(file.path, 0, 64), files, near=files[0].path)
        return {"is_image": np.array([codecs.is_image(head or b"") for head in heads])}, {}

    if len(files) > _SNIFFED_AT_EVERY_OPENING:
        found = index_store.load("image-kinds-1", build, storage=storage, root=listing.root, listed=files)["is_image"]
    else:
        found = build()[0]["is_image"] if files else np.zeros(0, bool)
    listing.sniffed.update(zip((file.path for file in files), found.tolist(), strict=True))
