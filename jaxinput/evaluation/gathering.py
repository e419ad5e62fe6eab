"""Brings together what each host has worked out for its records."""

from typing import TypeVar

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


def gathered(mine: dict[int, T]) -> dict[int, T]:
    """The entries of all hosts, which must all call it. The values are what MessagePack holds: no tuples or arrays."""
    if jax.process_count() == 1:
        return mine
    data = np.frombuffer(msgspec.msgpack.encode(mine), np.uint8)
    with jax.transfer_guard("allow"):
        sizes = multihost_utils.process_allgather(np.int32(len(data)))
        parts = multihost_utils.process_allgather(np.pad(data, (0, sizes.max() - len(data))))
    everyones: dict[int, T] = {}
    for part, size in zip(parts, sizes, strict=True):
        everyones |= msgspec.msgpack.decode(part[:size].tobytes())
    return everyones
