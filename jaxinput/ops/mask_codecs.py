"""Encoded instance masks into arrays: image files, COCO polygons and both kinds of COCO RLE."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from jaxinput import counters
from jaxinput.errors import DataError
from jaxinput.ops import codecs

# pycocotools takes 80 bytes for each pixel of a polygon's outline, wherever it lies, and never checks that
# it got them.
_MAX_OUTLINE = 2_000_000
_MAX_EDGE = 128  # On average, in units of the image's height plus its width.
_MAX_COORDINATE = 1e8
_FIX = "Fix or remove the annotation's segmentation."


class _Runs(NamedTuple):
    lengths: np.ndarray


def decode_mask(encoded: Any, height: int, width: int) -> np.ndarray:
    """Decodes one entry of an example's `masks` to uint8 [height, width] of 0 and 1, in any memory order.

    A mask that is not annotated is empty. A polygon of fewer than three points is dropped and counted.
    """
    form = _checked(encoded, height, width)
    if isinstance(form, np.ndarray):
        return form
    if isinstance(form, _Runs):
        return _expanded(form.lengths, height, width)
    if not form:
        return np.zeros((height, width), np.uint8)
    parts = [_unpacked(rle["counts"]) for rle in coco_mask.frPyObjects(form, height, width)]
    mask = _expanded(parts[0], height, width)
    for runs in parts[1:]:
        mask |= _expanded(runs, height, width)
    return mask


def check_mask(encoded: Any, height: int, width: int) -> None:
    """Raises and counts what `decode_mask` would, without drawing polygons or RLE."""
    _checked(encoded, height, width)


def resized_mask(encoded: Any, size: tuple[int, int], new_size: tuple[int, int]) -> Any:
    """Polygons are scaled. Any other mask becomes RLE by nearest neighbour, and keeps at least one pixel."""
    form = _checked(encoded, *size)
    if isinstance(form, list):
        factors = np.divide(new_size, size)[::-1]
        return [(np.reshape(outline, (-1, 2)) * factors).round(5).ravel().tolist() for outline in form] or None
    mask = form if isinstance(form, np.ndarray) else _expanded(form.lengths, *size)
    resized = nearest_resized(mask.T, new_size[::-1]).T  # Runs go down the columns.
    if not resized.any() and mask.any():
        places = np.argwhere(mask)
        resized[tuple(places[len(places) // 2] * new_size // size)] = 1
    return {"size": list(new_size), "counts": coco_mask.encode(np.asfortranarray(resized))["counts"].decode()}


def nearest_resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """[H, W, ...] values at another height and width: each pixel takes the one that its centre lies in."""
    for axis, side in enumerate(size):
        values = values.take((2 * np.arange(side) + 1) * values.shape[axis] // (2 * side), axis)
    return values


def longest_outline(points: int, height: int, width: int) -> int:
    """The limit on the summed length of a mask's polygons, which is what drawing them costs."""
    return min(_MAX_OUTLINE, _MAX_EDGE * points * (height + width))


def bounds(segmentation: Any) -> tuple[float, float, float, float]:
    """The left, top, right and bottom edge of a parsed COCO `segmentation`."""
    if not isinstance(segmentation, dict):
        points = np.concatenate([_numbers(part, "polygon's coordinates") for part in segmentation])
        (left, top), (right, bottom) = points.reshape(-1, 2).min(axis=0), points.reshape(-1, 2).max(axis=0)
        return left, top, right, bottom
    height, width = map(int, segmentation.get("size", ()))
    codecs.check_size(height, width)
    rle = {"size": [height, width], "counts": _runs(segmentation, height, width).astype(int).tolist()}
    left, top, across, down = coco_mask.toBbox(coco_mask.frPyObjects(rle, height, width))
    return left, top, left + across, top + down


