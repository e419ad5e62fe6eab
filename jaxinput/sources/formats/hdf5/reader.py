"""HDF5 files of video clips or still images: a dataset for each field, and a record for each entry."""

import contextlib
import functools
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.settings import Natural, convert
from jaxinput.source import Source, digest
from jaxinput.sources import paths
from jaxinput.sources.discovery import classes, image_files, split_names, splits
from jaxinput.sources.discovery.listing import Listing, spread
from jaxinput.sources.formats.hdf5 import access, blocks, indexing, naming
from jaxinput.sources.indexing import index_file, index_store
from jaxinput.sources.storage import Entry, Storage

_MAGIC = b"\x89HDF\r\n\x1a\n"
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
_MOST_HANDLES = 32


class Hdf5Source(Source):
    """Gives `video` or `image`, any `label`, and other named fields. An id is the position before `start` cuts."""

    def __init__(
        self,
        index: index_file.Index,
        root: str,
        storage: Storage,
        span: range,
        class_map: classes.ClassMap,
        entries: Sequence[Entry],
    ) -> None:
        self._versions = access.Versions(storage, entries)
        self._index, self._root, self._storage, self._span, self._class_map = index, root, storage, span, class_map
        self._axes: str = index.metadata["axes"]
        self.class_names, self.remote = class_map.names, paths.is_remote(root)
        self.fields = frozenset([*index.metadata["forms"], *(["label"] if "labels" in index else [])])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_handle"}

    def __len__(self) -> int:
        return len(self._span)

    def read(self, index: int) -> Example:
        file, row = self._place(index)
        path, example = self._path(file), {}
        for field in self._index.metadata["forms"]:
            value = self._stored(field, file, path, row)
            example[field] = self._picture(field, value) if field in naming.PICTURES else value
        self._versions.check(file, path)
        if "labels" in self._index:
            label, names = self._index["labels"][self._span[index]], self._index.metadata["label_names"]
            example["label"] = self._class_map.convert([names[label]])[0] if names and label >= 0 else label
        return example

    def read_id(self, index: int) -> int:
        return self._span[index]

    def locate(self, index: int) -> str:
        file, row = self._place(index)
        return f"{self._path(file)}, record {row}"

    @functools.cached_property
    def fingerprint(self) -> str:
        facts = {key: value for key, value in self._index.metadata.items() if key != "notes"}
        classes = sorted(self.class_names.items()), list(self._class_map.pipeline_ids.items())
        return digest(self._index.checksums(), facts, classes, self._span.start, self._span.stop)

    @property
    def fingerprint_v1(self) -> str:
        return f"{self._index.fingerprint}[{self._span.start}:{self._span.stop}]"

    def image_sizes(self) -> np.ndarray:
        if "image" not in self.fields or "H" not in self._axes:
            return super().image_sizes()
        sides = operator.itemgetter(*map(self._axes.removeprefix("N").index, "HW"))
        sizes = np.array([sides(indexing.Form(*form).shape) for form in self._index.metadata["forms"]["image"]], "i4")
        forms = np.repeat(self._index["image.forms"], np.diff(self._index["starts"]))
        return sizes[forms[self._span.start : self._span.stop]]

    def instance_counts(self) -> np.ndarray:
        return super().instance_counts() if "boxes" in self.fields else np.zeros(len(self), np.int32)

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        if "labels" not in self._index or "classes" in self.fields:
            return super().instance_classes()
        labels, names = self._index["labels"][self._span.start : self._span.stop], self._index.metadata["label_names"]
        if names:
            labels = np.array([*(self._class_map.pipeline_ids.get(name, -1) for name in names), -1], np.int32)[labels]
        records = np.flatnonzero(labels >= 0).astype(np.int32)
        return records, labels[records]

    def holds_fractions(self) -> bool:
        """Whether the pictures are floats that, by the first of them, have been divided by 255 already."""
        for field, forms in self._index.metadata["forms"].items():
            if field in naming.PICTURES and np.dtype(indexing.Form(*forms[0]).dtype).kind == "f":
                with contextlib.suppress(DataError):  # It is raised or skipped at the record's step.
                    return bool(0 < self.read(0)[field].max(initial=0) <= 1)
        return False

    def _place(self, index: int) -> tuple[int, int]:
        """The record's file, and its row there."""
        record, starts = self._span[index], self._index["starts"]
        file = int(starts.searchsorted(record, "right")) - 1
        return file, record - int(starts[file])

    def _path(self, file: int) -> str:
        return paths.join(self._root, self._index.text("names", file))

    def _stored(self, field: str, file: int, path: str, row: int) -> np.ndarray:
        index = self._index
        form = indexing.Form(*index.metadata["forms"][field][index[f"{field}.forms"][file]])
        if form.rows:
            first, last = index[f"{field}.starts"][file : file + 2].tolist()
            found = blocks.Blocks(form.rows, form.deflated, index[f"{field}.places"][first:last])
            size = math.prod(form.shape) * np.dtype(form.dtype).itemsize
            value = np.frombuffer(blocks.read(self._storage, path, found, row, size), form.dtype).reshape(form.shape)
        else:
            with access.translated():
                value = np.asarray(self._handle(os.getpid(), path, form.dataset)[row if "N" in self._axes else ()])
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))

    def _picture(self, field: str, value: np.ndarray) -> np.ndarray | bytes:
        axes = self._axes.removeprefix("N")
        if not axes:
            return value.tobytes()
        if "C" not in axes:
            value, axes = value[..., None], axes + "C"
        value = value.transpose([axes.index(letter) for letter in "THWC" if letter in axes])
        return value[..., :3] if field == "image" and value.shape[-1] == 4 else value

    @functools.cached_property
    def _handle(self) -> Callable[[int, str, str], Any]:
        """The datasets used last. A file closes when its last reader lets go of it."""
        return functools.lru_cache(_MOST_HANDLES)(_open_dataset)


