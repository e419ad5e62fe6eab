"""Datasets that TensorFlow Datasets has prepared. Their records are read directly, without TFDS."""

import dataclasses
import fnmatch
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from jaxinput.coco_classes import COCO_IDS, PANOPTIC_IDS
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery import classes, split_names
from jaxinput.sources.discovery.classes import ClassNames
from jaxinput.sources.discovery.listing import NEAR, OTHER_SPLIT, Listing, PathLike, Reason
from jaxinput.sources.formats.records import class_ids, indexing, layouts
from jaxinput.sources.formats.records.record_sources import ExampleSource, ParsedSource, Records
from jaxinput.sources.formats.tfds import features, metadata, split_expressions
from jaxinput.sources.formats.tfds.metadata import INFO_NAME, Info
from jaxinput.sources.storage import Entry, Storage

_NAME = re.compile(r"([a-z_][a-z0-9_]*(?:/[\w.+-]+)?)(?::([0-9*]+\.[0-9*]+\.[0-9*]+))?")
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
_WELL_KNOWN = ("coco", "voc", "lvis", "imagenet2012", "mnist", "nsynth")
_OTHER_PARTS = Reason("other_files", "Other versions, configs and metadata")
_FILE_FORMATS = ("array_record", "tfrecord")


@dataclasses.dataclass(frozen=True)
class _Selection:
    """Some records of a prepared dataset: `spans` of the shards in `entries`, laid end to end."""

    folder: str
    info: Info
    entries: list[Entry]
    lengths: list[int]
    spans: list[tuple[int, int]]


