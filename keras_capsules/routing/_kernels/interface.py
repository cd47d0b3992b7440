"""What the backends need of a kernel: two functions from arrays to arrays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Protocol

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.routing._kernels.buffers import empty
from keras_capsules.routing._kernels.tiles import Sizes, carve


class Kernel(Protocol):
    def shapes(self, operands: Mapping[str, Sizes]) -> tuple[list[Sizes], dict[str, Sizes]]:
        """Returns the shapes of the outputs, and of what `forward` saves for `backward`."""

    def forward(self, operands: Mapping[str, Array], saved: Mapping[str, Array]) -> list[Array]:
        """Fills in `saved`, and returns the outputs."""

    def backward(
        self, operands: Mapping[str, Array], saved: Mapping[str, Array], upstream: list[Array]
    ) -> dict[str, Array]:
        """Returns the gradient of each operand that has one."""


@dataclass(frozen=True)
class Callbacks:
    """Calls a kernel with operands in the order of `names`, and all that it saves in one array."""

    kernel: Kernel
    names: tuple[str, ...]

    def shapes(self, operands: Sequence[Sizes]) -> list[Sizes]:
        """Returns the shapes of what `forward` returns."""
        outputs, saved = self.kernel.shapes(dict(zip(self.names, operands, strict=True)))
        return [*outputs, (sum(map(math.prod, saved.values())),)]

    def predict(self, *arrays: Array) -> list[Array]:
        return self.forward(*arrays)[:-1]

    def forward(self, *arrays: Array) -> list[Array]:
        """Takes the operands, and returns the outputs and the saved array."""
        *shapes, size = self.shapes([each.shape for each in arrays])
        saved = empty(*size)
        # The frameworks do not warn of overflow or NaN either.
        with np.errstate(all="ignore"):
            outputs = self.kernel.forward(*self._by_name(arrays, saved))
        return [*(x.reshape(shape) for x, shape in zip(outputs, shapes, strict=True)), saved]

    def backward(self, *arrays: Array) -> list[Array]:
        """Takes the operands, the saved array and the outputs' gradients."""
        operands, (saved, *upstream) = arrays[: len(self.names)], arrays[len(self.names) :]
        # A forward pass that was compiled, or ran on another device, has saved nothing.
        saved = saved if saved.size else self.forward(*operands)[-1]
        with np.errstate(all="ignore"):
            found = self.kernel.backward(*self._by_name(operands, _writable(saved)), upstream)
        return [
            np.ascontiguousarray(found[name]).reshape(x.shape)
            if name in found
            else np.zeros_like(x)
            for name, x in zip(self.names, operands, strict=True)
        ]

    def _by_name(
        self, arrays: Sequence[Array], saved: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        operands = dict(zip(self.names, arrays, strict=True))
        _, shapes = self.kernel.shapes({name: each.shape for name, each in operands.items()})
        return operands, carve(saved, shapes)


def _writable(array: Array) -> Array:
    """Views a backend's read-only array, which stays unchanged, in the type that Numba compiled."""
    layout = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=array))
