"""The one call that draws a loader's batches."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from jaxinput.errors import ConfigError
from jaxinput.loading.loader import Loader
from jaxinput.settings import Count, Natural, convert
from jaxinput.user_source import as_source
from jaxinput.viewing import page, sheet, subjects
from jaxinput.viewing.anchor_fit import AnchorFit, measure_fit

DEFAULT_ROWS = 64
_SUFFIXES = (".html", ".htm", ".png")


def show(loader: Any, step: int | Sequence[int] | Mapping[str, Any] = 0, *, rows: range | None = None) -> "Report":
    """Draws the batch of one step or of several, exactly as training gets it. A notebook displays the result.

    One host builds the rows by itself, so the other hosts need not take part.

    Args:
        loader: With the batch size and the seed of the run in question. Or a source, to see its records as they are
            stored. Or a batch, whose boxes are then taken as (ymin, xmin, ymax, xmax) in pixels.
        step: Or a batch that the loader gave, which may have been changed since. Every host must then call.
        rows: Which rows of each global batch, or which records. By default the first 64.
    """
    if not isinstance(loader, Loader):
        if not (isinstance(step, int) and step == 0):
            raise ConfigError(
                "Only a Loader has steps. Choose the records of a source or a batch with rows=range(...)."
            )
        if isinstance(loader, Mapping):
            heading = page.Heading("A batch", {"boxes are read as": "ymin, xmin, ymax, xmax in pixels"})
            return Report(heading, [_shown_batch(loader, None, rows)])
        source = as_source(loader)
        heading = page.Heading("A source", {"records": f"{len(source):,}", "classes": f"{len(source.class_names):,}"})
        return Report(heading, [subjects.shown_records(source, _chosen(rows, len(source)))])
    if isinstance(step, Mapping):
        return Report(_heading(loader), [_shown_batch(step, loader, rows)], loader)
    steps = convert(list(step) if isinstance(step, range) else step, Natural | tuple[Natural, ...], "step")
    if steps == ():
        raise ConfigError("show was given no step. Give one, such as 0.")
    chosen, steps = _chosen(rows, loader.global_batch_size), [steps] if isinstance(steps, int) else steps
    return Report(_heading(loader), [subjects.shown_step(loader, each, chosen) for each in steps], loader)


def _shown_batch(batch: Mapping[str, Any], loader: Loader | None, rows: range | None) -> subjects.Shown:
    arrays = subjects.plain_batch(batch, loader)
    return subjects.shown_batch(arrays, loader, _chosen(rows, len(next(iter(arrays.values())))))


def _chosen(rows: range | None, size: int) -> range:
    if rows is not None and not isinstance(rows, range):
        raise ConfigError(f"rows={rows!r} is not valid. Give a range, such as range(64, 128).")
    rows = range(DEFAULT_ROWS) if rows is None else rows
    chosen = range(size)[rows.start : rows.stop : rows.step]
    if not chosen or rows.start < 0:
        raise ConfigError(f"There are the rows 0 to {size - 1}, and {rows} has none of them. Give a range inside.")
    return chosen


def _heading(loader: Loader) -> page.Heading:
    name = type(loader.recipe).__name__
    facts = {
        "records": f"{len(loader.source):,}",
        "mode": loader.mode,
        "global batch": f"{loader.global_batch_size:,}",
        "seed": loader.builder.plan.seed,
    }
    transforms = [each.name for each in loader.recipe.transforms(loader.mode)]
    return page.Heading("A list of transforms" if name == "PlainList" else name, facts, transforms)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `show` returns."""

    _heading: page.Heading
    _batches: list[subjects.Shown]
    _loader: Loader | None = None

    @functools.cached_property
    def anchor_fit(self) -> AnchorFit | None:
        """How well the anchors fit a sample of the data; None if no step labels anchors, or there are no boxes."""
        return None if self._loader is None else measure_fit(self._loader)

    def html(self) -> str:
        """A whole page that needs no other file, no network and no script."""
        return page.document(self._heading, self._repr_html_())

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
        return f"<report of {', '.join(batch.title.lower() for batch in self._batches)}; save() writes it to a file>"

    def _repr_html_(self) -> str:
        return page.body(self._heading, self._batches, self.anchor_fit)


def checked_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path) or Path(path).suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"Cannot write {os.fspath(path)!r}. Give a local file that ends in .html or .png.")
    return Path(path).expanduser()
