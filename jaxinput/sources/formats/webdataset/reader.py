"""Reads a sample by one range of its tar. No member is ever unpickled, or written to a file."""

import functools
import json
import re
import zlib
from collections.abc import Sequence

import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, DataError
from jaxinput.example import OPTIONAL_KEYS, Example
from jaxinput.ops import hashing
from jaxinput.source import Source, digest
from jaxinput.sources import archives, map_files, orientation, paths
from jaxinput.sources.discovery import class_lists, classes, image_files, shards
from jaxinput.sources.discovery.listing import Listing, Reason, spread
from jaxinput.sources.formats.webdataset import indexing, tar
from jaxinput.sources.indexing import index_store
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.storage import Entry, Storage

_NAME = re.compile(r"\.(tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_MAPS = {"label_map": re.compile(r"(mask|seg\w*|label\w*)\.png"), "depth": re.compile(r"depth\.(png|tiff?)")}
_RESERVED = {"image", "orientation", "label", "boxes", "classes", "masks", "areas", "is_crowd", "video", "audio"}
_RESERVED |= {"keypoints", "quads", "label_map", "segment_map", "depth", "text", "index", "valid"}
_JPEGS = ("jpg", "jpeg")
_BESIDE = Reason("other_files", "img2dataset's tables and statistics")


class WebDataset(Source):
    """Gives `image` and any `label`. `text`, maps, the values in `.json` and other members are optional."""

    def __init__(self, index: Index, storage: Storage, files: Sequence[Entry], exif: str) -> None:
        self._index, self._storage, self._files, self._exif = index, storage, files, exif
        self._problems = dict(index.metadata["problems"])
        self._extensions = index.metadata["extensions"]
        self._keys = [_key_of(extension) for extension in self._extensions]
        if "image" not in self._keys:  # Such as "rgb.jpg".
            found = [name for name in self._extensions if paths.suffix(name) in image_files.SUFFIXES]
            first = next((name for name in found if _key_of(name) not in _MAPS), None)
            self._keys = [
                "image" if name == first else key for name, key in zip(self._extensions, self._keys, strict=True)
            ]
        self._has_images, self._has_labels = "image" in self._keys, "label" in self._keys
        self._copies: dict[int, str] = {}
        self.remote = paths.is_remote(files[0].path)

    def __len__(self) -> int:
        return len(self._index["labels"])

    def __repr__(self) -> str:
        return f"<{len(self)} samples in {len(self._files)} tars>"

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_copies": {}}

    def read(self, index: int) -> Example:
        if index in self._problems:
            raise DataError(self._problems[index])
        first, last = self._index["starts"][index : index + 2].tolist()
        members = self._index["members"][first:last].tolist()
        start, stop = members[0][0], members[-1][0] + members[-1][1]
        if stop - start > MAX_RECORD_BYTES:
            raise DataError(f"The sample is larger than the limit of {MAX_RECORD_BYTES:,} bytes.")
        data = self._storage.read_range(self._path(self._shard(index)), start, stop - start, keep_open=True)
        if len(data) < stop - start:
            raise DataError("The tar has become shorter since it was opened. Open it again.")
        stored: Example = {}
        # Of a sample's several images, the JPEG is the photograph.
        for offset, size, kind in sorted(members, key=lambda member: self._extensions[member[2]] not in _JPEGS):
            value, extension = data[offset - start : offset - start + size], self._extensions[kind]
            key = _own_key(extension) if self._keys[kind] in stored else self._keys[kind]
            stored[key] = _gunzipped(value) if extension.endswith(".gz") else value
        return self._example(stored, index)

    def read_id(self, index: int) -> str:
        return self._index.text("keys", index)

    def locate(self, index: int) -> str:
        return f"{self._files[self._shard(index)].path}, record {index} (key {self.read_id(index)!r})"

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self._index.checksums(), self._extensions, self._exif, sorted(self.class_names.items()))

    def known_to_lack(self, field: str) -> bool:
        return field not in self._keys and field not in self.fields

    def instance_counts(self) -> np.ndarray:
        return np.zeros(len(self), np.int32)

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        if not self._has_labels:
            return super().instance_classes()
        records = np.flatnonzero(self._index["labels"] >= 0)
        return records.astype(np.int32), self._index["labels"][records]

    def _is_indexed(self, method: str) -> bool:
        return method == "instance_counts" or (method == "instance_classes" and self._has_labels)

    def _id_hashes(self) -> np.ndarray:
        return hashing.of_texts(self._index["keys"], self._index["keys.offsets"])

    def _example(self, stored: Example, index: int) -> Example:
        if self._has_images and "image" not in stored:
            raise DataError(
                f"The sample has no image, only: {', '.join(stored)}. Its members must be next to each other, as "
                "`tar --sort=name` puts them."
            )
        if "text" in stored:
            stored["text"] = stored["text"].decode("utf-8-sig", errors="replace").strip()
        if self._has_labels:
            stored["label"] = self._index["labels"][index]
        if "json" in stored:
            stored = _with_json(stored)
        if not self._has_images:
            return stored
        turn, size = orientation.orient(stored["image"], exif=self._exif, loose=False)
        for key in _MAPS.keys() & stored.keys():
            stored[key] = map_files.stored_map(key, stored[key], size, turn)
        if optional := tuple(key for key in stored if key not in ("image", "label")):
            stored[OPTIONAL_KEYS] = optional
        return stored if turn == 1 else {**stored, "orientation": turn}

    def _shard(self, index: int) -> int:
        return int(self._index["shard_starts"].searchsorted(index, "right")) - 1

    def _path(self, shard: int) -> str:
        if not self._index["compressed"][shard]:
            return self._files[shard].path
        if shard not in self._copies:
            self._copies[shard] = archives.decompressed(self._storage, self._files[shard])
        return self._copies[shard]

    def note_faults(self, listing: Listing) -> None:
        """Refuses an archive of folders, which would open as unlabelled images, and tars of different kinds."""
        if damage := self._index.metadata["damage"]:
            listing.note("damaged_shards", f"{damage[0]} Samples are lost (damaged tars in all: {len(damage)}).")
        if not self._has_images:
            listing.note("unread_keys", f"No member is an image, so examples hold them as stored: {self._keys[:20]}.")
            return
        is_image = self._members_of("image")
        images, ends = np.count_nonzero(is_image), self._index["starts"][self._index["shard_starts"]]
        for file, own in zip(self._files, np.split(is_image, ends[1:-1]), strict=True):
            if len(own) > 1 and not own.any() and 2 * images < len(self):
                raise DataError(
                    f"These are several datasets: {file.name} has no images, and other tars have. Open each by its "
                    "own path, or by a pattern.",
                    listing.name,
                )
        folders = {self.read_id(index).rpartition("/")[0] for index in spread(range(len(self)), 256)}
        is_bare = len(self._index["members"]) < 1.1 * len(self)
        if is_bare and len(folders) > 1 and not listing.format_given and not damage:
            raise DataError(
                "This looks like an archive of folders, not like WebDataset's samples. Unpack it, or pack it as a zip "
                "file; for the images without labels, pass format='webdataset'.",
                listing.name,
            )
        if images < (samples := np.count_nonzero(np.diff(self._index["starts"]))):  # A damaged tar may stand as one.
            listing.note(
                "missing_images", f"Samples have no image ({samples - images:,}). `jaxinput check` lists them."
            )
        if images > len(self):
            listing.note(
                "unread_fields",
                "Samples have several images. The JPEG, or else the first, is `image`, and the others keep their "
                "extensions. A label map is read from a member such as 0001.mask.png.",
            )
        if self._has_labels and (lacking := samples - np.count_nonzero(self._members_of("label"))) > len(damage):
            listing.note("missing_labels", f"Samples have no .cls member, and so the label -1 ({lacking:,}).")

    def _members_of(self, key: str) -> np.ndarray:
        return np.array([own == key for own in self._keys])[self._index["members"][:, 2]]


