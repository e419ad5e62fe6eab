"""A recipe at each of its canvas sizes, and what can be said against it before any batch is built."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput import counters, machine
from jaxinput.errors import ConfigError
from jaxinput.example import noted
from jaxinput.loading.options import BuilderOptions, Canvas
from jaxinput.loading.schema import Schema
from jaxinput.recipes.base import Mode, Recipe
from jaxinput.settings import height_width, unknown_name
from jaxinput.source import Source
from jaxinput.transforms.access import matching
from jaxinput.transforms.base import Transform
from jaxinput.transforms.user import is_users

SMALLER = "Use a smaller batch size, image size or max_instances_per_image."


class Variant(NamedTuple):
    """What sets the shapes of a step's batch."""

    bucket: int
    canvas: Canvas | None  # From `canvas_sizes`.


class Prepared(NamedTuple):
    """The recipe at one canvas size."""

    transforms: list[Transform]
    outputs: tuple[str, ...]
    assignment: np.ndarray | None
    bucket_fields: Sequence[Mapping[str, Any]]


def prepare(source: Source, recipe: Recipe, options: BuilderOptions, canvas: Canvas | None) -> Prepared:
    """A recipe takes the canvas as its `image_size`. Without one, the examples start with it, as with buckets."""
    if sized := canvas is not None and getattr(recipe, "image_size", None) is not None:
        recipe = dataclasses.replace(recipe, image_size=canvas)  # type: ignore[call-arg]
    transforms, outputs = recipe._prepared(source, options.mode)
    assignment, fields = recipe._planned(source, options.mode) or (None, [{}])
    if canvas is not None and not sized:
        if any(fields):
            raise ConfigError("This recipe's size buckets choose the canvas. For canvas_sizes, give it an image_size.")
        fields = [noted({}, canvas=canvas)] * len(fields)
    return Prepared(transforms, outputs, assignment, fields)


def image_bytes(recipe: Recipe, canvas: Canvas | None, compact: bool) -> int:
    """The size of one image as far as the settings tell, so that an impossible one is refused before any work."""
    try:
        height, width = canvas or height_width(getattr(recipe, "image_size", None))
        return height * width * 3 * (1 if compact else np.dtype(recipe.dtype).itemsize)
    except (TypeError, ValueError):
        return 0


def check_memory(size: int, what: str) -> None:
    if size > (memory := machine.total_memory()):
        raise ConfigError(
            f"{what} would take at least {size >> 20:,} MiB, and this host has {memory >> 20:,}. {SMALLER}"
        )


def warn_of_missing_outputs(recipe: Recipe, mode: Mode, prepared: Prepared, schemas: Collection[Schema]) -> None:
    """Built-in recipes name fields that only some settings produce, and predicting needs no targets."""
    if mode == "predict":
        return
    names = tuple({name for schema in schemas for name in schema.shapes})
    optional = _built_in_outputs(recipe, mode)
    optional += tuple(key for each in prepared.transforms if not is_users(each) for key in each.outputs())
    for pattern in prepared.outputs:
        if pattern not in optional and not matching((pattern,), names):
            complaint = f"The outputs of {type(recipe).__name__} name a field that nothing produces:"
            counters.logger.warning("%s", unknown_name(complaint, pattern, next(iter(schemas)).example_fields))


def _built_in_outputs(recipe: Recipe, mode: Mode) -> tuple[str, ...]:
    """The outputs of the built-in recipe that this one is, or derives from."""
    kind = next(kind for kind in type(recipe).__mro__ if kind.__module__.startswith("jaxinput."))
    if kind is Recipe or inspect.isabstract(kind):
        return ()
    plain: Recipe = object.__new__(kind)
    vars(plain).update(vars(recipe))
    return tuple(plain._outputs(mode))
