"""Reads and decodes every record of a source."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from jaxinput import counters, machine
from jaxinput.checking.report import ClassCount, Finding, Report, Spread
from jaxinput.checking.trial import Trial
from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.example import Example
from jaxinput.loading.ledger import MOST_SKIPPED_SHARE as MOST_SKIPPED
from jaxinput.loading.schema import ShapeError
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.recipes.base import Mode, Recipe, as_recipe
from jaxinput.source import Source, image_size
from jaxinput.sources.index_store import progress
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.instances import CleanBoxes
from jaxinput.user_source import as_source

_REMOTE_THREADS = 64
_MOST_LOCAL_THREADS = 32
_RECORDS_AT_ONCE = 1024
# What the data itself needs. A recipe counts these again, and for the other records of a mosaic too.
_REPAIRS = {"boxes_clipped", "boxes_dropped", "short_polygons", "stray_jpeg_bytes"}


@dataclasses.dataclass
class _Record:
    index: int
    size: tuple[int, int] | None = None
    instances: int | None = None
    classes: list[int] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    can_be_skipped: bool = True


def check(
    source: Any,
    recipe: Recipe | list[Any] | None = None,
    *,
    mode: Mode = "train",
    on_error: Literal["raise", "skip"] = "raise",
) -> Report:
    """Lists every problem of a source, and with a `recipe` what a loader in that `mode` would drop or fail on."""
    source = as_source(source)
    if not len(source):
        raise DataError("The dataset has no records.")
    trial = None if recipe is None else Trial(source, as_recipe(recipe), mode)
    for index in trial.first_records() if trial else ():
        _examine(source, trial, index)

    findings = [
        Finding(severity="warning", kind=kind, message=text) for kind, text in getattr(source, "notes", {}).items()
    ]
    sizes, counts = np.zeros((len(source), 2), np.int32), np.full(len(source), -1, np.int32)
    instances: collections.Counter[int] = collections.Counter()
    records: collections.Counter[int] = collections.Counter()
    can_be_skipped = on_error == "skip"
    for record in _each(source, lambda index: _examine(source, trial, index)):
        sizes[record.index] = record.size or 0
        counts[record.index] = -1 if record.instances is None else record.instances
        instances.update(record.classes)
        records.update(set(record.classes))
        findings += record.findings
        can_be_skipped &= record.can_be_skipped

    bad = len({finding.index for finding in findings if finding.severity == "error"})
    sizes, known = sizes[sizes[:, 0] > 0], counts[counts >= 0]
    return Report(
        would_fail=bad > (MOST_SKIPPED * len(source) if can_be_skipped else 0),
        records=len(source),
        bad_records=bad,
        heights=_spread(sizes[:, 0]),
        widths=_spread(sizes[:, 1]),
        instances=int(known.sum()) if len(known) else None,
        instances_per_record=_spread(known),
        fullest_record=int(counts.argmax()) if len(known) else None,
        records_without_instances=int((known == 0).sum()) if len(known) else None,
        classes=[
            ClassCount(int(key), source.class_names.get(key), instances[key], records[key])
            for key in sorted({*source.class_names, *instances})
        ],
        findings=findings,
    )


def _each(source: Source, examine: Callable[[int], _Record]) -> Iterator[_Record]:
    pool = ThreadPoolExecutor(_REMOTE_THREADS if source.remote else min(machine.usable_cores(), _MOST_LOCAL_THREADS))
    indices = range(len(source))
    chunks = (indices[start : start + _RECORDS_AT_ONCE] for start in indices[::_RECORDS_AT_ONCE])
    try:
        results = (record for chunk in chunks for record in pool.map(examine, chunk))
        yield from progress(results, label="Checking", total=len(source), unit=" records")
    finally:
        pool.shutdown(cancel_futures=True)


def _examine(source: Source, trial: Trial | None, index: int) -> _Record:
    record, used = _Record(index), trial is None or trial.uses(index)

    def note(severity: Any, kind: str, message: str, count: int = 1) -> None:
        place: dict[str, Any] = {"index": index, "id": _id(source, index), "where": source.locate(index)}
        record.findings.append(Finding(severity=severity, kind=kind, message=message, count=count, **place))

    def attempt(work: Callable[[], Any], kind: str, *, fatal: bool) -> Any:
        try:
            return work()
        except (ConfigError, StorageError):
            raise
        except DataError as error:
            # A step that draws on further records may meet a bad one, which is reported in its own turn.
            if kind != "recipe_failed" or error.where in (None, source.locate(index)):
                note("error" if fatal else "warning", kind, error.cause)
                record.can_be_skipped &= not isinstance(error, ShapeError)
        except Exception as error:  # A user's source or step may raise anything.
            note("error" if fatal else "warning", kind, f"{type(error).__name__}: {error}")
            record.can_be_skipped &= not fatal
        return None

    with counters.collecting() as repairs:
        example = attempt(lambda: source[index], "unreadable", fatal=used)
        # A recipe may begin with the user's own decoding, so with one it is the recipe that decides.
        if example is not None and attempt(lambda: _measure(example, record), "unreadable", fatal=trial is None):
            attempt(lambda: _decode_masks(example), "bad_mask", fatal=trial is None)
    with counters.collecting() as effects:
        if not used:
            counters.count("records_left_out", "The recipe does not use the record, as with one that has no objects.")
        elif trial and example is not None:
            attempt(lambda: trial.run(index, example), "recipe_failed", fatal=True)
    # The recipe failed on the fault that was found already.
    if len(record.findings) == 2 and record.findings[0].message.endswith(record.findings[1].message):
        record.findings = [dataclasses.replace(record.findings[0], severity="error")]
    for kind, count in repairs.counts.items():
        note("warning", kind, repairs.messages[kind], int(count))
    for kind, count in effects.counts.items():
        if kind not in _REPAIRS:
            note("config", kind, effects.messages[kind], int(count))
    return record


def _measure(example: Example, record: _Record) -> bool:
    """Decodes the image and checks the boxes, by the steps that every recipe begins with."""
    label = np.asarray(example.get("label", -1))
    classes = [int(label)] if label.shape == () and label.dtype.kind in "iu" and label >= 0 else []
    if "image" in example:
        decoded = Decode().map(example)
        if "boxes" in example:
            CleanBoxes().map({**example, **decoded})
            classes = np.asarray(example["classes"], np.int32).tolist()
            record.instances = len(classes)
        record.size = decoded["image"].size
    record.classes = classes
    return True


def _decode_masks(example: Example) -> None:
    if "image" in example:
        height, width = image_size(example)
        for number, mask in enumerate(example.get("masks", ())):
            try:
                decode_mask(mask, height, width)
            except DataError as error:
                raise DataError(f"Instance {number}: {error.cause}") from None


def _id(source: Source, index: int) -> int | str | None:
    try:
        return source.id_at(index)
    except DataError:
        return None


def _spread(values: np.ndarray) -> Spread | None:
    return Spread(*map(int, np.percentile(values, [0, 50, 100], method="lower"))) if len(values) else None
