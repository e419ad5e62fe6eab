"""The Gaussian blur."""

import math

import numpy as np

from jaxinput.ops.jit import kernel


def gaussian_blur(pixels: np.ndarray, sigma: float, size: int) -> np.ndarray:
    """Blurs uint8 or float32 [H, W, 3] by a kernel of the odd `size`. The image is mirrored about its outer pixels."""
    reach = min(size // 2, math.ceil(6 * sigma))  # Float32 cannot hold the weights beyond.
    bell = [math.exp(-0.5 * (away / sigma) ** 2) for away in range(-reach, reach + 1)]
    weights = np.array([value / math.fsum(bell) for value in bell], np.float32)
    rows, columns = (np.pad(np.arange(side), reach, mode="reflect") for side in pixels.shape[:2])
    rounding = np.float32(0.5 if pixels.dtype == np.uint8 else 0)
    return _blur(pixels.reshape(len(pixels), -1), rows, columns, weights, rounding).reshape(pixels.shape)


@kernel
def _blur(
    pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, rounding: np.float32
) -> np.ndarray:
    out, width, reach = np.empty_like(pixels), pixels.shape[1], len(weights) // 2
    padded, line = np.empty(3 * len(columns), np.float32), np.empty(width, np.float32)
    middle = padded[3 * reach : 3 * reach + width]
    for y in range(len(out)):
        middle[:] = 0
        for k in range(len(weights)):
            source, weight = pixels[rows[y + k]], weights[k]
            for x in range(width):
                middle[x] += weight * np.float32(source[x])
        for k in range(reach):
            for at in (k, len(columns) - 1 - k):
                for c in range(3):
                    padded[3 * at + c] = middle[3 * columns[at] + c]
        line[:] = rounding
        for k in range(len(weights)):
            shifted, weight = padded[3 * k :], weights[k]
            for x in range(width):
                line[x] += weight * shifted[x]
        target = out[y]
        for x in range(width):
            target[x] = line[x]
    return out
