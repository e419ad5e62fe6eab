"""Dividing a source by shares. A record's side depends on its id and the seed alone."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.ops import hashing
from jaxinput.settings import unknown_name
from jaxinput.source import Source
from jaxinput.sources.mixture import Mixture
from jaxinput.sources.views.base import View
from jaxinput.sources.views.selection import Selection


def split(source: Source, shares: Mapping[str, float], seed: int, group: Any) -> dict[str, Source]:
    check_shares(shares)
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise ConfigError(f"The seed of a split must be a whole number, not {seed!r}.")
    hashes = source._id_hashes() if group is None else _group_hashes(source, group)
    earlier = _num_splits(source)  # The records of one part have like draws, so a further split needs new ones.
    drawn = hashing.fractions(hashes, int(seed) + (earlier << 48))
    # By name, so that two programs which list the same shares in another order agree.
    names, parts, start = sorted(shares), {}, 0
    for number, name in enumerate(names, 1):
        stop = round(math.fsum(shares[each] for each in names[:number]) / math.fsum(shares.values()) * 2**32)
        parts[name], start = Selection(source, (drawn >= start) & (drawn < stop)), stop
        parts[name]._num_splits, expected = earlier + 1, shares[name] * len(source)
        is_skewed = group is None and abs(len(parts[name]) - expected) > 1 + 6 * math.sqrt(expected)
        if is_skewed or (expected and not len(parts[name])):
            logger.warning(
                "The split %r has %d of %d records, for a share of %g. There are too few distinct ids or groups, or "
                "the data came from a split with this seed. Try another seed.",
                *(name, len(parts[name]), len(source), shares[name]),
            )
    return {name: parts[name] for name in shares}


def _num_splits(source: Source) -> int:
    if isinstance(source, Mixture):
        return max(map(_num_splits, source.sources))
    return max(source._num_splits, _num_splits(source.parent)) if isinstance(source, View) else 0


def check_shares(shares: Any) -> None:
    is_valid = isinstance(shares, Mapping) and all(
        isinstance(name, str) and isinstance(share, numbers.Real) and share >= 0  # type: ignore[operator]
        for name, share in shares.items()
    )
    if not is_valid:
        raise ConfigError(f'A split takes names with shares, as in {{"train": 0.8, "val": 0.2}}, not {shares!r:.200}.')
    if not math.isclose(total := math.fsum(shares.values()), 1, abs_tol=1e-6):
        advice = "Give fractions, not percentages." if math.isclose(total, 100) else "Name a part for every record."
        listed = ", ".join(f"{name} {share:g}" for name, share in shares.items())
        raise ConfigError(f"The shares of the split ({listed}) add up to {total:g}, not to 1. {advice}")


def _group_hashes(source: Source, group: Any) -> np.ndarray:
    if isinstance(group, str):
        return hashing.of_values(_field(source, group))
    if callable(group):
        return hashing.of_values(_called(group, source.read_id(index)) for index in range(len(source)))
    if not hasattr(group, "__len__") or isinstance(group, Mapping) or len(group) != len(source):
        raise ConfigError(
            f"group= takes a function of a record's id, the name of a field, or one value for each of the "
            f"{len(source):,} records."
        )
    if isinstance(group, np.ndarray) and group.ndim == 1 and group.dtype.kind in "iu":
        distinct = np.unique(group)
        return hashing.of_values(distinct.tolist())[np.searchsorted(distinct, group)]
    return hashing.of_values(map(_key, group))


def _called(group: Any, identity: int | str) -> str:
    try:
        return _key(group(identity))
    except Exception as error:
        error.add_note(f"group= is called with a record's id, here {identity!r}. To group by a field, give its name.")
        raise


def _field(source: Source, name: str) -> list[str]:
    def value(example: Example) -> str:
        if name not in example:
            raise unknown_name("group= names a field that the examples lack,", name, example)
        return _key(example[name])

    keys: list[Any] = source._scan(value, None)
    if None in keys:
        raise DataError("The record cannot be read, so its group is unknown.", source.locate(keys.index(None)))
    return keys


def _key(value: Any) -> str:
    """A text that is the same in every process."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return repr([_key(each) for each in value])
    if not isinstance(value, str | bytes | numbers.Real):
        raise ConfigError(f"A group is a text, a number or a tuple of those, not {value!r:.80}.")
    return str(value)
