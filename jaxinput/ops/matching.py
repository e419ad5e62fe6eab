"""The sparse matcher, which gives the dense IoU matrix's answer without building it.

1. Each anchor takes its box of highest IoU, the first on a tie. It is matched at or above the upper threshold,
   background below the lower one, and ignored in between.
2. Each box then claims its anchor of highest IoU, the first on a tie, and anchor 0 if it overlaps none. A claim
   overrides step 1, and of several claims the first box's stands.

Ties are decided by float32 rounding, so the IoU below keeps the references' order of operations.
"""

import numpy as np

from jaxinput.ops.anchors import Anchors
from jaxinput.ops.jit import inner_kernel, kernel

BACKGROUND, IGNORED = -1, -2
_MARGIN = 1 - 1e-4  # Far wider than the rounding error of an IoU.


def match(
    boxes: np.ndarray, anchors: Anchors, *, matched_threshold: float, unmatched_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Matches float32 [N, 4] boxes, given 0 < unmatched_threshold <= matched_threshold.

    Returns two int32 arrays: the anchors that are not background, in no stated order, and for each its row of
    `boxes`, or IGNORED.
    """
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f"Boxes must be [N, 4], not {list(boxes.shape)}.")
    return _match(boxes, *anchors.grids, len(anchors), np.float32(unmatched_threshold), np.float32(matched_threshold))


@kernel
def _match(
    boxes: np.ndarray,
    grids: np.ndarray,
    edges: np.ndarray,
    sizes: np.ndarray,
    num_anchors: int,
    low: np.float32,
    high: np.float32,
) -> tuple[np.ndarray, np.ndarray]:
    # `slot[anchor]` is the anchor's place in the three lists below, if it has a bit in `listed`.
    slot, listed = np.empty(num_anchors, np.int32), np.zeros(num_anchors // 8 + 1, np.uint8)
    index, owner = np.empty(num_anchors, np.int32), np.empty(num_anchors, np.int32)
    score = np.empty(num_anchors, np.float32)
    count = 0
    claims = np.zeros(len(boxes), np.int64)
    overlap = np.empty(len(edges), np.float32)
    bounds = np.empty(len(grids))

    for n in range(len(boxes)):
        ymin, xmin, ymax, xmax = boxes[n, 0], boxes[n, 1], boxes[n, 2], boxes[n, 3]
        area = (ymax - ymin) * (xmax - xmin)

        # Sizes alone bound a grid's IoU. The grid of the highest bound goes first, so that `best` is soon high,
        # and anchors below both that and the lower threshold cannot matter.
        for g in range(len(grids)):
            most = min(np.float64(ymax - ymin), sizes[g, 0]) * min(np.float64(xmax - xmin), sizes[g, 1])
            bounds[g] = most / (area + sizes[g, 2] - most)
        likeliest, best = int(bounds.argmax()), np.float32(0)
        for turn in range(len(grids)):
            g = (likeliest + turn) % len(grids)
            if bounds[g] < min(best, low) * _MARGIN:
                continue
            # An intersection is a row's overlap times a column's, and the largest gives an IoU that is reached.
            first, across, rows, columns, at = grids[g, 0], grids[g, 1], grids[g, 2], grids[g, 3], grids[g, 4]
            i = _overlaps(edges, at, at + rows, ymin, ymax, overlap)
            j = _overlaps(edges, at + rows, at + rows + columns, xmin, xmax, overlap)
            tallest, widest = overlap[i], overlap[j]
            bar = np.float64(min(max(best, _iou(edges, overlap, i, j, area)), low))
            needed = max(bar * (area + sizes[g, 2]) / (1 + bar) * _MARGIN, 1e-45)
            if not tallest * widest >= needed:
                continue
            start, stop = at + rows, at + rows + columns
            while overlap[start] * tallest < needed:
                start += 1
            while overlap[stop - 1] * tallest < needed:
                stop -= 1
            for i in range(at, at + rows):
                if overlap[i] * widest < needed:
                    continue
                for j in range(start, stop):
                    iou = _iou(edges, overlap, i, j, area)
                    anchor = first + ((i - at) * columns + j - at - rows) * across
                    if iou > best or (iou == best and anchor < claims[n]):
                        best, claims[n] = iou, anchor
                    if iou >= low:
                        if _is_new(listed, anchor):
                            slot[anchor], index[count], score[count] = count, anchor, 0
                            count += 1
                        k = slot[anchor]
                        if iou > score[k]:
                            score[k], owner[k] = iou, n if iou >= high else IGNORED

    for n in range(len(boxes) - 1, -1, -1):
        if _is_new(listed, claims[n]):
            slot[claims[n]], index[count] = count, claims[n]
            count += 1
        owner[slot[claims[n]]] = n
    return index[:count].copy(), owner[:count].copy()


@inner_kernel
def _is_new(listed: np.ndarray, anchor: int) -> bool:
    """Sets the anchor's bit."""
    before = listed[anchor >> 3]
    listed[anchor >> 3] = before | 1 << (anchor & 7)
    return before != listed[anchor >> 3]


@inner_kernel
def _overlaps(edges: np.ndarray, start: int, stop: int, low: np.float32, high: np.float32, out: np.ndarray) -> int:
    """Writes how far [low, high] overlaps each of `edges[start:stop]`, and returns the place of the largest."""
    part, lengths = edges[start:stop], out[start:stop]
    for k in range(len(lengths)):
        length = min(high, part[k, 1]) - max(low, part[k, 0])
        lengths[k] = length if length > 0 else np.float32(0)
    largest, place = lengths[0], 0
    for k in range(len(lengths)):
        if lengths[k] > largest:
            largest, place = lengths[k], k
    return start + place


@inner_kernel
def _iou(edges: np.ndarray, overlap: np.ndarray, i: int, j: int, area: np.float32) -> np.float32:
    shared = overlap[i] * overlap[j]
    if shared == 0:
        return np.float32(0)
    anchor_area = (edges[i, 1] - edges[i, 0]) * (edges[j, 1] - edges[j, 0])
    return shared / ((area + anchor_area) - shared)
