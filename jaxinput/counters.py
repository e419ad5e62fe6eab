"""Counts the repairs made to data, so that none of them is silent."""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping

from jaxinput.errors import escape_arguments

logger = logging.getLogger("jaxinput")
logger.addFilter(escape_arguments)


class Tally:
    """How often each kind of repair was made, with a description of its first case."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.messages: dict[str, str] = {}

    def add(self, kind: str, message: str, amount: int = 1) -> None:
        self.counts[kind] += amount
        self.messages.setdefault(kind, message)

    def replay(self) -> None:
        """Counts these repairs for the example in hand."""
        for kind, amount in self.counts.items():
            count(kind, self.messages[kind], amount)

    def merge(self, other: "Tally") -> None:
        for kind, amount in other.counts.items():
            self.add(kind, other.messages[kind], amount)


class _Current(threading.local):
    tally: Tally | None = None
    where: Callable[[], str] | None = None


_current = _Current()
_warned: set[str] = set()


def count(kind: str, message: str, amount: int = 1) -> None:
    """Notes a repair to the example in hand. Outside `collecting`, warns once per kind instead."""
    tally, where = _current.tally, _current.where
    if tally is None:
        warn_once({kind: message}, _warned)
    else:
        tally.add(kind, f"{where()}: {message}" if where and kind not in tally.messages else message, amount)


@contextlib.contextmanager
def collecting(where: Callable[[], str] | None = None, into: Tally | None = None) -> Iterator[Tally]:
    """Gathers the repairs that this thread makes inside the block. `where` names the record in hand."""
    outer = _current.tally, _current.where
    _current.tally, _current.where = into or Tally(), where
    try:
        yield _current.tally
    finally:
        _current.tally, _current.where = outer


def warn_once(messages: Mapping[str, str], warned: set[str]) -> None:
    """Logs the message of each kind that is not yet in `warned`, and adds it."""
    for kind in messages.keys() - warned:
        warned.add(kind)
        logger.warning("%s (Further cases are only counted, as %r.)", messages[kind], kind)
