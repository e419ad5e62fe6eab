"""Finds the images of a YOLO dataset's split, with a file that describes the dataset or without one."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import (
    image_files,
    named_images,
    pairing,
    signatures,
    split_lists,
    split_names,
    splits,
    text,
)
from jaxinput.sources.discovery.listing import OTHER_SPLIT, Listing, PathLike, spread
from jaxinput.sources.formats.yolo import descriptions, labels
from jaxinput.sources.formats.yolo.descriptions import Description
from jaxinput.sources.formats.yolo.labels import Pair
from jaxinput.sources.storage import Entry

#: Where Ultralytics writes a model's output.
_RUNS = re.compile("(^|/)runs/(detect|segment|pose|obb)/")


class Layout(NamedTuple):
    root: str
    pairs: list[Pair]
    description: Description | None


def is_present(listing: Listing) -> bool:
    if descriptions.nearest(listing, 1):
        return True
    texts = [file for file in listing.with_suffix(".txt") if not _is_prediction(listing, file)]
    if labels.folders(listing, texts, only_first=True):
        return True
    named = _named_list(listing)
    lines = spread(text.lines(listing.peek_text(named.path)), 32) if named else []
    folders = [listing.root, paths.parent(listing.root)]
    with contextlib.suppress(DataError):
        pictures = [file for line in lines if (file := pairing.find_by_end(listing, folders, line))]
        return any(label for _, label in labels.from_images(listing, pictures))
    return False


def _is_prediction(listing: Listing, file: Entry) -> bool:
    return "/runs/" in file.path and bool(_RUNS.search(listing.relative(file.path)))


def find(listing: Listing, split: str | None, images: PathLike | None) -> Layout:
    description = descriptions.find(listing)
    is_yaml = description is not None and not description.is_darknet
    root = paths.parent(description.path) if description and is_yaml else listing.root
    if named := _named_list(listing):
        splits.select(listing, {paths.stem(named.name): []}, split)
        pairs = labels.from_images(listing, _listed_images(listing, named, [paths.parent(root)]))
    elif description and is_yaml and description.parts and images is None and split != splits.ALL:
        pairs = _declared(listing, description, description.parts, split)
    else:
        texts = listing.nearby_and_below(".txt") if listing.folder else listing.walk(root, depth=4)
        folders = labels.folders(listing, [file for file in texts if paths.suffix(file.path) == ".txt"])
        parts = splits.by_folders(listing, folders, root)
        lists = _darknet_lists(listing, description) if description and not is_yaml and images is None else {}
        if description and lists and split != splits.ALL and (split not in parts or split in lists):
            pairs = _declared(listing, description, lists, split)
            pairs.sort(key=lambda pair: (paths.parent(pair[0].path).split("/"), pair[0].path))
        elif split == splits.ALL and folders and (lists or (description and description.parts)):
            listing.describe(path for path in lists.values())
            pairs = labels.from_labels(listing, folders, images)
        else:
            pairs = _undeclared(listing, parts, split, images) if folders else []
    if not any(label for _, label in pairs):
        example = f", such as {pairs[0][0].path}," if pairs else ""
        raise DataError(
            f"No image{example} has a YOLO label file: a .txt of the same name, beside it or in a 'labels' folder "
            "beside 'images'. For the images alone, open their folder with format='folder'.",
            listing.name,
        )
    return Layout(root, pairs, description or _description_above(listing, root, named is not None))


def _named_list(listing: Listing) -> Entry | None:
    """The list of images that the user named, if that is what was named."""
    file = listing.entries[0]
    is_text = len(listing.entries) == 1 and not file.is_dir and paths.suffix(file.path) == ".txt"
    return file if is_text and signatures.IMAGE_NAME.search(text.decode(listing.head(file))) else None


def _description_above(listing: Listing, root: str, is_list: bool) -> Description | None:
    """Where one split's folder or list was named, the class names are further up."""
    if not is_list and not any(split_names.is_split(name) or name.lower() == "labels" for name in root.split("/")[-2:]):
        return None
    for folder in [root] * is_list + [paths.parent(root), paths.parent(paths.parent(root))]:
        if found := descriptions.among(listing, listing.listdir(folder)):
            try:
                return descriptions.read(listing, found[0])
            except DataError as error:  # It is not what the user named.
                listing.note("class_list_missing", f"The description further up is not used. {error}")
                return None
    return None


