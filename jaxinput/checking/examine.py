"""Reads and decodes one record, and notes what is wrong with it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxinput import counters
from jaxinput.checking.other_splits import picture_hash
from jaxinput.checking.report import Finding
from jaxinput.checking.trial import Trial
from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.example import Example
from jaxinput.loading.schema import ShapeError
from jaxinput.ops import codecs
from jaxinput.ops.mask_codecs import check_mask
from jaxinput.ops.stored_maps import loaded
from jaxinput.source import Source, image_size
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.instances import CleanBoxes
from jaxinput.transforms.values import note_fractional_pixels

# What the data itself needs. A recipe counts these again, and for the other records of a mosaic too.
_REPAIRS = {"boxes_clipped", "boxes_dropped", "short_polygons", "stray_jpeg_bytes"}
_DUPLICATES = "An object is annotated twice, with the same class and box."


@dataclasses.dataclass
class Examined:
    """One record's share of the report."""

    index: int
    size: tuple[int, int] | None = None
    instances: int | None = None
    classes: list[int] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    can_be_skipped: bool = True
    #: The boxes that have an area inside the image, and those that repeat an earlier one.
    usable: int = 0
    duplicates: int = 0
    picture_hash: int = 0
    #: The largest decoded value, if the image has 16 bits.
    brightest: int | None = None


def examine(source: Source, trial: Trial | None, index: int) -> Examined:
    """Raises only what is no fault of the record: a `ConfigError` or a `StorageError`."""
    record, used = Examined(index), trial is None or trial.uses(index)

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
            attempt(lambda: _check_masks(example), "bad_mask", fatal=trial is None)
            if trial is None:  # A recipe's own Normalize knows the scale that it expects.
                note_fractional_pixels(example.get("image"))
    with counters.collecting() as effects:
        if not used:
            counters.count("records_left_out", "The recipe does not use the record, as with one that has no objects.")
        elif trial and example is not None:
            attempt(lambda: trial.run(index, example), "recipe_failed", fatal=True)
    # The recipe failed on the fault that was found already.
    if len(record.findings) == 2 and record.findings[0].message.endswith(record.findings[1].message):
        record.findings = [dataclasses.replace(record.findings[0], severity="error")]
    if record.duplicates:
        note("warning", "duplicate_boxes", _DUPLICATES, record.duplicates)
    for kind, count in repairs.counts.items():
        note("warning", kind, repairs.messages[kind], int(count))
    for kind, count in effects.counts.items():
        if kind not in _REPAIRS:
            note("config", kind, effects.messages[kind], int(count))
    return record


def _measure(example: Example, record: Examined) -> bool:
    """Decodes the image and checks the boxes, by the steps that every recipe begins with."""
    label = np.asarray(example.get("label", -1))
    classes = [int(label)] if label.shape == () and label.dtype.kind in "iu" and label >= 0 else []
    if "image" in example:
        decoded = Decode().map(example)
        if "boxes" in example:
            record.usable = len(CleanBoxes().map({**example, **decoded})["boxes"])
            record.duplicates = _count_duplicates(example)
            classes = np.asarray(example["classes"], np.int32).tolist()
            record.instances = len(classes)
        record.size, record.picture_hash = decoded["image"].size, picture_hash(example["image"])
        if isinstance(example["image"], bytes) and codecs.has_16_bits(example["image"]):
            record.brightest = int(codecs.decode(example["image"]).max())
    record.classes = classes
    return True


def _count_duplicates(example: Example) -> int:
    boxes = np.asarray(example["boxes"], np.float64).reshape(-1, 4).tolist()
    crowds = np.asarray(example.get("is_crowd", [False] * len(boxes))).tolist()
    rows = list(zip(map(tuple, boxes), np.asarray(example["classes"]).tolist(), crowds, strict=False))
    if len(set(rows)) == len(rows):
        return 0
    masks = example.get("masks", [None] * len(rows))
    shapes = (mask.tobytes() if isinstance(mask, np.ndarray) else repr(mask) for mask in masks)
    return len(rows) - len(set(zip(rows, shapes, strict=False)))


def _check_masks(example: Example) -> None:
    for value in example.values():
        loaded(value)
    if "image" in example:
        height, width = image_size(example)
        for number, mask in enumerate(example.get("masks", ())):
            try:
                check_mask(mask, height, width)
            except DataError as error:
                raise DataError(f"Instance {number}: {error.cause}") from None


def _id(source: Source, index: int) -> int | str | None:
    try:
        return source.id_at(index)
    except DataError:
        return None
