"""Finds out whether a user's code gives one result for one input, also when several threads run it."""

import contextlib
import hashlib
import logging
import pathlib
import pickle
import queue
import random
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example

_TRIALS = 12
_MAX_OBJECTS, _MAX_ARRAY_BYTES = 100_000, 16 << 20
_SEEDING = {"seed", "set_state", "setstate"}
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_THREAD_SAFE = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Event, threading.Barrier, threading.Condition),
    *(threading.Semaphore, threading.local, queue.Queue, queue.SimpleQueue, logging.Logger, pathlib.PurePath),
)
#: A variable: the dict that holds it, and its name.
_Variable = tuple[dict[str, Any], str]

#: Held around each call of a transform that keeps state. There is one, since two transforms may share an object.
ONE_AT_A_TIME = threading.RLock()
_stateful: weakref.WeakSet[Any] = weakref.WeakSet()


def check_repeatable(name: str, code: Any, run: Callable[[int], Example]) -> bool:
    """Refuses a transform that is random by itself, and says whether threads may run it side by side.

    `run(trial)` applies it with that trial's generator, so that branches which it seldom takes are tried too.
    `code` is its function or object. It may run side by side if nothing that it can reach has changed.
    """
    before = _Snapshot(code)
    digests, seeds = {before.digest}, False
    for trial in range(_TRIALS):
        results, draws = [], []
        for _ in range(2):
            with global_generator_calls(before.random_functions) as calls:
                results.append(run(trial))
            draws.append(draws_unseeded(call for call in calls if call[1] != "default_rng"))
            seeds = seeds or any(function in _SEEDING for _, function in calls)
        if all(draws) or not _same(*results):
            raise ConfigError(
                f"The step {name!r} is random by itself (through global np.random, say), so hosts that hold the "
                "same row would silently differ. Give it a second argument `rng` and draw from that: "
                "rng.integers(n) in place of np.random.randint(n). For albumentations, use transforms.Albumentations."
            )
        if trial in (0, _TRIALS - 1) and None not in digests:
            digests.add(_Snapshot(code).digest)
    stateful = seeds or None in digests or len(digests) > 1
    with contextlib.suppress(TypeError):  # A later trial on the same record may find the state as it leaves it.
        if stateful:
            _stateful.add(code)
        stateful = stateful or code in _stateful
    return not stateful


def draws_unseeded(calls: Iterable[tuple[str, str]]) -> bool:
    """Whether a global generator was drawn from before it was seeded."""
    firsts = dict(reversed(list(calls)))
    return any(function not in _SEEDING for function in firsts.values())


class _Calls(threading.local):
    made: list[tuple[str, str]] | None = None


class _Recorded:
    """Stands in for a function of `random` or `np.random`, and notes the calls of the threads that ask for that."""

    def __init__(self, module: str, name: str, function: Any) -> None:
        self.call, self.function, self.users = (module, name), function, 0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        seeded = self.call[1] == "default_rng" and any(each is not None for each in (*arguments, *keywords.values()))
        if _calls.made is not None and not seeded:
            _calls.made.append(self.call)
        return self.function(*arguments, **keywords)

    def __reduce__(self) -> Any:
        return getattr, (types.SimpleNamespace(function=self.function), "function")


_calls, _patching = _Calls(), threading.Lock()
_FUNCTIONS = {
    id(function): (module.__name__, name)
    for module, names in ((random, random.__all__), (np.random, [*np.random.mtrand.__all__, "default_rng"]))
    for name in names
    if not isinstance(function := getattr(module, name, type), type) and "get_" not in name and name != "getstate"
}


