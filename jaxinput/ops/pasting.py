"""A mask that spans a box, drawn into the whole image."""

import math

import numpy as np

from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.projection import inverse
from jaxinput.ops.warp import Warp, move_picture


def paste_warped_mask(mask: np.ndarray, box: np.ndarray, original_box: np.ndarray, warp: Warp) -> np.ndarray:
    """`paste_mask` on the warp's input, for a mask that spans `box` on its output. `original_box` is that box there."""
    matrix = warp.matrix
    if not (matrix[0, 1] or matrix[1, 0] or matrix[2, :2].any()):
        return paste_mask(
            mask[:: -1 if matrix[0, 0] < 0 else 1, :: -1 if matrix[1, 1] < 0 else 1], original_box, *warp.size
        )
    pasted = DeferredMasks([paste_mask(mask, box, *warp.output_size)], warp.output_size)
    return np.asarray(move_picture(Warp.projective(warp.output_size, inverse(matrix), warp.size), pasted))[0]


def paste_mask(mask: np.ndarray, box: np.ndarray, height: int, width: int) -> np.ndarray:
    """Column-major uint8 [height, width]: 1 where the [h, w] probabilities, stretched over `box`, reach a half.

    Sampling is bilinear at pixel centres, with zeros around the mask. `box` is (ymin, xmin, ymax, xmax).
    """
    top, left, bottom, right = box.tolist()
    pasted = np.zeros((height, width), np.uint8, order="F")
    if bottom > top and right > left:
        rows, down = _weights(top, bottom, mask.shape[0], height)
        columns, across = _weights(left, right, mask.shape[1], width)
        pasted[rows, columns] = down @ mask.astype(np.float32) @ across.T >= 0.5
    return pasted


def _weights(low: float, high: float, cells: int, size: int) -> tuple[slice, np.ndarray]:
    """The pixels that the span touches, and float32 [pixels, cells]: what each takes from each cell."""
    start, stop = (min(max(edge, 0), size) for edge in (math.floor(low), math.ceil(high)))
    places = (np.arange(start, stop) + 0.5 - low) / (high - low) * cells - 0.5
    return slice(start, stop), (1 - np.abs(places[:, None] - np.arange(cells))).clip(0).astype(np.float32)
