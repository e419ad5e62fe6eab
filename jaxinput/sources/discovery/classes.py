"""From a dataset's own category ids to pipeline class ids.

Pipeline ids follow the declared category list, never the ids that happen to occur, so that splits agree.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError
from jaxinput.sources.discovery.pairing import folded

CategoryId = int | str
ClassNames = Mapping[int, str] | Sequence[str]

_LARGEST = 2**31 - 1
_PLACEHOLDERS = {"background", "bg", "ignore", "unlabeled", "unlabelled", "none", "n/a", "void"}
_INTEGER = re.compile(r"-?[0-9]{1,30}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassMap:
    """What `resolve` decided. `names` and `category_ids` are a source's `class_names` and `category_ids`."""

    names: dict[int, str]
    #: The dataset's id to the pipeline's, for every class that is declared or occurs, and is usable.
    pipeline_ids: dict[CategoryId, int]
    #: The dataset's id to why it cannot be used.
    problems: dict[CategoryId, str]
    #: The pipeline's id to the one that results are exported under, where that does not follow from `pipeline_ids`.
    original_ids: dict[int, CategoryId] | None = None

    @functools.cached_property
    def category_ids(self) -> dict[int, CategoryId]:
        originals = self.original_ids or {ours: theirs for theirs, ours in self.pipeline_ids.items()}
        return {ours: theirs for ours, theirs in originals.items() if ours != theirs}

    def convert(self, ids: Iterable[CategoryId]) -> np.ndarray:
        """One record's int32 classes. An id that cannot be used is a `DataError`."""
        try:
            return np.array([self.pipeline_ids[value] for value in ids], np.int32)
        except KeyError as error:
            (value,) = error.args
            raise DataError(self.problems.get(value, _undeclared(value))) from None

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        """`convert` for a long integer array, giving -1 where an id cannot be used."""
        distinct, rows = np.unique(ids, return_inverse=True)
        return np.array([self.pipeline_ids.get(value, -1) for value in distinct.tolist()], np.int32)[rows]


def category_id(value: CategoryId | float) -> CategoryId:
    """The form in which `resolve` and `ClassMap` take an id: 3, 3.0 and "3" are all 3."""
    if isinstance(value, str):
        return int(value) if _INTEGER.fullmatch(value) else value
    return int(value) if isinstance(value, int) or value.is_integer() else str(value)


def resolve(
    declared: Mapping[Any, str],
    *,
    where: str,
    used: Collection[CategoryId] = (),
    parents: Collection[str] = (),
    class_offset: int | None = None,
    class_names: ClassNames | None = None,
    first: int = 1,
    counts_from_zero: bool = False,
    quiet: bool = False,
) -> ClassMap:
    """Decides each category's pipeline id.

    Integer ids stay as they are, unless 0 is a real class, which shifts all by one. Ids that are not small
    integers are numbered in the order of the list.

    Args:
        declared: The dataset's category list, id to name; empty if it has none.
        where: The file to name in messages.
        used: The distinct ids that occur. They never change the mapping, but an undeclared 0 is refused here.
        parents: Names of categories that only group others; as id 0 such a one is a placeholder.
        class_offset: The user's number to add to every id, in place of the rule above.
        class_names: The user's pipeline ids and names, to which the dataset's categories are matched by name.
        first: The lowest pipeline id: 1 for `classes`, 0 for a whole example's `label`.
        counts_from_zero: The format's ids count from 0, so all are shifted by one, and 0 too must be declared.
        quiet: Do not warn of a shift.
    """
    if class_offset is not None and (isinstance(class_offset, bool) or not isinstance(class_offset, int)):
        raise ConfigError(f"class_offset must be an integer, such as 1, not {class_offset!r}.")
    class_offset = 1 if counts_from_zero else class_offset
    imposed = None if class_names is None else _imposed(class_names, first)
    real: dict[CategoryId, str] = {
        key: name
        for key, name in declared.items()
        if not (isinstance(key, int) and key + (class_offset or 0) < first and _is_placeholder(name, parents))
    }
    if imposed is not None and real:
        ids, problems = _by_name(real, imposed, class_offset or 0)
    else:
        ids, problems = _by_number(real, () if counts_from_zero and real else used, class_offset, first), {}
        if class_offset is None and first == 1 and 0 in real and not quiet and _are_numbers(real, None):
            logger.warning(
                "%s: the class %r has id 0, so every class id is shifted by one; `source.category_ids` "
                "maps them back. Pass class_offset=1 to silence this.",
                where,
                real[0],
            )
    for key in used:
        if key not in ids and key not in problems:
            problems[key] = _undeclared(key, may_shift=not counts_from_zero)
    if first == 1 and 0 in used and 0 not in ids and 0 not in real and not counts_from_zero:
        reading = f"is listed as the placeholder {declared[0]!r}" if 0 in declared else "is not a declared class"
        raise DataError(
            f"Objects have the class id 0, which {reading}; here classes count from 1 and 0 is background. "
            "If 0 is a real class, pass class_offset=1, for every split alike. If not, remove them.",
            where,
        )
    names = imposed if imposed is not None else {ids[key]: name for key, name in real.items() if key in ids}
    return ClassMap(names=dict(sorted(names.items())), pipeline_ids=ids, problems=problems)