def _open_dataset(process: int, path: str, name: str) -> Any:
    """`process` is part of the cache's key, so that a forked child uses no handle of its parent."""
    dataset = access.dataset(access.h5py().File(path, "r"), name)
    if dataset is None:
        raise DataError(f"The dataset {name!r} is gone. The file has changed since it was opened.")
    return dataset


def recognises(listing: Listing) -> bool:
    """Not for a folder of pictures with a model's weights among them."""
    named = listing.with_suffix(*_SUFFIXES)
    if not any(_is_hdf5(listing, entry) for entry in spread(named or image_files.others(listing), 8)):
        return False
    return max(len(named), 1) >= image_files.count_named(listing)


def open(
    listing: Listing,
    *,
    fields: Mapping[str, str] | None = None,
    axes: str | None = None,
    start: int = 0,
    end: int | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
) -> Source:
    """Opens one HDF5 file, or several end to end.

    Args:
        fields: Each field's dataset, as in {"video": "train/x", "label": "train/y"}. By default the pictures and
            labels are found by their shapes and names.
        axes: A letter for each axis of the pictures, as in "NTHWC" or "NCHW"; without N, a file is one record.
        start, end: Take only the records from `start` up to, and not including, `end`.
        split: Chooses among files, groups or datasets with names such as `train` and `test`.
        class_names: The classes' names in order, or by label. Labels stored as text are numbered by it.
    """
    access.h5py()
    fields = convert(fields, dict[str, str] | None, "fields")
    if fields is not None and (not fields or set(naming.PICTURES) <= fields.keys()):
        raise ConfigError('fields must name a dataset, and not both a video and an image, as in {"video": "clips"}.')
    if axes is not None:
        naming.check_axes(axes)
    root = listing.folder or paths.common_folder(entry.path for entry in listing.entries)
    entries, split = _files(listing, root, convert(split, str | None, "split"))
    if fields is not None and split is not None:
        raise ConfigError(f"fields= names the datasets already, so split={split!r} has nothing to choose. Drop it.")
    settings: dict[str, Any] = {"fields": fields, "axes": axes, "split": split}
    build = functools.partial(indexing.build, entries, listing.storage, root, **settings)
    # Labels get edited in place, so a stored index is held against all of a file's content, and not a sample.
    index = index_store.load("hdf5-1", build, storage=listing.storage, root=root, files=entries, settings=settings)
    for note in index.metadata["notes"]:
        listing.note("hdf5_datasets", note)
    listing.claim(entries)
    total = int(index["starts"][-1])
    if not total:
        raise DataError("The datasets have no entries.", listing.name)
    span = range(convert(start, Natural, "start"), total if end is None else convert(end, Natural, "end"))
    if not span or span.stop > total:
        raise ConfigError(
            f"start={start} and end={end} do not fit {listing.name}, which has {total} records. They need "
            f"0 <= start < end <= {total}."
        )
    declared = {name: name for name in index.metadata["label_names"]}
    class_map = classes.resolve(declared, where=listing.name, class_names=class_names, first=0)
    source = Hdf5Source(index, root, listing.storage, span, class_map, entries)
    if source.holds_fractions():
        listing.note(
            "scaled_pixels",
            "The first picture's values are at most 1, but the recipes' mean_rgb and stddev_rgb are for 0..255 by "
            "default. Give them in the data's units, or use 0 and 1 to leave the values alone.",
        )
    return source


def _files(listing: Listing, root: str, split: str | None) -> tuple[list[Entry], str | None]:
    """The files to read, and the split if it is still to be chosen inside them."""
    files = listing.files()
    if any(entry.is_dir for entry in listing.entries):
        named = [entry for entry in files if entry.name.lower().endswith(_SUFFIXES) or entry in listing.entries]
        files = named or [entry for entry in files if _is_hdf5(listing, entry)]
    if not files:
        raise DataError("There is no HDF5 file here. Check the path.", listing.name)
    by_name = {paths.relative(entry.path, root): entry for entry in files}
    groups = split_names.group(by_name)
    if not any(groups) or (split is None and not listing.folder):
        return files, split
    chosen = splits.select(
        listing, {key: [by_name[name].path for name in names] for key, names in groups.items()}, split
    )
    return [by_name[name] for name in groups[chosen]], None


def _is_hdf5(listing: Listing, entry: Entry) -> bool:
    """The signature may follow a user block, as it does in MATLAB's files."""
    return entry.size > 0 and any(listing.head(entry).startswith(_MAGIC, at) for at in (0, 512, 1024, 2048))
