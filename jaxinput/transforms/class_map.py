"""Renumbering a dataset's classes: as 1, 2, 3 and so on without gaps, or all as 1."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
import numpy as np

from jaxinput.coco_classes import COCO_IDS, are_coco
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, require
from jaxinput.transforms.base import Map

#: The source's ids of the classes 1, 2, 3 and so on.
ClassIds = Literal["coco"] | tuple[Annotated[int, msgspec.Meta(ge=1, lt=2**31)], ...]
#: The field in which a recipe hands every example its source's `numbering`.
NUMBERING = "_class_numbering"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MapClasses(Map):
    """Replaces each of `classes` by its place in `class_ids`, counted from 1. Any other id is an error.

    Without `class_ids`, the list is the one that the recipe took from its source, and outside a recipe COCO's.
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
        table = self._numbering if self.class_ids else example.get(NUMBERING, self._numbering)
        classes = np.asarray(require(example, "classes", "MapClasses")).ravel().tolist()
        try:
            return {**example, "classes": np.array([table[value] for value in classes], np.int32)}
        except KeyError as error:
            raise DataError(outside_the_map(error.args[0], tuple(table))) from None

    @functools.cached_property
    def _numbering(self) -> dict[int, int]:
        return numbering(self.ids_for({}))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeClasses(Map):
    """Gives every instance the class 1."""

    name: str = "merge_classes"

    def map(self, example: Example) -> Example:
        return {**example, "classes": np.ones(len(require(example, "classes", "MergeClasses")), np.int32)}


def numbering(class_ids: tuple[int, ...]) -> dict[int, int]:
    """Each id's new number."""
    return {value: number for number, value in enumerate(class_ids, 1)}


def outside_the_map(value: object, class_ids: tuple[int, ...]) -> str:
    """The message for a class id that is not among `class_ids`."""
    listed = ", ".join(map(str, class_ids[:8])) + (", ..." if len(class_ids) > 8 else "")
    return (
        f"The class id {value} is not in the class map ({'the 80 ids of COCO' if class_ids == COCO_IDS else listed}). "
        "List all of the dataset's ids in class_ids=, or name its classes with open_source(class_names=...)."
    )
