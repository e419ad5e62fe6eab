"""Sources over image files and an index that `Table` made."""

import contextlib
import dataclasses
import functools
import hashlib
from typing import Any

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import MAX_RECORD_BYTES, DataError
from jaxinput.example import Example
from jaxinput.ops import boxes
from jaxinput.progress import progress
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery.classes import ClassMap
from jaxinput.sources.discovery.image_files import Location
from jaxinput.sources.indexing import index_store
from jaxinput.sources.indexing.index_store import Index
from jaxinput.sources.storage import Entry, Storage

_HEADER_BYTES = 1 << 17
_ROWS_AT_ONCE = 1 << 20
_HARMLESS_NOTES = {"repeated_annotation_ids", "images_without_labels"}


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class ImageFiles(Source):
    """One image file a record. `name` is the dataset's path, and `root` the folder that holds its index."""

    index: Index
    storage: Storage
    name: str
    root: str
    location: Location
    classes: ClassMap
    exif: str
    check_sizes: bool = True

    def __post_init__(self) -> None:
        self.class_names = self.classes.names
        self.category_ids = self.classes.category_ids
        self.remote = paths.is_remote(self.location.folder)
        used = self.index.metadata["used"]
        self._pipeline_ids = np.array([self.classes.pipeline_ids.get(key, -1) for key in used], np.int32)
        self._has_bad_classes = bool((self._pipeline_ids < 0).any())
        #: What is amiss with the dataset as a whole, as kind and message, for `jaxinput check`.
        self.notes: dict[str, str] = self.index.metadata["notes"]
        for kind in sorted(self.notes.keys() - _HARMLESS_NOTES):
            logger.warning("%s: %s", self.name, self.notes[kind])
        if len(bad := self._bad_records()):
            try:
                self._check_record(int(bad[0]))
            except DataError as error:
                error.at(self.locate(int(bad[0])))
                logger.warning("%s (Bad records in all: %d. `jaxinput check` lists them.)", error, len(bad))

    def __len__(self) -> int:
        return len(self.index["sizes"])

    def __repr__(self) -> str:
        return f"<{len(self)} images of {self.name}>"

    def read_id(self, index: int) -> int | str:
        text = self.index.text("ids", index)
        return text if self.index["id_is_text"][index] else int(text)

    def locate(self, index: int) -> str:
        origin = self.index.text("origins", index)
        file = paths.join(self.root, origin) if origin else self.name
        return f"{file}, record {index} (id {self.read_id(index)!r}, {self._path(index)})"

    @property
    def fingerprint(self) -> str:
        facts = (self.index.fingerprint, self._pipeline_ids.tolist(), self.exif, self.check_sizes)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]

    @property
    def fingerprint_v1(self) -> None:
        return None  # It took in the messages of that release.

    def numeric_ids(self) -> np.ndarray | None:
        return self.index["numeric_ids"] if "numeric_ids" in self.index else None  # noqa: SIM401

    def image_sizes(self) -> np.ndarray:
        sizes = self.index["sizes"].copy()
        trusted = sizes.all(axis=1) & (self.check_sizes and self.exif == "auto")
        if len(unknown := np.flatnonzero(~trusted)):
            sizes[unknown] = self._measured(unknown.tolist())
        return sizes

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        records, classes = self._owners(), self._pipeline_ids[self.index["categories"]]
        good = ~np.isin(records, self._bad_records())
        return records[good], classes[good]

    def _read_image(self, index: int) -> tuple[Example, int, int]:
        """The example's image, and its upright height and width."""
        self._check_record(index)
        data = self.storage.read(self._path(index), limit=MAX_RECORD_BYTES)
        height, width = self.index["sizes"][index].tolist()
        turn, size = orientation.orient(data, exif=self.exif, loose=True, annotated=(height, width))
        overridden = self.exif != "auto" and size == (width, height)
        if height and size != (height, width) and self.check_sizes and not overridden:
            raise DataError(
                f"The image is {size[1]}x{size[0]}, but is annotated as {width}x{height}, so its boxes may "
                "be misplaced. If it was resized or turned after labelling, restore it. If only the "
                "annotated size is wrong, correct it or pass check_sizes=False."
            )
        return ({"image": data} if turn == 1 else {"image": data, "orientation": turn}), *size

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

    def _path(self, index: int) -> str:
        return self.location.path(self.index.text(self.location.column, index))

    def _rows(self, index: int) -> slice:
        return slice(*self.index["starts"][index : index + 2].tolist())

    def _owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.index["starts"]))

    def _measured(self, records: list[int]) -> np.ndarray:
        """The records' sizes from their files' headers, kept in an index of their own."""
        files = [self._path(record) for record in records]
        listed: dict[str, Entry] = {}
        for folder in set(map(paths.parent, files)):
            with contextlib.suppress(DataError):
                listed.update((entry.path, entry) for entry in self.storage.listdir(folder))

        def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
            sizes = self.storage.map(self._measure, records, near=self.location.folder)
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
        path, annotated = self._path(index), tuple(self.index["sizes"][index].tolist())
        orient = functools.partial(orientation.orient, exif=self.exif, loose=True, annotated=annotated)
        with contextlib.suppress(DataError):
            head = self.storage.read_range(path, 0, _HEADER_BYTES)
            if head.startswith(b"\xff\xd8"):  # Other formats may keep their size or EXIF at the end.
                return orient(head)[1]
        with contextlib.suppress(DataError):
            return orient(self.storage.read(path, limit=MAX_RECORD_BYTES))[1]
        return 0, 0


class AnnotatedImages(ImageFiles):
    """Images with boxes in pixels, and perhaps masks."""

    def read(self, index: int) -> Example:
        example, height, width = self._read_image(index)
        example.update(self._instances(index, height, width))
        return example

    def _instances(self, index: int, height: int, width: int) -> Example:
        columns, rows = self.index, self._rows(index)
        example: Example = {}
        example["boxes"] = boxes.to_pixels(self._fractions(columns["boxes"][rows], height, width), height, width)
        example["classes"] = self._pipeline_ids.take(columns["categories"][rows])
        example["is_crowd"] = columns["is_crowd"][rows].copy()
        example["areas"] = columns["areas"][rows].copy()
        if "masks" in columns:
            masks = columns["masks"].data
            spans = columns["mask_spans"][rows].tolist()
            example["masks"] = [masks[start:stop].tobytes() or None for start, stop in spans]
        return example

    @functools.cached_property
    def fields(self) -> frozenset[str]:
        return frozenset(["image", "boxes", "classes", "is_crowd", "areas"] + ["masks"] * ("masks" in self.index))

    def instance_counts(self) -> np.ndarray:
        owners, sizes = self._owners(), self._box_frames()
        counts = np.zeros(len(self), np.int32)
        for start in range(0, len(owners), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            fractions = self.index["boxes"][rows] / np.tile(np.maximum(sizes[owners[rows]], 1), 2)
            usable = boxes.clip(boxes.to_pixels(fractions, 1, 1), 1.0, 1.0)[1]
            counts += np.bincount(owners[rows][usable], minlength=len(self))
        counts[~sizes.all(axis=1)] = -1
        counts[self._bad_records()] = -1
        return counts

    def _fractions(self, stored: np.ndarray, height: int, width: int) -> np.ndarray:
        return stored / np.array([height, width, height, width], np.float64)

    def _box_frames(self) -> np.ndarray:
        """[N, 2]: the height and width of each image, in the unit of its stored boxes."""
        return self.image_sizes()
