"""Users' own steps: functions and Grain transforms, which see real arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import grain
import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError
from jaxinput.example import Example, geometry_of, is_declared, noted, require, shape_of
from jaxinput.fields import STANDARD
from jaxinput.ops.deferred import Deferred
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.video import DeferredClip
from jaxinput.transforms.base import RandomMap, Transform


@dataclasses.dataclass(frozen=True)
class Apply(RandomMap):
    """Runs `function(example)` or `function(example, rng)`; with `key`, on that one field's value instead.

    `function` may also be a Grain `Map` or `RandomMap`. It is given its own copies of NumPy arrays, which it may
    change in place, and it may change shapes and dtypes.

    Attributes:
        function: What to run.
        key: The one field to run it on.
    """

    function: Any
    _: dataclasses.KW_ONLY
    key: str | None = None
    name: str = ""

    runs_users_code: ClassVar[bool] = True

    def validate(self) -> None:
        if isinstance(self.function, type):
            raise ConfigError(f"{self.function.__name__} is a class. Give an instance: {self.function.__name__}().")
        if not isinstance(self.function, grain.transforms.Map | grain.transforms.RandomMap):
            if isinstance(self.function, grain.transforms.Filter):
                raise ConfigError(
                    "A Filter would give hosts different step counts. Give the loader only the records that you want."
                )
            if not callable(self.function):
                raise ConfigError(
                    f"{self.function!r} is not a step. Give a Grain Map or RandomMap, or a function "
                    "f(example) or f(example, rng)."
                )
        object.__setattr__(self, "name", self.name or _name_of(self.function))

    def changed_settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().changed_settings().items() if name != "function"}

    @property
    def is_random(self) -> bool:
        return getattr(self._call, "func", None) is not _without_rng

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        result = self._applied(example if self.key not in (None, "image", "video") else _noting_levels(example), rng)
        for key in STANDARD.keys() & example.keys() if geometry_of(example).warps else ():
            if not is_declared(example, key) and _is_changed(example[key], result.get(key)):
                counters.count(
                    f"{key}_changed",
                    f"{self.name!r} changes {key!r}, which has followed the image already. If it moves the field, "
                    f'declare fields={{"{key}": fields.Plain()}}, or it is moved twice. If not, declare its real kind.',
                )
        return result

    def _applied(self, example: Example, rng: np.random.Generator) -> Example:
        if self.key is not None:
            result = self._call(own_copy(require(example, self.key, self.name)), rng)
            if result is None:
                raise ConfigError(f"The step {self.name!r} returned None. It must return the new {self.key!r}.")
            return {**example, self.key: result}
        # The private fields are the built-in transforms' notes to each other, and survive a step that drops them.
        private = {key: value for key, value in example.items() if key.startswith("_")}
        result = self._call({key: own_copy(value) for key, value in example.items() if key not in private}, rng)
        if not isinstance(result, Mapping):
            raise ConfigError(
                f"The step {self.name!r} returned {type(result).__name__}, not the example's dict. To run a "
                "function on one array, use transforms.Apply(function, key=...)."
            )
        return {**private, **result}

    @functools.cached_property
    def _call(self) -> Callable[[Any, np.random.Generator], Any]:
        function = self.function
        if isinstance(function, grain.transforms.RandomMap):
            return function.random_map
        if isinstance(function, grain.transforms.Map):
            return functools.partial(_without_rng, function.map)
        try:
            parameters = list(inspect.signature(function).parameters.values())[1:]
        except (TypeError, ValueError):  # Built-ins have no signature.
            parameters = []
        if any(p.name == "rng" and p.kind is not p.POSITIONAL_ONLY for p in parameters):
            return functools.partial(_with_named_rng, function)
        if any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters):
            return function
        return functools.partial(_without_rng, function)


def as_transform(step: Any, **changes: Any) -> Transform:
    """A built-in as it is, anything else wrapped; either with the `changes` that are not None."""
    transform = step if isinstance(step, Transform) else Apply(step)
    changes = {name: value for name, value in changes.items() if value is not None}
    return dataclasses.replace(transform, **changes) if changes else transform


def is_users(step: Transform) -> bool:
    return step.runs_users_code or not type(step).__module__.startswith("jaxinput.")


def _noting_levels(example: Example) -> Example:
    """Notes the normalisation that rendering puts into the pixels, for the colour of any later padding."""
    image, clip = example.get("image"), example.get("video")
    if isinstance(image, DeferredImage) and image.normalized:
        (scale, bias), (factor, shift) = geometry_of(example).levels or (1, 0), image.tone[:2].astype(np.float64)
        return noted(example, levels=(tuple((factor * scale).tolist()), tuple((factor * bias + shift).tolist())))
    return noted(example, levels=clip.scaling.levels) if isinstance(clip, DeferredClip) else example


def _is_changed(before: Any, after: Any) -> bool:
    """Whether an array has other values in the same shape. Dropping instances changes the shape."""
    shape = shape_of(before)
    return len(shape) > 1 and shape == shape_of(after) and not np.array_equal(before, after, equal_nan=True)


def _without_rng(function: Callable[..., Any], value: Any, rng: np.random.Generator) -> Any:
    return function(value)


def _with_named_rng(function: Callable[..., Any], value: Any, rng: np.random.Generator) -> Any:
    return function(value, rng=rng)


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "name", None)
    return name if isinstance(name, str) else getattr(function, "__name__", type(function).__name__).strip("<>")


def own_copy(value: Any) -> Any:
    """In NumPy arrays that may be changed in place."""
    if isinstance(value, Deferred):
        return np.asarray(value)
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    return value.copy() if isinstance(value, np.ndarray) else value
