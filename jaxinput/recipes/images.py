"""The settings that image recipes share, and those that detectors add."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from jaxinput.ops.anchors import Anchors
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.recipes.base import Mode, Recipe, require_fields
from jaxinput.settings import Channels, Count
from jaxinput.source import Source
from jaxinput.transforms.base import Batch
from jaxinput.transforms.batch_steps import LayoutName
from jaxinput.transforms.values import IMAGENET_MEAN, IMAGENET_STDDEV


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageRecipe(Recipe):
    """
    Attributes:
        mean_rgb, stddev_rgb: Images become (pixel - mean) / stddev, for pixels in 0..255.
        input_rand_hflip: Mirror half of the training images.
        scaled_decoding: See `transforms.Decode`.
        layout, space_to_depth, merge_rows: See `transforms.Layout`.
    """

    mean_rgb: Channels = IMAGENET_MEAN
    stddev_rgb: Channels = IMAGENET_STDDEV
    input_rand_hflip: bool = True
    scaled_decoding: bool = False
    layout: LayoutName = "NHWC"
    space_to_depth: Count = 1
    merge_rows: bool = False

    spellings: ClassVar[Mapping[str, str]] = {
        **Recipe.spellings,
        "data_format": 'layout="NCHW" for channels_first',
        "transpose_input": 'layout="HWCN" or layout="HWNC"',
        "conv0_space_to_depth_block_size": "space_to_depth",
        "use_space_to_depth": "space_to_depth=2",
        "aug_rand_hflip": "input_rand_hflip",
    }
    presentation: ClassVar[frozenset[str]] = Recipe.presentation | {
        "layout",
        "space_to_depth",
        "merge_rows",
        "transpose_labels",
    }

    def _check(self, source: Source, mode: Mode) -> None:
        require_fields(source, ["image"], type(self).__name__, "Choose a recipe for that kind of data.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detector(ImageRecipe):
    """
    Attributes:
        max_instances_per_image: The length of the padded tables. Targets use all instances.
        strict_instances: Raise an error for an image with more, instead of counting what is cut.
        instance_keys: Further fields with one entry per box. They are filtered and padded with it, and kept.
        transpose_labels: Move the batch axis of the anchor targets to the end.
    """

    max_instances_per_image: Count = 100
    strict_instances: bool = False
    instance_keys: tuple[str, ...] = ()
    transpose_labels: bool = False

    spellings: ClassVar[Mapping[str, str]] = {
        **ImageRecipe.spellings,
        "train_scale_min": "jitter_min",
        "train_scale_max": "jitter_max",
        "aug_scale_min": "jitter_min",
        "aug_scale_max": "jitter_max",
        "skip_crowd": "skip_crowd_during_training",
        "max_num_instances": "max_instances_per_image",
        "num_classes": "no setting: the input does not depend on it, and source.class_names lists the classes",
    }
    box_coder: ClassVar[BoxCoder] = BoxCoder()

    @property
    @abc.abstractmethod
    def anchors(self) -> Anchors:
        """`anchors.boxes` is [A, 4], in the order of the targets; `anchors.level_shapes` gives the grids."""

    def decode_boxes(self, targets: Any, anchors: Anchors | None = None) -> Any:
        """The inverse of the box coding: [..., A, 4] targets or predictions as boxes, in NumPy or JAX.

        The levels must be flattened and joined in order. The boxes are in the anchors' units.
        """
        return self.box_coder.decode(targets, (self.anchors if anchors is None else anchors).boxes)

    def original_boxes(self, boxes: Any, batch: Batch) -> Any:
        """[B, K, 4] boxes as `decode_boxes` gives them, on an evaluation batch, in the original images' pixels."""
        return boxes * batch["image_scales"][:, None, None]

    def original_classes(self, classes: Any, source: Source) -> Any:
        """The batch's class ids (from 1) as the source's. They differ only where a recipe renumbers them."""
        return classes

    def _kept(self) -> tuple[str, ...]:
        return self.keep + self.instance_keys

    def _check(self, source: Source, mode: Mode) -> None:
        super()._check(source, mode)
        if mode != "predict":
            require_fields(
                source,
                ["boxes"],
                f"{type(self).__name__} in {mode} mode",
                'For bare images, use mode="predict".',
            )
