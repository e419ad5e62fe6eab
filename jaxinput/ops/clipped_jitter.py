"""Brightness, contrast, saturation and hue as torchvision defines them: blends that are clipped to 0..255."""

import numpy as np

from jaxinput.ops import colour_jitter
from jaxinput.ops.jit import kernel
from jaxinput.ops.scanlines import PLAIN

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
_f32 = np.float32


def clipped_jitter(pixels: np.ndarray, amounts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """uint8 pixels from float32 [H, W, 3] ones, which are overwritten.

    `amounts` holds the three factors and the shift of hue in turns, and `order` the order of those four.
    """
    for change in order.tolist():
        amount = _f32(amounts[change])
        if change == _HUE and amount:
            turned = np.empty_like(pixels)
            colour_jitter.jitter(pixels, np.array([0, 1, 1, amount], _f32), PLAIN, turned)
            pixels = turned
        elif change != _HUE and amount != 1:
            level = _mean_grey(pixels.reshape(-1)) if change == _CONTRAST else 0.0
            _blend(pixels.reshape(-1), amount, _f32(level), _f32(change == _SATURATION))
    return np.rint(pixels, out=pixels).clip(0, 255, out=pixels).astype(np.uint8)


def greyed(pixels: np.ndarray) -> np.ndarray:
    """Overwrites uint8 or float32 [H, W, 3] pixels with their greys."""
    _to_grey(pixels.reshape(-1), _f32(0.5 if pixels.dtype == np.uint8 else 0))
    return pixels


@kernel
def _to_grey(values: np.ndarray, rounding: np.float32) -> None:
    for x in range(len(values) // 3):
        grey = _grey(_f32(values[3 * x]), _f32(values[3 * x + 1]), _f32(values[3 * x + 2])) + rounding
        values[3 * x] = values[3 * x + 1] = values[3 * x + 2] = grey


@kernel
def _grey(red: np.float32, green: np.float32, blue: np.float32) -> np.float32:
    return _f32(0.2989) * red + _f32(0.587) * green + _f32(0.114) * blue


@kernel
def _mean_grey(values: np.ndarray) -> float:
    total = 0.0
    for x in range(len(values) // 3):
        total += float(_grey(values[3 * x], values[3 * x + 1], values[3 * x + 2]))
    return 3 * total / len(values)


@kernel
def _blend(values: np.ndarray, factor: np.float32, level: np.float32, own_share: np.float32) -> None:
    """Scales each pixel's distance from the grey `level` plus `own_share` of its own grey."""
    for x in range(len(values) // 3):
        grey = level + own_share * _grey(values[3 * x], values[3 * x + 1], values[3 * x + 2])
        for c in range(3):
            value = grey + factor * (values[3 * x + c] - grey)
            value = value if value > 0 else _f32(0)
            values[3 * x + c] = value if value < 255 else _f32(255)
