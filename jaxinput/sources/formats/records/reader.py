"""Finds the record files that a target means, and opens them."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery.classes import ClassNames
from jaxinput.sources.discovery.listing import PathLike, Target
from jaxinput.sources.formats.records import class_ids, files, indexing, layouts
from jaxinput.sources.formats.records import label_map as label_maps
from jaxinput.sources.formats.records.record_sources import ExampleSource, ParsedSource, Records
from jaxinput.sources.storage import Entry

_DEPTH = 2
_SNIFFED = 16
_RECORD_NAME = re.compile(r"(\.(tf_?rec(ord)?s?|records?|array_?record)|-[0-9]+-of-[0-9]+)(\.(gz|zlib|z))?$", re.I)
_ARRAY_RECORD_NAME = re.compile(r"\.array_?record", re.I)
_MEDIA_NAME = re.compile(r"\.(jpe?g|png|webp|bmp|gif|tiff?|xml|wav|flac|mp4|avi|partial|gstmp|tmp)$", re.I)
_NOTES_NAME = re.compile(r"(^(README|LICENSE|_SUCCESS)|\.(pbtxt|txt|json|csv|md|ya?ml|idx|index|config|py|sh))$", re.I)
_SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)(.*)")
_SPLIT = re.compile(r"(?<![a-z])(train|val|valid|validation|dev|eval|test)(?:ing)?(?![a-z])")
_SAME_SPLIT = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}


def recognises(target: Target) -> bool:
    candidates = sorted(_candidates(target), key=lambda entry: not _RECORD_NAME.search(entry.name))[:_SNIFFED]
    # A damaged file with a telling name is ours too, so that the message says what is wrong with it.
    named = not target.folder and all(_RECORD_NAME.search(entry.name) for entry in target.entries)
    named |= any(_RECORD_NAME.search(entry.name) and not entry.size for entry in candidates)
    return named or any(files.kind_of(target.head(entry)) for entry in candidates)


def open(
    target: Target,
    *,
    split: str | None = None,
    keys: Mapping[str, str | None] | None = None,
    parse: Callable[[bytes], Example] | None = None,
    label_map: PathLike | Literal[False] | None = None,
    class_names: ClassNames | None = None,
    class_offset: int | None = None,
    exif: str = "auto",
    sample_rate: int | None = None,
) -> Source:
    """Opens TFRecord or ArrayRecord files. docs/records.md describes the options."""
    storage, entries = target.storage, _in_split(_record_files(target), split, target)
    _check_shards(entries, target)
    if parse is not None:
        if keys or label_map or class_offset is not None or exif != "auto" or sample_rate:
            raise ConfigError("parse= makes the whole example, so only split= and class_names= go with it.")
        return ParsedSource(_records(target, entries, None, exif), parse, class_names)

    records = _records(target, entries, layouts.checked_keys(keys), orientation.check_setting(exif))
    facts = records.index.metadata
    if not facts["keys"]:
        logger.warning(
            "%s: no image or sound was found, so examples hold the features as stored: %s. "
            "If one is an image, name it, as in keys={'image': ...}.",
            *(target.name, ", ".join(facts["fields"])),
        )
    if label_map is None:
        found = _find_label_map(target, entries, dict(facts["class_texts"]))
    else:
        found = label_maps.read(storage, paths.normalise(label_map)) if label_map else None
    maps = class_ids.resolve(
        records.index, where=target.name, label_map=found, class_offset=class_offset, class_names=class_names
    )
    return ExampleSource(records, layouts.Layout(facts["keys"], exif, sample_rate), *maps)


def _records(target: Target, entries: list[Entry], keys: Mapping[str, str | None] | None, exif: str) -> Records:
    if empty := [entry for entry in entries if not entry.size and _ARRAY_RECORD_NAME.search(entry.name)]:
        raise DataError("The file is empty, which an ArrayRecord never is. Copy or write it again.", empty[0].path)
    if not any(entry.size for entry in entries):
        raise DataError("The file is empty. Check that writing or copying finished.", entries[0].path)
    index = indexing.load(target.storage, entries, keys, exif)
    families = {kind in (files.ARRAY_RECORD, files.GROUPED) for kind in index.metadata["kinds"]}
    if len(families) > 1 and target.folder:
        raise DataError("This holds both TFRecord and ArrayRecord files. Name one kind, by a pattern.", target.name)
    if not len(index["frames"]):
        raise DataError("There are no records. Check that writing finished.", target.name)
    return Records(target.storage, entries, index)


def _candidates(target: Target) -> list[Entry]:
    if len(target.entries) == 1 and not target.folder:
        return target.entries
    # A conversion in a subfolder is a dataset of its own. Read as plain records it would lose its masks and names.
    nested = {entry for entry in target.files(_DEPTH) if entry.name.startswith(files.CONVERTED_PREFIX)}
    nested -= set(target.files(1))
    return [entry for entry in target.files(_DEPTH) if entry not in nested and not _MEDIA_NAME.search(entry.name)]


def _record_files(target: Target) -> list[Entry]:
    """A file counts if it is named alone, has a telling name, or starts as records do."""
    candidates = _candidates(target)
    if candidates == target.entries and len(candidates) == 1:
        return candidates

    def holds_records(entry: Entry) -> bool:
        return bool(_RECORD_NAME.search(entry.name) or files.kind_of(target.head(entry)))

    verdicts = dict(zip(candidates, target.storage.map(holds_records, candidates, near=target.name), strict=True))
    entries = [entry for entry in candidates if verdicts[entry]]
    if not entries:
        raise DataError("There is no TFRecord or ArrayRecord file here. Check the path.", target.name)
    if others := [entry for entry in candidates if not verdicts[entry] and not _NOTES_NAME.search(entry.name)]:
        logger.warning("Left out %d files that hold no records, such as %s.", len(others), others[0].path)
    return entries


def _in_split(entries: list[Entry], split: str | None, target: Target) -> list[Entry]:
    """A file belongs to the split that its name, or the name of its folder inside the target, mentions."""
    root = target.folder or paths.common_folder(entry.path for entry in entries)
    names = {entry: paths.relative(entry.path, root).lower() for entry in entries}
    splits = {entry: _split_of(name) for entry, name in names.items()}
    offered = sorted({name for name in splits.values() if name})
    if split is None:
        if target.folder and len(offered) > 1:
            raise DataError(f"This holds the splits {', '.join(offered)}. Pass split=, or a pattern.", target.name)
        return entries
    wanted = str(split).lower()
    chosen = [entry for entry in entries if splits[entry] == _SAME_SPLIT.get(wanted, wanted)]
    if not chosen:
        word = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])")
        chosen = [entry for entry in entries if word.search(names[entry])]
    if not chosen:
        advice = f"The splits are: {', '.join(offered)}." if offered else "Leave split= out."
        raise ConfigError(f"No record file in {target.name} is named for the split {split!r}. {advice}")
    return chosen


def _split_of(name: str) -> str | None:
    match = _SPLIT.search(name)
    return _SAME_SPLIT.get(match[1], match[1]) if match else None


def _check_shards(entries: Sequence[Entry], target: Target) -> None:
    """Shards' names say how many there are. Naming a few is a choice; a gap in a folder is not."""
    sets = collections.defaultdict(set)
    for entry in entries:
        if match := _SHARD.fullmatch(entry.path):
            sets[match[1], match[3], match[4]].add(int(match[2]))
    for (stem, total, suffix), present in sets.items():
        if len(present) < int(total):
            missing = next(number for number in range(len(present) + 1) if number not in present)
            name = f"{stem}-{missing:0{len(total)}}-of-{total}{suffix}"
            problem = f"only {len(present)} of {int(total)} shards, without {name}"
            if target.folder:
                raise DataError(f"There are {problem}. Finish the copy, or name the files by a pattern.", target.name)
            if len(entries) > 1:
                logger.warning("Reading %s.", problem)


def _find_label_map(target: Target, entries: Sequence[Entry], texts: Mapping[int, str]) -> label_maps.LabelMap | None:
    """Looks beside the records, and above them if their folder is a split's or is inside the target."""
    folder = paths.common_folder(entry.path for entry in entries)
    folders = [folder]
    if _split_of(paths.basename(folder).lower()) or target.folder not in (None, folder):
        folders.append(paths.parent(folder))
    for folder in folders:
        if found := label_maps.find(target.storage, target.listdir(folder), texts):
            return found
    return None