def through(found: ClassMap, own_ids: Mapping[int, CategoryId]) -> ClassMap:
    """For data that is stored under other ids than the dataset's own: `own_ids` leads from the stored ones to those."""
    pairs = ((ours, own_ids.get(int(stored), stored)) for stored, ours in found.pipeline_ids.items())
    return dataclasses.replace(found, original_ids=dict(pairs))


def aligned(own: ClassMap, training: ClassMap) -> ClassMap:
    """`own` with the ids that `training` has for the same names, and with the classes that only `training` has."""
    theirs = {folded(name): number for number, name in training.names.items()}
    theirs |= {name: number for number, name in training.names.items()}
    moves = {
        number: number if training.names.get(number) == name else theirs.get(name, theirs.get(folded(name)))
        for number, name in own.names.items()
    }
    shared = [number for number in moves.values() if number is not None]
    if not shared or len(set(shared)) < len(shared):
        return own
    is_moved = any(new not in (None, old) for old, new in moves.items())
    unused = itertools.count(max([*own.names, *training.names]) + 1)
    ids = {
        old: new if new is not None else next(unused) if is_moved and old in training.names else old
        for old, new in moves.items()
    }
    names = {**training.names, **{ids[number]: name for number, name in own.names.items()}}
    pipeline_ids = {key: ids.get(number, number) for key, number in own.pipeline_ids.items()}
    # A class that this split lacks is exported under an id that none of its own has.
    originals: dict[int, CategoryId] = {ours: key for key, ours in pipeline_ids.items()}
    spare = itertools.count(max([*names, *(key for key in pipeline_ids if isinstance(key, int))]) + 1)
    for number in sorted(names.keys() - originals.keys()):
        key = training.category_ids.get(number, number)
        originals[number] = next(spare) if key in pipeline_ids else key
    return dataclasses.replace(
        own, names=dict(sorted(names.items())), pipeline_ids=pipeline_ids, original_ids=originals
    )


def merged(lists: Sequence[Mapping[int, str]]) -> tuple[dict[int, str], list[dict[int, int]]]:
    """One list for several datasets, and each one's ids in it. The first keeps its ids, and new names follow."""
    names, maps, top = dict(lists[0]), [], max(lists[0], default=0)
    for own in lists:
        free, ids = _ids_by_name(names), {}
        for number, name in sorted(own.items()):
            if free.get(name):
                ids[number] = free[name].pop(0)
            else:
                ids[number] = top = top + 1
                names[top] = name
        maps.append(ids)
    return names, maps


def _ids_by_name(names: Mapping[int, str]) -> dict[str, list[int]]:
    """A list may repeat a name (ImageNet has two cranes): the n-th of one list is the n-th of another."""
    found: dict[str, list[int]] = {}
    for number, name in sorted(names.items()):
        found.setdefault(name, []).append(number)
    return found


def _are_numbers(keys: Iterable[CategoryId], offset: int | None) -> bool:
    return all(isinstance(key, int) and abs(key) < _LARGEST and (key >= 0 or offset) for key in keys)


def _by_number(
    real: Mapping[CategoryId, str], used: Collection[CategoryId], offset: int | None, first: int
) -> dict[CategoryId, int]:
    if not _are_numbers(real, offset):
        return {key: position + first for position, key in enumerate(real)}
    if offset is None:
        offset = int(first == 1 and 0 in real)
    # With a declared list, an offset admits the one undeclared id that it is asked for to admit.
    keys = [*real, *([0] if offset > 0 and 0 in used else [])] if real else used
    return {key: key + offset for key in keys if isinstance(key, int) and first <= key + offset <= _LARGEST}


def _by_name(
    real: Mapping[CategoryId, str], imposed: Mapping[int, str], offset: int
) -> tuple[dict[CategoryId, int], dict[CategoryId, str]]:
    free = _ids_by_name(imposed)
    ids: dict[CategoryId, int] = {}
    problems = {}
    # Of a list that has only some of those, the id must tell which.
    lacking = set(collections.Counter(imposed.values()) - collections.Counter(real.values()))
    for key, name in real.items():
        if name in lacking and isinstance(key, int) and key + offset in free[name]:
            ids[key] = key + offset
        elif name in free:
            ids[key] = free[name].pop(0) if len(free[name]) > 1 else free[name][0]
        else:
            problems[key] = f"The class {name!r} (id {key!r}) is not among the given class_names. Add it there."
    return ids, problems


def _imposed(class_names: ClassNames, first: int) -> dict[int, str]:
    if isinstance(class_names, Mapping):
        pairs = [(category_id(key) if isinstance(key, str) else key, name) for key, name in class_names.items()]
    elif isinstance(class_names, list | tuple):
        pairs = list(enumerate(class_names, first))
    else:
        raise ConfigError(f"class_names must be a list of names or a mapping of id to name, not {class_names!r}.")
    for key, name in pairs:
        if not isinstance(key, int | np.integer) or not first <= key <= _LARGEST or not isinstance(name, str):
            raise ConfigError(f"class_names must map ids from {first} to names, but it maps {key!r} to {name!r}.")
    return {int(key): name for key, name in pairs}


def _is_placeholder(name: str, parents: Collection[str]) -> bool:
    return name in parents or name.strip("_-<> ").lower() in _PLACEHOLDERS


def _undeclared(key: CategoryId, may_shift: bool = True) -> str:
    shift = ", or, if the ids are shifted, pass class_offset=" if may_shift and isinstance(key, int) and key < 1 else ""
    return f"The class id {key!r} is not one of the dataset's classes. Declare it in the list of classes{shift}."
