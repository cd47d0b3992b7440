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
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: _Function) -> _Function:
    """Compiles a function for Python's threads to call. One compilation serves all sizes."""
    function.__qualname__ += f"_{_VERSION}"
    try:
        return cast(_Function, numba.njit(function, nogil=True, cache=True, **_OPTIONS))
    except RuntimeError:
        _warn_of_no_cache()
        return cast(_Function, numba.njit(function, nogil=True, **_OPTIONS))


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
