"""`as_source`: the user's own data, as a source."""

import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxinput import image_paths
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.ops import hashing
from jaxinput.source import Source, digest, named_classes, numeric_ids
from jaxinput.sources import paths
from jaxinput.sources.discovery import class_lists, delimited
from jaxinput.sources.discovery.listing import spread
from jaxinput.sources.formats.huggingface import dataset as huggingface
from jaxinput.sources.indexing import index_file
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.indexing.table import check_box_format
from jaxinput.sources.storage import Storage
from jaxinput.sources.views.base import View
from jaxinput.sources.views.mapping import Changed
from jaxinput.user_source import UserSource, plain_id
from jaxinput.user_source import as_source as wrapped

_ID_COLUMNS = ("id", "image_id")
_SAMPLED = 64


def as_source(
    data: Any,
    *,
    class_names: Mapping[int, str] | Sequence[str] | None = None,
    ids: Sequence[int | str] | None = None,
    images: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    keys: Mapping[str, str | None] | None = None,
    box_format: str = "xywh",
) -> Source:
    """A source, with all its views, from data that is in memory or that an object of yours reads.

    Args:
        data: A sequence of examples, a dict of columns of equal length, a DataFrame, a Hugging Face `Dataset`, or a
            `grain.MapDataset`. An `image` may be encoded bytes, an array, or a path or URL.
        class_names: Id to name; or the names in order, from 1 for `classes` and from 0 for `label`.
        ids: Each record's id. By default those that `data` offers, such as a column `id`, or else the index.
        images: The folder from which relative paths of images start. By default the current one.
        storage_options: For images that are URLs.
        keys, box_format: For a Hugging Face `Dataset`, as `open_source` takes them for Parquet.
    """
    source: Source
    if huggingface.is_dataset(data):
        check_box_format(box_format)
        source = huggingface.HuggingFaceDataset(data, keys, box_format)
    elif keys is not None or box_format != "xywh":
        raise ConfigError("keys= and box_format= are for a Hugging Face Dataset. For other data, use source.map.")
    elif is_columns(data):
        columns = _columns(data)
        source = Columns(_grouped_boxes(columns) or columns, class_names)
    else:
        source = wrapped(data)
    if isinstance(source, Columns | UserSource | Changed) and (path := _first_path(source)) is not None:
        source = _ImagePaths(source, path, paths.normalise(images or "."), Storage(storage_options))
    if class_names is None and ids is None:
        return source
    return _Described(source, source.class_names if class_names is None else named_classes(class_names, source), ids)


def is_columns(data: Any) -> bool:
    """A dict with the keys 0, 1, 2 and so on is a sequence."""
    if isinstance(data, Mapping):
        return bool(data) and all(isinstance(key, str) for key in data)
    return any(kind.__name__ == "DataFrame" for kind in type(data).__mro__)


class Columns(Source):
    """Each column has one value a record. Labels and classes that are text are numbered."""

    def __init__(self, columns: Mapping[str, Any], class_names: Any = None) -> None:
        self._columns = dict(columns)
        lengths = {
            key: len(column) if hasattr(column, "__len__") and not isinstance(column, str | bytes | Mapping) else None
            for key, column in columns.items()
        }
        if None in lengths.values() or len(set(lengths.values())) != 1:
            raise ConfigError(
                f"A dict of columns needs one value a record in each, but the lengths are {lengths}. For one example, "
                "give a list of it."
            )
        self._size = next(iter(lengths.values())) or 0
        self._id_key = next((key for key in _ID_COLUMNS if key in columns), None)
        self.fields = frozenset(columns)
        if "label" in columns and any(isinstance(columns["label"][at], str) for at in range(min(self._size, 4096))):
            self._number_labels(class_names)
        if "classes" in columns and any(isinstance(next(iter(own), 0), str) for own in columns["classes"][:4096]):
            self._number_classes(class_names)

    def __len__(self) -> int:
        return self._size

    def read(self, index: int) -> Example:
        return {key: column[index] for key, column in self._columns.items()}

    def read_id(self, index: int) -> int | str:
        return plain_id(self._columns[self._id_key][index]) if self._id_key else index

    @property
    def has_ids(self) -> bool:
        return self._id_key is not None

    @functools.cached_property
    def fingerprint(self) -> str:
        labels = np.stack(self.instance_classes()) if self._is_indexed("instance_classes") else np.zeros(0)
        images = self._columns.get("image", ())
        files = (image_paths.path_of(images[index]) for index in spread(range(len(images)), _SAMPLED))
        names = [paths.basename(file) for file in files if file]
        return digest(_checksum(self._id_hashes()), _checksum(labels), names, sorted(self.class_names.items()))

    def known_to_lack(self, field: str) -> bool:
        return False  # The user's own transforms may add it.

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        if not self._is_indexed("instance_classes"):
            return super().instance_classes()
        labels = self._columns["label"].astype(np.int32)
        return np.flatnonzero(labels >= 0).astype(np.int32), labels[labels >= 0]

    def _is_indexed(self, method: str) -> bool:
        labels = None if method != "instance_classes" or "classes" in self.fields else self._columns.get("label")
        return isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iu"

    def _number_labels(self, class_names: Any) -> None:
        labels = list(self._columns["label"])
        numbers = self._numbers({label for label in labels if isinstance(label, str)}, class_names)
        self._columns["label"] = np.array([numbers.get(label, -1) for label in labels], np.int32)

    def _number_classes(self, class_names: Any) -> None:
        lists = self._columns["classes"]
        numbers = self._numbers({str(name) for own in lists for name in own}, class_names)
        self._columns["classes"] = [np.array([numbers[str(name)] for name in own], np.int32) for own in lists]

    def _numbers(self, found: set[str], class_names: Any) -> dict[str, int]:
        self.class_names = named_classes(class_lists.ordered(found) if class_names is None else class_names, self)
        numbers = {name: number for number, name in self.class_names.items()}
        for label in sorted(found - numbers.keys()):
            raise ConfigError(f"The label {label!r} is not among class_names. Add it.")
        return numbers


