"""From a dataset's own category ids to pipeline class ids.

Pipeline ids follow the declared category list, never the ids that happen to occur, so that splits agree.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError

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

    @functools.cached_property
    def category_ids(self) -> dict[int, CategoryId]:
        return {ours: theirs for theirs, ours in self.pipeline_ids.items() if ours != theirs}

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
    """
    if class_offset is not None and (isinstance(class_offset, bool) or not isinstance(class_offset, int)):
        raise ConfigError(f"class_offset must be an integer, such as 1, not {class_offset!r}.")
    imposed = None if class_names is None else _imposed(class_names, first)
    real: dict[CategoryId, str] = {
        key: name
        for key, name in declared.items()
        if not (isinstance(key, int) and key + (class_offset or 0) < first and _is_placeholder(name, parents))
    }
    if imposed is not None and real:
        ids, problems = _by_name(real, imposed, class_offset or 0)
    else:
        ids, problems = _by_number(real, used, class_offset, first, where), {}
    for key in used:
        if key not in ids and key not in problems:
            problems[key] = _undeclared(key)
    if first == 1 and 0 in used and 0 not in ids and 0 not in real:
        reading = f"is listed as the placeholder {declared[0]!r}" if 0 in declared else "is not a declared class"
        raise DataError(
            f"Objects have the class id 0, which {reading}; here classes count from 1 and 0 is background. "
            "If 0 is a real class, pass class_offset=1, for every split alike. If not, remove them.",
            where,
        )
    names = imposed if imposed is not None else {ids[key]: name for key, name in real.items() if key in ids}
    return ClassMap(names=dict(sorted(names.items())), pipeline_ids=ids, problems=problems)


def _by_number(
    real: Mapping[CategoryId, str], used: Collection[CategoryId], offset: int | None, first: int, where: str
) -> dict[CategoryId, int]:
    if not all(isinstance(key, int) and abs(key) < _LARGEST and (key >= 0 or offset) for key in real):
        return {key: position + first for position, key in enumerate(real)}
    if offset is None:
        offset = int(first == 1 and 0 in real)
        if offset:
            logger.warning(
                "%s: the class %r has id 0, so every class id is shifted by one; `source.category_ids` "
                "maps them back. Pass class_offset=1 to silence this.",
                where,
                real[0],
            )
    # With a declared list, an offset admits the one undeclared id that it is asked for to admit.
    keys = [*real, *([0] if offset > 0 and 0 in used else [])] if real else used
    return {key: key + offset for key in keys if isinstance(key, int) and first <= key + offset <= _LARGEST}


def _by_name(
    real: Mapping[CategoryId, str], imposed: Mapping[int, str], offset: int
) -> tuple[dict[CategoryId, int], dict[CategoryId, str]]:
    # Lists may repeat a name (ImageNet has two cranes): the n-th of the dataset is the n-th of the user.
    free: dict[str, list[int]] = {}
    for number, name in sorted(imposed.items()):
        free.setdefault(name, []).append(number)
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


def _undeclared(key: CategoryId) -> str:
    shift = ", or, if the ids are shifted, pass class_offset=" if isinstance(key, int) and key < 1 else ""
    return f"The class id {key!r} is not one of the dataset's classes. Declare it in the list of classes{shift}."
