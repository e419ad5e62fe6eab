"""Predictions on batches become scores on the original images, on any number of hosts."""

from jaxinput.evaluation.coco import CocoEvaluator
from jaxinput.evaluation.depth import DepthEvaluator
from jaxinput.evaluation.panoptic import PanopticEvaluator
from jaxinput.evaluation.semantic import SegmentationEvaluator
from jaxinput.evaluation.top_k import ClassificationEvaluator

__all__ = ["ClassificationEvaluator", "CocoEvaluator", "DepthEvaluator", "PanopticEvaluator", "SegmentationEvaluator"]
