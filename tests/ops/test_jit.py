"""What keeps compiling short."""

import gc

import numba
import pytest

from jaxinput.ops import jit


@pytest.fixture(autouse=True)
def _no_trace(monkeypatch, tmp_path):
    monkeypatch.setattr(jit, "_kernels", [])
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def test_constants_do_not_compile_a_part_again():
    part = jit.inner_kernel(lambda a, b: a + b)
    assert jit.small_kernel(lambda x: part(x, 1) + part(x, 2) + part(3, x))(10) == 36
    assert len(part.signatures) == 1


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_left_as_it_was_even_by_an_error(collecting):
    broken = jit.small_kernel(lambda x: x.nothing)
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(numba.TypingError):
            broken(1)
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
