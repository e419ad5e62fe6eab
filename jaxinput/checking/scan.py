"""`check`: examines every record of a source, and sums up."""

import collections
import functools
from typing import Any, Literal

import numpy as np

from jaxinput.checking import other_splits
from jaxinput.checking.examine import examine
from jaxinput.checking.report import ClassCount, Finding, Report, Spread
from jaxinput.checking.trial import Trial
from jaxinput.errors import ConfigError, DataError
from jaxinput.loading.outcomes import MAX_SKIPPED_SHARE as MOST_SKIPPED
from jaxinput.parallel import parallel_map
from jaxinput.progress import progress
from jaxinput.recipes.base import Mode, Recipe, as_recipe
from jaxinput.source import Source
from jaxinput.user_source import as_source

# Opening sums these up, and here each record is named.
_FOUND_BY_RECORD = ("bad_records", "missing_images", "duplicate_boxes")
# Data of 14 bits or fewer, in files of 16, decodes to less than this.
_DARK = 64


def check(
    source: Any,
    recipe: Recipe | list[Any] | None = None,
    *,
    mode: Mode = "train",
    on_error: Literal["raise", "skip"] = "raise",
    num_workers: int | None = None,
    compare_splits: bool = True,
) -> Report:
    """Lists every problem of a source, and with a `recipe` what a loader in that `mode` would drop or fail on.

    `num_workers` counts worker processes: 0 is threads only, and None chooses from the machine and the data.
    `compare_splits` also opens the dataset's other splits, and reads those of their images that may be in this one.
    """
    if on_error not in ("raise", "skip"):
        raise ConfigError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
    source = as_source(source)
    if not len(source):
        raise DataError("The dataset has no records.")
    trial = None if recipe is None else Trial(source, as_recipe(recipe), mode)
    for index in trial.first_records() if trial else ():
        examine(source, trial, index)

    findings = [
        Finding(severity="warning", kind=kind, message=text)
        for kind, text in source.notes.items()
        if kind not in _FOUND_BY_RECORD
    ]
    sizes, counts = np.zeros((len(source), 2), np.int32), np.full(len(source), -1, np.int32)
    instances: collections.Counter[int] = collections.Counter()
    records: collections.Counter[int] = collections.Counter()
    can_be_skipped = on_error == "skip"
    hashes, usable, brightest = np.zeros(len(source), np.uint64), 0, []
    work = functools.partial(examine, source, trial)
    examined = parallel_map(work, range(len(source)), remote=source.remote, num_workers=num_workers)
    for record in progress(examined, label="Checking", total=len(source), unit=" records"):
        sizes[record.index] = record.size or 0
        counts[record.index] = -1 if record.instances is None else record.instances
        instances.update(record.classes)
        records.update(set(record.classes))
        hashes[record.index], usable = record.picture_hash, usable + record.usable
        brightest += [] if record.brightest is None else [record.brightest]
        findings += record.findings
        can_be_skipped &= record.can_be_skipped

    bad = len({finding.index for finding in findings if finding.severity == "error"})
    sizes, known = sizes[sizes[:, 0] > 0], counts[counts >= 0]
    if brightest and max(brightest) < _DARK:
        message = (
            f"No 16-bit image comes near its range: the brightest pixel is {max(brightest)} of 255, since the upper 8 "
            "bits are kept. If the camera has fewer bits, scale the files to 16 or save them with 8."
        )
        findings.append(Finding(severity="warning", kind="dark_16_bit_images", message=message, count=len(brightest)))
    fatal = None if mode == "predict" or bad == len(source) else _cannot_train(source, known, usable)
    findings += [fatal] if fatal else []
    findings += other_splits.compare(source, hashes, instances.keys()) if compare_splits else ()
    return Report(
        would_fail=fatal is not None or bad > (MOST_SKIPPED * len(source) if can_be_skipped else 0),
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
        findings=sorted(findings, key=lambda finding: -1 if finding.index is None else finding.index),
        files=source.file_usage,
    )


def _cannot_train(source: Source, counts: np.ndarray, usable: int) -> Finding | None:
    """`counts` are those of the boxes in each readable record that has the field."""
    if len(counts) and not usable:
        cause = (
            f"None of the {counts.sum():,} boxes has an area inside its image."
            if counts.any()
            else "No image has a box."
        )
        advice = (
            source.notes.get("box_format")
            or source.unread_labels()
            or 'For unlabelled images, use mode="predict".' * (not counts.any())
        )
        return Finding(severity="error", kind="no_usable_box", message=f"{cause} {advice}".strip())
    return None


def _spread(values: np.ndarray) -> Spread | None:
    return Spread(*map(int, np.percentile(values, [0, 50, 100], method="lower"))) if len(values) else None
