"""Video files in class folders, or in a list whose lines are a path and perhaps a label."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import Example
from jaxinput.ops import hashing, stored_video
from jaxinput.ops.stored_video import StoredVideo, Timeline
from jaxinput.parallel import parallel_map
from jaxinput.progress import progress
from jaxinput.source import Source, digest
from jaxinput.sources import paths
from jaxinput.sources.discovery import (
    class_folders,
    class_lists,
    classes,
    image_files,
    named_images,
    split_names,
    splits,
    unread,
)
from jaxinput.sources.discovery.listing import ANY_DEPTH, OTHER_SPLIT, Listing, PathLike, Reason, by_folder, some
from jaxinput.sources.formats import shapes_table
from jaxinput.sources.formats.video import containers, lists
from jaxinput.sources.indexing import index_file, index_store
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.ranged_file import ranged_file
from jaxinput.sources.storage import Entry, Storage

_UNLISTED = Reason("unlisted_files", "Videos that no list names", "Add them to a list to use them.")


class Videos(Source):
    """Gives `video`, which decodes the frames that are taken from it, and any `label`."""

    def __init__(self, index: Index, labels: Index, storage: Storage, root: str, class_map: classes.ClassMap) -> None:
        self._index, self._labels, self._storage, self._root = index, labels, storage, root
        self.class_names, self.remote = class_map.names, paths.is_remote(root)
        self.fields = frozenset(["video", *["label"] * bool((labels["labels"] >= 0).any())])

    def __len__(self) -> int:
        return len(self._index["facts"])

    def read(self, index: int) -> Example:
        if problem := self._index.text("problems", index):
            raise DataError(problem)
        count, height, width, turns, size = self._index["facts"][index].tolist()
        times, keys = (np.frombuffer(self._index.blob(name, index), np.int64) for name in ("times", "keys"))
        if 0 < len(times) < count:  # Evenly spaced ones are stored as the first two.
            times = times[0] + (times[1] - times[0]) * np.arange(count)
        uses_offsets = bool(self._index["uses_offsets"][index])
        timeline = Timeline((count, height, width), turns, times, keys.reshape(-1, 3), uses_offsets)
        opener = functools.partial(_file, self._storage, self.locate(index), size)
        example: Example = {"video": StoredVideo(opener, timeline)}
        return {**example, "label": self._labels["labels"][index]} if "label" in self.fields else example

    def read_id(self, index: int) -> str:
        return self._index.text("names", index)

    def locate(self, index: int) -> str:
        return paths.join(self._root, self.read_id(index))

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(
            self._index.checksums("names", "facts"), self._labels.checksums(), sorted(self.class_names.items())
        )

    def image_sizes(self) -> np.ndarray:
        return self._index["facts"][:, 1:3].astype(np.int32)

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        records = np.flatnonzero(self._labels["labels"] >= 0)
        return records.astype(np.int32), self._labels["labels"][records]

    def _id_hashes(self) -> np.ndarray:
        return hashing.of_texts(self._index["names"], self._index["names.offsets"])


def recognises(listing: Listing) -> bool:
    """Not for a folder of pictures with a stray video among them."""
    if not listing.folder and any(lists.is_list(listing, file) for file in listing.entries[:1]):
        return True
    return len(listing.with_suffix(*lists.SUFFIXES)) > image_files.count_named(listing)


def open(
    listing: Listing,
    *,
    split: str | None = None,
    videos: PathLike | None = None,
    class_names: classes.ClassNames | None = None,
) -> Source:
    stored_video.require_av()
    described = _lists(listing)
    declared: dict[classes.CategoryId, str]
    if described and (not listing.folder or any(lists.peek(listing, described[0].path).labels)):
        file = splits.one_file(listing, described, split)
        names, labels, columns = lists.parse(listing.read_text(file.path), file.path)
        if columns:
            listing.note("unread_fields", f"Columns are not read: {some(columns)}. That of the classes is named label.")
        files, root = named_images.find(listing, [names], file.path, videos), paths.parent(file.path)
        others = shapes_table.other_tables(listing, file, described)
        theirs = [lists.peek(listing, other.path) for other in others]
        _account_for(listing, {named_images.key(name) for each in theirs for name in each.names})
        every = {*labels, *(label for each in theirs for label in each.labels)} - {""}
        is_numbered = all(each.isdecimal() for each in every)
        if not is_numbered and class_names is None:
            shapes_table.note_lost_tables(listing, file, others)
        declared = {} if is_numbered else {name: name for name in class_lists.ordered(every)}
        keys = [classes.category_id(label) if is_numbered else label for label in labels]
    else:
        found = class_folders.find(listing, split, _members, ())
        files, root = class_folders.in_split(listing, found), found.root
        unread.check(listing, found, "video")
        keys = [class_folders.class_of(paths.relative(file.path, root)) for file in files]
        declared = class_folders.declared(listing, found, training_first=True) if any(keys) else {}
    if not files:
        raise DataError(f"This holds no videos ({', '.join(lists.SUFFIXES)}).", listing.name)
    listing.claim(file for file in files if file.size >= 0)
    storage = listing.storage
    index = index_store.load("video-3", lambda: _build(storage, files, root), storage=storage, root=root, listed=files)
    if bad := np.flatnonzero(np.diff(index["problems.offsets"])).tolist():
        named = some([index.text("names", record) for record in bad[:11]])
        listing.note("bad_videos", f"Videos cannot be read ({len(bad):,}: {named}). {index.text('problems', bad[0])}")
    class_map = classes.resolve(declared, where=root, used=set(keys) - {""}, class_names=class_names, first=0)
    try:
        numbers = np.array([-1 if key == "" else class_map.convert([key])[0] for key in keys], np.int32)
    except DataError as error:
        raise error.at(listing.name) from None
    if 0 < len(bare := np.flatnonzero(numbers < 0)) < len(numbers):
        named = some([index.text("names", record) for record in bare[:11].tolist()])
        listing.note("missing_labels", f"Videos have no class, and so the label -1 ({len(bare):,}: {named}).")
    return Videos(
        index,
        index_store.share("video-labels-1", [root, index.fingerprint, repr(class_names)], {"labels": numbers}),
        storage,
        root,
        class_map,
    )


def _lists(listing: Listing) -> list[Entry]:
    """Those at the top. Deeper ones count if all the videos lie under their folder, or if no folders are classes."""
    if found := [file for file in listing.files(1)[:256] if lists.is_list(listing, file)]:
        return found
    texts = sorted(listing.with_suffix(*lists.LIST_SUFFIXES, depth=ANY_DEPTH), key=lambda file: file.path.count("/"))
    found = [file for file in texts[:64] if lists.is_list(listing, file)]
    found = [file for file in found if file.path.count("/") == found[0].path.count("/")]
    folders = by_folder(listing.with_suffix(*lists.SUFFIXES, depth=ANY_DEPTH))
    names = set(map(paths.basename, folders))
    is_above = bool(found) and all(paths.is_inside(folder, paths.parent(found[0].path)) for folder in folders)
    return found if is_above or len(names - set(split_names.among(names))) < 2 else []


def _account_for(listing: Listing, elsewhere: set[str]) -> None:
    """Says why videos are left if the list does not name them. Other lists name those `elsewhere`."""
    for file in listing.in_scope(*lists.SUFFIXES):
        is_elsewhere = named_images.key(file.name) in elsewhere
        is_apart = listing.split and split_names.in_path(listing.relative(file.path)) not in ("", listing.split)
        listing.set_aside([file.path], OTHER_SPLIT if is_elsewhere or is_apart else _UNLISTED)


def _members(files: Sequence[Entry]) -> list[Entry]:
    return [file for file in files if not file.is_dir and paths.suffix(file.path) in lists.SUFFIXES]


def _file(storage: Storage, path: str, size: int) -> Any:
    return ranged_file(storage, path, size, 1 << 20) if paths.is_remote(path) else path


def _build(storage: Storage, files: Sequence[Entry], root: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    def one(file: Entry) -> tuple[tuple[int, ...], bytes, bytes, bool, str]:
        try:
            if file.size <= 0:
                raise DataError("The video is missing or empty. Restore it.")
            containers.check_whole(functools.partial(storage.read_range, file.path), file.size)
            found = stored_video.scan(functools.partial(_file, storage, file.path, file.size))
        except DataError as error:
            return (0, 0, 0, 0, file.size), b"", b"", False, error.cause
        times = found.times[:2] if len(np.unique(np.diff(found.times))) == 1 else found.times
        return (*found.shape, found.turns, file.size), times.tobytes(), found.keys.tobytes(), found.uses_offsets, ""

    scans = progress(parallel_map(one, files, remote=paths.is_remote(root)), label="Indexing videos", total=len(files))
    facts, times, keys, uses_offsets, problems = zip(*scans, strict=True)
    columns = index_file.pack("names", (paths.relative(file.path, root) for file in files))
    for name, values in (("times", times), ("keys", keys), ("problems", problems)):
        columns |= index_file.pack(name, values)
    return {**columns, "facts": np.array(facts, np.int64), "uses_offsets": np.array(uses_offsets)}, {}
