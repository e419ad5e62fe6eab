"""Keeps count of the repairs and skips in the batches that a program has been given."""

import collections

from jaxinput import counters
from jaxinput.errors import DataError
from jaxinput.loading.batcher import Outcome

_MOST_LOGGED = 100
#: Skipping stops once more records have failed than this many plus this share of the rows.
_GRACE, MOST_SKIPPED_SHARE = 32, 0.25


class Ledger:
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

    def enter(self, outcome: Outcome, rows: int) -> None:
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
            if message not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(message)
                counters.logger.warning("Skipped %s", message)
        if self.counts["records_skipped"] > _GRACE + MOST_SKIPPED_SHARE * self._rows:
            raise DataError(
                f"{self.counts['records_skipped']} records were unreadable in {self._rows} rows, which is too many to "
                f"skip. `jaxinput check` lists them all. The last: {outcome.skipped[-1]}"
            )