def _checked(encoded: Any, height: int, width: int) -> np.ndarray | _Runs | list[list[float]]:
    """The mask as pixels, as runs or as polygons."""
    codecs.check_size(height, width)
    if isinstance(encoded, bytes | bytearray | memoryview):
        data = bytes(encoded)
        if data and data[:64].lstrip()[:1] not in (b"[", b"{", b"n"):
            _check_shape(codecs.image_size(data), height, width)
            return codecs.decode_nonzero(data)
        try:
            encoded = msgspec.json.decode(data or b"null")
        except (ValueError, RecursionError) as error:
            raise DataError(f"A mask is neither an image file nor valid JSON ({error}). {_FIX}") from error
    if isinstance(encoded, np.ndarray):
        _check_shape(encoded.shape, height, width)
        return (encoded != 0).view(np.uint8)
    if isinstance(encoded, dict) and encoded:
        return _Runs(_runs(encoded, height, width))
    if encoded is None or isinstance(encoded, list | tuple | dict):
        return _outlines(list(encoded or ()), height, width)
    raise DataError(f"A mask is {encoded!r:.40}, not polygons, RLE or an image file. {_FIX}")


def _check_shape(shape: Any, height: int, width: int) -> None:
    if not isinstance(shape, list | tuple) or list(shape) != [height, width]:
        raise DataError(f"A mask has the size {shape!r:.40}, but its image has ({height}, {width}). {_FIX}")


def _runs(rle: dict[str, Any], height: int, width: int) -> np.ndarray:
    _check_shape(rle.get("size", (height, width)), height, width)
    counts = rle.get("counts")
    if isinstance(counts, str):
        counts = counts.encode(errors="replace")
    runs = _unpacked(counts) if isinstance(counts, bytes) else _numbers(counts, "RLE counts")
    pixels = height * width
    if not ((runs >= 0) & (runs <= pixels) & (runs % 1 == 0)).all() or runs.sum() != pixels:
        raise DataError(f"A mask's RLE counts do not add up to the image's {height} x {width} pixels. {_FIX}")
    return runs


def _expanded(runs: np.ndarray, height: int, width: int) -> np.ndarray:
    inside = np.zeros(len(runs), np.uint8)
    inside[1::2] = 1
    return np.repeat(inside, runs.astype(np.intp)).reshape(width, height).T


def _unpacked(text: bytes) -> np.ndarray:
    """The runs of a compressed RLE: signed numbers in groups of 5 bits, from the fourth on as differences."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    lengths = np.diff(ends, prepend=-1)
    if not len(ends) or ends[-1] != len(codes) - 1 or lengths.max() > 7 or (codes >> 6).any():
        raise DataError(f"A mask's RLE string is damaged. {_FIX}")
    starts = ends - lengths + 1
    places = np.arange(len(codes)) - np.repeat(starts, lengths)
    runs = np.add.reduceat((codes & 31) << (5 * places), starts) - ((codes[ends] >> 4 & 1) << (5 * lengths))
    runs[1::2] = np.cumsum(runs[1::2])
    runs[2::2] = np.cumsum(runs[2::2])
    return runs


def _outlines(polygons: list[Any], height: int, width: int) -> list[list[float]]:
    if polygons and isinstance(polygons[0], int | float):  # One polygon, without the list around it.
        polygons = [polygons]
    outlines, length = [], 0.0
    for polygon in polygons:
        points = _numbers(polygon, "polygon's coordinates")
        if not len(points):
            continue
        if len(points) < 6:
            counters.count("short_polygons", "Dropped a polygon of fewer than three points from its mask.")
            continue
        if len(points) % 2:
            raise DataError(f"A polygon has an odd number of coordinates, {len(points)}. {_FIX}")
        if np.abs(points).max() > _MAX_COORDINATE:
            raise DataError(f"A polygon is far larger than its image, or far outside it. {_FIX}")
        length += np.abs(points[2:] - points[:-2]).sum()
        outlines.append(points.tolist())
    if length > longest_outline(sum(map(len, outlines)) // 2, height, width):
        raise DataError(f"The polygons of a mask are far larger than its image, or far outside it. {_FIX}")
    return outlines


def _numbers(values: Any, what: str) -> np.ndarray:
    try:
        numbers = np.array(values, np.float64).reshape(-1)
    except (TypeError, ValueError, OverflowError):
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        raise DataError(f"A mask's {what} are not finite numbers: {values!r:.60}. {_FIX}")
    return numbers
