"""The one rule for files whose class is their folder, be they images or sounds."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jaxinput.sources import paths
from jaxinput.sources.discovery import class_lists, image_files, split_names, splits
from jaxinput.sources.discovery.classes import CategoryId
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, some
from jaxinput.sources.storage import Entry

#: Picks the dataset's own kind of files, such as the images, out of some entries.
Members = Callable[[Sequence[Entry]], list[Entry]]


class Found(NamedTuple):
    #: The folder whose subfolders are the classes, and the files and the members under it.
    root: str
    files: list[Entry]
    members: list[Entry]
    #: The names of the class folders here, and in each other split.
    own: set[str]
    others: dict[str, set[str]]
    #: The user's split, if no folder was named as it.
    split: str | None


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
        root, split = _chosen_folder(listing, listing.folder, split, members, unwrap)
        files, own = listing.walk(root), class_names(root)
    else:
        root = listing.root
        files = [file for entry in listing.entries for file in (listing.walk(entry.path) if entry.is_dir else [entry])]
        own = {class_of(paths.relative(file.path, root)) for file in members(files)} - {""}
    if not listing.split and split_names.mentioned(paths.basename(root)):
        named = splits.by_folders(listing, [root], root)
        if any(named) and splits.matching(named, split):
            splits.select(listing, named, split)
            split = None
    others = {}
    for name, folder in splits.counterparts(listing, root).items() if own else ():
        # The training split may be large, so a folder of its is looked into only if this split lacks it.
        inside = listing.subfolders(folder)
        others[name] = {key for key, path in inside.items() if key in own or is_class(path)}
    return Found(root, files, members(files), own, others, split)


def in_split(listing: Listing, found: Found) -> list[Entry]:
    """The members, or those that the split's list names."""
    records = [entry.path for entry in found.members]
    places = splits.by_lists(listing, records, found.split, is_chosen=bool(listing.split) and found.split is None)
    if places is None and found.split is not None:
        splits.choose({paths.basename(found.root) if listing.split else "": None}, found.split, listing.name)
    return found.members if places is None else [found.members[place] for place in places]


def declared(listing: Listing, found: Found, *, training_first: bool) -> dict[CategoryId, str]:
    """The list of classes. It also warns where the folders may not be classes at all."""
    inner = {name: frozenset(listing.subfolders(paths.join(found.root, name))) for name in sorted(found.own)}
    if len(inner) > 1 and len(set(inner.values())) == 1 and len(shared := next(iter(inner.values()))) > 1:
        first = paths.join(found.root, next(iter(inner)))
        listing.note(
            "folders_as_classes",
            f"The folders {some(list(inner))} are taken as the classes. Each holds {some(sorted(shared))}; if those "
            f"are the classes, open one of the folders, such as {first}.",
        )
    elif wrappers := [name for name in inner if len(inner) > 1 and inner[name] and _is_no_class_name(name)]:
        listing.note(
            "folders_as_classes",
            f"The folder {wrappers[0]!r} is taken as a class, beside {some(sorted(found.own - set(wrappers)))}. If the "
            f"classes are the folders inside it, open {paths.join(found.root, wrappers[0])}.",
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


def _is_no_class_name(name: str) -> bool:
    return name.lower() in image_files.IMAGE_FOLDERS or split_names.is_split(name)


def _chosen_folder(
    listing: Listing, folder: str, split: str | None, members: Members, unwrap: bool
) -> tuple[str, str | None]:
    """Steps into the split's folder, and through any lone folder that only wraps the rest."""

    def holds_members(path: str) -> bool:
        return bool(members(listing.listdir(path)[:8]) or members(listing.walk(path)))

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
            folder, split = parts[splits.select(listing, parts, split)][0], None
        elif split is not None and split in inside:
            folder, split = inside[split], None
        elif len(inside) == 1 and not members(listing.listdir(folder)):
            ((name, only),) = inside.items()
            is_class = bool(members(listing.listdir(only)))
            has_splits = len(split_names.among(listing.subfolders(only))) > 1
            is_usual = name.lower() in image_files.IMAGE_FOLDERS or name == paths.basename(folder)
            is_wrapper = is_usual or not (is_class or splits.counterparts(listing, folder, 1))
            if not (has_splits or (unwrap and is_wrapper)):
                break
            folder = only
        else:
            break
    return folder, split
