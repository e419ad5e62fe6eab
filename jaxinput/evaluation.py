"""The way back: predictions on batches become COCO results and COCO scores, on any number of hosts."""

import contextlib
import functools
import io
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import require
from jaxinput.loading.loader import Loader
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.ops.pasting import paste_mask
from jaxinput.recipes.base import require_fields
from jaxinput.recipes.images import Detector
from jaxinput.source import image_size
from jaxinput.transforms.base import Batch
from jaxinput.transforms.class_map import MergeClasses

__all__ = ["CocoEvaluator"]

_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
#: COCO annotations or results by record. Their `category_id` is the pipeline's, and they have no `image_id` yet.
_Entries = dict[int, list[dict[str, Any]]]


class CocoEvaluator:
    """Collects the detections of one pass over `loader`, which is in "eval" or "predict" mode.

    Every host must make the same calls, and gets the same answers. The hosts share out the work.
    """

    def __init__(self, loader: Loader) -> None:
        if not isinstance(loader.recipe, Detector):
            raise ConfigError(f"CocoEvaluator needs a detector's recipe, and {type(loader.recipe).__name__} is none.")
        if loader.mode == "train":
            raise ConfigError('Training batches are cropped and repeated. Make the loader with mode="eval".')
        self._source, self._recipe = loader.source, loader.recipe
        self._one_class = any(isinstance(step, MergeClasses) for step in loader.recipe.transforms(loader.mode))
        self._added: set[int] = set()
        self._mine: _Entries = {}
        self._with_masks: bool | None = None

    def add(self, batch: Batch, boxes: Any, scores: Any, classes: Any, masks: Any = None) -> None:
        """Takes the detections of a global batch, as NumPy arrays or as `jax.Array`s with any sharding.

        Args:
            batch: As the loader gave it. Rows that are not `valid` are left out.
            boxes: [B, K, 4], as `recipe.decode_boxes` gives them.
            scores: [B, K].
            classes: [B, K], numbered as in the batch, from 1. A lower number marks an unused entry.
            masks: [B, K, h, w] probabilities, each spanning its box.
        """
        fields = _OnHost(batch)
        boxes, scores, classes = (_on_host(each).astype(np.float64) for each in (boxes, scores, classes))
        masks = None if masks is None else _on_host(masks)
        index, rows = fields["index"], np.flatnonzero(fields["valid"])
        _check_predictions(len(index), boxes, scores, classes, masks)
        if self._with_masks not in (None, masks is not None):
            raise ValueError("Give masks with every batch, or with none.")
        if again := self._added.intersection(index[rows].tolist()):
            raise ValueError(f"Record {min(again)} was added before. Make a new CocoEvaluator for each pass.")
        with np.errstate(invalid="ignore"):  # Padding rows have no scale.
            boxes = np.asarray(self._recipe.original_boxes(boxes, fields))  # type: ignore[arg-type]
        for row in rows[jax.process_index() :: jax.process_count()].tolist():
            predictions = boxes[row], scores[row], classes[row], None if masks is None else masks[row]
            self._mine[int(index[row])] = self._detections(int(index[row]), *predictions)
        self._added.update(index[rows].tolist())
        self._with_masks = masks is not None

    def results(self) -> list[dict[str, Any]]:
        """The detections in COCO's results format, ready for `json.dump`: the dataset's own ids and pixels."""
        renamed, results = {} if self._one_class else self._source.category_ids, []
        # A model may predict a class that the dataset lacks, under a number that the dataset gives to another.
        foreign = set(renamed.values()) - renamed.keys()
        for record, detections in sorted(_gathered(self._mine).items()):
            image_id = self._source.id_at(record)
            for detection in detections:
                number = detection["category_id"]
                if number in foreign or number < 1:
                    message = (
                        f"A detection on image {image_id!r} is of a class that the dataset lacks, and was left out."
                    )
                    counters.count("detections_without_category", message)
                else:
                    results.append({"image_id": image_id, **detection, "category_id": renamed.get(number, number)})
        return results

    def scores(self) -> dict[str, float]:
        """COCO's twelve numbers over the images added: AP, AP50, ... and, with masks, mask_AP, mask_AP50, ...

        One is -1 where the ground truth has no object that it applies to.
        """
        if not self._added:
            raise ValueError("There is nothing to score. Call add for each batch first.")
        needed = ["boxes", "masks"] if self._with_masks else ["boxes"]
        require_fields(self._source, needed, "Scoring", "Use results() to write the detections out.")
        with ThreadPoolExecutor(32 if self._source.remote else 4) as pool:
            truth = _gathered(dict(zip(self._mine, pool.map(self._ground_truth, self._mine), strict=True)))
        detections = _gathered(self._mine)
        # pycocotools breaks ties between scores by image id, and cannot sort ids that are huge or of mixed types.
        ids = {record: self._source.id_at(record) for record in sorted(truth)}
        order = sorted(ids, key=lambda record: (isinstance(ids[record], str), ids[record]))
        scores = _score(truth, detections, order, "bbox")
        if self._with_masks:
            scores |= {f"mask_{name}": value for name, value in _score(truth, detections, order, "segm").items()}
        return scores

    def _detections(
        self, record: int, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, masks: np.ndarray | None
    ) -> list[dict[str, Any]]:
        used, finite = classes >= 1, np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
        if broken := int(np.count_nonzero(used & ~finite)):
            message = f"{self._source.locate(record)}: A predicted box or score is not finite, and was left out."
            counters.count("detections_not_finite", message, broken)
        kept = np.flatnonzero(used & finite)
        numbers = classes[kept].astype(np.int32)
        if not self._one_class:
            numbers = np.asarray(self._recipe.original_classes(numbers, self._source))
        columns = numbers.tolist(), _as_bboxes(boxes[kept]), scores[kept].tolist()
        detections = [{"category_id": c, "bbox": b, "score": s} for c, b, s in zip(*columns, strict=True)]
        if masks is not None:
            for detection, at in zip(detections, kept, strict=True):
                detection["segmentation"] = _rle(paste_mask(masks[at], boxes[at], *self._sizes[record].tolist()))
        return detections

    def _ground_truth(self, record: int) -> list[dict[str, Any]]:
        """The record's objects as they are stored: unclipped, with crowds, and however many there are."""
        example = self._source[record]
        try:
            boxes = np.asarray(require(example, "boxes", "Scoring"), np.float64).reshape(-1, 4)
            classes, bboxes = require(example, "classes", "Scoring"), _as_bboxes(boxes)
            masks = require(example, "masks", "Scoring masks") if self._with_masks and len(boxes) else None
            size = (0, 0) if masks is None else image_size(example)
            objects = []
            for at in np.flatnonzero(np.isfinite(boxes).all(axis=1)).tolist():
                entry = {
                    "category_id": 1 if self._one_class else int(classes[at]),
                    "bbox": bboxes[at],
                    "area": float(example["areas"][at]) if "areas" in example else bboxes[at][2] * bboxes[at][3],
                    "iscrowd": int(example["is_crowd"][at]) if "is_crowd" in example else 0,
                }
                if masks is not None and masks[at] is not None:
                    entry["segmentation"] = _rle(decode_mask(masks[at], *size))
                objects.append(entry)
        except DataError as error:
            raise error.at(self._source.locate(record)) from None
        return objects

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        return self._source.image_sizes()


