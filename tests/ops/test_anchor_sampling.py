import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxinput.ops.anchor_sampling import sample_balanced


@given(
    st.lists(st.sampled_from([1, 0, -1]), max_size=40),
    st.integers(1, 50),
    st.floats(0, 1),
    st.sampled_from([0.0, 0.4, 1 - 2**-53]),
)
def test_any_draws_give_distinct_anchors_of_the_right_kind_and_number(labels, count, share, draw):
    labels = np.array(labels)
    positives, occupied = (np.flatnonzero(kind)[::-1].astype(np.int32) for kind in (labels == 1, labels != 0))
    chosen, negatives = sample_balanced(
        positives, occupied, len(labels), count=count, positive_share=share, uniform=lambda n: np.full(n, draw)
    )
    assert len(set(chosen)) == len(chosen) == min(len(positives), int(share * count))
    assert len(set(negatives)) == len(negatives) == min((labels == 0).sum(), count - len(chosen))
    assert (labels[chosen] == 1).all()
    assert (labels[negatives] == 0).all()


def test_every_set_is_equally_likely():
    rng, occupied = np.random.default_rng(0), np.int32([3, 0])
    draws = (
        sample_balanced(occupied[:0], occupied, 7, count=3, positive_share=0.5, uniform=rng.random) for _ in range(3000)
    )
    sets = collections.Counter(frozenset(negatives.tolist()) for _, negatives in draws)
    assert len(sets) == 10
    assert 240 < min(sets.values()) <= max(sets.values()) < 360


def test_two_billion_anchors_take_one_draw_per_sample():
    asked, positives = [], np.int32([5, 9])

    def uniform(count):
        asked.append(count)
        return np.random.default_rng(0).random(count)

    _, negatives = sample_balanced(positives, positives, 2 * 10**9, count=64, positive_share=0.5, uniform=uniform)
    assert asked == [64]
    assert 0 <= negatives.min() < 10**9 < negatives.max()
