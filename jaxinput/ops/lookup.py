"""Looking up many rows of a short table, in the way that suits the device."""

from typing import Any

import numpy as np

#: The product's cost grows with the table, and a gather's does not.
_MOST_ROWS_FOR_PRODUCT = 2048
_SHIFTS = (0, 8, 16, 24)


def lookup(columns: list[Any], index: Any) -> list[Any]:
    """`column[b, index[b, a]]` for each float32 or int32 [B, K] column, bit for bit, in NumPy or JAX.

    Where the int32 [B, A] `index` is negative, the result is some finite value.
    """
    if isinstance(index, np.ndarray) or columns[0].shape[1] > _MOST_ROWS_FOR_PRODUCT:
        return by_gather(columns, index)
    import jax

    return jax.lax.platform_dependent(columns, index, tpu=by_product, default=by_gather)


def by_gather(columns: list[Any], index: Any) -> list[Any]:
    return [index.__array_namespace__().take_along_axis(column, index.clip(0), axis=1) for column in columns]


def by_product(columns: list[Any], index: Any) -> list[Any]:
    """A TPU gathers one index at a time, and multiplies by a one-hot matrix on its matrix unit.

    That works in bfloat16, which holds a byte exactly. So each byte of a value is a column of the product.
    """
    import jax
    import jax.numpy as jnp

    words = [jax.lax.bitcast_convert_type(column, np.uint32) for column in columns]
    table = jnp.stack([(word >> shift) & 255 for word in words for shift in _SHIFTS], axis=-1).astype(jnp.bfloat16)
    one_hot = (index[:, None] == jnp.arange(table.shape[1], dtype=index.dtype)[:, None]).astype(jnp.bfloat16)
    found = jnp.einsum("bkc,bka->cba", table, one_hot, precision="default").astype(np.uint32)
    joined = [sum(found[4 * at + n] << shift for n, shift in enumerate(_SHIFTS)) for at in range(len(columns))]
    return [jax.lax.bitcast_convert_type(word, column.dtype) for word, column in zip(joined, columns, strict=True)]
