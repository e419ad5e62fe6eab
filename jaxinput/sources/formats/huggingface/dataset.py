"""A `datasets.Dataset` object as a source. Its images stay encoded, and `datasets` is never imported here."""

import copy
import functools
import zlib
from typing import Any

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.example import OPTIONAL_KEYS, Example
from jaxinput.image_paths import with_image_read
from jaxinput.source import Source, digest, image_size
from jaxinput.sources import map_files
from jaxinput.sources.discovery.classes import CategoryId
from jaxinput.sources.discovery.listing import spread
from jaxinput.sources.formats.huggingface import columns
from jaxinput.sources.indexing import table
from jaxinput.user_source import plain_id

_SAMPLED = 256


def is_dataset(data: Any) -> bool:
    """Whether it is one with a column of images, and without a transform that would be lost."""
    if not type(data).__module__.startswith("datasets."):
        return False
    if type(data).__name__ == "DatasetDict":
        raise ConfigError(f"A DatasetDict has several splits. Pass one of them: {', '.join(map(str, data))}.")
    return type(data).__name__ == "Dataset" and data.format["type"] is None and bool(_pictures(data))


class HuggingFaceDataset(Source):
    """Columns without a role keep their names."""

    def __init__(self, dataset: Any, keys: Any = None, box_format: str = "xywh") -> None:
        pictures = _pictures(dataset)
        self._roles = columns.Roles.of(dataset.column_names, pictures, dataset.features.to_dict(), keys)
        for name in pictures:
            feature = copy.copy(dataset.features[name])
            feature.decode = False
            dataset = dataset.cast_column(name, feature)
        self._dataset, self._box_format = dataset, box_format
        used = [] if self._roles.names else {each for own in self._categories() for each in own}
        self._classes = self._roles.class_map(used, "The Dataset", None, None)
        self.class_names, self.category_ids = self._classes.names, self._classes.category_ids
        if "objects" in self._roles.columns and len(dataset):
            self.notes = self._notes_on_objects()
            for message in self.notes.values():
                logger.warning("The Dataset: %s", message)

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int) -> Example:
        row, names = self._dataset[index], self._roles.columns
        row["image"] = row.pop(names["image"]) or {}
        example = dict(with_image_read(row))
        if "objects" in names:
            boxes, categories, is_crowd, areas = columns.objects(row[names["objects"]], self._box_format)
            areas = np.where(np.isnan(areas), np.prod(boxes[:, 2:] - boxes[:, :2], axis=1), areas).astype(np.float32)
            example |= {
                "boxes": boxes,
                "classes": self._classes.convert(categories),
                "is_crowd": is_crowd,
                "areas": areas,
            }
        elif "label" in names:
            found = columns.label(row[names["label"]])
            example["label"] = np.int32(-1) if found is None else self._classes.convert([found])[0]
        further: Example = {"text": columns.caption(row[names["text"]])} if "text" in names else {}
        for role in ("label_map", "depth"):
            if role in names and (stored := example.pop(names[role])) is not None:
                data, turn = with_image_read({"image": stored})["image"], example.get("orientation", 1)
                further[role] = map_files.stored_map(role, data, image_size(example), turn)
        return {**example, **further, OPTIONAL_KEYS: tuple(further)} if further else example

    def read_id(self, index: int) -> int | str:
        return plain_id(self._ids[index]) if self.has_ids else index

    @property
    def has_ids(self) -> bool:
        return "id" in self._roles.columns

    @functools.cached_property
    def fingerprint(self) -> str:
        """Its own depends on where its files lie, so the ids, the classes and a few images stand in for it."""
        ids = self._id_hashes().tobytes() if self.has_ids else b""
        images = self.select(spread(range(len(self)), 16))._scan(lambda example: zlib.crc32(example["image"]), 0)
        return digest(ids, images, self._categories(), self._roles.columns, self._box_format, self._roles.names)

    @property
    def fingerprint_v1(self) -> str:
        return ""

    @functools.cached_property
    def _ids(self) -> list[Any]:
        return self._column("id")

    def _notes_on_objects(self) -> dict[str, str]:
        records, name = table.Table(), self._roles.columns["objects"]
        for value in self._dataset.select_columns([name])[spread(range(len(self)), _SAMPLED)][name]:
            self._roles.add(records, records.add_image(len(records.ids), ""), {name: value}, self._box_format)
        return self._roles.finish(records, self._box_format)[1]["notes"]

    def _column(self, role: str) -> list[Any]:
        name = self._roles.columns[role]
        return self._dataset.select_columns([name])[:][name]

    def _categories(self) -> list[list[CategoryId]]:
        role = next((role for role in ("objects", "label") if role in self._roles.columns), None)
        return [self._categories_of(role, value) for value in self._column(role)] if role else []

    def _categories_of(self, role: str, value: Any) -> list[CategoryId]:
        try:
            if role == "objects":
                return columns.objects(value, self._box_format)[1]
            return [] if (found := columns.label(value)) is None else [found]
        except ValueError:  # It is raised when its record is read.
            return []


def _pictures(dataset: Any) -> list[str]:
    return [name for name, feature in dataset.features.items() if type(feature).__name__ == "Image"]
