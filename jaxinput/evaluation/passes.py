"""What the evaluators share that score each record by itself: one pass over a loader, split between the hosts."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.evaluation.gathering import gathered
from jaxinput.loading.loader import Loader
from jaxinput.loading.originals import on_host
from jaxinput.transforms.base import Batch


class Pass:
    """Holds a small summary of each record. Scores come from those in the records' order, so hosts do not matter."""

    def __init__(self, loader: Loader) -> None:
        if loader.mode == "train":
            raise ConfigError('Training batches are cropped and repeated. Make the loader with mode="eval".')
        self._loader = loader
        self._added: set[int] = set()
        self._mine: dict[int, Any] = {}

    def _add(self, batch: Batch, summarise: Callable[[], Iterable[tuple[int, Any]]]) -> None:
        """`summarise` gives this host's records, each with what MessagePack can hold."""
        if self._loader.mode != "eval":
            raise ConfigError('There are no labels in predict mode. Make the loader with mode="eval".')
        records = on_host(batch["index"])[on_host(batch["valid"])].tolist()
        if again := self._added.intersection(records):
            raise ValueError(f"Record {min(again)} was added before. Make a new {type(self).__name__} for each pass.")
        self._mine |= dict(summarise())
        self._added.update(records)

    def _summaries(self) -> list[Any]:
        if not self._added:
            raise ValueError("There is nothing to score. Call add for each batch first.")
        return [summary for _, summary in sorted(gathered(self._mine).items())]


def own_rows(batch: Batch, values: Any, name: str) -> list[tuple[int, int, np.ndarray]]:
    """The valid rows that this host is to score, each with its record and its part of `values`.

    Whole rows that lie on this host's devices are scored here, so that large predictions do not cross the network.
    """
    index, valid = on_host(batch["index"]), on_host(batch["valid"])
    if index.ndim != 1 or np.shape(values)[:1] != index.shape:
        raise ValueError(f"{name} must have a row for each of the batch's {index.size}, not {list(np.shape(values))}.")
    spread = isinstance(values, jax.Array) and not values.is_fully_addressable and not values.is_fully_replicated
    if spread and values.sharding.shard_shape(values.shape)[1:] == values.shape[1:]:
        shards = [shard for shard in values.addressable_shards if shard.replica_id == 0]
        rows = [each for shard in shards for each in enumerate(jax.device_get(shard.data), shard.index[0].start or 0)]
    else:
        rows = list(enumerate(on_host(values)))[jax.process_index() :: jax.process_count()]
    return [(row, int(index[row]), part) for row, part in rows if valid[row]]


def whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind not in "biu":
        raise ValueError(f"{name} must be integers, not {values.dtype}.")
    return values.astype(np.int64)
