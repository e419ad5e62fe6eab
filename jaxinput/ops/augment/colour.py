"""Operations on the values of a C-contiguous uint8 [H, W, 3] image.

Most are a table of 256 values for each channel. The arithmetic is the reference's: float32, then truncation.
"""

import numpy as np

from jaxinput.ops.jit import kernel

GREY = 128

_LEVELS = np.arange(256)
_FLOAT_LEVELS = _LEVELS.astype(np.float32)


def auto_contrast(image: np.ndarray) -> np.ndarray:
    """Stretches each channel that is not constant to 0..255."""
    tables = []
    for counts in _histograms(image.reshape(-1)):
        low, high = _FLOAT_LEVELS[np.flatnonzero(counts)[[0, -1]]]
        gain = np.float32(255) / (high - low) if high > low else None
        tables.append(_FLOAT_LEVELS if gain is None else _FLOAT_LEVELS * gain - low * gain)
    return _look_up(image, np.stack(tables))


def equalize(image: np.ndarray) -> np.ndarray:
    """Flattens the histogram of each channel."""
    tables = []
    for counts in _histograms(image.reshape(-1)):
        below = np.cumsum(counts) - counts
        step = below[np.flatnonzero(counts)[-1]] // 255
        tables.append((below + step // 2) // step if step else _LEVELS)
    return _look_up(image, np.stack(tables))


def posterize(image: np.ndarray, bits: int) -> np.ndarray:
    """Keeps the top `bits` bits, and always at least one."""
    return image & np.uint8(256 - (256 >> min(max(bits, 1), 8)))


def solarize(image: np.ndarray, threshold: int) -> np.ndarray:
    """Inverts the values from `threshold` up."""
    return _look_up(image, np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS))


def solarize_add(image: np.ndarray, addition: int) -> np.ndarray:
    """Adds to the values below 128."""
    return _look_up(image, np.where(_LEVELS < 128, _LEVELS + addition, _LEVELS))


def brightness(image: np.ndarray, factor: float) -> np.ndarray:
    """Scales the distance from black."""
    return _look_up(image, np.float32(factor) * _FLOAT_LEVELS)


def contrast(image: np.ndarray, factor: float) -> np.ndarray:
    """Scales the distance from the image's mean grey."""
    grey = _grey(image.reshape(-1))
    mean = np.float32(int(grey.sum(dtype=np.int64)) // grey.size)
    return _look_up(image, mean + np.float32(factor) * (_FLOAT_LEVELS - mean))


def pillow_contrast(image: np.ndarray, factor: float) -> np.ndarray:
    """Likewise, with that mean rounded to the nearest level."""
    red, green, blue = (_histograms(image.reshape(-1)) * _LEVELS).sum(axis=1).tolist()
    mean = np.float32(round((0.299 * red + 0.587 * green + 0.114 * blue) / (image.size // 3)))
    return _look_up(image, mean + np.float32(factor) * (_FLOAT_LEVELS - mean))


def saturation(image: np.ndarray, factor: float) -> np.ndarray:
    """Scales each pixel's distance from its own grey."""
    values = image.reshape(-1)
    return _blend(_grey(values), values, np.float32(factor)).reshape(image.shape)


def sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    """Scales each pixel's distance from the smoothed image."""
    smooth = _smooth(image.reshape(len(image), -1))
    return _blend(smooth.reshape(-1), image.reshape(-1), np.float32(factor)).reshape(image.shape)


def cutout(image: np.ndarray, centre: tuple[int, int], reach: tuple[int, int]) -> np.ndarray:
    """Fills with grey what lies within `reach` rows and columns of `centre`."""
    (y, x), (rows, columns) = centre, reach
    result = image.copy()
    result[max(y - rows, 0) : y + rows, max(x - columns, 0) : x + columns] = GREY
    return result


def mix(image: np.ndarray, others: list[np.ndarray], weights: list[float], share: float) -> np.ndarray:
    """`(1 - share) * image + share * (the weighted sum of others)`."""
    total = np.zeros(image.size, np.float32)
    for other, weight in zip(others, weights, strict=True):
        _accumulate(total, np.float32(1), other.reshape(-1), np.float32(weight))
    _accumulate(total, np.float32(share), image.reshape(-1), 1 - np.float32(share))
    return total.astype(np.uint8).reshape(image.shape)


def _look_up(image: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Applies one table to all channels or a table to each, clamped and truncated to uint8."""
    bytes_ = np.empty((3, 256), np.uint8)
    bytes_[:] = tables.clip(0, 255)
    return _translate(image.reshape(-1), bytes_).reshape(image.shape)


@kernel
def _translate(values: np.ndarray, tables: np.ndarray) -> np.ndarray:
    result = np.empty_like(values)
    for n in range(len(values) // 3):
        for c in range(3):
            result[3 * n + c] = tables[c, values[3 * n + c]]
    return result


@kernel
def _histograms(values: np.ndarray) -> np.ndarray:
    counts = np.zeros((3, 256), np.int64)
    for n in range(len(values) // 3):
        for c in range(3):
            counts[c, values[3 * n + c]] += 1
    return counts


@kernel
def _grey(values: np.ndarray) -> np.ndarray:
    """Each pixel's grey, in all three channels."""
    grey = np.empty_like(values)
    unit = np.float32(1 / 255)
    for n in range(len(values) // 3):
        red = np.float32(values[3 * n]) * unit * np.float32(0.2989)
        green = np.float32(values[3 * n + 1]) * unit * np.float32(0.5870)
        blue = np.float32(values[3 * n + 2]) * unit * np.float32(0.1140)
        grey[3 * n] = grey[3 * n + 1] = grey[3 * n + 2] = np.int32((red + green + blue) * np.float32(255.5))
    return grey


@kernel
def _smooth(rows: np.ndarray) -> np.ndarray:
    """The 3 x 3 smoothing of [H, 3 * W] values. The outermost pixels stay."""
    smooth = rows.copy()
    side, centre = np.float32(1) / np.float32(13), np.float32(5) / np.float32(13)
    for y in range(1, len(rows) - 1):
        above, row, below, out = rows[y - 1], rows[y], rows[y + 1], smooth[y]
        for x in range(len(row) - 6):
            total = side * above[x] + side * above[x + 3] + side * above[x + 6]
            total = total + side * row[x] + centre * row[x + 3] + side * row[x + 6]
            total = total + side * below[x] + side * below[x + 3] + side * below[x + 6]
            out[x + 3] = min(np.int32(total), 255)
    return smooth


@kernel
def _blend(base: np.ndarray, values: np.ndarray, factor: np.float32) -> np.ndarray:
    result = np.empty_like(values)
    for n in range(len(values)):
        start = np.float32(base[n])
        result[n] = min(max(np.int32(start + factor * (np.float32(values[n]) - start)), 0), 255)
    return result


@kernel
def _accumulate(total: np.ndarray, kept: np.float32, values: np.ndarray, weight: np.float32) -> None:
    for n in range(len(values)):
        total[n] = kept * total[n] + weight * np.float32(values[n])
