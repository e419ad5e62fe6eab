"""Compares a source with its dataset's other splits: pictures in both, and classes that one lacks."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from jaxinput import counters
from jaxinput.checking.report import Finding
from jaxinput.errors import ConfigError, DataError
from jaxinput.parallel import parallel_map
from jaxinput.progress import progress
from jaxinput.source import Source
from jaxinput.sources.discovery import split_names
from jaxinput.sources.discovery.listing import some
from jaxinput.sources.image_sources import ImageFiles


def picture_hash(image: Any) -> int:
    """The same for equal bytes or pixels, and never 0."""
    data = image if isinstance(image, bytes | bytearray | memoryview) else np.asarray(image).tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) | 1


def compare(source: Source, hashes: np.ndarray, classes: Collection[int]) -> Iterator[Finding]:
    """`hashes` has each record's `picture_hash`, or 0, and `classes` are those that occur."""
    for name, open_split in source.other_splits.items():
        try:
            with _without_warnings():
                other = open_split()
                theirs = set(np.unique(other.instance_classes()[1]).tolist())
        except (DataError, ConfigError) as error:
            yield _warning("split_not_compared", f"The split {name!r} cannot be opened, and is not compared. {error}")
            continue
        if theirs and classes:
            yield from _compare_classes(source, set(classes), other, theirs, name)
        if hashes.any() and split_names.mentioned(name) != "trainval":
            yield from _shared_pictures(source, hashes, other, name)


def _compare_classes(source: Source, ours: set[int], other: Source, theirs: set[int], name: str) -> Iterator[Finding]:
    clashes = [
        key
        for key in sorted(ours & theirs)
        if source.class_names.get(key, "").casefold() != other.class_names.get(key, "").casefold()
    ]
    if clashes and source.class_names and other.class_names and "splits_disagree" not in source.notes:
        here, there = (each.class_names.get(clashes[0]) for each in (source, other))
        yield _warning(
            "splits_disagree",
            f"The class {clashes[0]} is {here!r} here, and {there!r} in the split {name!r}. Pass the same class_names= "
            "for every split.",
        )
    for lacking, names, text in (
        (theirs - ours, other.class_names, f"Classes occur in the split {name!r} and never in this one"),
        (ours - theirs, source.class_names, f"Classes occur in this split and never in {name!r}"),
    ):
        if lacking:
            listed = some([names.get(key, key) for key in sorted(lacking)])
            yield _warning("classes_lacking", f"{text} ({len(lacking):,}: {listed}).", len(lacking))


def _shared_pictures(source: Source, hashes: np.ndarray, other: Source, name: str) -> Iterator[Finding]:
    candidates: Any = range(len(other))
    if isinstance(source, ImageFiles) and isinstance(other, ImageFiles):  # Only files of equal size can be equal.
        candidates = np.flatnonzero(np.isin(other.files["bytes"], source.files["bytes"])).tolist()

    def hash_of(index: int) -> int:
        with contextlib.suppress(DataError, KeyError), counters.collecting():
            return picture_hash(other[index]["image"])
        return 0

    found = progress(
        parallel_map(hash_of, candidates, remote=other.remote), label=f"Comparing with {name}", total=len(candidates)
    )
    theirs = {value: index for index, value in zip(candidates, found, strict=True) if value}
    for index, value in enumerate(hashes.tolist()):
        if value in theirs:
            yield Finding(
                severity="warning",
                kind="picture_in_two_splits",
                message=f"The same picture is in the split {name!r}: {other.locate(theirs[value])}.",
                index=index,
                id=source.id_at(index),
                where=source.locate(index),
            )


def _warning(kind: str, message: str, count: int = 1) -> Finding:
    return Finding(severity="warning", kind=kind, message=message, count=count)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """What is amiss with another split is for its own check to say."""

    def drop(record: object) -> bool:
        return False

    counters.logger.addFilter(drop)
    try:
        yield
    finally:
        counters.logger.removeFilter(drop)