def _undeclared(
    listing: Listing, parts: dict[str, list[str]], split: str | None, images: PathLike | None
) -> list[Pair]:
    """Splits are folders, or else lists that lie with the data."""
    every: list[Pair] = []

    def pairs_in(folders: Sequence[str]) -> list[Pair]:
        every.extend(labels.from_labels(listing, folders, images))
        return every

    pairs = split_lists.in_split(listing, parts, split, pairs_in, lambda pair: pair[0].path)
    for folder in [folder for folders in parts.values() for folder in folders if folder in listing.reasons]:
        listing.set_aside(
            image_files.mirrors(listing, folder, image_files.LABEL_FOLDERS, image_files.IMAGE_FOLDERS), OTHER_SPLIT
        )
    for picture, label in every if len(pairs) < len(every) else ():
        if label and picture.path in listing.reasons:
            listing.set_aside([label.path], listing.reasons[picture.path])
    return pairs


def _darknet_lists(listing: Listing, description: Description) -> dict[str, str]:
    """The lists that obj.data names and that exist, and any other lists of splits beside those."""
    lists = {}
    for name, path in description.parts.items():
        if file := pairing.find_by_end(listing, description.bases, path):
            lists[name] = file.path
        else:
            where = listing.relative(description.path)
            listing.note("split_list_missing", f"{where} names {path!r} as the split {name!r}, which is not there.")
    for folder in dict.fromkeys(map(paths.parent, list(lists.values()))):
        for name, file in split_lists.lists_in(listing.listdir(folder)).items():
            if file.path not in lists.values() and signatures.IMAGE_NAME.search(text.decode(listing.head(file))):
                lists[name if name not in lists else file.name] = file.path
    return lists


def _declared(listing: Listing, description: Description, parts: dict[str, Any], split: str | None) -> list[Pair]:
    chosen = splits.select(listing, dict.fromkeys(parts, ()), split, description.path)
    _check_shortened(listing, description, parts, chosen)
    pairs = labels.from_images(listing, _declared_images(listing, description, parts[chosen], is_chosen=True))
    # The other splits matter only where their files would otherwise be reported as left over.
    for name, part in (
        parts.items() if listing.folder or any(paths.suffix(str(part)) for part in parts.values()) else ()
    ):
        with contextlib.suppress(DataError), listing.aside(split_names.mentioned(name)):
            others = (
                labels.from_images(listing, _declared_images(listing, description, part, is_chosen=False))
                if name != chosen
                else []
            )
            listing.set_aside((file.path for pair in others for file in pair if file), OTHER_SPLIT)
    return pairs


def _check_shortened(listing: Listing, description: Description, parts: dict[str, Any], chosen: str) -> None:
    """A path from another machine is cut to the end that exists. That must not make it another path's twin."""
    found: dict[Entry, list[tuple[int, bool, list[str], str, str]]] = {}
    for split, part in parts.items():
        for name in part if isinstance(part, list) else [part]:
            with contextlib.suppress(DataError):
                if isinstance(name, str) and (entry := pairing.find_by_end(listing, description.bases, name)):
                    dropped = _dropped(name, entry.path)
                    claim = len(dropped), split_names.mentioned(split) != "train", dropped, split
                    found.setdefault(entry, []).append((*claim, name))
    for entry, claims in found.items():
        (*_, best, owner, spelling), place = min(claims), listing.relative(entry.path)
        for *_, dropped, split, name in claims:
            if split != chosen or not dropped:
                continue
            if dropped != best:
                raise DataError(
                    f"The split's path {name!r} is not there. Its end {place!r} is, but as {spelling!r} of {owner!r}. "
                    "Restore the data, or correct the path.",
                    description.path,
                )
            spoken = split_names.in_path(f"{place}/.")
            if owner == chosen and spoken and not split_names.overlap(split_names.mentioned(chosen), spoken):
                listing.note(
                    "two_readings",
                    f"The path {name!r} of {chosen!r} is not there, so {place!r} is read. If that is right, write it "
                    f"in {listing.relative(description.path)}.",
                )


