import jax
import numpy as np
import pytest

from jaxinput.ops.division import corrected


@pytest.mark.parametrize("function", [corrected, jax.jit(corrected)], ids=["numpy", "jax"])
def test_a_quotient_that_is_off_in_its_last_bits_becomes_the_exact_one(function):
    rng, count = np.random.default_rng(0), 100_000
    divisor = np.rint(2 ** rng.uniform(0, 20, count)).astype(np.int32)
    dividend = np.floor(2 ** rng.uniform(-1, 51, count)).astype(np.float32)
    # Quotients at a power of two and beside it, whose estimates fall on its other side.
    dividend[:3000] = divisor[:3000] * 2.0 ** rng.integers(0, 20, 3000) + rng.integers(-1, 2, 3000)
    expected = dividend / divisor.astype(np.float32)
    errors = np.where(expected > 0, rng.integers(-100, 101, count), 0).astype(np.int32)
    found = function((expected.view(np.int32) + errors).view(np.float32), dividend, divisor)
    assert np.asarray(found).tobytes() == expected.tobytes()
