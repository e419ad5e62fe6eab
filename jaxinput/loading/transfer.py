"""One field of a batch, from a host's rows to a global array."""

import importlib
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

_PRIVATE = "jax._src.interpreters.pxla"


def blocks(sharding: NamedSharding, shape: tuple[int, ...]) -> dict[Any, tuple[slice, ...]]:
    """The part of a global array that each of this host's devices holds."""
    return {device: index for device, index in sharding.addressable_devices_indices_map(shape).items() if index}


class Transfer:
    """JAX's public calls check and derive the same things for every batch, at several times the cost of the transfer.

    So only the first array takes that way. The others go to the private function behind it, if this JAX has it.
    """

    def __init__(self, shape: tuple[int, ...], sharding: NamedSharding, rows: np.ndarray) -> None:
        self._shape, self._sharding = shape, sharding
        self._aval: Any = None
        self._devices, self._indices = [], []
        for device, (along, *others) in blocks(sharding, shape).items():
            start, stop, _ = along.indices(shape[0])
            at = int(rows.searchsorted(start))
            self._devices.append(device)
            self._indices.append((slice(at, at + stop - start), *others))

    def __call__(self, array: np.ndarray) -> jax.Array:
        parts = [array[index] for index in self._indices]
        if self._aval is not None:
            try:
                put = importlib.import_module(_PRIVATE).batched_device_put
                return put(self._aval, self._sharding, parts, self._devices)
            except (ImportError, AttributeError, TypeError, jax.errors.JaxRuntimeError):  # The last: a transfer guard.
                self._aval = None
        shards = jax.device_put(parts, self._devices)
        result = jax.make_array_from_single_device_arrays(self._shape, self._sharding, shards, dtype=array.dtype)
        self._aval = result.aval if parts else None
        return result
