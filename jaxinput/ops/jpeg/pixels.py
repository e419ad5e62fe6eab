"""From a scan to the RGB pixels of a region, eight rows at a time, in buffers that stay in the cache."""

import numpy as np

from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.jpeg import instructions, tables
from jaxinput.ops.jpeg.entropy import Scan
from jaxinput.ops.jpeg.header import Header
from jaxinput.ops.jpeg.tables import u64

#: A region's columns begin and end at multiples of this.
ALIGNMENT = 16
_RUN = 32  # Pixels that get their colours at once.
_MARGIN = 32  # Samples before a row's first, and at least as many after its last.
_CHROMA_ROWS = 32  # The latest are kept, since a pixel may need the blocks above and below its own.
# The rows of the working buffer.
_CB, _CR, _LUMA, _ROWS = 0, _CHROMA_ROWS, 2 * _CHROMA_ROWS, 2 * _CHROMA_ROWS + 8


def draw(scan: Scan, header: Header, box: tuple[int, int, int, int], out: np.ndarray) -> None:
    """Sets (top, left, bottom, right) of the uint8 [H, W, 3] `out`, whose columns must be aligned."""
    top, left, bottom, right = box
    height, width, *_ = layout = header.layout
    inside = 0 <= top <= bottom <= height and 0 <= left <= right <= width and out.shape == (height, width, 3)
    if not inside or left % ALIGNMENT or (right % ALIGNMENT and right < width):
        raise ValueError(f"The region {box} is not aligned in a picture of {height} x {width}.")
    stride = (width + 2 * _MARGIN + _RUN) // 64 * 64 + 64 | 64  # An odd count of cache lines, which then share no set.
    planes = np.empty(_ROWS * stride + 3 * _RUN, np.uint8)
    if layout.mcu_blocks == 1:
        planes[: _LUMA * stride] = 128
    # As many rows of MCUs as a row of pixels may need, each with an MCU more for what is written or read past it.
    coefficients = np.empty(64 * layout.mcu_blocks * layout.down * (layout.mcu_columns + 1), np.int16)
    _draw(tuple(scan), coefficients, header.quantization.ravel(), tuple(layout), box, planes, stride, out.reshape(-1))


@kernel
def _draw(
    scan: tuple[np.ndarray, ...],
    coefficients: np.ndarray,
    steps: np.ndarray,
    layout: tuple[int, ...],
    box: tuple[int, int, int, int],
    planes: np.ndarray,
    stride: int,
    out: np.ndarray,
) -> None:
    (height, width, down, across, _, mcu_columns, mcu_blocks), (top, left, bottom, right) = layout, box
    tall, wide, gap, mcu = down - 1, across - 1, (_CR - _CB) * stride, 64 * mcu_blocks  # The first two are shifts.
    last_row, last_column = height - 1 >> tall, width - 1 >> wide  # Of chroma.
    first_block, last_block = max((left >> wide) - wide, 0) >> 3, min((right - 1 >> wide) + wide, last_column) >> 3
    chroma_rows = max((top >> tall) - tall, 0) & -8  # Those before this are done, or not needed.
    mcu_rows, kept = chroma_rows >> 3, mcu_columns + 1  # Likewise for coefficients, and the MCUs in a row of those.
    for y in range(top, bottom):
        near = y >> tall
        far = min(max(near + tall * (2 * (y & 1) - 1), 0), last_row)
        while mcu_rows <= max(near, far) >> 3:
            first, to = mcu_rows * mcu_columns, ((mcu_rows & tall) * kept + first_block) * mcu
            _coefficients(scan, first + first_block, first + last_block + 1, mcu_blocks, coefficients[to:])
            mcu_rows += 1
        if y == top or y & 7 == 0:
            row, start = y >> 3, left >> 3
            at = ((row >> tall & tall) * kept + (start >> wide)) * mcu + 64 * across * (row & tall)
            apart, to, count = 64 if wide else mcu, _LUMA * stride + _MARGIN + left, right - left + 15 >> 4
            _blocks(coefficients, steps, planes, stride, count, (at, apart, 2 * mcu >> wide, 0), (to, 8, 16))
        while mcu_blocks > 1 and chroma_rows <= max(near, far):
            at = ((chroma_rows >> 3 & tall) * kept + first_block + 1) * mcu - 128
            to, count = chroma_rows % _CHROMA_ROWS * stride + _MARGIN, last_block + 1 - first_block
            _blocks(coefficients, steps, planes, stride, count, (at, 64, mcu, 128), (to + 8 * first_block, gap, 8))
            for line in range(16 * wide):
                edge = to + (line & 7) * stride + (line >> 3) * gap
                planes[edge - 1], planes[edge + last_column + 1] = planes[edge], planes[edge + last_column]
            chroma_rows += 8
        luma = (_LUMA + (y & 7)) * stride + _MARGIN
        near, far = (near & _CHROMA_ROWS - 1) * stride + _MARGIN, (far & _CHROMA_ROWS - 1) * stride + _MARGIN
        for x in range(left, right, _RUN):
            # A short last run is moved back, or else made after the planes and copied.
            x = right - _RUN if left <= right - _RUN < x and right % ALIGNMENT == 0 else x
            whole = x + _RUN <= right
            target, to = (out, 3 * (y * width + x)) if whole else (planes, _ROWS * stride)
            if wide:
                instructions.upsample_to_rgb(planes, luma + x, near + (x >> 1), far + (x >> 1), gap, down, target, to)
            else:
                instructions.to_rgb(planes, luma + x, near + x, gap, target, to)
            if not whole:
                for n in range(3 * (right - x)):
                    out[np.uint64(3 * (y * width + x) + n)] = planes[np.uint64(to + n)]


@inner_kernel
def _coefficients(scan: tuple[np.ndarray, ...], first: int, stop: int, mcu_blocks: int, out: np.ndarray) -> None:
    """Writes the blocks of the MCUs from `first` to `stop`. No look-up waits for another, and none decides a branch."""
    stream, entries, tokens, spans, levels = scan
    for n in range((stop - first) * mcu_blocks):
        instructions.clear_block(out, 64 * n)
    mcu, block = first, u64(0)
    while mcu < stop:
        begin, mcu = spans[u64(2 * mcu)], mcu + 1
        while mcu < stop and spans[u64(2 * mcu)] == spans[u64(2 * mcu - 1)]:
            mcu += 1
        count = u64(0)
        for at in range(u64(begin), u64(spans[u64(2 * mcu - 1)])):
            entry, value = tables.read(stream, entries, tokens, at)
            instructions.widen_upper_half(entries, entry, out, block + count)
            count = instructions.byte_of(tokens, at + u64(1), tables.COUNT // 8)
            block += count - u64(1) & u64(64)  # A new block's count is 0, and its last value the one before it.
            out[block + count - u64(1)] = value
    for n in range((stop - first) * mcu_blocks):
        out[u64(64 * n)] = levels[u64(first * mcu_blocks + n)]


@inner_kernel
def _blocks(
    coefficients: np.ndarray,
    steps: np.ndarray,
    planes: np.ndarray,
    stride: int,
    count: int,
    source: tuple[int, int, int, int],
    target: tuple[int, int, int],
) -> None:
    """Turns `count` pairs of blocks into samples.

    `source` and `target` each give the first block's place, the way to its partner, and the way to the next pair.
    `source` ends with the place of their quantization tables.
    """
    (at, apart, advance, step), (to, gap, width) = source, target
    for _ in range(count):
        instructions.inverse_dct(coefficients, at, at + apart, steps, step, planes, to, gap, stride)
        at, to = at + advance, to + width
