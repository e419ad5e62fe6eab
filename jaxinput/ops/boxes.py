"""Box geometry. Boxes are [N, 4], (ymin, xmin, ymax, xmax), and N may be 0.

Pixel boxes are float64 values of float32 fractions. The fraction comes back exactly, also after a flip, so
`warp_parts` can follow the reference readers' float32 steps to the last bit.
"""

import numpy as np

from jaxinput.ops.jit import small_kernel


def to_pixels(fractions: np.ndarray, height: int, width: int) -> np.ndarray:
    """Rounds fractions of the image to float32 and returns them as float64 pixels."""
    return fractions.astype(np.float32) * np.array([height, width, height, width], np.float64)


def to_fractions(boxes: np.ndarray, height: int, width: int) -> np.ndarray:
    """The float32 fractions of pixel boxes."""
    return (boxes / np.array([height, width, height, width], np.float64)).astype(np.float32)


@small_kernel
def clip(boxes: np.ndarray, bottom: float, right: float) -> tuple[np.ndarray, np.ndarray, int]:
    """Limits float64 boxes to [0, bottom] x [0, right].

    Returns all the limited boxes, the rows that are finite and still have an area, and how many of those moved.
    """
    clipped = np.empty_like(boxes)
    kept = np.empty(len(boxes), np.int64)
    num_kept = num_moved = 0
    for n in range(len(boxes)):
        finite, moved = True, False
        for c in range(4):
            value = boxes[n, c]
            finite &= np.isfinite(value)
            clipped[n, c] = min(max(value, 0.0), right if c % 2 else bottom)
            moved |= clipped[n, c] != value
        if finite and clipped[n, 2] > clipped[n, 0] and clipped[n, 3] > clipped[n, 1]:
            kept[num_kept] = n
            num_kept += 1
            num_moved += moved
    return clipped, kept[:num_kept], num_moved


@small_kernel
def count_off_canvas(boxes: np.ndarray, height: int, width: int) -> int:
    """How many float64 boxes `clip` would drop."""
    return len(boxes) - len(clip(boxes, float(height), float(width))[1])


@small_kernel
def areas(boxes: np.ndarray) -> np.ndarray:
    """The float32 areas of float64 boxes."""
    result = np.empty(len(boxes), np.float32)
    for n in range(len(boxes)):
        result[n] = (boxes[n, 2] - boxes[n, 0]) * (boxes[n, 3] - boxes[n, 1])
    return result


@small_kernel
def at_edge(boxes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Which float64 boxes come within a pixel of the image's edge."""
    result = np.empty(len(boxes), np.bool_)
    for n in range(len(boxes)):
        result[n] = boxes[n, 0] <= 1 or boxes[n, 1] <= 1 or boxes[n, 2] + 1 >= height or boxes[n, 3] + 1 >= width
    return result


@small_kernel
def thick(boxes: np.ndarray, min_side: float, max_aspect: float) -> np.ndarray:
    """Which float64 boxes have no side under `min_side`, and none more than `max_aspect` times the other."""
    result = np.empty(len(boxes), np.bool_)
    for n in range(len(boxes)):
        height, width = boxes[n, 2] - boxes[n, 0], boxes[n, 3] - boxes[n, 1]
        result[n] = height >= max(min_side, width / max_aspect) and width >= max(min_side, height / max_aspect)
    return result


@small_kernel
def moved_areas(matrix: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The float32 areas of the bounds of the boxes' corners, once a [3, 3] matrix has moved those."""
    result = np.empty(len(boxes), np.float32)
    for n in range(len(boxes)):
        top, left, bottom, right = np.inf, np.inf, -np.inf, -np.inf
        for corner in range(4):
            y, x = boxes[n, corner // 2 * 2], boxes[n, corner % 2 * 2 + 1]
            depth = max(y * matrix[2, 0] + x * matrix[2, 1] + matrix[2, 2], 1e-12)
            down = (y * matrix[0, 0] + x * matrix[0, 1] + matrix[0, 2]) / depth
            across = (y * matrix[1, 0] + x * matrix[1, 1] + matrix[1, 2]) / depth
            top, left, bottom, right = min(top, down), min(left, across), max(bottom, down), max(right, across)
        result[n] = (bottom - top) * (right - left)
    return result