def locate(path: Any, data_dir: PathLike | None, storage: Storage) -> Any:
    """The prepared folder that a name such as "coco/2017:1.1.0" means. Anything else comes back as it is."""
    match = _NAME.fullmatch(path) if isinstance(path, str) else None
    if match is None and data_dir is not None:
        raise ConfigError(f"data_dir= goes with a TFDS name, such as 'coco/2017', not with {path!r}.")
    if match is None or (data_dir is None and os.path.exists(path)):
        return path
    root = paths.normalise(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    folder = paths.join(root, match[1])
    if storage.exists(folder) and (found := _prepared_folders(Listing(folder, storage), folder, match[2] or "*")):
        return _only(found, folder, storage)
    if data_dir is None and not match[2] and match[1].partition("/")[0] not in _WELL_KNOWN:
        return path
    raise DataError(
        f"{path} does not exist, and is not a dataset that TFDS has prepared in {root}. Nothing is "
        "downloaded: check the path, pass data_dir=, or prepare the dataset with TFDS first."
    )


def is_data_source(value: Any) -> bool:
    return hasattr(value, "dataset_info") and hasattr(value, "split")


def folder_and_split(data_source: Any) -> tuple[str, str]:
    """The folder of a `tfds.data_source`, and an expression for exactly its records."""
    splits = data_source.dataset_info.splits
    firsts = {}
    for name, split in splits.items():
        starts = itertools.accumulate(split.shard_lengths, initial=0)
        firsts.update({file: (name, start) for file, start in zip(split.filenames, starts, strict=False)})
    terms = []
    for part in splits[data_source.split].file_instructions:
        name, first = firsts[paths.basename(os.fspath(part.filename))]
        count = part.take if part.take >= 0 else part.examples_in_shard - part.skip
        terms.append(f"{name}[{first + part.skip}:{first + part.skip + count}]")
    return os.fspath(data_source.dataset_info.data_dir), "+".join(terms)


def recognises(listing: Listing) -> bool:
    try:
        if listing.folder:
            return bool(_prepared_folders(listing, listing.folder))
        return _named_shards(listing) is not None or _names_info(listing)
    except DataError:
        return False


def open(
    listing: Listing,
    *,
    split: str | None = None,
    keys: Mapping[str, str | None] | None = None,
    parse: Callable[[bytes], Example] | None = None,
    class_names: ClassNames | None = None,
    exif: str = "auto",
) -> Source:
    """Opens a prepared folder, a folder above one, or some of its shards."""
    storage, chosen = listing.storage, _select(listing, split)
    listing.claim(chosen.entries)
    declared = features.read(listing, chosen.folder)
    given = None if parse else features.roles(declared, layouts.checked_keys(keys))
    box_form = None if given is None else features.box_form(declared, given, chosen.info.name)
    index = indexing.load(storage, chosen.entries, given, orientation.check_setting(exif), box_form=box_form)
    for entry, listed, found in zip(chosen.entries, chosen.lengths, np.diff(index["starts"]), strict=True):
        if listed != found:
            raise DataError(f"This has {found} records, but {INFO_NAME} says {listed}. Copy it again.", entry.path)
    records = Records(storage, chosen.entries, index, chosen.spans)
    if parse:
        return ParsedSource(records, parse, class_names)

    roles, has_objects = index.metadata["keys"], "boxes" in index.metadata["fields"]
    key = roles.get("classes" if has_objects else "label", "")
    if key == layouts.ONE_CLASS:
        names, offset = {1: roles["boxes"].rpartition("/")[0] or "object"}, 0
    else:
        count = declared[key].number("numClasses", "num_classes") if key in declared else None
        names, offset = dict(enumerate(metadata.class_names(listing, chosen.folder, key, count))), 1
    is_tfds_label = has_objects and not key.startswith("image/object/")
    objects, labels = class_ids.resolve(
        listing, index, declared=names, class_offset=offset if is_tfds_label else None, class_names=class_names
    )
    if own_ids := has_objects and _own_ids(chosen.info, len(names)):
        if class_names is None:
            objects = classes.ClassMap(
                names=dict(zip(own_ids, names.values(), strict=True)),
                pipeline_ids=dict(enumerate(own_ids)),
                problems={},
            )
        objects = classes.through(objects, dict(enumerate(own_ids)))
    audio = declared.get(roles.get("audio", ""))
    rate = audio.number("sampleRate", "sample_rate") if audio else None
    return ExampleSource(records, layouts.Layout(roles, exif, rate, box_form), objects, labels)


def _own_ids(info: Info, num_classes: int) -> Sequence[int] | None:
    """The category id of each label, where TFDS has renumbered a dataset that is scored by id."""
    if info.name == "coco":
        return next((ids for ids in (COCO_IDS, PANOPTIC_IDS) if len(ids) == num_classes), None)
    return range(1, num_classes + 1) if info.name == "lvis" else None


def _select(listing: Listing, split: str | None) -> _Selection:
    storage = listing.storage
    if not listing.folder and not _names_info(listing):
        if (chosen := _named_shards(listing)) is None:
            raise DataError(f"These are not shards that a {INFO_NAME} beside them lists.", listing.name)
        if split is not None:
            raise ConfigError(f"split={split!r} needs the dataset's folder, {chosen.folder}, not some of its files.")
        return chosen
    top = listing.folder or paths.parent(listing.entries[0].path)
    folder = _only(_prepared_folders(listing, top) or [top], top, storage)
    info = metadata.read_info(listing, folder)
    splits = {part.name: part for part in info.splits}
    if split is None and len(splits) > 1:
        raise DataError(f"This holds the splits {', '.join(splits)}. Pass one as split=.", folder)
    lengths = {name: part.shard_lengths for name, part in splits.items()}
    whole = [(name, 0, sum(counts)) for name, counts in lengths.items()]
    terms = whole if split is None else split_expressions.select(split, lengths)
    counts: list[int] = []
    entries, firsts = [], {}
    for name in dict.fromkeys(name for name, _, _ in terms):
        firsts[name] = sum(counts)
        entries += _shards(listing, folder, info, splits[name])
        counts += lengths[name]
    for name, part in splits.items():
        shards = (shard for file_format in _FILE_FORMATS for shard in info.shard_names(part, file_format))
        listing.set_aside(
            (paths.join(folder, shard) for shard in shards), _OTHER_PARTS if name in firsts else OTHER_SPLIT
        )
        if name not in firsts and any(lengths[name]):
            listing.other_splits[name] = {"split": name}
    listing.split = split_names.mentioned(terms[0][0])
    listing.set_aside([top], _OTHER_PARTS)
    spans = [(firsts[name] + start, firsts[name] + stop) for name, start, stop in terms]
    return _Selection(folder, info, entries, counts, spans)


def _shards(listing: Listing, folder: str, info: Info, split: metadata.Split) -> list[Entry]:
    formats = [name for name in (info.file_format, *info.alternative_file_formats) if name in _FILE_FORMATS]
    if not formats:
        raise DataError(f"This is stored as {info.file_format!r}. Prepare it with file_format='array_record'.", folder)
    wanted = [paths.join(folder, name) for name in info.shard_names(split, formats[0])]
    present = {entry.path: entry for inside in set(map(paths.parent, wanted)) for entry in listing.listdir(inside)}
    if missing := [path for path in wanted if path not in present]:
        raise DataError(
            f"The split {split.name!r} lacks {len(missing)} of its {len(wanted)} files, such as "
            f"{paths.basename(missing[0])}. Finish copying the dataset, or choose another split.",
            folder,
        )
    return [present[path] for path in wanted]


def _named_shards(listing: Listing) -> _Selection | None:
    """The files that the listing names, if all of them are shards of the dataset in their folder."""
    folder = paths.parent(listing.entries[0].path)
    if "-of-" not in listing.entries[0].name or not listing.storage.exists(paths.join(folder, INFO_NAME)):
        return None
    info = metadata.read_info(listing, folder)
    listed = {
        paths.join(folder, name): length
        for split, file_format in itertools.product(info.splits, _FILE_FORMATS)
        for name, length in zip(info.shard_names(split, file_format), split.shard_lengths, strict=True)
    }
    if not all(entry.path in listed for entry in listing.entries):
        return None
    lengths = [listed[entry.path] for entry in listing.entries]
    return _Selection(folder, info, listing.entries, lengths, [(0, sum(lengths))])


def _names_info(listing: Listing) -> bool:
    return len(listing.entries) == 1 and listing.entries[0].name == INFO_NAME


def _prepared_folders(listing: Listing, top: str, version: str = "*") -> list[str]:
    """`top` if it is prepared; else the newest version inside it, or inside each of its configs."""

    def is_prepared(folder: str) -> bool:
        # Hugging Face datasets keep a file of the same name.
        infos = [entry for entry in listing.listdir(folder) if entry.name == INFO_NAME]
        return any(b'"dataset_size"' not in listing.storage.read(entry.path) for entry in infos)

    def newest(folder: str) -> list[str]:
        versions = [
            entry
            for entry in listing.listdir(folder)
            if entry.is_dir and _VERSION.fullmatch(entry.name) and fnmatch.fnmatch(entry.name, version)
        ]
        versions.sort(key=lambda entry: [int(number) for number in entry.name.split(".")])
        return [entry.path for entry in versions if is_prepared(entry.path)][-1:]

    if is_prepared(top):
        return [top]
    configs = [entry.path for entry in listing.listdir(top) if entry.is_dir]
    near = newest(top) or [path for found in listing.storage.map(newest, configs, near=top) for path in found]
    if near or version != "*":
        return near
    # Two levels down, the shards would otherwise be taken for plain records.
    infos = listing.with_suffix(".json", depth=2 if listing.reach == NEAR else None)
    deeper = [paths.parent(file.path) for file in infos if file.name == INFO_NAME]
    return [
        folder
        for folder in deeper
        if is_prepared(folder) and any("-of-" in file.name for file in listing.listdir(folder))
    ]


def _only(folders: list[str], top: str, storage: Storage) -> str:
    if len(folders) == 1:
        return folders[0]
    configs = {paths.relative(paths.parent(folder), top): folder for folder in folders}
    try:
        note = storage.read(paths.join(top, ".config", "metadata.json"))
        return configs[msgspec.json.decode(note, type=dict[str, Any])["default_config_name"]]
    except (DataError, msgspec.DecodeError, KeyError, TypeError):
        raise DataError(f"This holds several datasets or configs: {', '.join(configs)}. Name one.", top) from None
