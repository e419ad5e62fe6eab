"""SSD's input, as in the MLPerf submissions for TPUs."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from jaxinput import transforms as t
from jaxinput.coco_classes import COCO_IDS
from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.recipes.base import Mode
from jaxinput.recipes.buckets import Buckets
from jaxinput.recipes.detectors import AnchorDetector
from jaxinput.recipes.images import ImageRecipe
from jaxinput.settings import Count, Probability, Threshold, settings_of
from jaxinput.source import Source
from jaxinput.transforms.base import Batch, Transform
from jaxinput.transforms.class_map import ClassIds, MapClasses, outside_the_map
from jaxinput.transforms.colour_jitter import HueShift
from jaxinput.transforms.default_boxes import BOX_CODER, DefaultBoxes, FractionalGroundTruth, RawShape, TargetsAsBoxes


@dataclasses.dataclass(frozen=True, kw_only=True)
class SSD(AnchorDetector, DefaultBoxes):
    """The defaults are SSD-300's. Anchors, decoded boxes and the ground truth are in fractions of the image.

    Attributes:
        matched_threshold: The least IoU at which a default box is positive.
        class_ids: The source's ids of the classes 1, 2, 3 and so on. By default they come from its `class_names`.
        min_ious: See `transforms.RandomIoUCrop`. With none, nothing is cropped.
        brightness, contrast, saturation, hue: See `transforms.ColorJitter`. With all at 0, the step is left out.
        decoded_boxes: In training, add the boxes that the targets decode to, for drawing.
        skip_empty_during_training: Leave out the images that have no box.
    """

    class_ids: ClassIds | None = None
    min_ious: tuple[Probability, ...] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
    brightness: Probability = 0.125
    contrast: Probability = 0.5
    saturation: Probability = 0.5
    hue: HueShift = 0.05
    matched_threshold: Threshold = 0.5
    decoded_boxes: bool = False
    skip_empty_during_training: bool = True
    max_instances_per_image: Count = 200

    spellings: ClassVar[Mapping[str, str]] = {
        **ImageRecipe.spellings,
        "transpose_input": 'layout="HWCN" with transpose_labels=True, or layout="HWNC"',
        "visualize_dataloader": "decoded_boxes",
        "max_num_instances": "max_instances_per_image",
        "num_classes": "class_ids, or no setting: the classes come from source.class_names",
        "eval_samples": "no setting: evaluation gives every record once, and `valid` marks the padding",
    }
    box_coder: ClassVar[BoxCoder] = BOX_CODER
    _undone_by_original_boxes: ClassVar[tuple[type, ...]] = (t.Squeeze, t.LimitSize)

    def validate(self) -> None:
        super().validate()
        self._layout().check_canvas(*self._canvas)

    def class_map(self, source: Source) -> tuple[int, ...]:
        """The source's ids of the classes 1, 2, 3 and so on. A model needs one more output, for the background."""
        step = self._class_step("eval") or MapClasses(class_ids=self.class_ids)
        return step.ids_for(getattr(source, "class_names", {}))

    def _scales(self, batch: Batch) -> Any:
        return batch["raw_shape"][:, None, np.array([0, 1, 0, 1])].astype(np.float32)

    @property
    def _canvas(self) -> tuple[int, int]:
        return self.image_size, self.image_size

    def _labeller(self) -> t.LabelDefaultBoxes:
        return t.LabelDefaultBoxes(
            **settings_of(self, DefaultBoxes),
            matched_threshold=self.matched_threshold,
            decoded_boxes=self.decoded_boxes,
        )

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, evaluate = mode == "train", mode == "eval"
        crop = t.RandomIoUCrop(image_size=self.image_size, min_ious=self.min_ious)
        jitter = t.ColorJitter(
            brightness=self.brightness, contrast=self.contrast, saturation=self.saturation, hue=self.hue
        )
        return [
            t.Decode(masks="masks" in self.keep, scaled=self.scaled_decoding),
            None if train else RawShape(),
            self._clean_boxes(mode),
            MapClasses(class_ids=self.class_ids) if train or evaluate else None,
            crop if train else t.Squeeze(image_size=self.image_size, interpolation="legacy"),
            t.RandomFlip() if train and self.input_rand_hflip else None,
            jitter if train and any((self.brightness, self.contrast, self.saturation, self.hue)) else None,
            self._normalize(),
            self._labeller() if train else None,
            FractionalGroundTruth() if evaluate else None,
            self._pad_instances(fill=0) if evaluate or self._kept(mode) else None,
            TargetsAsBoxes() if train else None,
            t.Cast(dtype=self.dtype),
            self._layout(batch_last_keys=("boxes",) if train and self.transpose_labels else ()),
        ]

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        labels = () if mode == "predict" else ("boxes", "classes", "num_matched_boxes", "decoded_boxes")
        return ("images", *labels, "source_ids", "raw_shape")

    def check_source(self, source: Source, mode: Mode) -> None:
        super().check_source(source, mode)
        step = self._class_step(mode)
        if step is None:
            return
        ids = step.ids_for(source.class_names)
        if not step.class_ids and ids != COCO_IDS and ids[-1] != len(ids):
            logger.warning(
                "The dataset's %d class ids have gaps, so SSD renumbers them from 1 in rising order. If another "
                "split names other classes, give both the same class_ids=.",
                len(ids),
            )
        # The index can tell only if the source has one, and no step of the user's can change the classes first.
        steps = self.transforms(mode)
        indexed = source._is_indexed("instance_classes")
        if indexed and not any(isinstance(other, t.Apply) for other in steps[: steps.index(step)]):
            records, classes = source.instance_classes()
            outside = np.flatnonzero((classes > 0) & ~np.isin(classes, ids))
            if len(outside):
                where = source.locate(int(records[outside[0]]))
                raise ConfigError(f"{where}: {outside_the_map(classes[outside[0]], ids)}")

    def make_buckets(self, source: Source, mode: Mode) -> Buckets:
        assignment = np.zeros(len(source), np.int8)
        if mode == "train" and self.skip_empty_during_training:
            assignment[source.instance_counts() == 0] = -1
            if count := np.count_nonzero(assignment):
                logger.warning("Training leaves out the %d of %d images that have no box.", count, len(source))
        return Buckets(assignment)

    def _class_step(self, mode: Mode) -> MapClasses | None:
        return next((step for step in self.transforms(mode) if isinstance(step, MapClasses)), None)
