"""Brightness, contrast, saturation and hue, in that order and with nothing clipped, for pixels in 0..255.

The `amounts` of a jitter are float32 [4]: the brightness shift as a share of 255, the contrast factor, the
saturation factor, and the hue shift in turns. Contrast works about each channel's mean.

Saturation and hue are HSV's, without leaving RGB. Let a pixel's channels be top >= middle >= bottom.

- Each third of a turn of hue moves every channel to the next. For the rest, at most a sixth of a turn, a channel x
  becomes 2x - middle, moves by 6 * turns * (top - bottom), and is limited to [bottom, top]. It moves down if the
  next channel is above the previous one, and otherwise up.
- Saturation multiplies each channel's distance below top, but stops where bottom reaches 0.
"""

from typing import Any

import numpy as np

from jaxinput.ops.jit import kernel

_f32 = np.float32
_TINY = _f32(1e-20)  # Stands in for the span of a grey pixel, as a divisor.


def jitter(pixels: np.ndarray, amounts: np.ndarray, tone: np.ndarray, out: np.ndarray) -> None:
    """Writes the jittered `pixels`, times `tone[0]` plus `tone[1]`. Both images are contiguous float32 [H, W, 3]."""
    if pixels.shape != out.shape or not out.flags.c_contiguous:
        raise ValueError(f"The jitter of a {list(pixels.shape)} image needs a contiguous output of that shape.")
    brightness, contrast, saturation, hue = amounts.tolist()
    thirds = round(3 * hue)
    rows = (np.roll(pixels, thirds, axis=2) if thirds else pixels).reshape(len(pixels), -1)
    _jitter(rows, 255 * brightness, _f32(contrast), _f32(saturation), _f32(6 * hue - 2 * thirds), tone, out.reshape(-1))


def jitter_batch(pixels: Any, amounts: Any, areas: Any) -> Any:
    """The same for uint8 [B, H, W, 3] and [B, 4] amounts, in NumPy or JAX.

    Each image has `areas[b]` pixels, and the rest of its canvas is 0.
    """
    xp = pixels.__array_namespace__()
    brightness, contrast, saturation, hue = (amounts[:, c, None, None, None] for c in range(4))
    # Integer sums do not depend on how the image is split over devices, and in two parts they cannot overflow.
    rows = pixels.sum(axis=2, dtype=np.int32, keepdims=True)
    high, low = (part.sum(axis=1, dtype=np.int32, keepdims=True).astype(_f32) for part in (rows >> 12, rows & 4095))
    mean = (high * 4096 + low) / areas.clip(1).astype(_f32)[:, None, None, None]
    rgb = pixels.astype(_f32) * contrast + (mean * (1 - contrast) + brightness * 255)
    thirds = xp.rint(3 * hue)
    rgb = xp.where(thirds == 0, rgb, xp.where(thirds % 3 == 1, xp.roll(rgb, 1, axis=3), xp.roll(rgb, 2, axis=3)))
    r, g, b = rgb[..., :1], rgb[..., 1:2], rgb[..., 2:]
    high, low = xp.maximum(r, g), xp.minimum(r, g)
    top, middle, bottom = xp.maximum(high, b), b.clip(low, high), xp.minimum(low, b)
    move = (6 * hue - 2 * thirds) * (top - bottom)
    turned = 2 * rgb - middle + xp.where(xp.roll(rgb, -1, axis=3) > xp.roll(rgb, 1, axis=3), -move, move)
    gain = xp.minimum(top.clip(0) / (top - bottom).clip(_TINY), saturation)
    return top - gain * (top - turned.clip(bottom, top))


@kernel
def _jitter(
    rows: np.ndarray,
    shift: float,
    contrast: np.float32,
    saturation: np.float32,
    sixths: np.float32,
    tone: np.ndarray,
    out: np.ndarray,
) -> None:
    """Every choice here is a select, so the compiler splits the pixels into planes and takes a vector at a time."""
    offset_r, offset_g, offset_b = (_means(rows) * (1.0 - contrast) + shift).astype(_f32)
    scale_r, scale_g, scale_b = tone[0]
    bias_r, bias_g, bias_b = tone[1]
    pixels = rows.reshape(-1)
    for x in range(len(pixels) // 3):
        r = pixels[3 * x] * contrast + offset_r
        g = pixels[3 * x + 1] * contrast + offset_g
        b = pixels[3 * x + 2] * contrast + offset_b
        high, low = _larger(r, g), _smaller(r, g)
        top, middle, bottom = _larger(high, b), _limited(b, low, high), _smaller(low, b)
        move = sixths * (top - bottom)
        down, up = middle + move, middle - move
        gain = _smaller(_larger(top, _f32(0)) / _larger(top - bottom, _TINY), saturation)
        base = top - gain * top
        out[3 * x] = (base + gain * _limited(r + r - (down if g > b else up), bottom, top)) * scale_r + bias_r
        out[3 * x + 1] = (base + gain * _limited(g + g - (down if b > r else up), bottom, top)) * scale_g + bias_g
        out[3 * x + 2] = (base + gain * _limited(b + b - (down if r > g else up), bottom, top)) * scale_b + bias_b


@kernel
def _means(pixels: np.ndarray) -> np.ndarray:
    """Each channel's mean. Sums run down the columns, which vectorises without reordering any addition."""
    totals, sums = np.zeros(3), np.empty(pixels.shape[1], _f32)
    for first in range(0, len(pixels), 64):
        sums[:] = 0
        for y in range(first, min(first + 64, len(pixels))):
            row = pixels[y]
            for x in range(len(sums)):
                sums[x] += row[x]
        for x in range(len(sums) // 3):
            for c in range(3):
                totals[c] += sums[3 * x + c]
    return totals / (pixels.size // 3)


# Unlike `max` and `min`, which mind NaNs, these are one instruction each.
@kernel
def _larger(a: Any, b: Any) -> Any:
    return a if a > b else b


@kernel
def _smaller(a: Any, b: Any) -> Any:
    return a if a < b else b


@kernel
def _limited(value: Any, low: Any, high: Any) -> Any:
    return _smaller(_larger(value, low), high)
