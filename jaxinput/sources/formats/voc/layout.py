"""Finds a VOC dataset's XML files, its splits, and the images."""

from collections.abc import Sequence

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, pairing, signatures, split_lists, split_names, splits, text
from jaxinput.sources.discovery.listing import Listing, PathLike, Reason, by_folder, spread
from jaxinput.sources.storage import Entry

_SNIFFED = 16
_UNLISTED = Reason("unlisted_annotations", "XML files that no split's list names", "List them, or pass split='all'.")
_OTHER_LISTS = Reason("other_lists", "Lists for single classes or other tasks")


def annotation_files(listing: Listing) -> list[Entry]:
    return voc_files(listing, listing.nearby_and_below(".xml"))


def voc_files(listing: Listing, files: Sequence[Entry]) -> list[Entry]:
    """The XML files of those folders that a sample shows to be VOC."""

    def is_voc(group: list[Entry]) -> bool:
        sample = spread([file for file in group if file.size], _SNIFFED)
        return any(signatures.VOC_ROOT.search(text.decode(listing.head(file))) for file in sample)

    folders = by_folder(file for file in files if paths.suffix(file.path) == ".xml")
    return [file for group in folders.values() if is_voc(group) for file in group]


def in_split(listing: Listing, root: str, files: list[Entry], split: str | None) -> list[Entry]:
    """Splits are folders, or else the lists in ImageSets/Main, or else any lists of splits."""
    folders = by_folder(files)
    parts = splits.by_folders(listing, folders, root)
    lists = _image_sets(listing, root, files, split)
    if lists and (len(parts) == 1 or not splits.matching(parts, split)) and split != splits.ALL:
        return _listed(listing, lists, split)
    listing.set_aside((path for part in lists.values() for path, _, _ in part), _OTHER_LISTS)
    if lists and split == splits.ALL:
        return files
    return split_lists.annotation_files(listing, folders, parts, split)


def pictures_of(
    listing: Listing, files: list[Entry], every: list[Entry], images: PathLike | None
) -> tuple[dict[str, str | None], dict[str, Entry]]:
    """The folder of the images for each folder of XML files, and the images that single files have elsewhere."""
    groups, whole = by_folder(files), by_folder(every)
    places = {
        folder: image_files.beside(listing, folder, whole.get(folder, group), images)
        for folder, group in groups.items()
    }
    if not any(places.values()):
        raise image_files.no_images(listing, next(iter(groups)), images)
    lone: list[Entry] = []
    stems: dict[str | None, set[str]] = {}
    for folder, place in places.items():
        own, present = whole.get(folder, groups[folder]), image_files.stems_in(listing, place) if place else set()
        stems.setdefault(place, set()).update(map(image_files.stem_key, own))
        lone += [file for file in own if image_files.stem_key(file) not in present]
    tops = list(filter(None, dict.fromkeys(places.values())))
    spare = {
        picture: None
        for top in (tops if lone else ())
        for picture in image_files.images(listing, listing.walk(top))
        if image_files.stem_key(picture) not in stems.get(paths.parent(picture.path), ())
    }
    pairs = image_files.elsewhere(listing, lone, list(spare))
    if listing.folder:
        listing.cover(tops)
    return places, {file.path: picture for file, picture in pairs}


#: A list, the folder that its lines start from, and the XML files under that.
_List = tuple[str, str, list[Entry]]


def _image_sets(listing: Listing, root: str, files: list[Entry], split: str | None) -> dict[str, list[_List]]:
    tops: dict[str, list[Entry]] = {}
    for folder, group in by_folder(files).items():
        while split is not None or paths.is_inside(paths.parent(folder), root):
            if pairing.find(listing, paths.parent(folder), "ImageSets/Main"):
                tops.setdefault(folder, []).extend(group)
                break
            if folder == root or not paths.is_inside(folder, root):
                break
            folder = paths.parent(folder)
    lists: dict[str, list[_List]] = {}
    for folder, group in tops.items():
        main = pairing.find(listing, paths.parent(folder), "ImageSets/Main")
        texts = [entry for entry in listing.listdir(main.path) if paths.suffix(entry.name) == ".txt"] if main else []
        names = {paths.stem(entry.name): entry.path for entry in texts}
        # The challenge also has a list for each class, such as cat_train.txt. Those count only where no others do.
        own = [name for name in names if "_" not in name or name == split or split_names.is_split(name)]
        others = [name for name in names if name not in own and split_names.mentioned(name)]
        if split is not None and (not own or not splits.matching(own, split)):
            own += splits.matching(others, split) if own else others
        elif not own:
            listing.set_aside((names[name] for name in others), split_lists.NOT_APPLIED)
        elif split in own and not split_names.is_split(split):
            own += [name for name in others if split_names.rest(name) == split_names.rest(split)]
        for name in own:
            lists.setdefault(name, []).append((names[name], folder, group))
        listing.set_aside([paths.parent(main.path)] if main else [], _OTHER_LISTS)
    return lists


def _listed(listing: Listing, lists: dict[str, list[_List]], split: str | None) -> list[Entry]:
    def members(path: str, folder: str, files: list[Entry]) -> list[Entry]:
        known = [paths.stem(paths.relative(file.path, folder)) for file in files]
        names = split_lists.names_in(listing.peek_text(path), known) or text.lines(listing.peek_text(path))
        return [
            files[place] if place is not None else Entry(paths.join(folder, f"{name}.xml"), 0, "", False)
            for name, place in zip(names, pairing.match(names, known), strict=True)
        ]

    parts = {name: [file for each in part for file in members(*each)] for name, part in lists.items()}
    chosen = splits.select(listing, {name: [file.path for file in files] for name, files in parts.items()}, split)
    if not parts[chosen]:
        raise DataError("The split's list in ImageSets/Main is empty.", lists[chosen][0][0])
    for path, _, files in lists[chosen]:
        listing.read_text(path)
        listing.set_aside((file.path for file in files), _UNLISTED)
    return parts[chosen]
