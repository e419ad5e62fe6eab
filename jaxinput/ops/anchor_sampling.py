"""Balanced sampling of anchors, at a cost that does not grow with their number."""

from collections.abc import Callable

import numpy as np

from jaxinput.ops.jit import small_kernel


def sample_balanced(
    positives: np.ndarray,
    occupied: np.ndarray,
    num_anchors: int,
    *,
    count: int,
    positive_share: float,
    uniform: Callable[[int], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Chooses positives up to their share of `count`, and negatives for the rest, uniformly without replacement.

    Args:
        positives: The positive anchors, in any order.
        occupied: The anchors that are not negative, in any order.
        uniform: Gives that many draws from [0, 1).

    Returns:
        The chosen positives and the chosen negatives, as int32.
    """
    num_negatives = num_anchors - len(occupied)
    taken = min(len(positives), int(positive_share * count))
    draws = uniform(taken + min(num_negatives, count - taken))
    chosen = np.sort(positives)[_distinct(len(positives), draws[:taken])]
    ranks = _distinct(num_negatives, draws[taken:])
    negatives_before = np.sort(occupied) - np.arange(len(occupied), dtype=np.int32)
    return chosen, ranks + negatives_before.searchsorted(ranks, "right").astype(np.int32)


@small_kernel
def _distinct(population: int, draws: np.ndarray) -> np.ndarray:
    """One number below `population` per draw, no two alike and every such set equally likely (Floyd's method)."""
    chosen = np.empty(len(draws), np.int32)
    seen = np.empty(2 * len(draws) + 1, np.int32)  # A hash table, at most half full.
    seen[:] = -1
    for n in range(len(draws)):
        newest = population - len(draws) + n
        for value in (int(draws[n] * (newest + 1)), newest):
            slot = value * 2654435761 % len(seen)
            while seen[slot] >= 0 and seen[slot] != value:
                slot = (slot + 1) % len(seen)
            if seen[slot] < 0:
                seen[slot] = chosen[n] = value
                break
    return chosen
