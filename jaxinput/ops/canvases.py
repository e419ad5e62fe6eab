"""Chooses a few canvases that hold images of many sizes with little padding.

All arithmetic is on integers and every tie goes to the first candidate, so all hosts choose alike.
"""

from typing import Any

import numpy as np

_MOST_SIDES = 96  # Candidates per axis. The search's cost depends on this, and not on the number of images.
_UNCOVERED = np.iinfo(np.int64).max

#: A canvas, as its places among the candidate heights and widths.
_Cell = tuple[int, int]


def shrunk(side: Any, longest: Any, cap: int) -> Any:
    """A side, or an array of them, once the image's `longest` side has been scaled to `cap`."""
    return np.maximum((side * cap + longest // 2) // longest, 1)


def choose(sizes: np.ndarray, *, count: int, multiple: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Each image's canvas, and at most `count` canvases in order of area.

    Args:
        sizes: Positive integers [N, 2], heights and widths.
        multiple: Divides every side of every canvas.
    """
    (heights, rows), (widths, columns) = (_candidates(-(-sides // multiple)) for sides in sizes.T)
    cells = rows * len(widths) + columns
    images = np.bincount(cells, minlength=len(heights) * len(widths)).reshape(len(heights), len(widths))
    search = _Search(images, np.outer(heights, widths))
    chosen = search.run(count)
    canvases = [(int(heights[row]) * multiple, int(widths[column]) * multiple) for row, column in chosen]
    return search.owners(chosen).reshape(-1)[cells], canvases


def _candidates(sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sides that a canvas may have, and for each image the first of them that holds it."""
    values, counts = np.unique(sides, return_counts=True)
    if len(values) > _MOST_SIDES:
        # Half follow the images, which finds the popular sides, and half spread over the rare ones.
        steps = np.arange(1, _MOST_SIDES // 2 + 1)
        popular = np.searchsorted(np.cumsum(counts) * len(steps), steps * len(sides))
        values = values[np.union1d(popular, steps * len(values) // len(steps) - 1)]
    return values.astype(np.int64), np.searchsorted(values, sides)


class _Search:
    """A local search: it adds the canvas that saves most, lets all settle, and repeats."""

    def __init__(self, images: np.ndarray, areas: np.ndarray) -> None:
        """Both are grids over the candidate heights and widths."""
        self._images, self._areas = images, areas

    def run(self, count: int) -> list[_Cell]:
        chosen: list[_Cell] = []
        for _ in range(count):
            pixels, chosen = self._settled([*chosen, self._best_addition(chosen)[0]])
        # One too many, less any other one, often leads out of a choice that no single move improves.
        more = self._settled([*chosen, self._best_addition(chosen)[0]])[1]
        others = [self._settled(more[:number] + more[number + 1 :]) for number in range(count)]
        chosen = min((pixels, chosen), *others)[1]
        chosen.sort(key=lambda cell: (self._areas[cell], cell))
        return [chosen[number] for number in np.unique(self.owners(chosen)[self._images > 0])]

    def owners(self, chosen: list[_Cell]) -> np.ndarray:
        """For each cell, the smallest of the `chosen` that holds it, or -1."""
        owners = np.full(self._areas.shape, -1, np.int32)
        for number in sorted(range(len(chosen)), key=lambda number: self._areas[chosen[number]])[::-1]:
            row, column = chosen[number]
            owners[: row + 1, : column + 1] = number
        return owners

    def _settled(self, chosen: list[_Cell]) -> tuple[int, list[_Cell]]:
        """The pixels in all and the canvases, once each has moved in turn to its best place and none gains."""
        least, unmoved = _UNCOVERED, 0
        while unmoved < len(chosen):
            cell, pixels = self._best_addition(chosen[1:])
            chosen = [*chosen[1:], cell if pixels < least else chosen[0]]
            unmoved, least = 1 if pixels < least else unmoved + 1, min(pixels, least)
        return least, chosen

    def _best_addition(self, chosen: list[_Cell]) -> tuple[_Cell, int]:
        """The canvas that leaves no image out and fewest pixels in all, with that number."""
        owners = self.owners(chosen)
        strays = self._held(owners < 0)
        pixels = strays * self._areas
        for number, cell in enumerate(chosen):
            held = self._held(owners == number)
            pixels += held[-1, -1] * self._areas[cell] - held * np.maximum(self._areas[cell] - self._areas, 0)
        pixels[strays < strays[-1, -1]] = _UNCOVERED
        row, column = divmod(int(pixels.argmin()), pixels.shape[1])
        return (row, column), int(pixels[row, column])

    def _held(self, among: np.ndarray) -> np.ndarray:
        """For each candidate, how many of the images in the cells `among` it would hold."""
        return (self._images * among).cumsum(axis=0).cumsum(axis=1)
