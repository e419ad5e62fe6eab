"""A source whose examples pass through the user's function."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.example import SHRUNK, Example
from jaxinput.source import Source, digest, named_classes
from jaxinput.sources.views.base import View


class Changed(View):
    """Has its parent's records and ids, and examples of its own. Nothing else in the parent's index holds."""

    @functools.cached_property
    def fields(self) -> frozenset[str]:
        return Source.fields.func(self)  # type: ignore[attr-defined]

    def known_to_lack(self, field: str) -> bool:
        return False

    def image_sizes(self) -> np.ndarray:
        return Source.image_sizes(self)

    def instance_counts(self) -> np.ndarray:
        return Source.instance_counts(self)

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        return Source.instance_classes(self)

    def _is_indexed(self, method: str) -> bool:
        return False


class Mapped(Changed):
    def __init__(self, parent: Source, function: Callable[[Example], Example], class_names: Any) -> None:
        if not callable(function):
            raise ConfigError(f"map takes a function of an example, not {function!r:.80}. See also map_classes.")
        super().__init__(parent)
        self._function, self._identity = function, _identity(function)
        if class_names is not None:
            self.class_names = named_classes(class_names, self)
            self.category_ids, self.thing_classes, self.class_frequencies = {}, None, {}

    def read(self, index: int) -> Example:
        example = dict(self.parent[index])
        shrunk = {SHRUNK: example[SHRUNK]} if SHRUNK in example else {}
        try:
            result = self._function(example)
        except (DataError, StorageError):
            raise
        except Exception as error:
            error.add_note(f"Raised in the function of source.map, on {self.locate(index)}.")
            raise
        if not isinstance(result, Mapping):
            raise ConfigError(
                f"map's function returned {type(result).__name__}. It must return the example; to leave records out, "
                "use filter."
            )
        return {**shrunk, **result}

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.parent.fingerprint, self._identity, sorted(self.class_names.items()))


def _identity(value: Any, depth: int = 0) -> Any:
    """A function's code and the constants that it holds, in a form that is the same in every process."""
    inner = functools.partial(_identity, depth=depth + 1)
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return repr(value)
    if depth > 8:
        return None
    if isinstance(value, tuple):
        return [inner(each) for each in value]
    if isinstance(value, frozenset):
        return sorted(repr(inner(each)) for each in value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, inner(value.co_consts)
    if isinstance(value, functools.partial):
        return inner((value.func, value.args, tuple(value.keywords.items())))
    if isinstance(value, types.FunctionType):
        cells = tuple(cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType())
        return inner((value.__code__, value.__defaults__, tuple((value.__kwdefaults__ or {}).items()), cells))
    return getattr(value, "__qualname__", type(value).__qualname__)
