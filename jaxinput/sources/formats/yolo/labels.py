"""Finds YOLO label files, and pairs them with images."""

import functools
from collections.abc import Callable, Iterable, Sequence

from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, pairing, signatures, text
from jaxinput.sources.discovery.image_files import IMAGE_FOLDERS, LABEL_FOLDERS, stem_key
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, PathLike, by_folder, spread
from jaxinput.sources.storage import Entry

#: An image, with its label file if it has one.
Pair = tuple[Entry, Entry | None]

_SHORTEST_LINE = len("0 0 0 1 1")
_SNIFFED_A_FOLDER, _SNIFFED_FOLDERS = 32, 128


def has_lines(listing: Listing, file: Entry) -> bool:
    head = text.decode(listing.head(file)) if file.size >= _SHORTEST_LINE else ""
    return bool(signatures.YOLO_LINE.search(head) and not signatures.DOTA_LINE.search(head))


def folders(listing: Listing, files: Sequence[Entry], *, only_first: bool = False) -> list[str]:
    """The folders of the text `files` that hold labels.

    A file counts if an image has its name, or if its folder is named as one of labels. Once one of those has a
    line of labels, so do the folders whose files are all blank, as those of background images are.
    """
    groups = by_folder(files)
    if not groups:
        return []

    @functools.cache
    def stems() -> set[str]:
        named = listing.by_suffix(ANY_DEPTH).items()
        return {stem_key(file) for suffix, group in named if suffix in image_files.SUFFIXES for file in group}

    def candidates(folder: str) -> list[Entry]:
        if not image_files.count_named(listing, ANY_DEPTH) or any(
            name.lower() in LABEL_FOLDERS for name in folder.split("/")[-2:]
        ):
            return groups[folder]
        return [
            file
            for file in groups[folder]
            if stem_key(file) in stems() or pairing.folded(paths.stem(paths.stem(file.name))) in stems()
        ]

    def verdict(folder: str) -> bool | None:
        """None for a folder of blank files."""
        few = groups[folder] if len(groups[folder]) <= 2 else []  # Such as a README and a list of classes.
        if few and all(text.decode(listing.head(file)).strip() and not has_lines(listing, file) for file in few):
            return False
        files = candidates(folder)
        filled = [file for file in files if file.size >= _SHORTEST_LINE]
        sample = [max(filled, key=lambda file: file.size), *spread(filled, _SNIFFED_A_FOLDER)] if filled else []
        if any(has_lines(listing, file) for file in sample):
            return True
        return False if not files or any(text.decode(listing.head(file)).strip() for file in sample) else None

    if only_first:
        return next(([folder] for folder in spread(list(groups), _SNIFFED_FOLDERS) if verdict(folder)), [])
    verdicts = dict(zip(groups, listing.storage.map(verdict, groups, near=listing.root), strict=True))
    return [folder for folder, found in verdicts.items() if found is not False] if any(verdicts.values()) else []


def from_labels(listing: Listing, label_folders: Sequence[str], given: PathLike | None) -> list[Pair]:
    """The images that go with these folders of labels, in the order of the folders."""
    places: dict[str, list[str]] = {}
    for folder in label_folders:
        if place := image_files.beside(listing, folder, _texts(listing, folder), given):
            places.setdefault(place, []).append(folder)
    if not places:
        raise image_files.no_images(listing, label_folders[0], given)
    pairs: list[Pair] = []
    for place, own in places.items():
        own.sort(key=lambda folder: paths.basename(folder).lower() != "labels")
        pairs += _paired(listing, image_files.images_in(listing, place), list(dict.fromkeys([*own, place])), own)
    if listing.folder:
        listing.cover(places)
    used = {file for pair in pairs for file in pair}
    lone = [file for folder in label_folders for file in _texts(listing, folder) if file not in used]
    if lone := _orphans(listing, lone):
        nested = dict.fromkeys(file for place in places for file in image_files.images(listing, listing.walk(place)))
        labelled = {picture for picture, label in pairs if label}
        moved = image_files.elsewhere(listing, lone, [picture for picture in nested if picture not in labelled])
        found = {picture: label for label, picture in moved}
        pairs = [(picture, label or found.get(picture)) for picture, label in pairs]
        pairs += [(picture, label) for picture, label in found.items() if picture not in used]
    return pairs


