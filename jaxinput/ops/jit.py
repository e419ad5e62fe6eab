"""How kernels are compiled: by Numba, cached on disk, and never with fast-math.

Without fast-math every float32 operation is rounded in the order written, which the matcher's ties and the
promise of equal batches on unequal processors both rest on. Numba checks a cached kernel against its own file
only, so a kernel calls no kernel of another file.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


@functools.cache
def _warn_of_no_cache() -> None:
    message = (
        "Compiled kernels cannot be saved, so each process compiles them. Set NUMBA_CACHE_DIR to a writable folder."
    )
    logging.getLogger("jaxinput").warning(message)


def _compile(function: F, **options: Any) -> F:
    try:
        return cast(F, numba.njit(function, cache=True, error_model="numpy", **options))
    except RuntimeError:  # Neither the install nor the user's cache folder can be written.
        _warn_of_no_cache()
        return cast(F, numba.njit(function, error_model="numpy", **options))


def kernel(function: F) -> F:
    """A kernel that releases the GIL."""
    return _compile(function, nogil=True)


def small_kernel(function: F) -> F:
    """A kernel of a few microseconds, for which getting the GIL back would cost more than the work."""
    return _compile(function)


def inner_kernel(function: F) -> F:
    """A part of a kernel that allocates nothing, and so can slice arrays without counting references."""
    return _compile(function, nogil=True, _nrt=False)
