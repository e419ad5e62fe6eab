"""Progress bars for long work."""

from collections.abc import Iterable
from typing import Any

import tqdm

from jaxinput.errors import printable


class _Bar(tqdm.tqdm):
    monitor_interval = 0  # The monitor is a thread that would outlive every bar.


def progress(items: Iterable[Any] | None = None, *, label: str, total: int | None = None, unit: str = "it") -> Any:
    """A tqdm bar that appears only on a terminal, and only once the work has taken a while."""
    return _Bar(
        items, desc=printable(label), total=total, unit=unit, unit_scale=True, delay=2, disable=None, leave=False
    )
