"""Finds the record files that a listing means, and opens them."""

import collections
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery import image_files, shards, split_names, splits
from jaxinput.sources.discovery import label_map as label_maps
from jaxinput.sources.discovery.classes import ClassNames
from jaxinput.sources.discovery.listing import NEAR, Listing, PathLike, Reason
from jaxinput.sources.discovery.signatures import RECORD_NAME
from jaxinput.sources.formats.records import class_ids, files, indexing, layouts
from jaxinput.sources.formats.records.record_sources import ExampleSource, ParsedSource, Records
from jaxinput.sources.indexing import index_store
from jaxinput.sources.storage import Entry

_DEPTH = 2
_SNIFFED = 16
_ARRAY_RECORD_NAME = re.compile(r"\.array_?record", re.I)
_MEDIA_SUFFIXES = {*image_files.SUFFIXES, ".xml", ".wav", ".flac", ".mp4", ".avi", ".partial", ".gstmp", ".tmp"}
_NOTES_NAME = re.compile(r"(^(README|LICENSE|_SUCCESS)|\.(pbtxt|txt|json|csv|md|ya?ml|idx|index|config|py|sh))$", re.I)
_SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)(.*)", re.I)
_NO_RECORDS = Reason("unread_data", "Files that hold no records", "If they should, copy or write them again.")
_OF_TFDS = re.compile(r".+\.labels\.txt|features\.json|dataset_info.+", re.I)
_TFDS_FILES = Reason("unread_data", "TFDS's descriptions", "They apply only beside a dataset_info.json. Restore that.")
_BESIDE_RECORDS = Reason("other_files", "Notes and tables beside the records")


def recognises(listing: Listing) -> bool:
    candidates = _candidates(listing, (_MEDIA_SUFFIXES | {".txt", ".json"}) if listing.folder else _MEDIA_SUFFIXES)
    telling = [entry for entry in candidates if RECORD_NAME.search(entry.name)]
    # A damaged file with a telling name is ours too, so that the message says what is wrong with it.
    if (not listing.folder and telling == listing.entries) or any(not entry.size for entry in telling):
        return True
    # Through a mount, reading a file's start fetches all of it. An index beside the files spares that.
    if telling and listing.find(paths.join(paths.parent(telling[0].path), index_store.FOLDER_NAME)):
        return True
    others = (entry for entry in candidates if not listing.folder or not _NOTES_NAME.search(entry.name))
    return any(
        files.kind_of(listing.head(entry)) for entry in itertools.islice(itertools.chain(telling, others), _SNIFFED)
    )


def open(
    listing: Listing,
    *,
    split: str | None = None,
    keys: Mapping[str, str | None] | None = None,
    parse: Callable[[bytes], Example] | None = None,
    label_map: PathLike | Literal[False] | None = None,
    class_names: ClassNames | None = None,
    class_offset: int | None = None,
    boxes_in_pixels: bool = False,
    exif: str = "auto",
    sample_rate: int | None = None,
) -> Source:
    """Opens TFRecord or ArrayRecord files. docs/records.md describes the options."""
    every = _record_files(listing)
    entries = _in_split(listing, every, split)
    _check_shards(entries, listing)
    shards.note_gaps(listing, [entry for entry in entries if not _SHARD.fullmatch(entry.path)], every)
    listing.claim(entries)
    if parse is not None:
        if keys or label_map or class_offset is not None or boxes_in_pixels or exif != "auto" or sample_rate:
            raise ConfigError("parse= makes the whole example, so only split= and class_names= go with it.")
        return ParsedSource(_records(listing, entries, None, exif), parse, class_names)

    given, box_form = layouts.checked_keys(keys), layouts.BoxForm(in_pixels=bool(boxes_in_pixels))
    records = _records(listing, entries, given, orientation.check_setting(exif), box_form)
    if label_map is None:
        found = _find_label_map(listing, entries, dict(records.index.metadata["class_texts"]))
    else:
        found = label_maps.read(listing, paths.normalise(label_map)) if label_map else None
    if found and "classes" not in given and (shared := class_ids.shared_ids(records.index, found)):
        listing.note(
            "class_names_differ",
            f"The records give the id {shared[0][0]} to {' and '.join(map(repr, shared[0][1][:4]))}, so classes go by "
            f"their names in {listing.relative(found.path)}. Pass label_map=False to go by the stored ids.",
        )
        records = _records(listing, entries, {**given, "classes": None}, exif, box_form)
    index = records.index
    maps = class_ids.resolve(listing, index, label_map=found, class_offset=class_offset, class_names=class_names)
    return ExampleSource(records, layouts.Layout(index.metadata["keys"], exif, sample_rate, box_form), *maps)


