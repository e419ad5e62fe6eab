"""How kernels are compiled: by Numba, cached on disk, and never with fast-math.

Without fast-math every float32 operation is rounded in the order written, which the matcher's ties and the
promise of equal batches on unequal processors both rest on. Numba checks a cached kernel against its own file
only, so a kernel calls code of another file only if that is in `_SHARED`.
"""

import contextlib
import functools
import gc
import hashlib
import importlib
import logging
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_SHARED = ("simd.py", "vectors.py", "scanlines.py", "tile_instructions.py", "jpeg/instructions.py", "jpeg/tables.py")
_OUT_OF_REACH = 2**30 - 1  # As the count of new objects that starts a collection.
_kernels: list[Any] = []


class _Cache(FunctionCache):
    """A cache file that is damaged or cannot be written costs a compilation, and is never an error."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            self._forget()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:
            self._forget()  # The index is written first, and might now name the code of an earlier release.
            _warn_of_no_cache()

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return super()._index_key(sig, codegen), _shared_digest()

    def _forget(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            os.unlink(self._cache_file._index_path)


@functools.cache
def _shared_digest() -> str:
    return hashlib.sha256(b"".join((Path(__file__).parent / name).read_bytes() for name in _SHARED)).hexdigest()


@functools.cache
def _warn_of_no_cache() -> None:
    advice = "Set NUMBA_CACHE_DIR to a writable folder with room."
    logging.getLogger("jaxinput").warning("Compiled kernels cannot be saved, so each run compiles them. %s", advice)


def _compile(function: F, **options: Any) -> F:
    dispatcher = _without_literals(numba.njit(function, **_OPTIONS, **options))
    try:
        dispatcher._cache = _Cache(function)  # As `cache=True` does, which takes no other class.
    except RuntimeError:  # Neither the install nor the user's cache folder can be written.
        _warn_of_no_cache()
    dispatcher.compile = functools.partial(_without_collecting, dispatcher.compile)
    _kernels.append(dispatcher)
    return cast(F, dispatcher)


def _without_collecting(compile_for: Callable[[Any], Any], signature: Any) -> Any:
    """The compiler's many short-lived objects would have Python search all of JAX's for cycles, again and again.

    Whatever the program does to the collector meanwhile stands.
    """
    threshold = gc.get_threshold()[0]
    if not 0 < threshold < _OUT_OF_REACH:
        return compile_for(signature)
    gc.set_threshold(_OUT_OF_REACH)
    try:
        return compile_for(signature)
    finally:
        if gc.get_threshold()[0] == _OUT_OF_REACH:
            gc.set_threshold(threshold)


def kernel(function: F) -> F:
    """A kernel that releases the GIL."""
    return _compile(function, nogil=True)


def small_kernel(function: F) -> F:
    """A kernel of a few microseconds, for which getting the GIL back would cost more than the work."""
    return _compile(function)


def inner_kernel(function: F) -> F:
    """A part of a kernel that allocates nothing, and so can slice arrays without counting references.

    Only kernels can call it, and it is cached within them.
    """
    options = {**_OPTIONS, "_nrt": False, "no_cpython_wrapper": True}
    return cast(F, _without_literals(numba.njit(function, **options)))


def _without_literals(dispatcher: Any) -> Any:
    """Numba would compile it once more for each constant that a kernel passes, even a counter's first value."""
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(numba.types.unliteral, args)), kws)
    return dispatcher


def compiled() -> list[tuple[str, str, bytes]]:
    """The kernels that this process has used, for `load` in another."""
    used = [(each, list(getattr(each, "overloads", ()))) for each in list(_kernels)]
    return [(each.__module__, each.__name__, pickle.dumps(signatures)) for each, signatures in used if signatures]


def load(kernels: list[tuple[str, str, bytes]]) -> None:
    """Makes those kernels ready without calling them. Any that fails is left for its first call."""
    for module, name, signatures in kernels:
        with contextlib.suppress(Exception):
            dispatcher = getattr(importlib.import_module(module), name)
            for signature in pickle.loads(signatures):
                dispatcher.compile(signature)
