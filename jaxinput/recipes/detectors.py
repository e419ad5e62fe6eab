"""The bases of detectors, without anchors and with them."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.ops.anchors import Anchors
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.recipes.base import Mode, require_fields
from jaxinput.recipes.images import ImageRecipe
from jaxinput.settings import Count, height_width
from jaxinput.source import Source
from jaxinput.transforms.base import Batch
from jaxinput.transforms.class_map import original_classes
from jaxinput.transforms.labels import Labeller
from jaxinput.transforms.user import is_users

#: The geometry that `image_scales` alone undoes.
_SCALING = (
    t.ScaleJitter,
    t.FitLongSide,
    t.FitInside,
    t.FitShortLong,
    t.SquareCrop,
    t.ShortSideCrop,
    t.LimitSize,
    t.Pad,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detector(ImageRecipe):
    """The base of a detector's recipe. A subclass gives `make_transforms`, and passes these settings on to them.

    Its batch has `images`, `boxes`, `classes`, `source_ids`, and the `outputs()` of its transforms.

    Attributes:
        max_instances_per_image: The length of the padded tables. Targets use all instances.
        strict_instances: Raise an error for an image with more, instead of counting what is cut.
    """

    max_instances_per_image: Count = 100
    strict_instances: bool = False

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

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return ("images", "source_ids") if mode == "predict" else ("images", "boxes", "classes", "source_ids")

    def check_source(self, source: Source, mode: Mode) -> None:
        super().check_source(source, mode)
        if mode != "predict":
            user = f"{type(self).__name__} in {mode} mode"
            require_fields(source, ["boxes"], user, 'For bare images, use mode="predict".')

    def original_classes(self, classes: Any, source: Source) -> Any:
        """The batch's class ids (from 1) as the source's, in NumPy or JAX. They differ after a `MapClasses`."""
        return original_classes(classes, self._evaluation, getattr(source, "class_names", {}))

    @functools.cached_property
    def _evaluation(self) -> list[Any]:
        return self.transforms("eval")

    def _clean_boxes(self, mode: Mode) -> t.CleanBoxes:
        return t.CleanBoxes(instance_keys=self.instance_keys, required=mode != "predict")

    def _pad_instances(self, fill: int = -1) -> t.PadInstances:
        count = self.max_instances_per_image
        return t.PadInstances(max_instances_per_image=count, strict=self.strict_instances, fill=fill)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnchorDetector(Detector):
    """A detector whose anchors and box coding are those of the labeller among its training transforms.

    Attributes:
        transpose_labels: Move the batch axis of the anchor targets to the end.
    """

    transpose_labels: bool = False

    box_coder: ClassVar[BoxCoder] = BoxCoder()
    _undone_by_original_boxes: ClassVar[tuple[type, ...]] = _SCALING

    @property
    def anchors(self) -> Anchors:
        """`anchors.boxes` is [A, 4], in the order of the targets; `anchors.level_shapes` gives the grids."""
        return self.anchors_for(self._labelling[1] or self._canvas)

    def anchors_for(self, size: tuple[int, int]) -> Anchors:
        """The anchors of a canvas of (height, width)."""
        return self._labelling[0].anchors_for(size)

    def decode_boxes(self, targets: Any, anchors: Anchors | None = None) -> Any:
        """The inverse of the box coding: [..., A, 4] targets or predictions as boxes, in NumPy or JAX.

        The levels must be flattened and joined in order. The boxes are in the anchors' units.
        """
        labeller = self._labelling[0]
        for other in self._evaluation if anchors is None else ():
            if isinstance(other, Labeller) and other != labeller:
                ours, theirs = (each.anchors_for(self._canvas).boxes for each in (labeller, other))
                if not np.array_equal(ours, theirs):
                    raise ConfigError(
                        "Training and evaluation label different anchors. Replace the labeller in both modes, or "
                        "pass the ones that you mean: decode_boxes(targets, labeller.anchors_for(canvas))."
                    )
        coder = self.box_coder if labeller == self._labeller() else labeller.box_coder
        return coder.decode(targets, (self.anchors if anchors is None else anchors).boxes)

    def original_boxes(self, boxes: Any, batch: Batch) -> Any:
        """[B, K, 4] boxes as `decode_boxes` gives them, on an evaluation batch, in the original images' pixels.

        It is the reference's one multiplication, and works under `jit`. `loader.to_original` serves any geometry.
        """
        for each in self._moves:
            if each.is_random or not isinstance(each, self._undone_by_original_boxes):
                raise ConfigError(
                    f"original_boxes only scales, and cannot undo {type(each).__name__} ({each.name!r}). Use "
                    "loader.to_original(batch, boxes=boxes)."
                )
        return boxes * self._scales(batch)

    @functools.cached_property
    def _moves(self) -> list[t.Geometric]:
        return [each for each in (*self._evaluation, *self.transforms("predict")) if isinstance(each, t.Geometric)]

    def _scales(self, batch: Batch) -> Any:
        return batch["image_scales"][:, None, None]

    @property
    @abc.abstractmethod
    def _canvas(self) -> tuple[int, int]:
        """That of the recipe's own list."""

    @abc.abstractmethod
    def _labeller(self) -> Labeller:
        """That of the recipe's own list."""

    @functools.cached_property
    def _labelling(self) -> tuple[Labeller, tuple[int, int] | None]:
        """The labeller in the list, and its canvas if the list fixes one."""
        canvas = None
        for each in self.transforms("train"):
            if isinstance(each, Labeller):
                return each, canvas
            if isinstance(each, t.Geometric):
                resizes = not is_users(each) and not isinstance(
                    each, t.RandomFlip | t.RandomAffine | t.RandomQuarterTurn
                )
                canvas = height_width(each.output_size) if each.output_size else None if resizes else canvas
        return self._labeller(), canvas