def _records(
    listing: Listing,
    entries: list[Entry],
    keys: Mapping[str, str | None] | None,
    exif: str,
    box_form: layouts.BoxForm | None = None,
) -> Records:
    if empty := [entry for entry in entries if not entry.size and _ARRAY_RECORD_NAME.search(entry.name)]:
        raise DataError("The file is empty, which an ArrayRecord never is. Copy or write it again.", empty[0].path)
    if not any(entry.size for entry in entries):
        raise DataError("The file is empty. Check that writing or copying finished.", entries[0].path)
    index = indexing.load(listing.storage, entries, keys, exif, box_form=box_form)
    families = {kind in (files.ARRAY_RECORD, files.GROUPED) for kind in index.metadata["kinds"]}
    if len(families) > 1 and listing.folder:
        raise DataError("This holds both TFRecord and ArrayRecord files. Name one kind, by a pattern.", listing.name)
    if not len(index["frames"]):
        raise DataError("There are no records. Check that writing finished.", listing.name)
    return Records(listing.storage, entries, index)


def _candidates(listing: Listing, other_suffixes: set[str]) -> list[Entry]:
    if len(listing.entries) == 1 and not listing.folder:
        return listing.entries
    depth = _DEPTH if listing.reach == NEAR else listing.reach
    groups = listing.by_suffix(depth)
    if groups.keys() <= other_suffixes:
        return []
    # A conversion in a subfolder is a dataset of its own. Read as plain records it would lose its masks and names.
    top = {
        listing.root,
        *(entry.path for entry in listing.entries),
        *(paths.parent(entry.path) for entry in listing.files(0)),
    }
    media = {file.path for suffix in groups.keys() & other_suffixes for file in groups[suffix]}
    return [
        entry
        for entry in listing.files(depth)
        if entry.path not in media
        and (f"/{files.CONVERTED_PREFIX}" not in entry.path or paths.parent(entry.path) in top)
    ]


def _record_files(listing: Listing) -> list[Entry]:
    """A file counts if it is named alone, has a telling name, or starts as records do."""
    candidates = _candidates(listing, _MEDIA_SUFFIXES)
    if candidates == listing.entries and len(candidates) == 1:
        return candidates

    def holds_records(entry: Entry) -> bool:
        return bool(RECORD_NAME.search(entry.name) or files.kind_of(listing.head(entry)))

    verdicts = dict(zip(candidates, listing.storage.map(holds_records, candidates, near=listing.name), strict=True))
    entries = [entry for entry in candidates if verdicts[entry]]
    if not entries:
        raise DataError("There is no TFRecord or ArrayRecord file here. Check the path.", listing.name)
    for entry in (entry for entry in candidates if not verdicts[entry]):
        if _OF_TFDS.fullmatch(entry.name) and not listing.format_given:
            listing.set_aside([entry.path], _TFDS_FILES)
        listing.set_aside([entry.path], _BESIDE_RECORDS if _NOTES_NAME.search(entry.name) else _NO_RECORDS)
    return entries


def _in_split(listing: Listing, entries: list[Entry], split: str | None) -> list[Entry]:
    """A file belongs to the split that its name, or the name of its folder inside the named one, mentions."""
    root = listing.folder or paths.common_folder(entry.path for entry in entries)
    by_name = {paths.relative(entry.path, root): entry for entry in entries}
    groups = split_names.group(by_name)
    if split is None and (not listing.folder or len(groups.keys() - {""}) < 2):
        return entries
    if split is not None and not splits.matching(groups, split):
        # Any other word of the names may choose too, as "holdout" does.
        if named := [name for name in by_name if split_names.means(str(split), name)]:
            groups = {key: [name for name in names if name not in named] for key, names in groups.items()} | {
                split: named
            }
        elif not any(groups):
            splits.require(listing, root, split)
            return entries
    parts = {key: [by_name[name].path for name in names] for key, names in groups.items() if key and names}
    return [by_name[name] for name in groups[splits.select(listing, parts, split)]]


def _check_shards(entries: Sequence[Entry], listing: Listing) -> None:
    """Shards' names say how many there are. Naming a few is a choice; a gap in a folder is not."""
    sets = collections.defaultdict(set)
    spellings: dict[str, tuple[str, str, str]] = {}
    for entry in entries:
        if match := _SHARD.fullmatch(entry.path):
            parts = match[1], match[3], match[4]
            sets[spellings.setdefault("/".join(parts).lower(), parts)].add(int(match[2]))
    for (stem, total, suffix), present in sets.items():
        if len(present) < int(total):
            missing = next(number for number in range(len(present) + 1) if number not in present)
            name, other = (f"{stem}-{n:0{len(total)}}-of-{total}{suffix}" for n in (missing, min(present)))
            problem = f"only {len(present)} of {int(total)} shards, without {name} beside {paths.basename(other)}"
            if listing.folder:
                raise DataError(f"There are {problem}. Finish the copy, or name the files by a pattern.", listing.name)
            if len(entries) > 1:
                listing.note("missing_shards", f"Reading {problem}.")


def _find_label_map(listing: Listing, entries: Sequence[Entry], texts: Mapping[int, str]) -> label_maps.LabelMap | None:
    """Looks beside the records, and above them if their folder is a split's or is inside the listing."""
    folder = paths.common_folder(entry.path for entry in entries)
    folders = [folder]
    if split_names.mentioned(paths.basename(folder)) or listing.folder not in (None, folder):
        folders.append(paths.parent(folder))
    for folder in folders:
        if found := label_maps.find(listing, listing.listdir(folder), texts):
            return found
    return None
