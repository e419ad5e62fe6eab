"""What the readers of CSV, CVAT, labelme and DOTA share: objects with class names, and how they become a source."""

import json
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import class_lists, classes, split_names, splits
from jaxinput.sources.discovery.classes import CategoryId, ClassMap
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.indexing import table
from jaxinput.sources.storage import Entry

Built = tuple[dict[str, np.ndarray], dict[str, Any]]


class Shape(NamedTuple):
    """One object. All points are [P, 2] as (x, y), and its box is the bounds of `points`."""

    name: str
    points: np.ndarray
    polygons: Sequence[np.ndarray] = ()
    is_quad: bool = False
    #: [K, 3], with a visibility.
    keypoints: np.ndarray | None = None
    is_crowd: bool = False
    rle: dict[str, Any] | None = None


def points(values: Any, least: int = 1) -> np.ndarray:
    try:
        found = np.array(values, np.float64).reshape(-1, 2)
    except (TypeError, ValueError, OverflowError):
        found = np.zeros((0, 2))
    if len(found) < least or not (np.abs(found) < 1e9).all():
        raise DataError(f"The points {values!r:.60} are not {least} or more pairs of numbers. Correct them.")
    return found


def joined(shapes: Iterable[tuple[Hashable, Shape]]) -> list[Shape]:
    """Each shape comes with its group or None. Those of one name and group are one object."""
    groups: dict[Hashable, list[Shape]] = {}
    for number, (group, shape) in enumerate(shapes):
        groups.setdefault(number if group is None else (shape.name, group), []).append(shape)

    def one(own: list[Shape]) -> Shape:
        polygons = [part for each in own for part in each.polygons]
        return Shape(own[0].name, np.concatenate([each.points for each in own]), polygons)

    return [one(own) if len(own) > 1 else own[0] for own in groups.values()]


def add(records: table.Table, record: int, shapes: Sequence[Shape]) -> None:
    if not shapes:
        return
    boxes = [[*each.points.min(axis=0)[::-1], *each.points.max(axis=0)[::-1]] for each in shapes]
    masks = [each.rle or [part.ravel().tolist() for part in each.polygons] for each in shapes]
    further = {
        "quads": [each.points[:, ::-1].astype(np.float32).tobytes() if each.is_quad else b"" for each in shapes],
        "keypoints": [
            b"" if each.keypoints is None else each.keypoints[:, [1, 0, 2]].astype(np.float32).tobytes()
            for each in shapes
        ],
    }
    records.add_instances(
        [record] * len(shapes),
        boxes,
        [each.name for each in shapes],
        is_crowd=[each.is_crowd for each in shapes],
        masks=[json.dumps(mask).encode() if mask else b"" for mask in masks],
        further=further,
    )


def other_tables(listing: Listing, file: Entry, every: Iterable[Entry]) -> list[Entry]:
    """The annotation files of the other splits, also where only this split's was named."""
    beside = (listing.find(path) for path in splits.counterparts(listing, file.path).values())
    return sorted({*every, *filter(None, beside)} - {file})


def note_lost_tables(listing: Listing, file: Entry, others: Sequence[Entry]) -> None:
    """For classes that are numbered by the names in all splits. A test split often has no annotations."""
    lost = [other.path for other in others if not other.size]
    training = splits.counterparts(listing, paths.parent(file.path), 1).get("train")
    if training and not any(paths.is_inside(other.path, training) for other in others):
        lost.append(paths.join(training, file.name))
    for path in lost:
        note_lost_classes(listing, path)
    if not lost:
        note_without_training(listing, file, others)


def note_without_training(listing: Listing, file: Entry, others: Sequence[Entry]) -> None:
    """For the same, where `file` is of a split and none of the other annotation files is of the training split."""

    def name(entry: Entry) -> str:
        inside = listing.relative(entry.path)
        is_in_split = not split_names.mentioned(inside) and split_names.is_split(paths.basename(listing.root))
        return f"{paths.basename(listing.root)}/{inside}" if is_in_split else inside

    has_training = any(word.startswith("train") for each in (file, *others) for word in split_names.words(name(each)))
    if split_names.mentioned(name(file)) and not has_training:
        listing.note(
            "lost_classes",
            f"The classes are numbered by the names that occur, and no training split, such as "
            f"{split_names.as_training(name(file))}, is read for its names. So the class ids may not be those of that "
            "split. Open the folder that holds both, or pass class_names=.",
        )


def note_lost_classes(listing: Listing, path: str) -> None:
    listing.note(
        "lost_classes",
        f"{listing.relative(path)} is missing, empty or damaged, so the class ids may not be those of that split. "
        "Restore it, or pass class_names=.",
    )


def class_map(
    listing: Listing,
    folders: Iterable[str],
    used: Collection[CategoryId],
    imposed: classes.ClassNames | None,
    of_all_splits: Callable[[], Iterable[CategoryId]],
) -> ClassMap:
    """By the user's names, a list that lies with the data, or else the sorted names of all splits."""
    names = [str(each) for each in used]
    for entry in class_lists.nearby(listing, folders) if imposed is None else ():
        listed = class_lists.by_name(listing.peek_text(entry.path), entry.path, names)
        if not set(names).isdisjoint(listed.values()):
            listing.describe([entry.path])
            return classes.resolve(
                {name: name for name in listed.values()}, where=entry.path, used=used, class_names=listed
            )
    every = names if imposed is not None else class_lists.ordered({*names, *map(str, of_all_splits())})
    return classes.resolve({name: name for name in every}, where=listing.name, used=used, class_names=imposed)
