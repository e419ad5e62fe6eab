"""Average precision by pycocotools: of boxes, masks, keypoints and turned boxes, by COCO's rules or by LVIS's."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jaxinput.errors import ConfigError
from jaxinput.ops import quads

IouType = Literal["bbox", "segm", "keypoints", "quad"]
#: The key of an annotation or a result that each type compares.
KEYS: Mapping[IouType, str] = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints", "quad": "quad"}
_LVIS_DETECTIONS = 300
_AREAS = {"small": "s", "medium": "m", "large": "l"}

Entry = dict[str, Any]


class Image(NamedTuple):
    """One image's COCO annotations and results. Their `category_id` is the pipeline's, and they have no `image_id`."""

    detections: list[Entry]
    objects: list[Entry]
    #: For LVIS: the classes that are known to be absent, and those of which some objects have no annotation.
    negative_classes: list[int]
    not_exhaustive_classes: list[int]


class Precision:
    """Matches the detections of `images`, whose order breaks ties between scores."""

    def __init__(
        self, images: Sequence[Image], kind: IouType, *, federated: bool = False, sigmas: Sequence[float] | None = None
    ) -> None:
        if federated:
            images = [image._replace(detections=_verifiable(image)) for image in images]
        with contextlib.redirect_stdout(io.StringIO()):
            found = _indexed([image.detections for image in images], kind)
            truth = _indexed([image.objects for image in images], kind)
            evaluation = (_QuadEval if kind == "quad" else COCOeval)(truth, found, "bbox" if kind == "quad" else kind)
            if kind == "keypoints":
                _set_sigmas(evaluation, sigmas)
            if federated or kind == "quad":  # An aerial picture may hold thousands of one class.
                evaluation.params.maxDets = [_LVIS_DETECTIONS if federated else 2**31]
            evaluation.evaluate()
            for match in filter(None, evaluation.evalImgs if federated else ()):
                if match["category_id"] in images[match["image_id"]].not_exhaustive_classes:
                    match["dtIgnore"] = match["dtIgnore"] | (match["dtMatches"] == 0)
            evaluation.accumulate()
        self._params, self._precision, self._recall = (
            evaluation.params,
            *map(evaluation.eval.get, ("precision", "recall")),
        )

    def scores(self) -> dict[str, float]:
        """The numbers of pycocotools' summary. One is -1 where no object is of its kind."""
        precision, recall, limits = self._precision[..., -1], self._recall[..., -1], self._params.maxDets
        areas = {_AREAS[name]: at for at, name in enumerate(self._params.areaRngLbl) if at}
        scores = {"AP": precision[..., 0], "AP50": precision[0, ..., 0], "AP75": precision[5, ..., 0]}
        scores |= {f"AP{name}": precision[..., at] for name, at in areas.items()}
        if len(limits) > 1:
            scores |= {f"AR{limit}": self._recall[..., 0, at] for at, limit in enumerate(limits)}
        else:
            scores |= {"AR": recall[..., 0], "AR50": recall[0, ..., 0], "AR75": recall[5, ..., 0]}
        scores |= {f"AR{name}": recall[..., at] for name, at in areas.items()}
        return {name: mean_of_known(values) for name, values in scores.items()}

    def by_class(self) -> dict[int, float]:
        """The AP of each class that has objects."""
        scores = (mean_of_known(each) for each in np.moveaxis(self._precision[..., 0, -1], -1, 0))
        return {int(number): score for number, score in zip(self._params.catIds, scores, strict=True) if score >= 0}


def mean_of_known(values: Any) -> float:
    known = np.asarray(values)[np.asarray(values) > -1]
    return float(known.mean()) if known.size else -1.0


class _QuadEval(COCOeval):
    def computeIoU(self, image: int, category: int) -> Any:
        objects, found = self._gts[image, category], sorted(self._dts[image, category], key=lambda each: -each["score"])
        if not objects or not found:
            return []
        ours, theirs = (np.array([each["quad"] for each in side], float).reshape(-1, 4, 2) for side in (found, objects))
        shared, own, crowds = (
            quads.shared_areas(ours, theirs),
            quads.areas(ours)[:, None],
            [o["iscrowd"] for o in objects],
        )
        return shared / np.where(crowds, own, own + quads.areas(theirs) - shared).clip(1e-12)


def _set_sigmas(evaluation: COCOeval, sigmas: Sequence[float] | None) -> None:
    entries = [each for side in (evaluation.cocoGt, evaluation.cocoDt) for each in side.dataset["annotations"]]
    counts = {len(each["keypoints"]) // 3 for each in entries} | (set() if sigmas is None else {len(sigmas)})
    if len(counts) > 1:
        raise ConfigError(
            f"The dataset, the predictions and keypoint_sigmas differ in their keypoints: {sorted(counts)}."
        )
    for count in counts:
        if sigmas is not None or count != len(evaluation.params.kpt_oks_sigmas):
            evaluation.params.kpt_oks_sigmas = np.full(count, 1 / count) if sigmas is None else np.array(sigmas, float)


def _verifiable(image: Image) -> list[Entry]:
    """Of an image's best detections, those whose classes are known to be present or absent."""
    known = {*image.negative_classes, *(each["category_id"] for each in image.objects)}
    best = sorted(image.detections, key=lambda each: -each["score"])[:_LVIS_DETECTIONS]
    return [each for each in best if each["category_id"] in known]


def _area(entry: Entry, kind: IouType) -> float:
    """As `COCO.loadRes` measures a result."""
    if kind == "segm":
        return float(coco_mask.area(entry["segmentation"]))
    if kind == "keypoints":
        return float(np.ptp(np.reshape(entry["keypoints"], (-1, 3))[:, :2], axis=0).prod())
    return (
        float(quads.areas(np.reshape(entry["quad"], (1, 4, 2)))[0])
        if kind == "quad"
        else entry["bbox"][2] * entry["bbox"][3]
    )


def _indexed(entries: Sequence[list[Entry]], kind: IouType) -> COCO:
    """A dataset whose image ids are places in `entries`. `COCO.loadRes` would fail on an empty list of results."""
    images, annotations = [{"id": place} for place in range(len(entries))], []
    for image, own in zip(images, entries, strict=True):
        for entry in (each for each in own if KEYS[kind] in each):
            if kind == "segm":
                image["height"], image["width"] = entry["segmentation"]["size"]
            area = entry["area"] if "area" in entry and kind != "quad" else _area(entry, kind)
            annotations.append({**entry, "area": area, "image_id": image["id"]})
    for number, annotation in enumerate(annotations, 1):  # The id 0 would read as "not matched".
        annotation["id"] = number
    categories = [{"id": number} for number in {annotation["category_id"] for annotation in annotations}]
    coco = COCO()
    coco.dataset = {"images": images, "annotations": annotations, "categories": categories}
    coco.createIndex()
    return coco