class _ImagePaths(Changed):
    def __init__(self, parent: Source, first: str, folder: str, storage: Storage) -> None:
        super().__init__(parent)
        self._folder, self._storage = folder, storage
        self.remote = parent.remote or paths.is_remote(first) or paths.is_remote(folder)

    def read(self, index: int) -> Example:
        return image_paths.with_image_read(self.parent[index], self._storage, self._folder)

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        return self.parent.instance_classes()

    def _is_indexed(self, method: str) -> bool:
        return method == "instance_classes" and self.parent._is_indexed(method)


class _Described(View):
    def __init__(self, parent: Source, class_names: Mapping[int, str], ids: Any) -> None:
        super().__init__(parent)
        if ids is not None and (isinstance(ids, str) or len(ids) != len(parent)):
            raise ConfigError(f"ids= must have one id for each of the {len(parent):,} records.")
        self.class_names, self._ids = class_names, None if ids is None else [plain_id(each) for each in ids]

    def read_id(self, index: int) -> int | str:
        return self.parent.read_id(index) if self._ids is None else self._ids[index]

    @property
    def has_ids(self) -> bool:
        return self._ids is not None or self.parent.has_ids

    @functools.cached_property
    def fingerprint(self) -> str:
        ids = self._ids and _checksum(self._id_hashes())
        return digest(self.parent.fingerprint, ids, sorted(self.class_names.items()))

    def numeric_ids(self) -> np.ndarray | None:
        return self.parent.numeric_ids() if self._ids is None else numeric_ids(self._ids)

    def _id_hashes(self) -> np.ndarray:
        return self.parent._id_hashes() if self._ids is None else hashing.of_values(self._ids)


def _columns(data: Any) -> dict[str, Any]:
    """A Series is indexed by its labels, which need not be places."""
    names = data if isinstance(data, Mapping) else data.columns
    return {str(name): data[name].to_numpy() if hasattr(data[name], "to_numpy") else data[name] for name in names}


def _grouped_boxes(columns: Mapping[str, Any]) -> dict[str, Any] | None:
    """Columns with a row for each image, if these have one for each box, as a CSV file of boxes does."""
    from jaxinput.sources.formats import csv

    layout = delimited.box_columns(list(columns))
    if layout is None or not layout[1] or np.ndim(list(columns.values())[layout[0]["left"]][:1]) != 1:
        return None
    rows = zip(*columns.values(), strict=True)
    cells = (["" if str(cell) in ("nan", "None", "<NA>") else str(cell) for cell in row] for row in rows)
    found, facts = csv.parse(enumerate(itertools.chain([list(columns)], cells), -1), "The table")
    index = Index(index_file.joined(index_file.serialise(found, {}, "")), None)
    for record, problem in enumerate(index.texts("problems")):
        if problem:
            raise DataError(problem.replace("Line", "Row", 1), f"The table, image {index.text('ids', record)!r}")
    if facts["in_fractions"]:
        raise ConfigError("The table's boxes are fractions. Multiply them to pixels, or open it as a CSV file.")
    names = np.array(facts["used"], object)[found["categories"]]
    values = {"boxes": found["boxes"], "classes": names, "is_crowd": found["is_crowd"], "areas": found["areas"]}
    per_image = {key: np.split(column, found["starts"][1:-1]) for key, column in values.items()}
    return {"id": index.texts("ids"), "image": index.texts("files"), **per_image}


def _first_path(source: Source) -> str | None:
    try:
        return image_paths.path_of(source[0].get("image")) if len(source) else None
    except DataError:
        return None


def _checksum(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()[:20]
