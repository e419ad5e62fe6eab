"""All pod arithmetic: which rows this host holds, and how its arrays become global ones."""

import math
from collections.abc import Collection, Mapping
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinput.errors import ConfigError
from jaxinput.loading.transfer import Transfer, blocks
from jaxinput.settings import unknown_name
from jaxinput.transforms.base import Axes, Batch

#: The fields that a single sharding describes in full. The others take only its batch axis.
_MAIN_KEYS = ("images", "videos", "spectrograms")
# A field this small is copied, so that keeping it, as evaluation keeps `index`, does not pin a whole slot.
_SMALL_BYTES = 1 << 18


class Placement:
    """
    Attributes:
        rows: The rows of the global batch that any of this host's devices holds, ascending.
    """

    def __init__(self, sharding: NamedSharding | Mapping[str, NamedSharding] | None, batch_size: int) -> None:
        if sharding is None:
            sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
        self._named = set(sharding) if isinstance(sharding, Mapping) else set()
        self._shardings = dict(sharding) if isinstance(sharding, Mapping) else dict.fromkeys(_MAIN_KEYS, sharding)
        given = list(self._shardings.values())
        if not given or not all(isinstance(each, NamedSharding) and isinstance(each.mesh, Mesh) for each in given):
            raise ConfigError(f"sharding must be a NamedSharding over devices, or a dict of them, not {sharding!r}.")
        self._main = next((self._shardings[key] for key in _MAIN_KEYS if key in self._shardings), given[0])
        self.mesh, self.batch_size = cast(Mesh, self._main.mesh), batch_size
        if any(each.mesh != self.mesh for each in given):
            raise ConfigError("The shardings of a batch must share one mesh.")
        held = set()
        for each in given:
            along_rows = self.sharding("", (batch_size,), (*each.spec, None)[:1])
            held |= {index[0].indices(batch_size) for index in blocks(along_rows, (batch_size,)).values()}
        self.rows = np.array(sorted({row for span in held for row in range(*span)}), np.int64)
        self._transfers: dict[tuple[object, ...], Transfer] = {}

    def check_keys(self, keys: Collection[str]) -> None:
        for key in sorted(self._named - set(keys)):
            raise unknown_name("sharding= names a field that the batch does not have:", key, keys)

    def axes(self, key: str, rank: int) -> Axes:
        """The mesh axes of a field as the host builds it: batch first, and channels last."""
        spec = tuple(self._shardings[key].spec) if key in self._shardings else tuple(self._main.spec)[:1]
        if any(spec[rank:]):
            raise ConfigError(f"The sharding {PartitionSpec(*spec)} has more axes than the {rank} of {key!r}.")
        return (spec + (None,) * rank)[:rank]

    def sharding(self, key: str, shape: tuple[int, ...], axes: Axes | None = None) -> NamedSharding:
        """The sharding of a field, or an error if it does not divide `shape`."""
        axes = self.axes(key, len(shape)) if axes is None else axes
        for axis, (size, names) in enumerate(zip(shape, axes, strict=True)):
            shards = math.prod(
                self.mesh.shape[name] for name in (names if isinstance(names, tuple) else (names,)) if name is not None
            )
            if size % shards and not key:
                raise ConfigError(
                    f"global_batch_size={size} cannot be split over the {shards} shards of the batch axis. Use a "
                    f"multiple of {shards}, such as global_batch_size={size + -size % shards}, or another sharding."
                )
            if size % shards:
                raise ConfigError(
                    f"Axis {axis} of {key!r} {shape} cannot be split over {shards} shards. Change either."
                )
        while axes and axes[-1] is None:
            axes = axes[:-1]
        return self._shardings.get(key, self._main).update(spec=PartitionSpec(*axes))

    def place(self, arrays: Mapping[str, np.ndarray]) -> Batch:
        """Starts the transfer of this host's rows. It needs no other host, so any thread may call it."""
        batch = {}
        for key, array in arrays.items():
            form = key, array.shape, array.dtype
            if form not in self._transfers:
                shape = (self.batch_size, *array.shape[1:])
                self._transfers[form] = Transfer(shape, self.sharding(key, shape), self.rows)
            batch[key] = self._transfers[form](array.copy() if array.nbytes < _SMALL_BYTES else array)
        return batch
