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

    def encode(self, boxes: Any, anchors: np.ndarray) -> Any:
        """[..., N, 4] boxes against [N, 4] anchors, in NumPy or JAX."""
        xp = boxes.__array_namespace__()
        (centre, side), (anchor_centre, anchor_side) = self._centred(boxes), self._centred(anchors)
        targets = xp.concatenate([(centre - anchor_centre) / anchor_side, xp.log(side / anchor_side)], axis=-1)
        return targets * np.array(self.scales, np.float32)

    def decode(self, targets: Any, anchors: np.ndarray) -> Any:
        """The inverse of `encode`, in float32."""
        xp = targets.__array_namespace__()
        anchor_centre, anchor_side = self._centred(anchors)
        targets = targets.astype(np.float32) / np.array(self.scales, np.float32)
        centre = targets[..., :2] * anchor_side + anchor_centre
        half = xp.exp(targets[..., 2:]) * anchor_side / 2
        return xp.concatenate([centre - half, centre + half], axis=-1)

    def _centred(self, boxes: Any) -> tuple[Any, Any]:
        side = boxes[..., 2:] - boxes[..., :2]
        return boxes[..., :2] + side / 2, side + _EPSILON if self.add_epsilon else side.clip(_EPSILON)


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
