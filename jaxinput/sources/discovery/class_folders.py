"""The one rule for files whose class is their folder, be they images or sounds."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from jaxinput.sources import paths
from jaxinput.sources.discovery import class_lists, image_files, split_lists, split_names, splits
from jaxinput.sources.discovery.classes import CategoryId
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, some, spread
from jaxinput.sources.storage import Entry

#: Picks the dataset's own kind of files, such as the images, out of some entries.
Members = Callable[[Sequence[Entry]], list[Entry]]

#: Names that start with one of `_STORES`, or that number one of `_UNITS`, are not those of classes.
_STORES = {"image", "images", "img", "imgs", "jpg", "jpeg", "jpegimages", "png", "data", "photos", "pictures", "frames"}
_UNITS = {
    *("part", "batch", "shard", "chunk", "fold", "subset", "set", "volume", "vol", "folder", "images"),
    *("patient", "study", "case", "scene", "seq", "sequence", "video", "clip", "session"),
}
_OWN_LABELS = (*image_files.LABEL_FOLDERS, "gt", "masks")


class Found(NamedTuple):
    #: The folder whose subfolders are the classes, and the files and the members under it.
    root: str
    files: list[Entry]
    members: list[Entry]
    #: The names of the class folders here, and in each other split.
    own: set[str]
    others: dict[str, set[str]]
    #: The user's split, and the part of the dataset that was chosen for it among its folders, if any was.
    split: str | None
    folder: str | None


def find(
    listing: Listing, split: str | None, members: Members, kindred: Collection[str], *, unwrap: bool = True
) -> Found:
    """The split's files. With `unwrap`, a lone folder that only wraps the classes is not itself a class.

    A folder with other files alone is no class, unless they have one of the `kindred` suffixes. An empty one is.
    """

    def is_class(folder: str) -> bool:
        files = listing.listdir(folder)
        if members(files[:8]):
            return True
        files = listing.walk(folder)
        return not files or bool(members(files)) or any(paths.suffix(file.path) in kindred for file in files)

    def class_names(folder: str) -> set[str]:
        return {name for name, path in listing.subfolders(folder).items() if is_class(path)}

    if listing.folder:
        root, part = _chosen_folder(listing, listing.folder, split, members, unwrap)
        files, own = listing.walk(root), class_names(root)
    else:
        root, part = listing.root, None
        files = [file for entry in listing.entries for file in (listing.walk(entry.path) if entry.is_dir else [entry])]
        own = {class_of(paths.relative(file.path, root)) for file in members(files)} - {""}
    if part is None and split_names.mentioned(paths.basename(root)):
        named = splits.by_folders(listing, [root], root)
        if any(named) and splits.matching(named, split):
            part = splits.select(listing, named, split)
    others = {}
    for name, folder in splits.counterparts(listing, root).items() if own else ():
        # The training split may be large, so a folder of its is looked into only if this split lacks it.
        inside = listing.subfolders(folder)
        others[name] = {key for key, path in inside.items() if key in own or is_class(path)}
    return Found(root, files, members(files), own, others, split, part)


def in_split(listing: Listing, found: Found) -> list[Entry]:
    """The members that belong to the split: all, those in its folder inside each class, or those in its list."""
    members, part = found.members, found.folder
    if part is None and (parts := _splits_inside(listing, found)) and found.split != splits.ALL:
        part = splits.select(listing, parts, found.split)
        folders = tuple(f"{folder}/" for folder in parts[part])
        members = [entry for entry in members if entry.path.startswith(folders)]
    elif part is None and parts:
        return members
    places = split_lists.apply(listing, [entry.path for entry in members], found.split, part)
    if places is None and part is None and found.split is not None:
        splits.select(listing, {paths.basename(found.root) if listing.split else "": []}, found.split)
    return members if places is None else [members[place] for place in places]


def declared(listing: Listing, found: Found, *, training_first: bool) -> dict[CategoryId, str]:
    """The list of classes. It also warns where the folders may not be classes."""
    if not listing.format_given and (doubt := _other_classes(listing, found)):
        listing.note(
            "folders_as_classes",
            f"Folders are taken as the classes: {some(sorted(found.own))}. {doubt} If this is right, naming the "
            "format, as in format='folder', silences this.",
        )
    own, others = found.own, found.others
    split = split_names.in_path(f"{found.root}/.") or split_names.mentioned(paths.basename(found.root))
    if not training_first:
        own = {class_of(paths.relative(entry.path, found.root)) for entry in found.members} - {""}
    elif split.startswith("train"):
        others = {}
    return class_lists.of_folders(listing, own, others, training_first=training_first)


def class_of(name: str) -> str:
    """The class of a file, from its path inside the root; "" for none."""
    return name.partition("/")[0] if "/" in name else ""


def are_no_classes(listing: Listing, found: Found) -> bool:
    """Whether the folders only store the files: by their names, or as numbered units with labels of their own."""
    # "images_cat" and "images_dog" are classes, unless they hold folders alone.
    wraps = len(found.own) == 1 or not any(
        paths.relative(entry.path, found.root).count("/") == 1 for entry in spread(found.members, 256)
    )
    if found.own and all(_is_for_storage(name, by_first_word=wraps) for name in found.own):
        return True
    return len({split_names.rest(name) for name in found.own}) == 1 < len(found.own) and all(
        listing.subfolders_named(paths.join(found.root, name), _OWN_LABELS) for name in found.own
    )


def _is_for_storage(name: str, *, by_first_word: bool) -> bool:
    """Like "jpg", "img_align", "HAM10000_images_part_1", "val_256" and "patient00001"."""
    words = split_names.words(name)
    if any(word in _UNITS and (after.isdigit() or len(after) == 1) for word, after in pairwise(words)):
        return True
    if len(words) == 2 and split_names.is_split(name):
        return True
    return not _STORES.isdisjoint(words[:1]) and (by_first_word or len(split_names.rest(name)) == 1)


def _other_classes(listing: Listing, found: Found) -> str:
    """Why the folders may not be the classes, and what to do then; "" if nothing speaks against them."""
    folders = {paths.parent(paths.relative(entry.path, found.root)) for entry in spread(found.members, 20_000)}
    inner: dict[str, set[str]] = {name: set() for name in sorted(found.own)}
    for name, _, rest in (folder.partition("/") for folder in folders):
        inner.get(name, set()).add(rest.partition("/")[0])
    first, below = next(iter(inner.items()), ("", set()))
    if len(inner) > 1 and len(below - {""}) > 1 and all(each == below for each in inner.values()):
        if _splits_inside(listing, found):
            return ""
        place = paths.join(found.root, first)
        return f"Each holds {some(sorted(below - {''}))}; if those are the classes, open one folder, such as {place}."
    for name, below in inner.items() if len(inner) > 1 else ():
        if any(below) and (name.lower() in image_files.IMAGE_FOLDERS or split_names.is_split(name)):
            return f"If the classes are the folders inside {name!r}, open {paths.join(found.root, name)}."
    if len(inner) > 1 and all(
        len(name) == 1 and name.isalpha() and re.fullmatch(rf"{name}[-_ a-zA-Z]{{2,}}", each)
        for name, below in inner.items()
        for each in below
    ):
        return "If they only sort the classes by their first letters, move the folders inside them up a level."
    if are_no_classes(listing, found) or _divide_by_name(found):
        return "If they only store the files, give the labels yourself through jaxinput.as_source."
    if _is_taxonomy(inner):
        kinds = some([f"{name}/{each}" for name, below in inner.items() for each in sorted(below)])
        return f"If they only group the classes, which are {kinds}, move the folders inside them up a level."
    return ""


def _divide_by_name(found: Found) -> bool:
    """Whether a file's number or hash tells its folder, as in "01000/01234.png" and "3f/3f9a.jpg"."""
    if len(found.own) < 2 or not all(re.fullmatch("[0-9a-f]{2,16}", name) for name in found.own):
        return False
    names = [paths.relative(entry.path, found.root) for entry in spread(found.members, 1024)]
    pairs = [(class_of(name), paths.stem(paths.basename(name))) for name in names if class_of(name)]
    if all(re.fullmatch(f"{folder}[0-9a-f]+", stem) for folder, stem in pairs):
        # Not "bee/bee1.jpg", nor the banknotes "50/501.jpg" and "100/1001.jpg".
        return bool(pairs) and len(set(map(len, found.own))) == 1 and not "".join(found.own).isalpha()
    if not all(re.fullmatch("[0-9]{1,18}", name) for name in (*found.own, *(stem for _, stem in pairs))):
        return False
    step = min(after - before for before, after in pairwise(sorted(map(int, found.own))))
    return step > 1 and all(0 <= int(stem) - int(folder) <= step for folder, stem in pairs)


