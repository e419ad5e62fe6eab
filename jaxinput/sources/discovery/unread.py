"""Labels beside images, sounds or videos, in a form that is not read. They keep folders from passing as classes."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import class_folders, image_files, image_tables, signatures, split_names, splits, text
from jaxinput.sources.discovery.listing import ANY_DEPTH, OTHER_SPLIT, Listing, Reason, by_folder, spread
from jaxinput.sources.storage import Entry

_PICTURE_FOLDERS = {*image_files.IMAGE_FOLDERS, "leftimg8bit"}
#: Files that hold arrays or tables, and are not looked into.
_OPAQUE = (".mat", ".npy", ".npz", ".pkl", ".pickle", ".xlsx", ".xls", ".ods", ".arff", ".feather", ".sqlite")
_TELLING_NAME = re.compile(r"label|anno|ground.?truth|(?<![a-z])(gt|targets?|solution|b?box(es)?)(?![a-z])", re.I)
#: What editors and viewers keep beside a photograph.
_SIDECARS = (".xmp", ".aae", ".pp3", ".thm", ".dop", ".tfw", ".jgw", ".pgw")
_AGREEING = Reason("agreeing_tables", "Tables that agree with the class folders")
_POSSIBLE_LABELS = Reason("unread_annotations", "Files that may hold labels", signatures.OWN_LABELS)
_POSSIBLE_SPLITS = Reason("unapplied_lists", "Files that may define splits", splits.WRITE_LISTS)
_NUMBERS = re.compile(r"\s*+[-\d][-\d\s.,;e]*+")
_SAMPLED_FILES = 32
# Fewer files than one for this many images are strays.
_IMAGES_A_FILE = 10


@dataclasses.dataclass(frozen=True)
class _Evidence:
    #: Files of one kind. Messages name the first.
    files: Sequence[Entry]
    #: Whether their name or content says that they hold labels, and whether those rule out any class folders.
    is_labels: bool
    is_decisive: bool = False
    advice: str = signatures.OWN_LABELS
    #: Whether `leftovers` has more to say of them.
    is_known: bool = False


def check(listing: Listing, found: class_folders.Found, format: str) -> None:
    """Raises where the records have labels that their folders cannot be, and reports what else may be labels."""
    if listing.format_given:
        return
    if format == "folder":
        _refuse_masks(listing, found)
    are_no_classes = class_folders.are_no_classes(listing, found)
    evidence = _evidence(listing, found, format, has_classes=len(found.own) > 1 and not are_no_classes)
    for each in sorted(evidence, key=lambda each: (not each.is_decisive, not each.is_labels)):
        name = listing.relative(each.files[0].path)
        if each.is_decisive or are_no_classes or (each.is_labels and len(found.own) == 1):
            instead = "with the folders as the classes" if found.own else "without labels"
            raise DataError(
                f"{name} {'holds' if each.is_labels else 'may hold'} labels that are not read. {each.advice} "
                f"To open this {instead}, pass format={format!r}.",
                listing.name,
            )
        if each.files[0].path in listing.claimed:
            listing.note(_POSSIBLE_LABELS.kind, f"Only the names in {name} are read, and no labels. {each.advice}")
        elif not each.is_known:
            listing.set_aside((file.path for file in each.files), _POSSIBLE_LABELS._replace(advice=each.advice))


def _evidence(listing: Listing, found: class_folders.Found, format: str, *, has_classes: bool) -> Iterator[_Evidence]:
    """The files beside the records that may hold labels. Of those that there are many of, a sample is looked into."""
    files = list(_candidates(listing, found))
    if not files:
        return
    names = image_tables.Names(found.root, found.members)
    own = [file for file in files if image_files.stem_key(file) in names]
    if len(own) * _IMAGES_A_FILE >= len(found.members):
        groups = list(by_folder(own).values())
        for group in groups if len(groups) <= 4 else [own]:
            yield from _of_single_records(listing, group, names)

    def is_telling(file: Entry) -> bool:
        return _TELLING_NAME.search("/".join(listing.relative(file.path).split("/")[-2:])) is not None

    @functools.cache
    def everywhere() -> image_tables.Names:
        return image_tables.Names(listing.root, listing.with_suffix(*image_files.SUFFIXES, depth=ANY_DEPTH))

    others = [file for file in files if image_files.stem_key(file) not in names]
    others.sort(key=lambda file: file.path.count("/"))
    opaque = [file for file in others if paths.suffix(file.path) in _OPAQUE]
    if not listing.split and found.split is None:
        listing.set_aside((file.path for file in opaque if splits.may_define(file.name)), _POSSIBLE_SPLITS)
    if telling := list(filter(is_telling, opaque)):
        yield _Evidence(telling, True)
    if opaque and not has_classes:
        yield _Evidence(opaque, False)
    others = [file for file in others if paths.suffix(file.path) not in _OPAQUE]
    for file in dict.fromkeys([*others[:_SAMPLED_FILES], *spread(others, _SAMPLED_FILES)]):
        signature = signatures.signature_of(listing, file)
        is_format = format == "folder" and bool(signature and signature.is_format and not signature.per_image)
        if is_format and paths.suffix(file.path) in (".xml", ".json"):
            yield _Evidence([file], True, True, signature.reason.advice if signature else "")
        elif table := image_tables.read(listing, file, names, is_labels=is_telling(file) or is_format):
            if found.own and table.repeats_folders(by_name=not has_classes):
                is_plain = not table.has_boxes and (listing.split or len(table.columns) == 1)
                listing.set_aside([file.path] if is_plain else [], _AGREEING)
            elif table.columns:
                is_decisive = table.crosses_folders() if found.own else is_format
                yield _Evidence([file], table.is_labels, is_decisive, _advice(file, table, found.root, format))
        elif listing.split and image_tables.read(listing, file, everywhere(), is_labels=is_telling(file)):
            listing.set_aside([file.path], OTHER_SPLIT)
        elif is_telling(file) and not has_classes and _NUMBERS.fullmatch(text.decode(listing.head(file))):
            yield _Evidence([file], True)


def _candidates(listing: Listing, found: class_folders.Found) -> Iterator[Entry]:
    """The files that are no images, and are not named as another split's or as a model's output."""
    groups = listing.by_suffix(ANY_DEPTH)
    kinds = groups.keys() - image_files.SUFFIXES - signatures.UNREADABLE_IMAGE_SUFFIXES - set(_SIDECARS)
    kinds -= {paths.suffix(entry.path) for entry in spread(found.members, 64)} - {""}
    for folder, files in by_folder(file for suffix in sorted(kinds) for file in groups[suffix]).items():
        is_inside = paths.is_inside(folder, found.root)
        for file in files:
            if not file.size or listing.sniffed.get(file.path) or signatures.is_no_data(file.name):
                continue
            spoken = "" if is_inside or not listing.split else split_names.mentioned(listing.relative(file.path))
            if spoken not in ("", listing.split) and listing.split not in split_names.words(file.name):
                listing.set_aside([file.path], OTHER_SPLIT)
            elif listing.reasons.get(file.path) != OTHER_SPLIT:
                yield file


def _of_single_records(listing: Listing, files: Sequence[Entry], names: image_tables.Names) -> Iterator[_Evidence]:
    """For files that are named as records are. One that only repeats its record's folder is no evidence."""
    for file in spread(files, _SAMPLED_FILES):
        head, signature = text.decode(listing.head(file)), signatures.signature_of(listing, file)
        if any(folder and (f'"{folder}"' in head or f" {folder} " in head) for folder in names.folders(file.name)):
            continue
        if signature and (signature.per_image or signature.is_format):
            yield _Evidence([file], True, signature.is_format, signature.reason.advice, is_known=True)
        else:
            yield _Evidence(files, False, is_known=bool(signatures.reason_for(listing, file).advice))


