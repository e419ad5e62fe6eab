"""Crop windows that must overlap every box. Windows and boxes are float32 fractions, (ymin, xmin, ymax, xmax)."""

import numpy as np

from jaxinput.ops.jit import small_kernel


@small_kernel
def candidates(draws: np.ndarray, min_side: float) -> np.ndarray:
    """[K, 4] windows, from four uniform draws each: the height, the width, the top and the left."""
    windows = np.empty((len(draws) // 4, 4), np.float32)
    for k in range(len(windows)):
        for axis in range(2):
            side = min_side + draws[4 * k + axis] * (1 - min_side)
            start = draws[4 * k + 2 + axis] * (1 - side)
            windows[k, axis], windows[k, axis + 2] = start, start + side
    return windows


@small_kernel
def last_passing(windows: np.ndarray, boxes: np.ndarray, min_iou: float, max_aspect: float) -> int:
    """The row of the last window that passes, or -1.

    It must be less oblong than `max_aspect`, have an IoU above `min_iou` with every box, and hold a box's centre.
    """
    for k in range(len(windows) - 1, -1, -1):
        window = windows[k]
        height, width = window[2] - window[0], window[3] - window[1]
        if not (height / width < max_aspect and width / height < max_aspect):
            continue
        holds_centre = False
        for box in boxes:
            rows = max(min(window[2], box[2]) - max(window[0], box[0]), np.float32(0))
            columns = max(min(window[3], box[3]) - max(window[1], box[1]), np.float32(0))
            shared, area = rows * columns, (box[2] - box[0]) * (box[3] - box[1])
            if not shared / ((height * width + area) - shared) > np.float32(min_iou):
                break
            holds_centre |= _holds_centre(window, box)
        else:
            if holds_centre:
                return k
    return -1


@small_kernel
def crop_boxes(boxes: np.ndarray, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the boxes, cut to the window and as fractions of it, and the rows whose centres lie inside it."""
    cropped = np.empty_like(boxes)
    kept = np.empty(len(boxes), np.int64)
    count = 0
    for n in range(len(boxes)):
        for c in range(4):
            low, high = window[c % 2], window[c % 2 + 2]
            cropped[n, c] = (min(max(boxes[n, c], low), high) - low) / (high - low)
        if _holds_centre(window, boxes[n]):
            kept[count] = n
            count += 1
    return cropped, kept[:count]


@small_kernel
def _holds_centre(window: np.ndarray, box: np.ndarray) -> bool:
    y, x = np.float32(0.5) * (box[0] + box[2]), np.float32(0.5) * (box[1] + box[3])
    return window[0] < y < window[2] and window[1] < x < window[3]
