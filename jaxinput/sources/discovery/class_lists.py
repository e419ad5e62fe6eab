"""Where a dataset's list of classes comes from: a file beside it, the training split, or its folders."""

import contextlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import classes, label_map, pairing, splits, text
from jaxinput.sources.discovery.classes import CategoryId, ClassMap
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, some
from jaxinput.sources.storage import Entry

_NAME = re.compile(
    r"(\w*class(es|_?names|_list)|labels|.+\.labels|label_?(map|list|names))\.txt|.+\.(names|labels|pbtxt)", re.I
)
_COPY = re.compile(r"\.(bak|old|orig)$| ?(\([0-9]+\)|(- )?copy)(?=\.)", re.I)
_MAX_BYTES = 16 << 20


def nearby(listing: Listing, folders: Iterable[str], preferred: Sequence[str] = ()) -> Iterator[Entry]:
    """The files in `folders` that are named as class lists are, and then those in the training split's folders.

    With `preferred`, only files of those names, in that order.
    """
    folders = list(dict.fromkeys(folders))
    training = (splits.counterparts(listing, folder).get("train") for folder in folders)
    for group in (folders, filter(None, training)):
        for folder in group:
            found = [entry for entry in listing.listdir(folder) if _is_named_as_one(entry)]
            yield from (entry for name in preferred for entry in found if entry.name.lower() == name)
            yield from () if preferred else found


def unclaimed(listing: Listing) -> list[str]:
    """The paths of the files that are named as class lists or their copies are, and that no reader has taken."""
    files = listing.with_suffix(".txt", ".names", ".labels", ".pbtxt", ".bak", ".old", ".orig", depth=ANY_DEPTH)
    return [
        file.path
        for file in files
        if file.path not in listing.claimed and file.size <= _MAX_BYTES and _NAME.fullmatch(_COPY.sub("", file.name))
        if paths.suffix(file.path) != ".pbtxt" or label_map.is_one(text.decode(listing.head(file)))
    ]


def by_line(content: str) -> dict[CategoryId, str]:
    """Each name under the number of its line, from 0. Blank lines count, and there are no comments."""
    lines = content.replace("\x1a", "").splitlines()
    return {number: name for number, line in enumerate(lines) if (name := line.strip())}


def by_name(content: str, path: str, used: Collection[str] = ()) -> dict[int, str]:
    """The ids from 1 that a list or a label map gives to names. Placeholders that are not `used` get none."""
    if label_map.is_one(content):
        return {key: name for key, name in label_map.parse(content, path).names.items() if key > 0}
    # CVAT writes "name:colour::", and labelme starts with "__ignore__" and "_background_".
    lines = [re.sub(r":[\d,]*:.*:.*", "", line) for line in text.lines(content)]
    names = (line for line in lines if line in used or line.strip("_") not in ("background", "ignore"))
    return dict(enumerate(dict.fromkeys(names), 1))


def compare(listing: Listing, folders: Iterable[str], names: Mapping[int, str], advice: str) -> None:
    """Claims the other class lists in `folders` that agree with `names`, and warns of those that do not."""
    ours = {name: key for key, name in names.items()}
    for folder in dict.fromkeys(folders):
        for entry in listing.listdir(folder):
            if not _is_named_as_one(entry) or entry.path in listing.claimed:
                continue
            try:
                theirs = by_name(listing.peek_text(entry.path, _MAX_BYTES), entry.path, ours)
            except DataError:
                continue
            shift = min(names, default=1) < 1
            shared = [(name, key - shift) for key, name in theirs.items() if name in ours]
            if different := [(name, key) for name, key in shared if key != ours[name]]:
                name, key = different[0]
                listing.note(
                    "class_lists_differ",
                    f"The class {name!r} has the id {ours[name]}, but {listing.relative(entry.path)} would give it "
                    f"{key}. {advice.format(path=entry.path)}",
                )
            if shared:
                listing.describe([entry.path])


@contextlib.contextmanager
def comparing(listing: Listing, path: str) -> Iterator[None]:
    """For reading the classes of another split's file, whose faults do not keep this split from opening."""
    listing.watch(path)
    try:
        yield
    except DataError as error:
        listing.note("splits_disagree", f"The class ids cannot be compared with another split's. {error}")


def follow_training(listing: Listing, own: ClassMap, training: ClassMap, where: str) -> ClassMap:
    """Makes a split's classes agree with those of the training split, which are declared in `where`, or warns."""
    aligned, where = classes.aligned(own, training), listing.relative(where)
    moved = [own.names[number] for key, number in own.pipeline_ids.items() if aligned.pipeline_ids[key] != number]
    if moved:
        listing.note(
            "classes_follow_training",
            f"Classes have other ids here than in {where}, and are given those ({some(moved)}); "
            "`source.category_ids` maps them back. Pass class_names= to choose the ids yourself.",
        )
    own = aligned
    clashes = [
        key for key, name in own.names.items() if pairing.folded(training.names.get(key, name)) != pairing.folded(name)
    ]
    if clashes:
        listing.note(
            "splits_disagree",
            f"The splits disagree on class ids: {clashes[0]} is {own.names[clashes[0]]!r} here, and "
            f"{training.names[clashes[0]]!r} in {where}. Pass the same class_names= for every split.",
        )
    return own


def of_folders(
    listing: Listing, own: Collection[str], others: Mapping[str, Collection[str]], *, training_first: bool
) -> dict[CategoryId, str]:
    """The classes of a split whose folders are `own`, in order, so that it agrees with the `others`.

    Each class is listed under this split's spelling of its folder. With `training_first` the classes that the
    training split lacks come last, and otherwise all are sorted together.
    """
    spelling = {pairing.folded(name): name for name in own}
    related = {
        split: names for split, names in others.items() if not spelling.keys().isdisjoint(map(pairing.folded, names))
    }
    if not training_first:
        related = dict(others)
    elif others.get("train") and "train" not in related:
        listing.note(
            "splits_disagree",
            "This split has no class in common with the training split, so the same labels mean other classes. "
            "Pass class_names= to give both one list.",
        )
    first = set(related.get("train", ())) if training_first else set()
    known = {pairing.folded(name) for name in first}
    later = {name for names in (own, *related.values()) for name in names if pairing.folded(name) not in known}
    listed = [*ordered(first), *ordered(later)]
    missing = {pairing.folded(name): name for name in own if name not in first and name not in later}
    declared: dict[CategoryId, str] = {
        name if name in own else missing.pop(pairing.folded(name), name): name for name in listed
    }
    return declared | {name: name for name in own if name not in declared}


def ordered(names: Collection[str]) -> list[str]:
    """Sorted as text, or as numbers if all are numbers."""
    return sorted(sorted(names), key=int if all(name.isdecimal() and len(name) < 100 for name in names) else str)


def note_alike(listing: Listing, names: Iterable[str]) -> None:
    """Warns of classes that are probably one, typed in two ways. Single letters differ by their case."""
    first: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().strip(". \0")
        if len(key) > 2 and first.setdefault(key, name) != name:
            advice = "If they are one, correct the labels or merge them with source.map_classes."
            return listing.note("alike_classes", f"{first[key]!r} and {name!r} are read as two classes. {advice}")


def _is_named_as_one(entry: Entry) -> bool:
    return entry.size <= _MAX_BYTES and not entry.is_dir and _NAME.fullmatch(entry.name) is not None
