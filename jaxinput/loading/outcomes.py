"""The repairs, skips and errors met while rows are built, and their sums over a stream."""

import collections
import dataclasses

from jaxinput import counters
from jaxinput.errors import DataError

_MAX_LOGGED = 100
#: Skipping stops once more records have failed than this many plus this share of the rows.
_GRACE, MAX_SKIPPED_SHARE = 32, 0.25


@dataclasses.dataclass
class Outcome:
    """What happened while rows were built."""

    repairs: counters.Tally = dataclasses.field(default_factory=counters.Tally)
    skipped: list[str] = dataclasses.field(default_factory=list)
    error: Exception | None = None

    def merge(self, other: "Outcome") -> None:
        self.repairs.merge(other.repairs)
        self.skipped += other.skipped
        self.error = self.error or other.error


class Counters:
    """
    Attributes:
        counts: By kind, over this host's rows.
    """

    def __init__(self, warned: set[str]) -> None:
        """`warned` holds the kinds that need no further warning."""
        self.counts: collections.Counter[str] = collections.Counter()
        self._warned = warned
        self._logged: set[str] = set()
        self._rows = 0

    def add(self, outcome: Outcome, rows: int) -> None:
        """Raises the outcome's error, or one of its own once too much has been skipped."""
        if outcome.error:
            raise outcome.error
        self._rows += rows
        self.counts.update(outcome.repairs.counts)
        counters.warn_once(outcome.repairs.messages, self._warned)
        if not outcome.skipped:
            return
        self.counts["records_skipped"] += len(outcome.skipped)
        for message in outcome.skipped:
            if message not in self._logged and len(self._logged) < _MAX_LOGGED:
                self._logged.add(message)
                counters.logger.warning("Skipped %s", message)
        if self.counts["records_skipped"] > _GRACE + MAX_SKIPPED_SHARE * self._rows:
            raise DataError(
                f"{self.counts['records_skipped']} records were unreadable in {self._rows} rows, which is too many to "
                f"skip. `jaxinput check` lists them all. The last: {outcome.skipped[-1]}"
            )
