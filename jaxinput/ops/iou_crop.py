"""Crop windows that must overlap every box. Windows and boxes are float32 fractions, (ymin, xmin, ymax, xmax)."""

from typing import Any

import numpy as np

from jaxinput.ops.jit import small_kernel

Window = tuple[float, float, float, float]
_f32 = np.float32


@small_kernel
def search(draws: np.ndarray, boxes: np.ndarray, min_iou: float, min_side: float, max_aspect: float) -> Window | None:
    """The last candidate that passes, if any. Each takes four uniform draws: its height, width, top and left.

    It must be less oblong than `max_aspect`, have an IoU above `min_iou` with every box, and hold a box's centre.
    """
    for at in range(len(draws) - 4, -1, -4):
        top, bottom = _span(draws[at], draws[at + 2], min_side)
        left, right = _span(draws[at + 1], draws[at + 3], min_side)
        height, width = bottom - top, right - left
        if not (height / width < max_aspect and width / height < max_aspect):
            continue
        holds_centre = False
        for n in range(len(boxes)):
            ymin, xmin, ymax, xmax = boxes[n, 0], boxes[n, 1], boxes[n, 2], boxes[n, 3]
            rows = max(min(bottom, ymax) - max(top, ymin), _f32(0))
            shared = rows * max(min(right, xmax) - max(left, xmin), _f32(0))
            if not shared / ((height * width + (ymax - ymin) * (xmax - xmin)) - shared) > _f32(min_iou):
                break
            holds_centre |= _holds_centre(top, bottom, ymin, ymax) and _holds_centre(left, right, xmin, xmax)
        else:
            if holds_centre:
                return top, left, bottom, right
    return None


@small_kernel
def _span(size_draw: float, place_draw: float, min_side: float) -> tuple[Any, Any]:
    side = min_side + size_draw * (1 - min_side)
    start = place_draw * (1 - side)
    return _f32(start), _f32(start + side)


@small_kernel
def _holds_centre(start: Any, stop: Any, low: Any, high: Any) -> bool:
    return start < _f32(0.5) * (low + high) < stop
