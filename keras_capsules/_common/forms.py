"""The one place that chooses between equivalent ways of writing the same maths.

No single graph is the fastest on both CPUs and accelerators, and also suits every TFLite mode.
All forms share the same weights.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

import keras

from keras_capsules._common.backend import device_kind


@dataclass(frozen=True)
class Form:
    """Where the ops that are being traced will run.

    Attributes:
        device: `"accelerator"` stands for any GPU or TPU.
        backend: The name of Keras's backend.
        file: The arithmetic of the TFLite file that is being exported, or None outside export.
    """

    device: Literal["cpu", "accelerator"]
    backend: str
    file: Literal["float", "int8", "int16"] | None = None

    @property
    def is_exported(self) -> bool:
        """True for TFLite files, which need few ops, and leave out the guards against overflow."""
        return self.file is not None

    @property
    def is_integer(self) -> bool:
        """True if tensors will be quantized, and so too coarse to hold a variance or a square."""
        return self.file in ("int8", "int16")

    @property
    def uses_cache_blocks(self) -> bool:
        """True if routing is fastest in blocks that fit a CPU's cache.

        JAX compiles everything with XLA, which unrolls the blocks and runs them more slowly.
        """
        return self.device == "cpu" and self.backend != "jax" and not self.is_exported

    @property
    def is_unfused(self) -> bool:
        """True for TensorFlow on a CPU, where each op makes its own pass over memory."""
        return self.uses_cache_blocks and self.backend == "tensorflow"


_selected: ContextVar[Form | None] = ContextVar("keras_capsules_form", default=None)
# Not a context variable, because `tf.distribute` runs each replica in a thread of its own.
_quantization_aware_layers: list[set[int]] = []


def current_form() -> Form:
    if (selected := _selected.get()) is not None:
        return selected
    return Form("cpu" if device_kind() == "cpu" else "accelerator", keras.backend.backend())


@contextmanager
def use_form(**changes: Any) -> Iterator[None]:
    """Changes fields of the form, for whatever this thread traces or runs inside the block."""
    token = _selected.set(replace(current_form(), **changes))
    try:
        yield
    finally:
        _selected.reset(token)


def is_quantization_aware(layer: keras.Layer) -> bool:
    """True if the layer should simulate the rounding of an int8 file."""
    return any(id(layer) in layers for layers in _quantization_aware_layers)


@contextmanager
def use_quantization_aware_form(layers: Iterable[keras.Layer]) -> Iterator[None]:
    _quantization_aware_layers.append(selected := set(map(id, layers)))
    try:
        yield
    finally:
        _quantization_aware_layers.remove(selected)
