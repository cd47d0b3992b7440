"""Dividing a kernel's work among threads.

The division depends only on the sizes and the number of threads, and no two threads add to the
same value, so every run gives the same result.
"""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numba

from keras_capsules._common.backend import is_on_tensorflow, tensorflow

# Waking a thread takes about as long as this many multiply-adds of single floats.
_MIN_WORK = 2**21


class Part(NamedTuple):
    """A thread's ranges of two axes, and the place of each among the ranges of its axis."""

    outer: tuple[int, int]
    inner: tuple[int, int]
    outer_index: int
    inner_index: int


@functools.cache
def num_threads() -> int:
    """Follows TensorFlow's setting for a single op, or else Numba's, which counts the cores."""
    limit = 0
    if is_on_tensorflow():
        limit = tensorflow("Threads").config.threading.get_intra_op_parallelism_threads()
        limit = limit or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
    return limit if limit > 0 else int(numba.config.NUMBA_NUM_THREADS)


def divide(outer: int, inner: int, work: int) -> list[Part]:
    """Divides the outer axis, and the inner one too if the outer is too short to share evenly."""
    threads = max(1, min(num_threads(), work // _MIN_WORK))
    outer_parts = min(threads, max(outer, 1))
    if outer < 4 * threads and inner >= threads:
        outer_parts = math.gcd(outer, threads)
    inner_parts = min(threads // outer_parts, max(inner, 1))
    return [
        Part(_range(outer, a, outer_parts), _range(inner, b, inner_parts), a, b)
        for a, b in itertools.product(range(outer_parts), range(inner_parts))
    ]


def run(function: Callable[[Part], Any], parts: Sequence[Part]) -> None:
    """Calls `function` on all parts at once, and waits for them."""
    others = []
    # The pool refuses work once the main thread has returned, though other threads may go on.
    with contextlib.suppress(RuntimeError):
        for each in parts[:-1]:
            others.append(_pool(os.getpid()).submit(function, each))
    try:
        for each in parts[len(others) :]:
            function(each)
    finally:
        wait(others)
    for future in others:
        future.result()


def run_over(count: int, work: int, function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function((start, stop), *arguments)` on ranges that cover `count` items."""
    run(lambda part: function(part.outer, *arguments), divide(count, 1, work))


def _range(size: int, index: int, parts: int) -> tuple[int, int]:
    return size * index // parts, size * (index + 1) // parts


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process gets a pool of its own, since it inherits no threads."""
    return ThreadPoolExecutor(num_threads(), "keras_capsules")
