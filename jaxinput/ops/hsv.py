"""Changes of hue, saturation and value within 0..255. `colour_jitter` explains how they avoid leaving RGB."""

from typing import NamedTuple

import numpy as np

from jaxinput.ops.jit import inner_kernel, kernel

_f32 = np.float32
_Amounts = tuple[np.float32, np.float32, np.float32]


class Change(NamedTuple):
    """`hue` is a shift in turns, and the other two are factors."""

    hue: float = 0.0
    saturation: float = 1.0
    value: float = 1.0

    def parts(self) -> tuple[int, _Amounts]:
        """The whole thirds of a turn, which only move the channels, and the rest, with the hue in sixths."""
        thirds = round(3 * self.hue)
        return thirds, (_f32(6 * self.hue - 2 * thirds), _f32(self.saturation), _f32(self.value))


def change_hsv(pixels: np.ndarray, hue: float, saturation: float, value: float) -> np.ndarray:
    """New uint8 [H, W, 3] pixels from contiguous ones."""
    thirds, amounts = Change(hue, saturation, value).parts()
    pixels, out = np.roll(pixels, thirds, axis=2) if thirds else pixels, np.empty_like(pixels)
    _change(pixels.reshape(-1), amounts, out.reshape(-1))
    return out


@kernel
def _change(pixels: np.ndarray, amounts: _Amounts, out: np.ndarray) -> None:
    for x in range(len(pixels) // 3):
        r, g, b = _changed(_f32(pixels[3 * x]), _f32(pixels[3 * x + 1]), _f32(pixels[3 * x + 2]), amounts)
        out[3 * x], out[3 * x + 1], out[3 * x + 2] = r, g, b


@inner_kernel
def _changed(r: np.float32, g: np.float32, b: np.float32, amounts: _Amounts) -> tuple[np.int32, np.int32, np.int32]:
    sixths, saturation, value = amounts
    high, low = _larger(r, g), _smaller(r, g)
    top, middle, bottom = _larger(high, b), _larger(low, _smaller(high, b)), _smaller(low, b)
    span = top - bottom
    down, up = middle + sixths * span, middle - sixths * span
    # The new top, and the new distance below it for each old one: as far as takes the bottom to 0.
    new = _smaller(top * value, _f32(255))
    gain = new * saturation / _larger(_larger(top, span * saturation), _f32(1e-6))
    base = new + _f32(0.5)
    return (
        np.int32(base - gain * _below(top, span, r + r - (down if g > b else up))),
        np.int32(base - gain * _below(top, span, g + g - (down if b > r else up))),
        np.int32(base - gain * _below(top, span, b + b - (down if r > g else up))),
    )


@inner_kernel
def _below(top: np.float32, span: np.float32, turned: np.float32) -> np.float32:
    return _smaller(_larger(top - turned, _f32(0)), span)


@inner_kernel
def _larger(a: np.float32, b: np.float32) -> np.float32:
    return a if a > b else b


@inner_kernel
def _smaller(a: np.float32, b: np.float32) -> np.float32:
    return a if a < b else b
