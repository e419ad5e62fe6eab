"""Reshapes that a TPU's compiler must do where they are written."""

from typing import Any

import numpy as np


def reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    """`array.reshape(shape)`, in NumPy or JAX, which the compiler neither moves nor merges with the next reshape.

    On a TPU a reshape moves data. Left free, it is done on wider values, or through an array padded many times over.
    """
    if isinstance(array, np.ndarray) or array.shape == shape:
        return array.reshape(shape)
    import jax

    return jax.lax.optimization_barrier(array.reshape(shape))
