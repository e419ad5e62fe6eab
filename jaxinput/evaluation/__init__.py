"""Predictions on batches become scores on the original images, on any number of hosts."""

from jaxinput.evaluation.coco import CocoEvaluator

__all__ = ["CocoEvaluator"]