def _dropped(name: str, path: str) -> list[str]:
    """The folders at the start of a declared `name` that the `path` which was found for it lacks."""
    ours, theirs = pairing.folded(pairing.portable(name)).split("/"), pairing.folded(path).split("/")
    ours = [part for part in ours if part not in ("", ".", "..")]
    while ours and theirs and ours[-1] == theirs.pop():
        ours.pop()
    return ours


def _declared_images(listing: Listing, description: Description, part: Any, *, is_chosen: bool) -> list[Entry]:
    """The images of a split, which is a folder, an image, a text file that lists images, or a list of those."""
    pictures = []
    for name in part if isinstance(part, list) else [part]:
        if not isinstance(name, str):
            raise DataError("A split must be a path or a list of paths.", description.path)
        entry = pairing.find_by_end(listing, description.bases, name)
        if entry is None:
            places = " or ".join(description.bases)
            raise DataError(
                f"The split's path {name!r} is not in {places}. Correct it in the YAML file.", description.path
            )
        if is_chosen and not description.is_darknet and len(description.bases) > 1:
            _note_two_readings(listing, description, name, entry)
        if entry.is_dir:
            pictures += image_files.images(listing, listing.walk(entry.path))
        elif image_files.images(listing, [entry]):
            pictures.append(entry)
        else:
            pictures += _listed_images(listing, entry, description.bases)
    return pictures


def _note_two_readings(listing: Listing, description: Description, name: str, entry: Entry) -> None:
    other = listing.find(paths.join(description.bases[1], pairing.portable(name)))
    if other and other != entry and other[1:] != entry[1:]:
        listing.note(
            "two_readings",
            f"{name!r} is read from {listing.relative(entry.path)}, as path: says, though there is also "
            f"{listing.relative(other.path)}. To read that, remove path: from {listing.relative(description.path)}.",
        )


def _listed_images(listing: Listing, file: Entry, bases: list[str]) -> list[Entry]:
    """The images that a list names. Each folder in it is looked for once, and listed once."""
    lines = [pairing.portable(line.strip("\"'")) for line in text.lines(listing.read_text(file.path))]
    if not lines:
        raise DataError("This list of images is empty.", file.path)
    folders = list(dict.fromkeys([paths.parent(file.path), *bases]))
    groups: dict[str, list[str]] = {}
    for line in lines:
        groups.setdefault(line.rpartition("/")[0], []).append(line)
    places = {}
    for folder, group in groups.items():
        found = (pairing.find_by_end(listing, folders, line) for line in spread(group, 4))
        places[folder] = next((paths.parent(entry.path) for entry in found if entry), paths.join(folders[0], folder))
    wanted = [f"{places[line.rpartition('/')[0]]}/{paths.basename(line)}" for line in lines]
    pictures = pairing.listed(listing, wanted)
    tops = [listing.root] if listing.folder else [paths.common_folder(wanted), folders[0]]
    for top in dict.fromkeys(tops):
        if None in pictures and (paths.is_inside(top, listing.root) or top in listing.listed):
            named_images.complete(listing, pictures, lines, top, wanted)
    return [entry or pairing.missing(path) for entry, path in zip(pictures, wanted, strict=True)]
