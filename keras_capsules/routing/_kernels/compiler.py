"""Compiling kernels, and keeping their machine code on disk."""

import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Numba's cache notices changes to a kernel's own file only, and not to the helpers that it calls.
_SOURCES = b"".join(each.read_bytes() for each in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]
# Below so many multiply-adds, constant sizes save too little to be worth seconds of compiling.
_MIN_SPECIALIZED_WORK = 2**24
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: _Function) -> _Function:
    """Compiles a function for Python's threads to call."""
    # Each set of constants gets its own files, since processes may be compiling side by side.
    constants = [each.cell_contents for each in function.__closure__ or ()]
    function.__qualname__ = "_".join(map(str, [function.__name__, *constants, _VERSION]))
    try:
        return cast(_Function, numba.njit(function, nogil=True, cache=True, **_OPTIONS))
    except RuntimeError:
        _warn_of_no_cache()
        return cast(_Function, numba.njit(function, nogil=True, **_OPTIONS))


def constants_for(work: int, *sizes: int) -> tuple[int, ...]:
    """Returns the sizes to compile a kernel for. Zeros select one that serves all small layers."""
    return sizes if work >= _MIN_SPECIALIZED_WORK else (0,) * len(sizes)


def inlined(function: _Function) -> _Function:
    """Compiles a function that only kernels call, as part of them."""
    options = {"forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    return cast(_Function, numba.njit(function, **options))


@functools.cache
def _warn_of_no_cache() -> None:
    warnings.warn(
        "The routing kernels have no writable cache, so each process compiles them anew. Set "
        "NUMBA_CACHE_DIR to a folder that you can write to.",
        stacklevel=1,
    )
