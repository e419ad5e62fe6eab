"""The way back: predictions on batches become COCO results and COCO scores, on any number of hosts."""

import contextlib
import io
from typing import Any, Literal

import jax
import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.evaluation.gathering import gathered
from jaxinput.example import require
from jaxinput.loading.loader import Loader
from jaxinput.loading.originals import WayBack, on_host, ways_back
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.ops.pasting import paste_warped_mask
from jaxinput.parallel import parallel_map
from jaxinput.recipes.base import require_fields
from jaxinput.recipes.classification import Classification
from jaxinput.recipes.detectors import Detector
from jaxinput.source import Source, image_size
from jaxinput.transforms.base import Batch
from jaxinput.transforms.class_map import MergeClasses, original_classes
from jaxinput.user_source import UserSource, as_source

_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
#: COCO annotations or results by record. Their `category_id` is the pipeline's, and they have no `image_id` yet.
_Entries = dict[int, list[dict[str, Any]]]
_NO_CLASSES = UserSource(())


class CocoEvaluator:
    """Collects the detections of one pass over `loader`, which is in "eval" or "predict" mode.

    It serves any recipe or list with boxes. Every host must make the same calls, and gets the same answers. The hosts
    share out the work.

    Args:
        classes: The source that the model was trained on, whose classes the detections have. By default that is
            the loader's, which bare images cannot tell.
    """

    def __init__(self, loader: Loader, *, classes: Any = None) -> None:
        self._source, self._recipe, self._builder = loader.source, loader.recipe, loader.builder
        if isinstance(self._recipe, Classification) or self._source.known_to_lack("image"):
            raise ConfigError(f"CocoEvaluator needs a detector's recipe, and {type(loader.recipe).__name__} is none.")
        if loader.mode == "train":
            raise ConfigError('Training batches are cropped and repeated. Make the loader with mode="eval".')
        # The subfolders of a folder of bare images are no classes of the detector's.
        own = _NO_CLASSES if self._source.known_to_lack("boxes") else self._source
        self._classes: Source = own if classes is None else as_source(classes)
        self._transforms = self._recipe.transforms("eval") or self._recipe.transforms(loader.mode)
        self._one_class = any(isinstance(step, MergeClasses) for step in loader.recipe.transforms(loader.mode))
        self._added: set[int] = set()
        self._mine: _Entries = {}
        self._with_masks: bool | None = None
        with contextlib.suppress(DataError):  # A bad record is reported, or skipped, by the loader.
            self._ways_back(self._builder.plan.members(self._builder.plan.bucket(0), 1))

    def add(self, batch: Batch, boxes: Any, scores: Any, classes: Any, masks: Any = None) -> None:
        """Takes the detections of a global batch, as NumPy arrays or as `jax.Array`s with any sharding.

        Args:
            batch: As the loader gave it. Rows that are not `valid` are left out.
            boxes: [B, K, 4] on the batch's images, as the batch holds boxes or `recipe.decode_boxes` gives them.
            scores: [B, K].
            classes: [B, K], numbered as in the batch, from 1. A lower number marks an unused entry.
            masks: [B, K, h, w] probabilities, each spanning its box.
        """
        boxes, scores, classes = (on_host(each).astype(np.float64) for each in (boxes, scores, classes))
        masks = None if masks is None else on_host(masks)
        index, rows = on_host(batch["index"]), np.flatnonzero(on_host(batch["valid"]))
        _check_predictions(len(index), boxes, scores, classes, masks)
        if self._with_masks not in (None, masks is not None):
            raise ValueError("Give masks with every batch, or with none.")
        if again := self._added.intersection(index[rows].tolist()):
            raise ValueError(f"Record {min(again)} was added before. Make a new CocoEvaluator for each pass.")
        mine, originals = rows[jax.process_index() :: jax.process_count()].tolist(), self._own_originals(boxes, batch)
        for row, way in zip(mine, self._ways_back(index[mine].tolist()), strict=True):
            with np.errstate(invalid="ignore"):
                original = way.boxes(boxes[row]) if originals is None else originals[row]
            kept, detections = self._detections(int(index[row]), original, scores[row], classes[row])
            for at, detection in zip(kept, detections, strict=True) if masks is not None else ():
                on_canvas = way.form.boxes_to_pixels(boxes[row, at])
                pasted = paste_warped_mask(masks[row, at], on_canvas, original[at], way.warp)
                detection["segmentation"] = _rle(pasted)
            self._mine[int(index[row])] = detections
        self._added.update(index[rows].tolist())
        self._with_masks = masks is not None

    def results(self, iou_type: Literal["bbox", "segm"] = "bbox") -> list[dict[str, Any]]:
        """The detections in COCO's results format, ready for `json.dump`: the dataset's own ids and pixels.

        "segm" leaves the boxes out, since pycocotools would take each mask's size from its box.
        """
        if iou_type != "bbox" and (iou_type != "segm" or self._with_masks is False):
            raise ValueError(f'iou_type={iou_type!r} is not valid. Give "bbox", or "segm" if add was given masks.')
        if self._classes is _NO_CLASSES and not self._one_class:
            counters.count(
                "categories_unknown",
                "These images have no classes, so category_id is right only for a model trained on COCO's ids or on "
                "ids from 1 without gaps. Give CocoEvaluator the training source as classes=.",
            )
        renamed, results = {} if self._one_class else self._classes.category_ids, []
        # A model may predict a class that the dataset lacks, under a number that the dataset gives to another.
        foreign = set(renamed.values()) - renamed.keys()
        for record, detections in sorted(gathered(self._mine).items()):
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
        return results if iou_type == "bbox" else [{k: v for k, v in each.items() if k != "bbox"} for each in results]

    def scores(self) -> dict[str, float]:
        """COCO's twelve numbers over the images added: AP, AP50, ... and, with masks, mask_AP, mask_AP50, ...

        One is -1 where the ground truth has no object that it applies to.
        """
        if not self._added:
            raise ValueError("There is nothing to score. Call add for each batch first.")
        needed = ["boxes", "masks"] if self._with_masks else ["boxes"]
        require_fields(self._source, needed, "Scoring", "Use results() to write the detections out.")
        for number, name in self._source.class_names.items():
            if (trained := self._classes.class_names.get(number, name)) != name:
                raise ConfigError(
                    f"Class {number} is {name!r} in this dataset and {trained!r} in classes=. Open this one with "
                    "class_names= from the other."
                )
        objects = parallel_map(self._ground_truth, self._mine, remote=self._source.remote)
        truth = gathered(dict(zip(self._mine, objects, strict=True)))
        detections = gathered(self._mine)
        # pycocotools breaks ties between scores by image id, and cannot sort ids that are huge or of mixed types.
        ids = {record: self._source.id_at(record) for record in sorted(truth)}
        order = sorted(ids, key=lambda record: (isinstance(ids[record], str), ids[record]))
        scores = _score(truth, detections, order, "bbox")
        if self._with_masks:
            scores |= {f"mask_{name}": value for name, value in _score(truth, detections, order, "segm").items()}
        return scores

    def _ways_back(self, records: list[int]) -> list[WayBack]:
        ways = ways_back(self._builder, [(record, *self._builder.plan.place_of(record)) for record in records])
        for record, way in zip(records, ways, strict=True):
            if way.renumbered_by and not self._one_class and not self._overrides("original_classes"):
                raise ConfigError(
                    f"{self._source.locate(record)}: The transform {way.renumbered_by!r} changed classes, so the "
                    "detections' would not be the dataset's. Change them in the source with source.map_classes, or use "
                    "transforms.MapClasses or transforms.MergeClasses."
                )
        return ways

    def _overrides(self, method: str) -> bool:
        """Whether a user's recipe has its own."""
        return not getattr(type(self._recipe), method, Detector).__module__.startswith("jaxinput.")

    def _own_originals(self, boxes: np.ndarray, batch: Batch) -> np.ndarray | None:
        if not self._overrides("original_boxes"):
            return None
        small = {key: on_host(value) for key, value in batch.items() if value.ndim <= 2}
        with np.errstate(invalid="ignore"):  # Padding rows have no scale.
            return np.asarray(self._recipe.original_boxes(boxes, small))  # type: ignore[attr-defined]

    def _detections(
        self, record: int, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray
    ) -> tuple[np.ndarray, list[dict[str, Any]]]:
        """The entries that count, and those as results."""
        used, finite = classes >= 1, np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
        if broken := int(np.count_nonzero(used & ~finite)):
            message = f"{self._source.locate(record)}: A predicted box or score is not finite, and was left out."
            counters.count("detections_not_finite", message, broken)
        kept = np.flatnonzero(used & finite)
        numbers = classes[kept].astype(np.int32)
        if self._overrides("original_classes"):
            numbers = np.asarray(self._recipe.original_classes(numbers, self._classes))  # type: ignore[attr-defined]
        elif not self._one_class:
            numbers = original_classes(numbers, self._transforms, self._classes.class_names)
        columns = numbers.tolist(), _as_bboxes(boxes[kept]), scores[kept].tolist()
        return kept, [{"category_id": c, "bbox": b, "score": s} for c, b, s in zip(*columns, strict=True)]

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
