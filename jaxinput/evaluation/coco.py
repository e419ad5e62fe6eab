"""The way back: predictions on batches become COCO results and COCO scores, on any number of hosts."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from pycocotools import mask as coco_mask

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.evaluation.gathering import gathered
from jaxinput.evaluation.precision import KEYS, Entry, Image, IouType, Precision, mean_of_known
from jaxinput.example import original_size, require
from jaxinput.loading.loader import Loader
from jaxinput.loading.originals import WayBack, on_host, ways_back
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.ops.pasting import paste_warped_mask
from jaxinput.parallel import parallel_map
from jaxinput.recipes.base import require_fields
from jaxinput.recipes.classification import Classification
from jaxinput.recipes.detectors import Detector
from jaxinput.settings import Positive, convert
from jaxinput.source import Source, image_size
from jaxinput.sources.shrinking import with_original_annotations
from jaxinput.transforms.base import Batch
from jaxinput.transforms.class_map import MergeClasses, original_classes
from jaxinput.user_source import UserSource, as_source

_FIELDS: Mapping[IouType, str] = {"bbox": "boxes", "segm": "masks", "keypoints": "keypoints", "quad": "quads"}
_PREFIXES = {"bbox": "", "segm": "mask_", "keypoints": "keypoint_", "quad": "quad_"}
_LVIS_LISTS = ("negative_classes", "not_exhaustive_classes")
_NO_CLASSES = UserSource(())


class CocoEvaluator:
    """Collects the detections of one pass over `loader`, which is in "eval" or "predict" mode.

    It serves any recipe or list with boxes. Every host must make the same calls, and gets the same answers. The hosts
    share out the work.

    Args:
        classes: The source that the model was trained on, whose classes the detections have. By default that is
            the loader's, which bare images cannot tell.
        keypoint_sigmas: How loosely each keypoint is matched. By default they are COCO's for 17 keypoints, and 1 / K
            for another count K.
    """

    def __init__(self, loader: Loader, *, classes: Any = None, keypoint_sigmas: Sequence[float] | None = None) -> None:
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
        self._mine: dict[int, list[Entry]] = {}
        self._kinds: list[IouType] | None = None
        self._sigmas = convert(keypoint_sigmas, tuple[Positive, ...] | None, "keypoint_sigmas")
        with contextlib.suppress(DataError):  # A bad record is reported, or skipped, by the loader.
            self._ways_back(self._builder.plan.members(self._builder.plan.bucket(0), 1))

    def add(
        self,
        batch: Batch,
        boxes: Any,
        scores: Any,
        classes: Any,
        masks: Any = None,
        *,
        keypoints: Any = None,
        quads: Any = None,
    ) -> None:
        """Takes the detections of a global batch, as NumPy arrays or as `jax.Array`s with any sharding.

        Args:
            batch: As the loader gave it. Rows that are not `valid` are left out.
            boxes: [B, K, 4] on the batch's images, as the batch holds boxes or `recipe.decode_boxes` gives them.
            scores: [B, K].
            classes: [B, K], numbered as in the batch, from 1. A lower number marks an unused entry.
            masks: [B, K, h, w] probabilities, each spanning its box.
            keypoints, quads: [B, K, P, 2] and [B, K, 4, 2], as the batch holds them. A third column is ignored.
        """
        boxes, scores, classes = (on_host(each).astype(np.float64) for each in (boxes, scores, classes))
        masks = None if masks is None else on_host(masks)
        index, rows = on_host(batch["index"]), np.flatnonzero(on_host(batch["valid"]))
        _check_predictions(len(index), boxes, scores, classes, masks)
        points = _checked_points(boxes.shape[:2], keypoints=keypoints, quad=quads)
        kinds = [kind for kind in KEYS if kind == "bbox" or kind in points or (kind == "segm" and masks is not None)]
        for kind in sorted(set(kinds) ^ set(self._kinds or kinds)):
            raise ValueError(f"Give {_FIELDS[kind]} with every batch, or with none.")
        if again := self._added.intersection(index[rows].tolist()):
            raise ValueError(f"Record {min(again)} was added before. Make a new CocoEvaluator for each pass.")
        mine, originals = rows[jax.process_index() :: jax.process_count()].tolist(), self._own_originals(boxes, batch)
        for row, way in zip(mine, self._ways_back(index[mine].tolist()), strict=True):
            with np.errstate(invalid="ignore"):
                original = way.boxes(boxes[row]) if originals is None else originals[row]
                places = {kind: way.points(each[row], _FIELDS[kind]) for kind, each in points.items()}
            sound = np.all([np.isfinite(each).all(axis=(1, 2)) for each in places.values()], axis=0)
            kept, detections = self._detections(
                int(index[row]), original, np.where(sound, scores[row], np.nan), classes[row]
            )
            for kind, each in places.items():
                for at, detection in zip(kept, detections, strict=True):
                    detection[kind] = _flat(each[at])
            for at, detection in zip(kept, detections, strict=True) if masks is not None else ():
                on_canvas = way.form.boxes_to_pixels(boxes[row, at])
                pasted = paste_warped_mask(masks[row, at], on_canvas, original[at], way.warp)
                detection["segmentation"] = _rle(pasted)
            self._mine[int(index[row])] = detections
        self._added.update(index[rows].tolist())
        self._kinds = kinds

    def results(self, iou_type: IouType = "bbox") -> list[dict[str, Any]]:
        """The detections in COCO's results format, ready for `json.dump`: the dataset's own ids and pixels.

        The other types leave the boxes out, since pycocotools would take each detection's size from its box.
        """
        self._check_given(iou_type)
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

    def scores(self, *, federated: bool = False) -> dict[str, float]:
        """COCO's twelve numbers over the images added: AP, AP50, ... Masks add mask_AP and so on, keypoints
        keypoint_AP, and quads quad_AP. One is -1 where the ground truth has no object that it applies to.

        Args:
            federated: Score by LVIS's rules, which add APr, APc and APf.
        """
        images = self._images(federated=federated)
        scores: dict[str, float] = {}
        for kind in self._kinds or ():
            precision = Precision(images, kind, federated=federated, sigmas=self._sigmas)
            own, groups = precision.scores(), self._source.class_frequencies
            for group in "rcf" if federated else ():
                own[f"AP{group}"] = mean_of_known(
                    [ap for n, ap in precision.by_class().items() if groups.get(n) == group]
                )
            scores |= {_PREFIXES[kind] + name: value for name, value in own.items()}
        return scores

    def class_scores(self, iou_type: IouType = "bbox", *, federated: bool = False) -> dict[int, float]:
        """The AP of each class that has objects, by its number in the source's `class_names`. Their mean is the AP."""
        self._check_given(iou_type)
        return Precision(
            self._images(federated=federated), iou_type, federated=federated, sigmas=self._sigmas
        ).by_class()

    def _check_given(self, iou_type: IouType) -> None:
        if iou_type not in (self._kinds or KEYS):
            raise ValueError(
                f'iou_type={iou_type!r} is not valid. Give "bbox"; or "segm", "keypoints" or "quad" if add was given '
                "masks, keypoints or quads."
            )

    def _images(self, *, federated: bool) -> list[Image]:
        """The detections and the ground truth of all hosts."""
        if self._kinds is None or not self._added:
            raise ValueError("There is nothing to score. Call add for each batch first.")
        needed = [_FIELDS[kind] for kind in self._kinds]
        require_fields(self._source, needed, "Scoring", "Use results() to write the detections out.")
        require_fields(self._source, _LVIS_LISTS if federated else (), "Federated AP", "It is for LVIS's annotations.")
        for number, name in self._source.class_names.items():
            if (trained := self._classes.class_names.get(number, name)) != name:
                raise ConfigError(
                    f"Class {number} is {name!r} in this dataset and {trained!r} in classes=. Open this one with "
                    "class_names= from the other."
                )
        truths = parallel_map(self._ground_truth, self._mine, remote=self._source.remote)
        images: dict[int, list[Any]] = gathered(
            {record: [own, *truth] for (record, own), truth in zip(self._mine.items(), truths, strict=True)}
        )
        # pycocotools breaks ties between scores by image id, and cannot sort ids that are huge or of mixed types.
        ids = {record: self._source.id_at(record) for record in sorted(images)}
        order = sorted(ids, key=lambda record: (isinstance(ids[record], str), ids[record]))
        return [Image(*images[record]) for record in order]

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
            message = f"{self._source.locate(record)}: A predicted box, point or score is not finite, and was left out."
            counters.count("detections_not_finite", message, broken)
        kept = np.flatnonzero(used & finite)
        numbers = classes[kept].astype(np.int32)
        if self._overrides("original_classes"):
            numbers = np.asarray(self._recipe.original_classes(numbers, self._classes))  # type: ignore[attr-defined]
        elif not self._one_class:
            numbers = original_classes(numbers, self._transforms, self._classes.class_names)
        columns = numbers.tolist(), _as_bboxes(boxes[kept]), scores[kept].tolist()
        return kept, [{"category_id": c, "bbox": b, "score": s} for c, b, s in zip(*columns, strict=True)]

    def _ground_truth(self, record: int) -> list[Any]:
        """The record's objects as they are stored (unclipped, with crowds, however many), and LVIS's two lists."""
        example, kinds = self._source[record], self._kinds or ()
        try:
            if "segm" not in kinds:
                example = {key: value for key, value in example.items() if key != "masks"}
            example = with_original_annotations(example)
            boxes = np.asarray(require(example, "boxes", "Scoring"), np.float64).reshape(-1, 4)
            classes, bboxes = require(example, "classes", "Scoring"), _as_bboxes(boxes)
            masks = require(example, "masks", "Scoring masks") if "segm" in kinds and len(boxes) else None
            size = (0, 0) if masks is None else original_size(example, image_size(example))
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
                if "quad" in kinds:
                    entry["quad"] = _flat(np.asarray(require(example, "quads", "Scoring")[at])[:, :2])
                if "keypoints" in kinds:
                    points = _with_visibility(np.asarray(require(example, "keypoints", "Scoring")[at]))
                    entry |= {"keypoints": _flat(points), "num_keypoints": int(np.count_nonzero(points[:, 2] > 0))}
                objects.append(entry)
        except DataError as error:
            raise error.at(self._source.locate(record)) from None
        return [objects, *(np.asarray(example.get(key, ()), int).tolist() for key in _LVIS_LISTS)]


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