def _advice(file: Entry, table: image_tables.Table, root: str, format: str) -> str:
    if table.has_boxes:
        return signatures.EXPORT
    if format != "folder" or not table.key or paths.suffix(file.path) != ".csv":
        return signatures.OWN_LABELS
    keys = {"image": table.key, "label": next(iter(table.labels), "COLUMN")}
    return f"For a column as the labels, open that file with format='huggingface', keys={keys}, images={root!r}."


def _refuse_masks(listing: Listing, found: class_folders.Found) -> None:
    for top in (found.root, *(paths.join(found.root, name) for name in sorted(found.own)[:1])):
        inside = listing.subfolders(top)
        pictures = [path for name, path in inside.items() if name.lower() in _PICTURE_FOLDERS]
        masks: Sequence[str] = [path for name, path in inside.items() if signatures.is_for_masks(name)]
        if pictures and (masks := [folder for folder in masks if image_files.images(listing, listing.walk(folder))]):
            alone = pictures[0] if top == found.root else f"{found.root}/*/{paths.basename(pictures[0])}"
            raise DataError(
                f"{listing.relative(masks[0])} looks like label maps for {listing.relative(pictures[0])}, but they do "
                "not have the images' names, or look like photographs. With one map for each image, named like it, "
                f"pass format='label_maps'. For the images alone, open {alone}; for all files as images, pass "
                "format='folder'.",
                listing.name,
            )