def recognises(listing: Listing) -> bool:
    if not listing.folder and len(listing.entries) == 1 and tar.is_header(listing.head(listing.entries[0])):
        return True
    return shards.outweigh_images(listing, _tars(listing))


def open(
    listing: Listing, *, split: str | None = None, class_names: classes.ClassNames | None = None, exif: str = "auto"
) -> Source:
    orientation.check_setting(exif)
    if not (every := _tars(listing) or listing.files(0)):
        raise DataError("This holds no .tar files.", listing.name)
    files = shards.in_split(listing, every, split)
    listing.claim(files)
    listing.set_aside((paths.stem(file.path) + ".parquet" for file in every), _BESIDE)
    root, storage = paths.common_folder(file.path for file in files), listing.storage
    index = index_store.load("tar-2", lambda: indexing.build(storage, files), storage=storage, root=root, sampled=files)
    source = WebDataset(index, storage, files, exif)
    if not len(source) or len(index.metadata["problems"]) == len(source):
        cause = index.metadata["problems"][0][1] if len(source) else "Members must be named like 0001.jpg."
        raise DataError(f"No sample can be read. {cause}", files[0].path)
    source.note_faults(listing)
    folders = [root, paths.common_folder(file.path for file in every), listing.root]
    if class_names is None and (file := next(class_lists.nearby(listing, folders), None)):
        class_names = {int(key): name for key, name in class_lists.by_line(listing.read_text(file.path)).items()}
    source.class_names = classes.resolve({}, where=root, class_names=class_names, first=0).names
    return source


def _tars(listing: Listing) -> list[Entry]:
    return sorted(file for file in listing.with_suffix(".tar", ".tgz", ".gz", ".bz2", ".xz") if _NAME.search(file.name))


def _key_of(extension: str) -> str:
    extension = extension.removesuffix(".gz")
    if f".{extension}" in image_files.SUFFIXES:
        return "image"
    if extension.encode() in indexing.LABELS:
        return "label"
    maps = (key for key, pattern in _MAPS.items() if pattern.fullmatch(extension))
    return "text" if extension in ("txt", "text", "caption") else next(maps, _own_key(extension))


def _own_key(extension: str) -> str:
    return f"member_{extension}" if extension in _RESERVED or extension.startswith("_") else extension


def _with_json(stored: Example) -> Example:
    """img2dataset's `caption` is the text where there is no .txt. The other values keep their names."""
    try:
        values = json.loads(stored["json"])
    except (ValueError, RecursionError) as error:
        raise DataError(f"The sample's .json cannot be read ({error}).") from None
    if not isinstance(values, dict):
        return {**stored, "json": values}
    own = {key: value for key, value in values.items() if key not in _RESERVED and not key.startswith("_")}
    if isinstance(caption := values.get("caption", values.get("text")), str):
        own["text"] = caption.strip()
    if type(label := values.get("label")) is int and -1 <= label < 2**31:
        own["label"] = np.int32(label)
    return {**own, **stored, "json": values}


def _gunzipped(data: bytes) -> bytes:
    stream = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        value = stream.decompress(data, 1 << 28)
    except zlib.error as error:
        raise DataError(f"A compressed member is damaged ({error}).") from None
    if not stream.eof:
        raise DataError("A compressed member is cut off, or unpacks to more than 256 MiB.")
    return value