@contextlib.contextmanager
def global_generator_calls(imported: Iterable[_Variable] = ()) -> Iterator[list[tuple[str, str]]]:
    """The module and the name of each call that this thread makes to a global generator inside the block.

    Comparing the generators' states would blame it for other threads' calls. So the functions are replaced for the
    while, in their modules and in the `imported` variables, by ones that do the same.
    """
    variables = [*((vars(sys.modules[module]), name) for module, name in _FUNCTIONS.values()), *imported]
    replaced: list[tuple[dict[str, Any], str, _Recorded]] = []
    outer, _calls.made = _calls.made, []
    try:
        with _patching:
            for holder, name in variables:
                value: Any = holder.get(name)
                if id(value) in _FUNCTIONS:
                    value = holder[name] = _Recorded(*_FUNCTIONS[id(value)], value)
                if isinstance(value, _Recorded):
                    value.users += 1
                    replaced.append((holder, name, value))
        yield _calls.made
    finally:
        _calls.made = outer
        with _patching:
            for holder, name, recorded in replaced:
                recorded.users -= 1
                if not recorded.users and holder.get(name) is recorded:
                    holder[name] = recorded.function


class _Snapshot(pickle.Pickler):
    """A digest of all that some code can reach: attributes, closures, and the globals that the user's functions name.

    Attributes:
        digest: None if there is too much, or something that does not show its state.
        random_functions: The globals that hold a function of a global generator.
    """

    def __init__(self, code: Any) -> None:
        sha = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=sha.update), protocol=5)
        self.random_functions: list[_Variable] = []
        self._seen: dict[int, Any] = {}
        self._count, self._package = 0, str(getattr(code, "__module__", "")).partition(".")[0]
        try:
            self.dump(code)
            self.digest: bytes | None = sha.digest()
        except Exception:
            self.digest = None

    def persistent_id(self, value: Any) -> Any:
        self._count += 1
        if self._count > _MAX_OBJECTS:
            raise OverflowError
        if isinstance(value, np.ndarray):
            return "table" if value.nbytes > _MAX_ARRAY_BYTES else None
        if isinstance(value, (*_THREAD_SAFE, types.ModuleType, _Recorded)) or id(value) in _FUNCTIONS:
            return "shared"
        if not isinstance(value, types.FunctionType | type):
            return None
        if id(value) in self._seen:
            return "seen"
        self._seen[id(value)] = value
        own = self._is_users(value.__module__)
        if isinstance(value, type):
            members = vars(value).items() if own else ()
            return [value.__bases__ * own, [each for name, each in members if self._is_member(name, each)]]
        cells = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not yet set.
                cells.append(cell.cell_contents)
        named = self._variables(value.__globals__, _names(value.__code__)) if own else []
        return [cells, value.__defaults__, value.__kwdefaults__, named]

    def _is_member(self, name: str, value: Any) -> bool:
        """Methods, and the class's own variables."""
        is_data = not name.startswith(("__", "_abc")) and not hasattr(value, "__get__")
        return is_data or (isinstance(value, types.FunctionType) and name not in ("__repr__", "__init__"))

    def _variables(self, holder: dict[str, Any], names: list[str], depth: int = 0) -> list[Any]:
        found = []
        for name in filter(holder.__contains__, names):
            value = holder[name]
            if id(value) in _FUNCTIONS:
                self.random_functions.append((holder, name))
            elif isinstance(value, types.ModuleType) and self._is_users(value.__name__) and depth < 3:
                found += self._variables(vars(value), names, depth + 1)
            else:
                found.append(value)
        return found

    def _is_users(self, module: str | None) -> bool:
        package = str(module).partition(".")[0]
        if package == "jaxinput" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(str(module)), "__file__", None)
        return package == self._package or not (file or "").startswith(_LIBRARIES)


def _names(code: types.CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names(each)]
    return list(dict.fromkeys([*code.co_names, *inner]))


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    a, b = np.asarray(a), np.asarray(b)
    # Arbitrary objects cannot be compared, but cannot reach a batch either.
    return a.shape == b.shape and a.dtype == b.dtype and (a.dtype == object or a.tobytes() == b.tobytes())
