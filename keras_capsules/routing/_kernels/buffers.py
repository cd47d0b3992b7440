"""Aligned arrays whose memory is used again in the next step.

The operating system clears each page that it hands out, which can take longer than a kernel does.
"""

import math
import weakref

import numpy as np

from keras_capsules._common.types import Array

CACHE_LINE = 64
# The C library keeps smaller blocks by itself.
_MIN_KEPT_BYTES = 2**17
_MAX_SPARE_BYTES = 2**28

# Oldest first. There is no lock, since the garbage collector may add to it at any time.
_spare: dict[int, Array] = {}


def empty(*shape: int) -> Array:
    """Returns floats that start on a cache line, which TensorFlow also takes without a copy."""
    count = math.prod(shape)
    size = 4 * count + CACHE_LINE
    memory = _take(size) if size >= _MIN_KEPT_BYTES else np.empty(size, np.uint8)
    # Every view of this array keeps it alive, since it does not know `memory` as an array.
    array = np.frombuffer(memory.data, np.float32, count, -memory.ctypes.data % CACHE_LINE)
    if _MIN_KEPT_BYTES <= size <= _MAX_SPARE_BYTES:
        weakref.finalize(array, _keep, memory).atexit = False
    return array.reshape(shape)


def zeroed(*shape: int) -> Array:
    array = empty(*shape)
    array.fill(0)
    return array


def _take(size: int) -> Array:
    for key, memory in reversed(_spare.copy().items()):
        if memory.size == size and _spare.pop(key, None) is not None:
            return memory
    return np.empty(size, np.uint8)


def _keep(memory: Array) -> None:
    _spare[id(memory)] = memory
    spare = _spare.copy()
    excess = sum(each.size for each in spare.values()) - _MAX_SPARE_BYTES
    for key, each in spare.items():
        if excess > 0:
            _spare.pop(key, None)
        excess -= each.size
