"""Boxes as offsets from their anchors, (ty, tx, th, tw), and back."""

import dataclasses
from typing import Any

import numpy as np

from jaxinput.ops.jit import small_kernel

_EPSILON = np.float32(1e-8)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoxCoder:
    """ty = (cy - cy_a) / h_a and th = ln(h / h_a), and likewise in x, each times its factor in `scales`.

    Sides are kept above 1e-8, or with `add_epsilon` have it added; the references do both.
    """

    scales: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
    add_epsilon: bool = False

    def encode_matches(
        self, boxes: np.ndarray, anchors: np.ndarray, index: np.ndarray, owner: np.ndarray
    ) -> np.ndarray:
        """float32 [P, 4]: `boxes[owner]` against `anchors[index]`, and zeros where `owner` is negative."""
        return _encode(boxes, anchors, index, owner, self.scales, self.add_epsilon)

    def encode(self, boxes: list[Any], anchors: np.ndarray) -> list[Any]:
        """The four [..., N] coordinates of boxes against [N, 4] anchors, in NumPy or JAX."""
        xp, shifts, growths = boxes[0].__array_namespace__(), [], []
        for c in range(2):
            centre, side = self._centred(boxes[c], boxes[c + 2])
            anchor_centre, anchor_side = self._centred(anchors[:, c], anchors[:, c + 2])
            shifts.append((centre - anchor_centre) / anchor_side)
            growths.append(xp.log(side / anchor_side))
        return [each * np.float32(scale) for each, scale in zip(shifts + growths, self.scales, strict=True)]

    def decode(self, targets: Any, anchors: np.ndarray) -> Any:
        """The inverse of `encode`, in float32."""
        xp = targets.__array_namespace__()
        anchor_centre, anchor_side = self._centred(anchors[..., :2], anchors[..., 2:])
        targets = targets.astype(np.float32) / np.array(self.scales, np.float32)
        centre = targets[..., :2] * anchor_side + anchor_centre
        half = xp.exp(targets[..., 2:]) * anchor_side / 2
        return xp.concatenate([centre - half, centre + half], axis=-1)

    def _centred(self, low: Any, high: Any) -> tuple[Any, Any]:
        side = high - low
        return low + side / 2, side + _EPSILON if self.add_epsilon else side.clip(_EPSILON)


@small_kernel
def _encode(
    boxes: np.ndarray,
    anchors: np.ndarray,
    index: np.ndarray,
    owner: np.ndarray,
    scales: tuple[float, float, float, float],
    add_epsilon: bool,
) -> np.ndarray:
    targets = np.zeros((len(index), 4), np.float32)
    two = np.float32(2)
    for n in range(len(index)):
        if owner[n] >= 0:
            for c in range(2):
                low, anchor_low = boxes[owner[n], c], anchors[index[n], c]
                side, anchor_side = boxes[owner[n], c + 2] - low, anchors[index[n], c + 2] - anchor_low
                shift = (low + side / two) - (anchor_low + anchor_side / two)
                if add_epsilon:
                    side, anchor_side = side + _EPSILON, anchor_side + _EPSILON
                else:
                    side, anchor_side = max(side, _EPSILON), max(anchor_side, _EPSILON)
                targets[n, c] = shift / anchor_side * np.float32(scales[c])
                # A float64 logarithm rounds to the same float32 in every C library; a float32 one does not.
                growth = np.float32(np.log(np.float64(side / anchor_side)))
                targets[n, c + 2] = growth * np.float32(scales[c + 2])
    return targets
