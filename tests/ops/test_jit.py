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


def test_the_collector_is_left_as_it_was_even_by_an_error():
    before = gc.get_threshold()
    with pytest.raises(numba.TypingError):
        jit.small_kernel(lambda x: x.nothing)(1)
    assert gc.get_threshold() == before and gc.isenabled()


def test_what_the_program_does_to_the_collector_during_a_compilation_stands():
    before = gc.get_threshold()
    try:
        jit._without_collecting(lambda _: (gc.disable(), gc.set_threshold(123)), None)
        assert gc.get_threshold()[0] == 123 and not gc.isenabled()
    finally:
        gc.set_threshold(*before)
        gc.enable()
