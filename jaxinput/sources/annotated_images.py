"""Sources over image files with boxes, and perhaps masks and keypoints."""

import functools
from collections.abc import Mapping

import numpy as np

from jaxinput.example import EXTRA_INSTANCE_KEYS, Example
from jaxinput.ops import boxes, map_codecs
from jaxinput.ops.stored_maps import StoredMap
from jaxinput.sources.image_sources import INSTANCE_BLOBS, ImageFiles
from jaxinput.sources.indexing import table

_ROWS_AT_ONCE = 1 << 20


class AnnotatedImages(ImageFiles):
    """Images with boxes in pixels, and perhaps masks."""

    def read(self, index: int) -> Example:
        example, height, width = self._read_image(index)
        example.update(self._instances(index, height, width))
        if "segment_map" in example:
            classes = dict(zip(example["segment_ids"].tolist(), example["classes"].tolist(), strict=True))
            dtype = np.uint8 if self._pipeline_ids.max(initial=0) < 256 else np.uint16
            load = functools.partial(_classes_of_segments, example["segment_map"], classes, dtype)
            example["label_map"] = StoredMap((height, width), load)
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
        for key in self._optional:
            if key in INSTANCE_BLOBS:
                example[key] = self._blobs(key, rows)
                example[EXTRA_INSTANCE_KEYS] = (*example.get(EXTRA_INSTANCE_KEYS, ()), key)
        return example

    def _blobs(self, key: str, rows: slice) -> np.ndarray:
        (dtype, shape), spans = INSTANCE_BLOBS[key], self.index[f"{key}.spans"][rows]
        blank = np.zeros(self.index[f"{key}.longest"][0], np.uint8)
        data = np.tile(blank, (len(spans), 1))
        for row, (start, stop) in zip(data, spans.tolist(), strict=True):
            row[: stop - start] = self.index[key][start:stop]
        values = data.view(dtype).reshape(len(spans), *blank.view(dtype).reshape(shape).shape)
        if key == "quads" and (plain := spans[:, 0] == spans[:, 1]).any():
            values[plain] = table.quads_of(self.index["boxes"][rows][plain])
        return values

    @functools.cached_property
    def fields(self) -> frozenset[str]:
        masks = ["masks"] * ("masks" in self.index)
        return frozenset(["image", "boxes", "classes", "is_crowd", "areas", *masks, *self._optional])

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


class FractionImages(AnnotatedImages):
    """The index holds boxes, areas, points and polygons (as float64 x, y pairs) in fractions of the image."""

    def _instances(self, index: int, height: int, width: int) -> Example:
        example = super()._instances(index, height, width)
        example["areas"] *= height * width
        for key in example.keys() & {"keypoints", "quads"}:
            example[key][..., :2] *= (height, width)
        if "masks" in example:
            example["masks"] = [
                mask and [(np.frombuffer(mask).reshape(-1, 2) * (width, height)).ravel().tolist()]
                for mask in example["masks"]
            ]
        return example

    def _fractions(self, stored: np.ndarray, height: int, width: int) -> np.ndarray:
        return stored

    def _box_frames(self) -> np.ndarray:
        return np.ones((len(self), 2), np.int32)


def _classes_of_segments(segments: StoredMap, classes: Mapping[int, int], dtype: type) -> np.ndarray:
    return map_codecs.translated(np.asarray(segments), classes, map_codecs.IGNORED).astype(dtype)
