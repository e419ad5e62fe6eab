import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxinput.ops.pasting import paste_mask


def test_a_mask_of_its_boxs_size_is_copied_and_cut_at_the_edge():
    mask = np.array([[0.9, 0.2, 0.7], [0.4, 0.6, 1.0]])
    pasted = paste_mask(mask, np.array([1.0, 2.0, 3.0, 5.0]), 3, 4)
    np.testing.assert_array_equal(pasted, [[0, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def test_stretching_interpolates_between_cell_centres():
    # The centres are at x = 2 and 6. The ramp between them passes a half at 4.2, and the one to zero at 7.8.
    pasted = paste_mask(np.array([[0.0, 0.9]]), np.array([0.0, 0.0, 1.0, 8.0]), 1, 9)
    np.testing.assert_array_equal(pasted, [[0, 0, 0, 0, 1, 1, 1, 1, 0]])


@given(st.lists(st.floats(-40, 60, width=32), min_size=4, max_size=4))
def test_nothing_is_drawn_outside_the_box(corners):
    top, left, bottom, right = corners
    rows, columns = np.nonzero(paste_mask(np.ones((5, 7)), np.array(corners), 20, 30))
    assert (np.abs(rows + 0.5 - (top + bottom) / 2) <= (bottom - top) / 2 + 1e-4).all()
    assert (np.abs(columns + 0.5 - (left + right) / 2) <= (right - left) / 2 + 1e-4).all()
