"""Brightness, contrast, saturation and hue, in that order and with nothing clipped, for pixels in 0..255.

The `amounts` of a jitter are float32 [4]: the brightness shift as a share of 255, the contrast factor, the
saturation factor, and the hue shift in turns. Contrast works about each channel's mean.

Saturation and hue are HSV's, without leaving RGB. Both keep a pixel's largest channel V, so they only change how
far each channel lies below it. With R = V minus the smallest channel, the hue circle is 6R long, red, green and
blue sit at 0, 2R and 4R, and a channel lies below V by its distance from the hue less R, limited to [0, R].
Saturation multiplies that by its factor, but never takes a channel below 0.
"""

from typing import Any

import numpy as np

from jaxinput.ops.jit import kernel

_f32 = np.float32
_TINY = _f32(1e-20)  # Stands in for the R of a grey pixel, as a divisor.


def jitter(pixels: np.ndarray, amounts: np.ndarray, tone: np.ndarray, out: np.ndarray) -> None:
    """Writes the jittered `pixels`, times `tone[0]` plus `tone[1]`. Both images are contiguous float32 [H, W, 3]."""
    if pixels.shape != out.shape or not out.flags.c_contiguous:
        raise ValueError(f"The jitter of a {list(pixels.shape)} image needs a contiguous output of that shape.")
    _jitter(pixels.reshape(len(pixels), -1), amounts, tone, out.reshape(len(out), -1))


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
    r, g, b = rgb[..., :1], rgb[..., 1:2], rgb[..., 2:]
    top = xp.maximum(xp.maximum(r, g), b)
    span = top - xp.minimum(xp.minimum(r, g), b)
    angle = xp.where(top == r, g - b, xp.where(top == g, 2 * span + (b - r), 4 * span + (r - g)))
    angle = angle + ((6 * hue + 4) % 6 - 4) * span
    angle = xp.where(angle < 0, angle + 6 * span, angle)
    below = 2 * span - xp.abs(xp.abs(angle - span * np.array([0, 2, 4], _f32)) - 3 * span)
    gain = xp.minimum(top.clip(0) / span.clip(_TINY), saturation)
    return top - gain * xp.minimum(below.clip(0), span)


@kernel
def _jitter(pixels: np.ndarray, amounts: np.ndarray, tone: np.ndarray, out: np.ndarray) -> None:
    contrast = amounts[1]
    offset = (_means(pixels) * (1.0 - contrast) + 255.0 * amounts[0]).astype(_f32)
    turn = _f32((6.0 * amounts[3] + 4) % 6 - 4)  # In [-4, 2), one wrap keeps the hue where `_below` is right.
    for y in range(len(pixels)):
        _jitter_row(pixels[y], contrast, offset, amounts[2], turn, tone, out[y])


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


@kernel
def _jitter_row(
    row: np.ndarray,
    contrast: np.float32,
    offset: np.ndarray,
    saturation: np.float32,
    turn: np.float32,
    tone: np.ndarray,
    out: np.ndarray,
) -> None:
    """Every choice here is a select, so the compiler splits the row into planes and takes a vector at a time."""
    offset_r, offset_g, offset_b = offset[0], offset[1], offset[2]
    scale_r, scale_g, scale_b = tone[0, 0], tone[0, 1], tone[0, 2]
    bias_r, bias_g, bias_b = tone[1, 0], tone[1, 1], tone[1, 2]
    for x in range(len(row) // 3):
        r = row[3 * x] * contrast + offset_r
        g = row[3 * x + 1] * contrast + offset_g
        b = row[3 * x + 2] * contrast + offset_b
        top = _larger(_larger(r, g), b)
        span = top - _smaller(_smaller(r, g), b)
        two, three, four = _f32(2) * span, _f32(3) * span, _f32(4) * span
        from_red, from_green, from_blue = g - b, two + (b - r), four + (r - g)
        angle = from_green if top == g else from_blue
        angle = (from_red if top == r else angle) + turn * span
        angle += two + four if angle < 0 else _f32(0)
        gain = _smaller(_larger(top, _f32(0)) / _larger(span, _TINY), saturation)
        out[3 * x] = (top - gain * _below(angle, span, two, three)) * scale_r + bias_r
        out[3 * x + 1] = (top - gain * _below(abs(angle - two), span, two, three)) * scale_g + bias_g
        out[3 * x + 2] = (top - gain * _below(abs(angle - four), span, two, three)) * scale_b + bias_b


@kernel
def _below(distance: Any, span: Any, two: Any, three: Any) -> Any:
    """How far a channel lies below the largest, given its `distance` of at most 7 spans from the hue."""
    return _smaller(_larger(two - abs(distance - three), _f32(0)), span)


# Unlike `max` and `min`, which mind NaNs, these are one instruction each.
@kernel
def _larger(a: Any, b: Any) -> Any:
    return a if a > b else b


@kernel
def _smaller(a: Any, b: Any) -> Any:
    return a if a < b else b