def from_images(listing: Listing, pictures: Sequence[Entry]) -> list[Pair]:
    """The labels of these images: in the `labels` folder that mirrors theirs, beside them, or at another depth."""
    pairs: list[Pair] = []
    near: dict[str, None] = {}
    for folder, group in by_folder(pictures).items():
        own = list(dict.fromkeys([*_mirrors(listing, folder), folder]))
        near.update(dict.fromkeys(own))
        pairs += _paired(listing, group, own, own[:1])
    listing.cover(near)
    if bare := [picture for picture, label in pairs if label is None]:
        used = {label for _, label in pairs}
        lone = [file for file in _further_labels(listing, by_folder(bare)) if file not in used]
        found = {picture: label for label, picture in image_files.elsewhere(listing, _orphans(listing, lone), bare)}
        pairs = [(picture, label or found.get(picture)) for picture, label in pairs]
    return pairs


def _mirrors(listing: Listing, folder: str) -> list[str]:
    return list(image_files.mirrors(listing, folder, IMAGE_FOLDERS, ["labels"]))


def _texts(listing: Listing, folder: str) -> list[Entry]:
    return [entry for entry in listing.listdir(folder) if entry.path[-4:].lower() == ".txt" and not entry.is_dir]


def _paired(
    listing: Listing, pictures: Sequence[Entry], label_folders: Sequence[str], sure: Sequence[str]
) -> list[Pair]:
    """The first of the folders that has an image's label gives it. Outside the `sure` ones, it must look like one."""
    found: dict[Entry, Entry] = {}
    used: set[Entry] = set()
    by_name: dict[Callable[[str], str], dict[str, list[Entry]]] = {}
    for folder in label_folders:
        files = _texts(listing, folder)
        # "a.jpg.txt" is the label of "a.jpg", unless there is an "a.jpg.jpg".
        for spell in (paths.stem, str):
            if len(found) == len(pictures) or not (files := [file for file in files if file not in used]):
                break
            if spell not in by_name:
                by_name[spell] = {}
                for picture in pictures:
                    by_name[spell].setdefault(pairing.folded(spell(picture.name)), []).append(picture)
            keys = dict.fromkeys(map(stem_key, files))
            bare = [picture for key in keys for picture in by_name[spell].get(key, ()) if picture not in found]
            places = pairing.match([spell(picture.name) for picture in bare], [paths.stem(file.name) for file in files])
            for picture, place in zip(bare, places, strict=True):
                if place is not None and (folder in sure or has_lines(listing, files[place])):
                    found[picture] = files[place]
                    used.add(files[place])
    return [(picture, found.get(picture)) for picture in pictures]


def _further_labels(listing: Listing, image_folders: Iterable[str]) -> list[Entry]:
    """The text files under the label folders of these folders and of those above, and in others named as such."""
    tops: dict[str, None] = {}
    for folder in image_folders:
        tops.update(dict.fromkeys([folder, *image_files.mirrors(listing, folder, IMAGE_FOLDERS, LABEL_FOLDERS)]))
        if folder != listing.root:
            tops.update(dict.fromkeys(listing.subfolders_named(paths.parent(folder), LABEL_FOLDERS)))
        while paths.is_inside(folder := paths.parent(folder), listing.root) and folder != listing.root:
            tops.update(dict.fromkeys(_mirrors(listing, folder)))
    return list({file: None for top in tops for file in listing.walk(top) if file.path[-4:].lower() == ".txt"})


def _orphans(listing: Listing, files: Sequence[Entry]) -> list[Entry]:
    """Those of the text `files` that may be labels, and have no image in the usual place."""
    orphans = []
    for folder, group in by_folder(files).items():
        usual = [folder, *image_files.mirrors(listing, folder, ["labels"], IMAGE_FOLDERS)]
        stems = [image_files.stems_in(listing, place) for place in usual]
        lone = [file for file in group if not any(stem_key(file) in present for present in stems)]
        filled = [file for file in lone if file.size >= _SHORTEST_LINE]
        if not filled or any(has_lines(listing, file) for file in spread(filled, _SNIFFED_A_FOLDER)):
            orphans += lone
    return orphans
