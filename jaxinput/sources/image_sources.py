"""Sources over image files and an index that `Table` made."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import msgspec
import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, DataError
from jaxinput.example import OPTIONAL_KEYS, Example
from jaxinput.ops import hashing
from jaxinput.progress import progress
from jaxinput.source import Source, digest
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery.classes import ClassMap
from jaxinput.sources.discovery.listing import Listing, some
from jaxinput.sources.discovery.pairing import UNKNOWN_SIZE
from jaxinput.sources.indexing import index_file, index_store
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.map_files import MapFiles
from jaxinput.sources.storage import Entry, ListingRefused, Storage

_HEADER_BYTES = 1 << 17
#: The dtype and the shape of one instance's value.
INSTANCE_BLOBS = {"keypoints": (np.float32, (-1, 3)), "quads": (np.float32, (4, 2)), "segment_ids": (np.int32, ())}
_DECLARED_COLUMNS = (
    *("ids", "ids.offsets", "id_is_text", "sizes", "starts"),
    *("boxes", "categories", "is_crowd", "areas", "masks", "mask_spans"),
    *("keypoints", "keypoints.spans", "quads", "quads.spans", "segment_ids", "further"),
)
# Indexes of earlier releases hold these, which now come from the listing.
_NOTES_ON_FILES = ("other_files", "images_without_labels", "labels_without_images", "images_without_annotations")
_CHANGED = "has changed since `jaxinput index` was run. Run it again."


class Contents(Protocol):
    """Images that lie inside other files."""

    remote: bool

    def read(self, record: int) -> bytes: ...

    def locate(self, record: int) -> str: ...


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class ImageFiles(Source):
    """One image file a record. `name` is the dataset's path, and `root` the folder that holds its index.

    `files` has each record's image as `paths`, from `root` on, and as `bytes`. In a snapshot it also has
    `measured_sizes`, and the `label_versions` of the records' annotation files.
    """

    index: Index
    files: Index
    storage: Storage
    name: str
    root: str
    classes: ClassMap
    exif: str
    check_sizes: bool = True
    #: By the key that examples have them under.
    maps: Mapping[str, MapFiles] = dataclasses.field(default_factory=dict)
    contents: Contents | None = None

    def __post_init__(self) -> None:
        self.class_names = self.classes.names
        self.category_ids = self.classes.category_ids
        self.remote = paths.is_remote(self.path(0))
        used = self.index.metadata["used"]
        self._pipeline_ids = np.array([self.classes.pipeline_ids.get(key, -1) for key in used], np.int32)
        self._has_bad_classes = bool((self._pipeline_ids < 0).any())
        self._further_keys = self.index.texts("further.keys") if "further" in self.index else []
        derived = ["label_map"] if "segment_map" in self.maps else []
        self._optional = (
            *(key for key in INSTANCE_BLOBS if key in self.index),
            *self._further_keys,
            *self.maps,
            *derived,
        )

    @classmethod
    def of(cls, listing: Listing, index: Index, pictures: Sequence[Entry], *, root: str, **fields: Any) -> Self:
        """The source whose records have these `pictures`. It claims them, and notes what is amiss."""
        names = [paths.relative(entry.path, root) for entry in pictures]
        columns = {**index_file.pack("paths", names), "bytes": np.array([entry.size for entry in pictures], np.int64)}
        files = index_store.share("files-1", [root, index.fingerprint, paths.parent(names[0])], columns)
        source = cls(index=index, files=files, storage=listing.storage, root=root, **fields)
        listing.claim(entry for entry in pictures if entry.size != UNKNOWN_SIZE)
        for kind, message in index.metadata["notes"].items():
            if kind not in _NOTES_ON_FILES:
                listing.note(kind, message)
        source._note_faults(listing, names)
        return source

    @classmethod
    def embedded(cls, listing: Listing, index: Index, contents: Contents, sizes: np.ndarray, **fields: Any) -> Self:
        """The source whose images, of these `sizes` in bytes, are in `contents`."""
        files = index_store.share("bytes-1", [fields["root"], index.fingerprint], {"bytes": sizes})
        source = cls(index=index, files=files, storage=listing.storage, contents=contents, **fields)
        for kind, message in index.metadata["notes"].items():
            listing.note(kind, message)
        source._note_faults(listing, [])
        return source

    def __len__(self) -> int:
        return len(self.index["sizes"])

    def __repr__(self) -> str:
        return f"<{len(self)} images of {self.name}>"

    def read_id(self, index: int) -> int | str:
        text = self.index.text("ids", index)
        return text if self.index["id_is_text"][index] else int(text)

    def locate(self, index: int) -> str:
        if self.contents:
            return f"{self.contents.locate(index)}, record {index} (id {self.read_id(index)!r})"
        origin = self.index.text("origins", index)
        file = paths.join(self.root, origin) if origin else self.name
        return f"{file}, record {index} (id {self.read_id(index)!r}, {self.path(index)})"

    def path(self, index: int) -> str:
        if self.contents:
            return self.contents.locate(index)
        return paths.join(self.root, self.files.text("paths", index))

    @functools.cached_property
    def fingerprint(self) -> str:
        classes = self._pipeline_ids.tolist(), sorted(self.class_names.items())
        unreadable = index_file.checksum([self._bad_records().astype(np.int64).tobytes()])
        facts = self.index.checksums(*_DECLARED_COLUMNS), self.files.checksums("bytes"), unreadable
        return digest(facts, classes, self.exif, self.check_sizes, *(each.facts() for each in self.maps.values()))

    @property
    def fingerprint_v1(self) -> None:
        return None  # It took in the messages of that release.

    def numeric_ids(self) -> np.ndarray | None:
        return self.index["numeric_ids"] if "numeric_ids" in self.index else None  # noqa: SIM401

    def image_sizes(self) -> np.ndarray:
        if "measured_sizes" in self.files:
            return self.files["measured_sizes"].copy()
        sizes = self.index["sizes"].copy()
        if self.contents:  # They were measured for the index.
            return sizes
        trusted = sizes.all(axis=1) & (self.check_sizes and self.exif == "auto")
        if len(unknown := np.flatnonzero(~trusted)):
            sizes[unknown] = self._measured(unknown.tolist())
        return sizes

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        records, classes = self._owners(), self._pipeline_ids[self.index["categories"]]
        good = ~np.isin(records, self._bad_records())
        return records[good], classes[good]

    def _id_hashes(self) -> np.ndarray:
        return hashing.of_texts(self.index["ids"], self.index["ids.offsets"])

    def _read_image(self, index: int) -> tuple[Example, int, int]:
        """The example's image, and its upright height and width."""
        data = self._read_checked(index)
        height, width = self.index["sizes"][index].tolist()
        turn, size = orientation.orient(data, exif=self.exif, loose=True, annotated=(height, width))
        overridden = self.exif != "auto" and size == (width, height)
        if height and size != (height, width) and self.check_sizes and not overridden:
            raise DataError(
                f"The image is {size[1]}x{size[0]}, but is annotated as {width}x{height}, so its boxes may "
                "be misplaced. If it was resized or turned after labelling, restore it. If only the "
                "annotated size is wrong, correct it or pass check_sizes=False."
            )
        example: Example = {"image": data} if turn == 1 else {"image": data, "orientation": turn}
        if self._optional:
            example |= self._further(index, size, turn)
        return example, *size

    def _further(self, index: int, size: tuple[int, int], turn: int) -> Example:
        """The annotations of the whole image. A record without a map lacks its key."""
        example: Example = {OPTIONAL_KEYS: self._optional}
        stored = msgspec.msgpack.decode(self.index.blob("further", index)) if self._further_keys else {}
        for key in self._further_keys:
            example[key] = stored.get(key, [])
            if key.endswith("_classes"):
                known = self.classes.pipeline_ids
                example[key] = np.array([known[each] for each in example[key] if each in known], np.int32)
        for key, files in self.maps.items():
            if (found := files.get(index, size, turn)) is not None:
                example[key] = found
        return example

    def _read_checked(self, index: int) -> bytes:
        is_snapshot = "label_versions" in self.files
        origin = self.index.text("origins", index) if is_snapshot else ""
        if origin and version_of(paths.join(self.root, origin)) != self.files["label_versions"][index]:
            raise DataError(f"The annotation file {_CHANGED}")
        self._check_record(index)
        data = self._stored(index)
        if is_snapshot and len(data) != self.files["bytes"][index]:
            raise DataError(f"The image {_CHANGED}")
        return data

    def _stored(self, index: int) -> bytes:
        return (
            self.contents.read(index) if self.contents else self.storage.read(self.path(index), limit=MAX_RECORD_BYTES)
        )

    def _note_faults(self, listing: Listing, names: Sequence[str]) -> None:
        bad = self._bad_records()
        if len(bad):
            try:
                self._check_record(int(bad[0]))
            except DataError as error:
                error.at(self.locate(int(bad[0])))
                listing.note("bad_records", f"{error} (Bad records in all: {len(bad)}. `jaxinput check` lists them.)")
        absent = self.files["bytes"] == 0 if listing.refused else self.files["bytes"] <= 0
        absent[bad] = False
        if lost := [listing.relative(self.path(record)) for record in np.flatnonzero(absent)[:11].tolist()]:
            listing.note(
                "missing_images",
                f"Images are missing or empty ({absent.sum():,}: {some(lost)}). Restore them, or pass over their "
                "records with on_error='skip'.",
            )
        if len(set(names)) < len(names):
            shared = [name for name, count in collections.Counter(names).items() if count > 1 and name != "."]
            listing.note("shared_images", f"Images belong to several records each ({len(shared):,}: {some(shared)}).")

    def _check_record(self, index: int) -> None:
        if len(self.index["problems"]) and (problem := self.index.text("problems", index)):
            raise DataError(problem)
        if self._has_bad_classes:
            places = self.index["categories"][self._rows(index)].tolist()
            self.classes.convert(self.index.metadata["used"][place] for place in places)

    def _bad_records(self) -> np.ndarray:
        bad = np.diff(self.index["problems.offsets"]) > 0
        if self._has_bad_classes:
            bad[self._owners()[self._pipeline_ids[self.index["categories"]] < 0]] = True
        return np.flatnonzero(bad)

    def _rows(self, index: int) -> slice:
        return slice(*self.index["starts"][index : index + 2].tolist())

    def _owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.index["starts"]))

    def _measured(self, records: list[int]) -> np.ndarray:
        """The records' sizes from their files' headers, kept in an index of their own."""
        files = [self.path(record) for record in records]
        listed: dict[str, Entry] = {}
        for folder in set(map(paths.parent, files)):
            with contextlib.suppress(DataError, ListingRefused):
                listed.update((entry.path, entry) for entry in self.storage.listdir(folder))

        def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
            sizes = self.storage.map(self._measure, records, near=files[0])
            shown = progress(sizes, label="Reading image sizes", total=len(records))
            return {"sizes": np.array(list(shown), np.int32)}, {}

        return index_store.load(
            "image-sizes-1",
            build,
            storage=self.storage,
            root=self.root,
            listed=[listed.get(file) or Entry(file, 0, "", False) for file in files],
            settings=[self.index.fingerprint, self.exif],
        )["sizes"]

    def _measure(self, index: int) -> tuple[int, int]:
        path, annotated = self.path(index), tuple(self.index["sizes"][index].tolist())
        orient = functools.partial(orientation.orient, exif=self.exif, loose=True, annotated=annotated)
        with contextlib.suppress(DataError):
            head = self.storage.read_range(path, 0, _HEADER_BYTES)
            if head.startswith(b"\xff\xd8"):  # Other formats may keep their size or EXIF at the end.
                return orient(head)[1]
        with contextlib.suppress(DataError):
            return orient(self._stored(index))[1]
        return 0, 0


class LabelledImages(ImageFiles):
    """Images with one class each, or with none. The index holds an image's class as its one instance."""

    def read(self, index: int) -> Example:
        example = self._read_image(index)[0]
        if len(self._pipeline_ids):
            labels = self._pipeline_ids.take(self.index["categories"][self._rows(index)])
            example["label"] = labels[0] if len(labels) else np.int32(-1)
        return example

    @functools.cached_property
    def fields(self) -> frozenset[str]:
        return frozenset(["image", *["label"] * bool(len(self._pipeline_ids)), *self._optional])

    def instance_counts(self) -> np.ndarray:
        return np.zeros(len(self), np.int32)


def version_of(path: str) -> int:
    """A number that changes when a local file is written, and not when it is moved or its permissions change."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return 0
    return (status.st_mtime_ns * 31 + status.st_size) % 2**63
