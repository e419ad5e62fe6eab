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
from jaxinput.recipes.base import Buckets, Mode
from jaxinput.recipes.images import Detector, ImageRecipe
from jaxinput.settings import Count, Probability, Threshold
from jaxinput.source import Source
from jaxinput.transforms.base import Batch, Transform
from jaxinput.transforms.class_map import NUMBERING, ClassIds, MapClasses, numbering, outside_the_map
from jaxinput.transforms.colour_jitter import HueShift
from jaxinput.transforms.default_boxes import BOX_CODER, DefaultBoxes, FractionalGroundTruth, RawShape, TargetsAsBoxes
from jaxinput.user_source import UserSource


@dataclasses.dataclass(frozen=True, kw_only=True)
class SSD(DefaultBoxes, Detector):
    """The defaults are SSD-300's. Anchors, decoded boxes and the ground truth are in fractions of the image.

    Attributes:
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

    def validate(self) -> None:
        super().validate()
        self._shared(t.Layout).check_canvas(self.image_size, self.image_size)

    def class_map(self, source: Source) -> tuple[int, ...]:
        """The source's ids of the classes 1, 2, 3 and so on. A model needs one more output, for the background."""
        step = self._class_step("eval") or self._shared(MapClasses)
        return step.ids_for(getattr(source, "class_names", {}))

    def original_boxes(self, boxes: Any, batch: Batch) -> Any:
        return boxes * batch["raw_shape"][:, None, np.array([0, 1, 0, 1])].astype(np.float32)

    def original_classes(self, classes: Any, source: Source) -> Any:
        """The inverse of the class map, as int32 in NumPy or JAX. 0 stays 0, and an unknown class gives -1."""
        classes = classes if hasattr(classes, "__array_namespace__") else np.asarray(classes)
        if self._class_step("eval") is None:
            return classes.astype(np.int32)
        table = classes.__array_namespace__().asarray(np.array((0, *self.class_map(source), -1), np.int32))
        return table[classes.astype(np.int32).clip(-1, len(table) - 1)]

    def _transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, evaluate = mode == "train", mode == "eval"
        jitter = any((self.brightness, self.contrast, self.saturation, self.hue))
        return [
            t.Decode(masks="masks" in self.keep, scaled=self.scaled_decoding),
            None if train else RawShape(),
            self._shared(t.CleanBoxes, required=train or evaluate),
            self._shared(MapClasses) if train or evaluate else None,
            self._shared(t.RandomIoUCrop) if train else self._shared(t.Squeeze, interpolation="legacy"),
            t.RandomFlip() if train and self.input_rand_hflip else None,
            self._shared(t.ColorJitter) if train and jitter else None,
            self._shared(t.Normalize),
            self._shared(t.LabelDefaultBoxes) if train else None,
            FractionalGroundTruth() if evaluate else None,
            self._shared(t.PadInstances, strict=self.strict_instances, fill=0) if evaluate or self._kept() else None,
            TargetsAsBoxes() if train else None,
            self._shared(t.Cast),
            self._shared(t.Layout, batch_last_keys=("boxes",) if train and self.transpose_labels else ()),
        ]

    def _outputs(self, mode: Mode) -> tuple[str, ...]:
        labels = () if mode == "predict" else ("boxes", "classes", "num_matched_boxes", "decoded_boxes")
        return ("images", *labels, "source_ids", "raw_shape")

    def _check(self, source: Source, mode: Mode) -> None:
        super()._check(source, mode)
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
        indexed = type(source).instance_classes not in (Source.instance_classes, UserSource.instance_classes)
        if indexed and not any(isinstance(other, t.Apply) for other in steps[: steps.index(step)]):
            records, classes = source.instance_classes()
            outside = np.flatnonzero((classes > 0) & ~np.isin(classes, ids))
            if len(outside):
                where = source.locate(int(records[outside[0]]))
                raise ConfigError(f"{where}: {outside_the_map(classes[outside[0]], ids)}")

    def _buckets(self, source: Source, mode: Mode) -> Buckets:
        """One group, which also carries the source's class map to every example."""
        assignment = np.zeros(len(source), np.int8)
        if mode == "train" and self.skip_empty_during_training:
            assignment[source.instance_counts() == 0] = -1
            if count := np.count_nonzero(assignment):
                logger.warning("Training leaves out the %d of %d images that have no box.", count, len(source))
        step = self._class_step(mode)
        return Buckets(assignment, [{NUMBERING: numbering(step.ids_for(source.class_names))} if step else {}])

    def _class_step(self, mode: Mode) -> MapClasses | None:
        return next((step for step in self.transforms(mode) if isinstance(step, MapClasses)), None)
