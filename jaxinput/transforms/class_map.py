"""Renumbering a dataset's classes: as 1, 2, 3 and so on without gaps, or all as 1."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from jaxinput.coco_classes import COCO_IDS, are_coco
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, require
from jaxinput.transforms.base import Map, Transform

#: The source's ids of the classes 1, 2, 3 and so on.
ClassIds = Literal["coco"] | tuple[Annotated[int, msgspec.Meta(ge=1, lt=2**31)], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MapClasses(Map):
    """Replaces each of `classes` by its place in `class_ids`, counted from 1. Any other id is an error.

    Without `class_ids`, a loader takes the list from its source, and outside a loader it is COCO's.
    """

    name: str = "map_classes"
    class_ids: ClassIds | None = None

    def validate(self) -> None:
        if isinstance(self.class_ids, tuple):
            repeated = [value for value, count in collections.Counter(self.class_ids).items() if count > 1]
            if repeated or not self.class_ids:
                problem = f"has {repeated[0]} more than once" if repeated else "is empty"
                raise ConfigError(f"class_ids {problem}. List each of the dataset's class ids once.")

    def ids_for(self, class_names: Mapping[int, str]) -> tuple[int, ...]:
        """The list for a source with these `class_names`.

        Unless `class_ids` says otherwise, it is their ids in rising order. It is COCO's whole list if there are no
        names, or only some of COCO's under COCO's ids, so that a part of COCO is numbered like the whole.
        """
        if isinstance(self.class_ids, tuple):
            return self.class_ids
        return COCO_IDS if self.class_ids == "coco" or are_coco(class_names) else tuple(sorted(class_names))

    def map(self, example: Example) -> Example:
        table = self._numbering
        classes = np.asarray(require(example, "classes", "MapClasses")).ravel().tolist()
        try:
            return {**example, "classes": np.array([table[value] for value in classes], np.int32)}
        except KeyError as error:
            raise DataError(outside_the_map(error.args[0], tuple(table))) from None

    @functools.cached_property
    def _numbering(self) -> dict[int, int]:
        return {value: number for number, value in enumerate(self.ids_for({}), 1)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeClasses(Map):
    """Gives every instance the class 1."""

    name: str = "merge_classes"

    def map(self, example: Example) -> Example:
        return {**example, "classes": np.ones(len(require(example, "classes", "MergeClasses")), np.int32)}


def original_classes(classes: Any, transforms: Sequence[Transform], class_names: Mapping[int, str]) -> Any:
    """Undoes each `MapClasses`, as int32 in NumPy or JAX. 0 stays 0, and an unknown class gives -1."""
    classes = (classes if hasattr(classes, "__array_namespace__") else np.asarray(classes)).astype(np.int32)
    for step in reversed(transforms):
        if isinstance(step, MapClasses):
            table = classes.__array_namespace__().asarray(np.array((0, *step.ids_for(class_names), -1), np.int32))
            classes = table[classes.clip(-1, len(table) - 1)]
    return classes


def highest_class(transforms: Sequence[Transform], class_names: Mapping[int, str]) -> int | None:
    """The highest class that `transforms` leave of a source's; None if that is not known."""
    highest = max(class_names, default=0)
    for step in transforms:
        if isinstance(step, MapClasses | MergeClasses):
            highest = len(step.ids_for(class_names)) if isinstance(step, MapClasses) else 1
    return highest or None


def outside_the_map(value: object, class_ids: tuple[int, ...]) -> str:
    """The message for a class id that is not among `class_ids`."""
    listed = ", ".join(map(str, class_ids[:8])) + (", ..." if len(class_ids) > 8 else "")
    return (
        f"The class id {value} is not in the class map ({'the 80 ids of COCO' if class_ids == COCO_IDS else listed}). "
        "List all of the dataset's ids in class_ids=, or name its classes with open_source(class_names=...)."
    )
