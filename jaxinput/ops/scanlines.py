"""What the renderers share: they make a row in float32, round it to the output's dtype, and send it past the cache."""

import ml_dtypes
import numpy as np

from jaxinput.ops import simd
from jaxinput.ops.jit import inner_kernel

#: For each shown sample, the stored ones that it blends and their weights.
Taps = tuple[np.ndarray, np.ndarray]

FLOAT32, _BFLOAT16, _FLOAT16, _UINT8, PLAIN_UINT8 = range(5)
_KINDS = {
    np.dtype(np.float32): FLOAT32,
    np.dtype(ml_dtypes.bfloat16): _BFLOAT16,
    np.dtype(np.float16): _FLOAT16,
    np.dtype(np.uint8): _UINT8,
}
#: A tone is float32 [3, 3]: per channel a scale and a bias for the pixels, and the value of padding.
PLAIN = np.array([[1, 1, 1], [0, 0, 0], [0, 0, 0]], np.float32)
# Adding 2**23 to a float32 in 0..255 rounds it, and leaves the result in its lowest byte.
_ROUNDING = PLAIN + np.array([[0], [2**23], [2**23]], np.float32)
CHUNK = 16  # Pixels that are blended between two looks at memory.
SPARE = 3 * CHUNK + 4  # Values past the end of a row that a chunk may touch.


def prepared(pixels: np.ndarray, tone: np.ndarray, out: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The three as the kernels take them, and the kind of rounding."""
    if out.dtype not in _KINDS or not out.flags.c_contiguous:
        raise ValueError(f"Images are written as contiguous {', '.join(map(str, _KINDS))}, not as {out.dtype}.")
    kind = _KINDS[out.dtype]
    if kind == _UINT8 and tone is PLAIN and pixels.itemsize == 1:
        kind, tone = PLAIN_UINT8, _ROUNDING
    stored = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    stored.flags.writeable = False  # Numba would compile writable input separately.
    return stored, tone, out.reshape(len(out), -1).view(np.uint8), kind


@inner_kernel
def checked_span(
    pixels: np.ndarray, rows: Taps, columns: Taps, out: np.ndarray, region: tuple[int, int, int, int], itemsize: int
) -> tuple[int, int]:
    """The first value of a stored row that is read, and one past the last, once nothing lies outside a buffer."""
    top, left, height, width = region
    (low, high), (_, lowest_row) = _extremes(columns[0]), _extremes(rows[0])
    if min(top, left) < 0 or top + height > out.shape[0] or 3 * (left + width) * itemsize > out.shape[1]:
        raise ValueError("The region lies outside the canvas.")
    if len(rows[0]) > height or len(columns[0]) > width:
        raise ValueError("The picture is larger than its region.")
    if lowest_row >= pixels.shape[0] or 3 * high + 3 > pixels.shape[1]:
        raise ValueError("The sampling reaches outside the stored picture.")
    return 3 * low, 3 * high + 3


@inner_kernel
def _extremes(index: np.ndarray) -> tuple[int, int]:
    low, high = 1 << 32, 0
    for at in range(index.size):
        value = int(index.flat[at])
        low, high = min(low, value), max(high, value)
    return low, high


@inner_kernel
def neighbours(taps: Taps, x: int) -> tuple[int, np.float32]:
    """Two taps as one stored sample, and the share of the one after it."""
    near, far, share = taps[0][x, 0], taps[0][x, 1], taps[1][x, 1]
    if near == far:
        share = np.float32(0)
    elif far < near and share != 0:
        near, share = far, taps[1][x, 0]
    return near, share


@inner_kernel
def convert(line: np.ndarray, out: np.ndarray, kind: int) -> None:
    """Rounds float32 values into the bytes `out`, ties to even. Float32 itself needs no pass."""
    u32 = np.uint32
    if kind == PLAIN_UINT8:
        bits = simd.seen_as(line, u32)
        for x in range(len(line)):
            out[x] = bits[x]
    elif kind == _UINT8:
        for x in range(len(line)):
            value = line[x] if line[x] > 0 else np.float32(0)
            out[x] = np.int32(np.rint(value if value < 255 else np.float32(255)))
    elif kind == _BFLOAT16:
        bits, halves = simd.seen_as(line, u32), simd.seen_as(out, np.uint16)
        for x in range(len(line)):
            halves[x] = u32(bits[x] + u32(0x7FFF) + (u32(bits[x] >> u32(16)) & u32(1))) >> u32(16)
    elif kind == _FLOAT16:
        bits, halves = simd.seen_as(line, u32), simd.seen_as(out, np.uint16)
        for x in range(len(line)):
            size = u32(bits[x] & u32(0x7FFFFFFF))
            # Rebias the exponent by 112 and round 13 bits away; below 2**-14, count steps of 2**-24 instead.
            normal = u32(size - u32(112 << 23) + u32(0xFFF) + (u32(size >> u32(13)) & u32(1))) >> u32(13)
            tiny = u32(np.int32(np.rint(min(abs(line[x]), np.float32(1)) * np.float32(2.0**24))))
            half = tiny if size < u32(113 << 23) else min(u32(normal), u32(0x7C00))
            half = u32(0x7E00) if size > u32(0x7F800000) else half
            halves[x] = half | (u32(bits[x] >> u32(16)) & u32(0x8000))


@inner_kernel
def send(source: np.ndarray, out: np.ndarray, sent: int, stream: bool) -> None:
    """Fills the bytes `out`, but for the first `sent` after its first 64-byte boundary."""
    head = min(simd.to_boundary(out), len(out)) if stream else len(out)
    tail = head + (len(out) - head) // 64 * 64
    for x in range(head):
        out[x] = source[x]
    for x in range(head + sent, tail, 64):
        simd.stream(out, x, source, x)
    rest, into = source[tail:], out[tail:]
    for x in range(len(into)):
        into[x] = rest[x]
