"""The check, before the first batch, that all hosts are about to build the same stream."""

import collections
import hashlib
import json
import socket
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinput.errors import ConfigError

_WIDTH = 96


def host_name() -> str:
    return f"host {jax.process_index()} ({socket.gethostname()})"


def check_agreement(mesh: Mesh, facts: Mapping[str, Any]) -> None:
    """Raises on every host of `mesh` if any has other `facts`. It is a collective; the keys must be the same."""
    devices = list(mesh.devices.flat)
    hosts = {device.process_index: row for row, device in enumerate(devices)}
    if len(hosts) == 1 or jax.process_index() not in hosts:
        return
    texts = [host_name(), *(json.dumps(value, sort_keys=True) for value in facts.values())]
    mine = np.array([_cell(text) for text in texts], f"S{_WIDTH}").view(np.uint8)[None]
    line = Mesh(np.array(devices), ("hosts",))
    with jax.set_mesh(line):
        split = NamedSharding(line, PartitionSpec("hosts"))
        table = jax.make_array_from_callback((len(devices), mine.size), split, lambda index: mine)
        gathered = jax.jit(_identity, out_shardings=NamedSharding(line, PartitionSpec()))(table)
    cells = np.array(gathered.addressable_data(0)).view(f"S{_WIDTH}")[[hosts[host] for host in sorted(hosts)]]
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
        data if len(data) <= _WIDTH else data[: _WIDTH - 16] + b"... #" + hashlib.sha256(data).hexdigest()[:11].encode()
    )


def _identity(table: jax.Array) -> jax.Array:
    return table
