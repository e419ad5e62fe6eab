"""A division that rounds alike on every device. An accelerator's own may be off in the last bits."""

from typing import Any

import numpy as np

_SPARE_BITS = 3


def corrected(quotient: Any, dividend: Any, divisor: Any) -> Any:
    """`dividend / divisor` as IEEE 754 rounds it, from a `quotient` within 100 ulps of that, in NumPy or JAX.

    The float32 `dividend` is 0 or at least 1, and the int32 `divisor` is from 1 to 2**20.
    """
    (estimate, exponent), (numerator, higher) = _parts(quotient), _parts(dividend)
    estimate = estimate << _SPARE_BITS
    # Both terms overflow, and their difference does not.
    rest = (numerator << (higher - exponent + _SPARE_BITS)) - estimate * divisor
    # The lowest bit says whether anything is left over, which is all that rounding needs to know of it.
    rounded = ((estimate + rest // divisor) | (rest % divisor != 0)).astype(np.float32)
    scaled = (rounded.view(np.int32) + ((exponent - _SPARE_BITS) << 23)).view(np.float32)
    return quotient.__array_namespace__().where(dividend > 0, scaled, np.float32(0))


def _parts(value: Any) -> tuple[Any, Any]:
    """The int32 m and e of a positive float32 that is m * 2**e."""
    bits = value.view(np.int32)
    return bits & 0x7FFFFF | 0x800000, (bits >> 23) - 150