class _OnHost(Mapping[str, np.ndarray]):
    """A batch whose fields come to every host when they are asked for, so that the images never do."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __getitem__(self, key: str) -> np.ndarray:
        return _on_host(self._batch[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._batch)

    def __len__(self) -> int:
        return len(self._batch)


def _on_host(array: Any) -> np.ndarray:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def _gathered(mine: _Entries) -> _Entries:
    if jax.process_count() == 1:
        return mine
    data = np.frombuffer(msgspec.msgpack.encode(mine), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    parts = multihost_utils.process_allgather(np.pad(data, (0, sizes.max() - len(data))))
    gathered: _Entries = {}
    for part, size in zip(parts, sizes, strict=True):
        gathered |= msgspec.msgpack.decode(part[:size].tobytes())
    return gathered


def _check_predictions(
    rows: int, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, masks: np.ndarray | None
) -> None:
    if boxes.ndim != 3 or boxes.shape[::2] != (rows, 4):
        raise ValueError(f"boxes must be [{rows}, K, 4], a row for each of the global batch, not {list(boxes.shape)}.")
    for name, array, rank in (("scores", scores, 2), ("classes", classes, 2), ("masks", masks, 4)):
        if array is not None and (array.ndim != rank or array.shape[:2] != boxes.shape[:2]):
            wanted = ", ".join(map(str, (*boxes.shape[:2], "h", "w")[:rank]))
            raise ValueError(f"{name} must be [{wanted}], an entry for each box, not {list(array.shape)}.")
    if (classes != classes.round()).any():
        raise ValueError("classes must be whole numbers. The order of the arguments is boxes, scores, classes.")


def _as_bboxes(boxes: np.ndarray) -> list[list[float]]:
    """(ymin, xmin, ymax, xmax) as COCO's (x, y, width, height)."""
    top, left, bottom, right = boxes.T
    return np.stack([left, top, right - left, bottom - top], axis=1).tolist()


def _rle(mask: np.ndarray) -> dict[str, Any]:
    return {"size": list(mask.shape), "counts": coco_mask.encode(np.asfortranarray(mask))["counts"].decode()}


def _score(truth: _Entries, detections: _Entries, order: list[int], kind: str) -> dict[str, float]:
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_indexed(truth, order, kind), _indexed(detections, order, kind), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return dict(zip(_METRICS, evaluation.stats.tolist(), strict=True))


def _indexed(entries: _Entries, order: list[int], kind: str) -> COCO:
    """A dataset whose image ids are places in `order`. `COCO.loadRes` would fail on an empty list of results."""
    images, annotations = [{"id": place} for place in range(len(order))], []
    for image, record in zip(images, order, strict=True):
        for entry in entries[record]:
            if kind == "bbox":
                area = entry["bbox"][2] * entry["bbox"][3]
            elif "segmentation" in entry:
                area = float(coco_mask.area(entry["segmentation"]))
                image["height"], image["width"] = entry["segmentation"]["size"]
            else:
                continue
            annotations.append({"area": area, **entry, "image_id": image["id"]})
    for number, annotation in enumerate(annotations, 1):  # The id 0 would read as "not matched".
        annotation["id"] = number
    categories = [{"id": number} for number in {annotation["category_id"] for annotation in annotations}]
    coco = COCO()
    coco.dataset = {"images": images, "annotations": annotations, "categories": categories}
    coco.createIndex()
    return coco
