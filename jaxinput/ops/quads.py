"""The areas of quadrilaterals, and of what two share. They may be concave, and run either way round."""

import numpy as np

from jaxinput.ops.jit import kernel


def areas(quads: np.ndarray) -> np.ndarray:
    """Of [N, 4, 2] corners."""
    (a, b), (c, d) = (quads[:, 2] - quads[:, 0]).T, (quads[:, 3] - quads[:, 1]).T
    return np.abs(a * d - b * c) / 2


@kernel
def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[N, M], for float64 [N, 4, 2] and [M, 4, 2]. `second` is cut by two signed triangles of `first`."""
    shared, outline, cut = np.zeros((len(first), len(second))), np.empty((32, 2)), np.empty((32, 2))
    for n in range(len(first)):
        for half in range(2):
            corners = (first[n, 0], first[n, half + 1], first[n, half + 2])
            sign = np.sign(_cross(corners[0], corners[1], corners[2]))
            for m in range(len(second)):
                outline[:4], count = second[m], 4
                for edge in range(3):
                    count = _cut(outline[:count], corners[edge], corners[(edge + 1) % 3], sign, cut)
                    outline, cut = cut, outline
                for k in range(2, count):
                    shared[n, m] += sign * _cross(outline[0], outline[k - 1], outline[k]) / 2
    return np.abs(shared)


@kernel
def _cut(outline: np.ndarray, start: np.ndarray, stop: np.ndarray, sign: float, out: np.ndarray) -> int:
    """Writes the part of `outline` that lies on one side of a line, and returns its count of corners."""
    count = 0
    for k in range(len(outline)):
        this, following = outline[k], outline[(k + 1) % len(outline)]
        here, there = sign * _cross(start, stop, this), sign * _cross(start, stop, following)
        for wanted, share in ((here >= 0, 0.0), (here * there < 0, here / (here - there))):
            if wanted:
                for c in range(2):
                    out[count, c] = this[c] + share * (following[c] - this[c])
                count += 1
    return count


@kernel
def _cross(origin: np.ndarray, a: np.ndarray, b: np.ndarray) -> float:
    return (a[0] - origin[0]) * (b[1] - origin[1]) - (a[1] - origin[1]) * (b[0] - origin[0])
