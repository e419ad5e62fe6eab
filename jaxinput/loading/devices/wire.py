"""The shape in which a field travels, so that the host need not transpose it.

A TPU stores an array with whichever order of axes needs the least padding to its tiles, and the runtime puts the
bytes into that order on the host. It stores [B, H, W, 3] channels first, but [B, H, W * 3] as it comes. That is
the same memory on the host, and the device restores the shape at the speed of its own memory.
"""

import math
from typing import Any

import numpy as np
from jax.experimental.layout import Layout

#: A field with fewer bytes on a device travels as it is.
LARGE_BYTES = 1 << 19
_LANES = 128


def axis_order(device: Any, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """The order in which `device` stores the axes of such an array, from major to minor."""
    if device.platform != "tpu":
        return tuple(range(len(shape)))
    return Layout.from_pjrt_layout(device.client.get_default_layout(dtype, shape, device)).major_to_minor


def merged(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """`shape` with its last `count` axes as one."""
    return (*shape[:-count], math.prod(shape[-count:]))


def axes_to_merge(device: Any, shape: tuple[int, ...], dtype: np.dtype, lead: int, most: int) -> int:
    """How many of the last axes of a device's block to send as one: `most` at most, and none of the first `lead`."""
    if math.prod(shape) * dtype.itemsize < LARGE_BYTES:
        return 1
    counts = [1, 2]
    # Restoring whole rows is cheap if the rows fill the lanes. Otherwise it pads the channels to 128.
    if shape[lead - 1] % _LANES == 0:
        counts.append(len(shape) - lead)
    orders = {count: axis_order(device, merged(shape, count), dtype) for count in counts if 1 <= count <= most}

    def cost(count: int) -> tuple[bool, bool]:
        order = list(orders[count])
        # While the last axis stays last, the host copies long runs.
        return order != sorted(order), order[-1] != len(order) - 1

    return min(orders, key=cost, default=1)
