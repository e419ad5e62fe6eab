"""`split="train[:80%]"` and `split="train+val"`, for the formats that know only the names of their splits."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.source import Source
from jaxinput.sources.discovery import split_names
from jaxinput.sources.formats.tfds import split_expressions
from jaxinput.sources.mixture import mix
from jaxinput.sources.views.selection import Selection

#: A dataset without splits answers to these.
_WHOLE = ("", "train", "all")
_NO_SUCH_SPLIT = re.compile(r"has no split .*It has(?: no splits.*|: '([^']*)'\.)$")


def has_slices(split: Any) -> bool:
    return isinstance(split, str) and "[" in split and ":" in split


def is_unknown_sum(split: Any, error: ConfigError) -> bool:
    return isinstance(split, str) and "+" in split and f"has no split {split!r}" in str(error)


def open_expression(open_split: Callable[[str | None], Source], expression: str) -> Source:
    parts = [_term(open_split, term.strip()) for term in expression.split("+")]
    if not (parts := [part for part in parts if len(part)]):
        raise ConfigError(f"The split {expression!r} has no records. Choose a wider slice.")
    if len(parts) == 1:
        return parts[0]
    joined = mix(parts)
    joined.mixture = ()
    if all((part.class_names, part.category_ids) == (joined.class_names, parts[0].category_ids) for part in parts):
        joined.category_ids = parts[0].category_ids
    return joined


def _term(open_split: Callable[[str | None], Source], term: str) -> Source:
    name, bracket, bounds = term.partition("[")
    if not term:
        raise ConfigError("The split has a + with nothing on one side. Write it as 'train+val'.")
    if "shard" in bounds:
        raise ConfigError(f"Only TFDS counts in shards, as {term!r} does. Give records or percentages.")
    source = _named(open_split, name.strip())
    if not bracket:
        return source
    try:
        ((_, start, stop),) = split_expressions.select(f"split[{bounds}", {"split": [len(source)]})
    except ConfigError as error:
        raise ConfigError(str(error).replace("split[", f"{name}[", 1).replace(" in 1 shards", "")) from None
    _warn_of_sorted_labels(source, start, stop, term)
    return Selection(source, range(start, stop))


def _named(open_split: Callable[[str | None], Source], name: str) -> Source:
    try:
        return open_split(name or None)
    except ConfigError as error:
        only = _NO_SUCH_SPLIT.search(str(error))
        own = (only and only[1]) or ""
        if name not in _WHOLE or not only or split_names.in_path(own) or split_names.mentioned(own.split("/")[-1]):
            raise
    return open_split(None)


def _warn_of_sorted_labels(source: Source, start: int, stop: int, term: str) -> None:
    if source.known_to_lack("label") or not source._is_indexed("instance_classes"):
        return
    records, labels = source.instance_classes()
    every, kept = np.unique(labels), np.unique(labels[(records >= start) & (records < stop)])
    if len(kept) < len(every) and np.count_nonzero(np.diff(labels)) < len(every):
        logger.warning(
            "The records are sorted by class, so %r has only %d of the %d classes. For a random share, use "
            "source.split, or shares in a config.",
            term,
            len(kept),
            len(every),
        )
