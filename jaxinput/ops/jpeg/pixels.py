"""From coefficients to the RGB pixels of a region, eight rows at a time, in buffers that stay in the cache."""

import numpy as np

from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.jpeg import instructions
from jaxinput.ops.jpeg.header import Header

#: Pixels are made in runs of this many, which start at its multiples.
RUN = 32
_MARGIN = 32  # Samples before a row's first, and at least as many after its last.
_CHROMA_ROWS = 32  # The latest are kept, since a pixel may need the blocks above and below its own.
# The rows of the working buffer.
_CB, _CR, _LUMA, _ROWS = 0, _CHROMA_ROWS, 2 * _CHROMA_ROWS, 2 * _CHROMA_ROWS + 8


def draw(coefficients: np.ndarray, header: Header, box: tuple[int, int, int, int], out: np.ndarray) -> None:
    """Sets (top, left, bottom, right) of the uint8 [H, W, 3] `out`, whose columns must be whole runs."""
    top, left, bottom, right = box
    height, width = header.layout[:2]
    inside = 0 <= top <= bottom <= height and 0 <= left <= right <= width and out.shape == (height, width, 3)
    if not inside or left % RUN or (right % RUN and right < width):
        raise ValueError(f"The region {box} is not whole runs of a picture of {height} x {width}.")
    stride = (width + 2 * _MARGIN + RUN) // 64 * 64 + 64 | 64  # An odd count of cache lines, which then share no set.
    planes = np.empty(_ROWS * stride + 3 * RUN, np.uint8)
    if header.layout.mcu_blocks == 1:
        planes[: _LUMA * stride] = 128
    _draw(coefficients, header.quantization.ravel(), tuple(header.layout), box, planes, stride, out.reshape(-1))


@kernel
def _draw(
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
    for y in range(top, bottom):
        if y == top or y & 7 == 0:
            row, start = y >> 3, left >> 3
            at = ((row >> tall) * mcu_columns + (start >> wide)) * mcu + 64 * across * (row & tall)
            apart, to, count = 64 if wide else mcu, _LUMA * stride + _MARGIN + left, right - left + 15 >> 4
            _blocks(coefficients, steps, planes, stride, count, (at, apart, 2 * mcu >> wide, 0), (to, 8, 16))
        near = y >> tall
        far = min(max(near + tall * (2 * (y & 1) - 1), 0), last_row)
        while mcu_blocks > 1 and chroma_rows <= max(near, far):
            at = ((chroma_rows >> 3) * mcu_columns + first_block + 1) * mcu - 128
            to, count = chroma_rows % _CHROMA_ROWS * stride + _MARGIN, last_block + 1 - first_block
            _blocks(coefficients, steps, planes, stride, count, (at, 64, mcu, 128), (to + 8 * first_block, gap, 8))
            for line in range(16 * wide):
                edge = to + (line & 7) * stride + (line >> 3) * gap
                planes[edge - 1], planes[edge + last_column + 1] = planes[edge], planes[edge + last_column]
            chroma_rows += 8
        luma = (_LUMA + (y & 7)) * stride + _MARGIN
        near, far = (near & _CHROMA_ROWS - 1) * stride + _MARGIN, (far & _CHROMA_ROWS - 1) * stride + _MARGIN
        for x in range(left, right, RUN):
            # The row's last run may be short. It is then made after the planes, and copied.
            whole = x + RUN <= width
            target, to = (out, 3 * (y * width + x)) if whole else (planes, _ROWS * stride)
            if wide:
                instructions.upsample_to_rgb(planes, luma + x, near + (x >> 1), far + (x >> 1), gap, down, target, to)
            else:
                instructions.to_rgb(planes, luma + x, near + x, gap, target, to)
            if not whole:
                for n in range(3 * (width - x)):
                    out[np.uint64(3 * (y * width + x) + n)] = planes[np.uint64(to + n)]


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
