import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinput.ops import canvases


def padded_pixels(sizes, shapes):
    return sum(min((h * w for h, w in shapes if h >= a and w >= b), default=np.inf) for a, b in sizes)


def test_tall_and_wide_images_get_a_shape_each_and_no_square():
    chosen, shapes = canvases.choose(np.array([(40, 100), (100, 41), (38, 90)]), count=2, multiple=1)
    assert (chosen.tolist(), shapes) == ([0, 1, 0], [(40, 100), (100, 41)])


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(1, 300), st.integers(1, 8), st.sampled_from([1, 7, 32]))
def test_each_image_takes_the_smallest_shape_that_holds_it(seed, images, count, multiple):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 2000, (images, 2))
    chosen, shapes = canvases.choose(sizes, count=count, multiple=multiple)
    assert set(chosen.tolist()) == set(range(len(shapes))) and len(shapes) <= count
    own = np.array(shapes)[chosen]
    assert (own >= sizes).all() and not (own % multiple).any()
    assert own.prod(axis=1).sum() == padded_pixels(sizes, shapes)
    assert canvases.choose(rng.permutation(sizes), count=count, multiple=multiple)[1] == shapes


def test_the_choice_is_close_to_the_best_one():
    excess = []
    for seed in range(12):
        sizes = np.random.default_rng(seed).integers(3, 8, (9, 2)).tolist()
        every = itertools.combinations(itertools.product(range(3, 8), repeat=2), 3)
        best = min(padded_pixels(sizes, shapes) for shapes in every)
        excess.append(padded_pixels(sizes, canvases.choose(np.array(sizes), count=3, multiple=1)[1]) / best - 1)
    assert np.mean(excess) < 0.01


def test_a_popular_size_is_found_among_a_million_others():
    sizes = np.random.default_rng(0).integers(1, 2000, (1_000_000, 2))
    sizes[::2] = 375, 501
    assert (375, 501) in canvases.choose(sizes, count=8, multiple=1)[1]
