"""Changes of hue, saturation and value that stay within 0..255. `colour_jitter` explains how they avoid leaving RGB."""

import numpy as np

from jaxinput.ops.jit import kernel

_f32 = np.float32


def change_hsv(pixels: np.ndarray, hue: float, saturation: float, value: float) -> np.ndarray:
    """New uint8 [H, W, 3] pixels from contiguous ones: `hue` is a shift in turns, and the other two are factors."""
    thirds = round(3 * hue)
    pixels, out = np.roll(pixels, thirds, axis=2) if thirds else pixels, np.empty_like(pixels)
    _change(pixels.reshape(-1), _f32(6 * hue - 2 * thirds), _f32(saturation), _f32(value), out.reshape(-1))
    return out


@kernel
def _change(pixels: np.ndarray, sixths: np.float32, saturation: np.float32, value: np.float32, out: np.ndarray) -> None:
    for x in range(len(pixels) // 3):
        r, g, b = _f32(pixels[3 * x]), _f32(pixels[3 * x + 1]), _f32(pixels[3 * x + 2])
        high, low = _larger(r, g), _smaller(r, g)
        top, middle, bottom = _larger(high, b), _larger(low, _smaller(high, b)), _smaller(low, b)
        span = top - bottom
        down, up = middle + sixths * span, middle - sixths * span
        # The new top, and the new distance below it for each old one: as far as takes the bottom to 0.
        new = _smaller(top * value, _f32(255))
        gain = new * saturation / _larger(_larger(top, span * saturation), _f32(1e-6))
        base = new + _f32(0.5)
        out[3 * x] = np.int32(base - gain * _below(top, span, r + r - (down if g > b else up)))
        out[3 * x + 1] = np.int32(base - gain * _below(top, span, g + g - (down if b > r else up)))
        out[3 * x + 2] = np.int32(base - gain * _below(top, span, b + b - (down if r > g else up)))


@kernel
def _below(top: np.float32, span: np.float32, turned: np.float32) -> np.float32:
    return _smaller(_larger(top - turned, _f32(0)), span)


@kernel
def _larger(a: np.float32, b: np.float32) -> np.float32:
    return a if a > b else b


@kernel
def _smaller(a: np.float32, b: np.float32) -> np.float32:
    return a if a < b else b