def _is_taxonomy(inner: Mapping[str, set[str]]) -> bool:
    """Whether each folder holds only further folders, with names of their own that could be those of classes."""
    names = [name for below in inner.values() for name in below]
    if not len(set(names)) == len(names) > sum(map(bool, inner.values())) > 1 or "" in names:
        return False
    return all(map(str.isdecimal, names)) or not any(
        re.search(r"\d", name) or split_names.is_split(name) or _is_for_storage(name, by_first_word=False)
        for name in names
    )


def _splits_inside(listing: Listing, found: Found) -> dict[str, list[str]]:
    """The folders of each split, where every class is divided, as "cat/train" and "cat/test" do it."""
    parts: dict[str, list[str]] = {}
    for name in sorted(found.own):
        inside = listing.subfolders(paths.join(found.root, name))
        if not (own := list(filter(split_names.is_split, inside))):
            return {}
        for each in own:
            parts.setdefault(split_names.mentioned(each), []).append(inside[each])
    return parts if len(parts) > 1 else {}


def _wraps_splits(listing: Listing, folder: str) -> bool:
    for _ in range(ANY_DEPTH):
        if len(inside := listing.subfolders(folder)) != 1:
            break
        (folder,) = inside.values()
    return len(split_names.among(inside)) > 1


def _chosen_folder(
    listing: Listing, folder: str, split: str | None, members: Members, unwrap: bool
) -> tuple[str, str | None]:
    """Steps into the split's folder, and through any lone folder that only wraps the rest. Also gives its name."""

    def holds_members(path: str) -> bool:
        return bool(members(listing.listdir(path)[:8]) or members(listing.walk(path)))

    part = None
    for _ in range(ANY_DEPTH):
        everything = listing.subfolders(folder)
        inside = {name: path for name, path in everything.items() if holds_members(path) or not listing.listdir(path)}
        parts = {name: [everything[name]] for name in split_names.among(everything)}
        if len(inside) == 1 and not parts and (split or not unwrap):  # A lone "nsynth-test".
            parts = {name: [path] for name, path in inside.items() if split_names.ends_in_split(name)}
        is_asked = split is not None and bool(splits.matching(parts, split))
        if len(parts) > 1 or (parts and parts.keys() >= inside.keys()) or (is_asked and not listing.split):
            if listing.split and len(parts) == 1:  # "train/train" only wraps.
                folder = next(iter(parts.values()))[0]
                continue
            part = split_lists.choose_folder(listing, parts, split)
            folder, split = parts[part][0], None
        elif split is not None and split in inside:
            folder, part, split = inside[split], split, None
        elif len(inside) == 1 and not members(listing.listdir(folder)):
            ((name, only),) = inside.items()
            is_class = bool(members(listing.listdir(only)))
            has_splits = _wraps_splits(listing, only)
            is_usual = name.lower() in image_files.IMAGE_FOLDERS or name == paths.basename(folder)
            is_wrapper = is_usual or not (is_class or splits.counterparts(listing, folder, 1))
            if not (has_splits or (unwrap and is_wrapper)):
                break
            folder = only
        else:
            break
    return folder, part
