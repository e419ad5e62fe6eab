"""The check, before the first batch, that all hosts are about to build the same stream."""

import collections
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinput.errors import ConfigError
from jaxinput.parallel.hosts import host_name

_CELL_BYTES = 96


def gather(mesh: Mesh, mine: np.ndarray) -> np.ndarray:
    """Every host's vector, in the order of the hosts. It is a collective; all must give the same length."""
    devices = list(mesh.devices.flat)
    rows = {device.process_index: row for row, device in enumerate(devices)}
    line = Mesh(np.array(devices), ("hosts",))
    with jax.set_mesh(line):
        blocks = jax.device_put([mine[None]] * len(line.local_devices), line.local_devices)
        split = NamedSharding(line, PartitionSpec("hosts"))
        table = jax.make_array_from_single_device_arrays((len(devices), mine.size), split, blocks)
        gathered = jax.jit(_identity, out_shardings=NamedSharding(line, PartitionSpec()))(table)
    return jax.device_get(gathered.addressable_data(0))[[rows[host] for host in sorted(rows)]]


def check_agreement(mesh: Mesh, facts: Mapping[str, Any]) -> None:
    """Raises on every host of `mesh` if any has other `facts`. It is a collective; the keys must be the same."""
    if not mesh.is_multi_process or not mesh.local_devices:
        return
    texts = [host_name(), *(json.dumps(value, sort_keys=True) for value in facts.values())]
    mine = np.array([_cell(text) for text in texts], f"S{_CELL_BYTES}")
    cells = gather(mesh, mine.view(np.uint8)).view(mine.dtype)
    names, *columns = np.char.decode(cells.T, errors="replace").tolist()
    complaints = []
    for fact, column in zip(facts, columns, strict=True):
        usual, _ = collections.Counter(column).most_common(1)[0]
        witness = names[column.index(usual)]
        odd = [(name, value) for name, value in zip(names, column, strict=True) if value != usual]
        complaints += [f"{name} has {fact} {value} where {witness} has {usual}" for name, value in odd]
    if complaints:
        more = f"; and {len(complaints) - 8} more" if len(complaints) > 8 else ""
        raise ConfigError(
            f"The hosts would build different batches: {'; '.join(complaints[:8])}{more}. Give every host the same "
            "data, settings and checkpoint."
        )


def _cell(text: str) -> bytes:
    data = text.encode()
    return (
        data
        if len(data) <= _CELL_BYTES
        else data[: _CELL_BYTES - 16] + b"... #" + hashlib.sha256(data).hexdigest()[:11].encode()
    )


def _identity(table: jax.Array) -> jax.Array:
    return table
