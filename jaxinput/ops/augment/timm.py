"""The fifteen operations of timm's RandAugment, whose strength grows with the magnitude."""

import math
from collections.abc import Callable

import numpy as np

from jaxinput.ops import simd
from jaxinput.ops.augment import colour
from jaxinput.ops.jit import kernel


def _factor(strength: float) -> float:
    return max(1 + 0.9 * strength, 0.1)


def _turn(strength: float, height: int, width: int) -> list[list[float]]:
    cos, sin, y, x = math.cos(strength * math.pi / 6), math.sin(strength * math.pi / 6), height / 2, width / 2
    return [[cos, sin, y - cos * y - sin * x], [-sin, cos, x + sin * y - cos * x]]


#: Each takes a uint8 image and a strength from -1 to 1.
COLOURS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "AutoContrast": lambda image, _: colour.auto_contrast(image),
    "Equalize": lambda image, _: colour.equalize(image),
    "Invert": lambda image, _: ~image,
    "Posterize": lambda image, strength: image & np.uint8(256 - (16 << int(4 * abs(strength)))),
    "Solarize": lambda image, strength: colour.solarize(image, 256 - int(256 * abs(strength))),
    "SolarizeAdd": lambda image, strength: colour.solarize_add(image, int(110 * abs(strength))),
    "Color": lambda image, strength: colour.saturation(image, _factor(strength)),
    "Contrast": lambda image, strength: colour.pillow_contrast(image, _factor(strength)),
    "Brightness": lambda image, strength: colour.brightness(image, _factor(strength)),
    "Sharpness": lambda image, strength: colour.sharpness(image, _factor(strength)),
}
#: Each takes the strength, the height and the width, and gives the [2, 3] matrix from a place (y, x, 1) to its source.
MOVES: dict[str, Callable[[float, int, int], list[list[float]]]] = {
    "Rotate": _turn,
    "ShearX": lambda strength, height, width: [[1, 0, 0], [0.3 * strength, 1, 0]],
    "ShearY": lambda strength, height, width: [[1, 0.3 * strength, 0], [0, 1, 0]],
    "TranslateX": lambda strength, height, width: [[1, 0, 0], [0, 1, 0.45 * strength * width]],
    "TranslateY": lambda strength, height, width: [[1, 0, 0.45 * strength * height], [0, 1, 0]],
}
NAMES = (*COLOURS, *MOVES)


def move_image(image: np.ndarray, sources: np.ndarray, fill: tuple[float, ...]) -> np.ndarray:
    """Samples a uint8 image as Pillow's bicubic affine transform does."""
    return _sample(image.reshape(len(image), -1), sources, np.array(fill, np.float32)).reshape(image.shape)


@kernel
def _sample(pixels: np.ndarray, matrix: np.ndarray, fill: np.ndarray) -> np.ndarray:
    f32, height, width = np.float32, len(pixels), pixels.shape[1] // 3
    stride, stored, out = 3 * width + 12, _bordered(pixels).reshape(-1), np.empty_like(pixels)
    line, offsets = np.empty(3 * width + 1, f32), np.empty(width, np.int32)
    shares, weights = np.empty((2, width), f32), np.empty((8, width), f32)
    one, zero = (f32(1), f32(1), f32(1), f32(1)), (f32(0), f32(0), f32(0), f32(0))
    down_step, across_step = matrix[0, 1], matrix[1, 1]
    for y in range(height):
        down_start, across_start = matrix[0, 0] * (y + 0.5) + matrix[0, 2], matrix[1, 0] * (y + 0.5) + matrix[1, 2]
        for x in range(width):
            down, across = down_start + down_step * (x + 0.5), across_start + across_step * (x + 0.5)
            inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
            top, left = np.floor(down + 0.5), np.floor(across + 0.5)
            offsets[x] = np.int32(top * stride + 3 * left if inside else -1.0)
            shares[0, x], shares[1, x] = down + 0.5 - top, across + 0.5 - left
        for axis in range(2):
            _weigh(shares[axis], weights[4 * axis : 4 * axis + 4])
        for x in range(width):
            at, pixel = np.intp(offsets[x]), zero
            if at < 0:
                pixel = (fill[0], fill[1], fill[2], fill[2])
            else:
                a, b, c, d = weights[4, x], weights[5, x], weights[6, x], weights[7, x]
                for k in range(4):
                    first, share = at + k * stride, weights[k, x]
                    near = simd.add(simd.weigh(stored, first, a), simd.weigh(stored, first + 3, b))
                    far = simd.add(simd.weigh(stored, first + 6, c), simd.weigh(stored, first + 9, d))
                    red, green, blue, spare = simd.add(near, far)
                    pixel = simd.add(pixel, (red * share, green * share, blue * share, spare * share))
            simd.store(line, 3 * x, pixel, one, zero)
        target = out[y]
        for x in range(3 * width):
            target[x] = min(max(np.int32(line[x] + f32(0.001)), 0), 255)  # So that a flat region keeps its level.
    return out


@kernel
def _bordered(pixels: np.ndarray) -> np.ndarray:
    """As float32, with the outer pixels repeated twice all round, and a spare row."""
    height, length = pixels.shape
    bordered = np.empty((height + 5, length + 12), np.float32)
    for y in range(height + 5):
        source, row = pixels[min(max(y - 2, 0), height - 1)], bordered[y]
        inner = row[6:]
        for x in range(length):
            inner[x] = source[x]
        for x in range(6):
            row[x], inner[length + x] = source[x % 3], source[length - 3 + x % 3]
    return bordered


@kernel
def _weigh(shares: np.ndarray, weights: np.ndarray) -> None:
    """The cubic with a = -1."""
    one, two = np.float32(1), np.float32(2)
    first, second, third, fourth = weights[0], weights[1], weights[2], weights[3]
    for x in range(len(shares)):
        t = shares[x]
        first[x], second[x] = ((two - t) * t - one) * t, (t - two) * t * t + one
        third[x], fourth[x] = ((one - t) * t + one) * t, (t - one) * t * t