def _checked_points(leading: tuple[int, ...], **given: Any) -> dict[Any, np.ndarray]:
    """float64 copies of those that are given. All keypoints count as visible."""
    points = {kind: on_host(each).astype(np.float64) for kind, each in given.items() if each is not None}
    for kind, each in points.items():
        count = 4 if kind == "quad" else max(each.shape[2], 1) if each.ndim == 4 else "P"
        if each.shape not in ((*leading, count, 2), (*leading, count, 3)):
            name = "quads" if kind == "quad" else kind
            raise ValueError(f"{name} must be [{leading[0]}, {leading[1]}, {count}, 2], not {list(each.shape)}.")
        points[kind] = each[..., :2] if kind == "quad" else _with_visibility(each[..., :2])
    return points


def _with_visibility(points: np.ndarray) -> np.ndarray:
    return points if points.shape[-1] == 3 else np.concatenate([points, np.ones_like(points[..., :1])], axis=-1)


def _as_bboxes(boxes: np.ndarray) -> list[list[float]]:
    """(ymin, xmin, ymax, xmax) as COCO's (x, y, width, height)."""
    top, left, bottom, right = boxes.T
    return np.stack([left, top, right - left, bottom - top], axis=1).tolist()


def _rle(mask: np.ndarray) -> dict[str, Any]:
    return {"size": list(mask.shape), "counts": coco_mask.encode(np.asfortranarray(mask))["counts"].decode()}


def _flat(points: np.ndarray) -> list[float]:
    """[P, 2 or 3] points, (y, x) first, as COCO lists them: x, y and any visibility."""
    return np.concatenate([points[:, 1::-1], points[:, 2:]], axis=1, dtype=np.float64).ravel().tolist()
