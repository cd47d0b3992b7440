"""What routing by agreement needs to know about a group."""

import inspect
from abc import ABC, abstractmethod
from typing import Self

from keras import ops

from keras_capsules._common.types import Config, Tensor
from keras_capsules.ops._precision import upcast


class Group(ABC):
    """A kind of pose, such as a rotation. An element is the last axis of a tensor.

    Routing is equivariant if, for all elements g,

        mean(compose(g, p), w) = compose(g, mean(p, w)), in any order of the pairs (p, w)
        distance(compose(g, p), compose(g, q)) = distance(p, q)

    A subclass sets the two attributes and writes the abstract methods with `keras.ops`.
    All axes but the last must broadcast. docs/how-to/own-group.md has an example.

    Attributes:
        dim: The number of values that hold one element.
        num_parameters: The number of unconstrained values that describe one.
    """

    dim: int
    num_parameters: int

    @abstractmethod
    def compose(self, first: Tensor, second: Tensor) -> Tensor:
        """Returns the product of two `(..., dim)` tensors, with `first` on the left."""

    @abstractmethod
    def inverse(self, elements: Tensor) -> Tensor:
        """Returns what composes with each element to the identity."""

    @abstractmethod
    def mean(self, elements: Tensor, weights: Tensor) -> Tensor:
        """Averages `(..., count, dim)`. Weights are `(..., count)`, and may all be zero."""

    @abstractmethod
    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """Returns one value for each pair of elements, which is zero if they are equal."""

    @abstractmethod
    def from_parameters(self, parameters: Tensor) -> Tensor:
        """Turns any `(..., num_parameters)` values into elements, and zeros into the identity."""

    def similarity(self, first: Tensor, second: Tensor) -> Tensor:
        """Returns a value from 0 to 1 that falls as the distance grows."""
        return 1.0 / (1.0 + self.distance(first, second))

    def project(self, values: Tensor) -> Tensor:
        """Returns the element nearest to any `(..., dim)` values. Layers read poses with it."""
        return self._checked(values)

    def get_config(self) -> Config:
        """Returns the constructor's arguments."""
        if arguments := list(inspect.signature(type(self)).parameters):
            raise NotImplementedError(
                f"{type(self).__name__} takes the arguments {arguments}, which a saved model "
                "would lose. Give it a `get_config` that returns them as a dict."
            )
        return {}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**config)

    def __repr__(self) -> str:
        config = {} if type(self).get_config is Group.get_config else self.get_config()
        arguments = ", ".join(f"{name}={value!r}" for name, value in config.items())
        return f"{type(self).__name__}({arguments})"

    def _checked(self, values: Tensor, size: int | None = None) -> Tensor:
        """Returns elements, or `size` parameters, as a tensor of at least float32."""
        values = upcast(ops.convert_to_tensor(values))
        if tuple(values.shape[-1:]) != (size or self.dim,):
            raise ValueError(
                f"{self!r} expects {'parameters' if size else 'elements'} of shape "
                f"(..., {size or self.dim}). Received: shape {tuple(values.shape)}."
            )
        return values

    def _weighted(self, elements: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Checks the arguments of `mean`, and gives the weights a last axis of 1."""
        elements, weights = self._checked(elements), ops.convert_to_tensor(weights)
        if len(elements.shape) < 2 or len({*weights.shape[-1:], elements.shape[-2]} - {None}) > 1:
            raise ValueError(
                f"`mean` expects elements of shape (..., count, {self.dim}) and weights of shape "
                f"(..., count). Received: {tuple(elements.shape)} and {tuple(weights.shape)}."
            )
        return elements, ops.expand_dims(ops.cast(weights, elements.dtype), -1)
