"""The one call that draws a loader's batches."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from jaxinput.errors import ConfigError
from jaxinput.loading.loader import Loader
from jaxinput.settings import Count, Natural, convert
from jaxinput.viewing import page, sheet
from jaxinput.viewing.anchor_fit import AnchorFit, measure_fit
from jaxinput.viewing.cards import Shown, shown_batch

DEFAULT_ROWS = 64
_SUFFIXES = (".html", ".htm", ".png")


def show(loader: Loader, step: int | Sequence[int] = 0, *, rows: range | None = None) -> "Report":
    """Draws the batch of one step or of several, exactly as training gets it. A notebook displays the result.

    One host builds the rows by itself, so the other hosts need not take part.

    Args:
        loader: With the batch size and the seed of the run in question.
        rows: Which rows of each global batch. By default the first 64.
    """
    if not isinstance(loader, Loader):
        raise ConfigError(f"show takes a Loader and a step, as in show(loader, 120), not {type(loader).__name__}.")
    steps = convert(list(step) if isinstance(step, range) else step, Natural | tuple[Natural, ...], "step")
    if rows is not None and not isinstance(rows, range):
        raise ConfigError(f"rows={rows!r} is not valid. Give a range, such as range(64, 128).")
    size = loader.global_batch_size
    rows = range(DEFAULT_ROWS) if rows is None else rows
    chosen = range(size)[rows.start : rows.stop : rows.step]
    if not chosen or rows.start < 0:
        raise ConfigError(f"A batch has the rows 0 to {size - 1}, and {rows} has none of them. Give a range inside.")
    if steps == ():
        raise ConfigError("show was given no step. Give one, such as 0.")
    return Report(
        loader, [shown_batch(loader, each, chosen) for each in ([steps] if isinstance(steps, int) else steps)]
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `show` returns."""

    _loader: Loader
    _batches: list[Shown]

    @functools.cached_property
    def anchor_fit(self) -> AnchorFit | None:
        """How well the anchors fit a sample of the data; None if no step labels anchors, or there are no boxes."""
        return measure_fit(self._loader)

    def html(self) -> str:
        """A whole page that needs no other file, no network and no script."""
        return page.document(self._loader, self._repr_html_())

    def sheet(self, *, columns: int | None = None, width: int = 1600) -> Image.Image:
        """A contact sheet, about `width` pixels wide."""
        cards = [card for batch in self._batches for card in batch.cards]
        return sheet.contact_sheet(cards, convert(columns, Count | None, "columns"), convert(width, Count, "width"))

    def save(self, path: str | os.PathLike[str], *, columns: int | None = None, width: int = 1600) -> None:
        """Writes the page, or the contact sheet if `path` ends in .png."""
        path = checked_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() == ".png":
            self.sheet(columns=columns, width=width).save(path)
        else:
            path.write_text(self.html(), encoding="utf-8")

    def __repr__(self) -> str:
        return f"<report of step {', '.join(str(batch.step) for batch in self._batches)}; save() writes it to a file>"

    def _repr_html_(self) -> str:
        return page.body(self._loader, self._batches, self.anchor_fit)


def checked_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path) or Path(path).suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"Cannot write {os.fspath(path)!r}. Give a local file that ends in .html or .png.")
    return Path(path).expanduser()
