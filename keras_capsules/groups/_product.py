"""Several groups side by side."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Self

import keras
from keras import ops

from keras_capsules._common.arguments import invalid
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Tensor
from keras_capsules.groups._group import Group
from keras_capsules.groups._lookup import get_group


@saveable
class Product(Group):
    """The direct product: an element holds one of each factor's, in order.

    Distances add, and similarities multiply. No factor acts on another, so the product of
    `SO2` and `Translation` is not the group of rigid motions, in which shifts turn too.

    Args:
        *factors: Two or more groups, or their names.

    Example:
        >>> kc.groups.Product("so2", kc.groups.Translation(3)).dim
        5
    """

    def __init__(self, *factors: str | Group | Config) -> None:
        if len(factors) < 2:
            raise invalid("factors", "two or more groups, as separate arguments", factors)
        self.factors = tuple(map(get_group, factors))
        self.dim = sum(each.dim for each in self.factors)
        self.num_parameters = sum(each.num_parameters for each in self.factors)

    def compose(self, first: Tensor, second: Tensor) -> Tensor:
        return _joined(each.compose(*parts) for each, *parts in self._split(first, second))

    def inverse(self, elements: Tensor) -> Tensor:
        return _joined(each.inverse(part) for each, part in self._split(elements))

    def mean(self, elements: Tensor, weights: Tensor) -> Tensor:
        return _joined(each.mean(part, weights) for each, part in self._split(elements))

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return sum(each.distance(*parts) for each, *parts in self._split(first, second))

    def from_parameters(self, parameters: Tensor) -> Tensor:
        *ends, total = accumulate(each.num_parameters for each in self.factors)
        parts = zip(
            self.factors, ops.split(self._checked(parameters, total), ends, -1), strict=True
        )
        return _joined(each.from_parameters(part) for each, part in parts)

    def similarity(self, first: Tensor, second: Tensor) -> Tensor:
        return math.prod(each.similarity(*parts) for each, *parts in self._split(first, second))

    def project(self, values: Tensor) -> Tensor:
        return _joined(each.project(part) for each, part in self._split(values))

    def get_config(self) -> Config:
        return {"factors": [keras.saving.serialize_keras_object(each) for each in self.factors]}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(*config["factors"])

    def __repr__(self) -> str:
        return f"Product{self.factors!r}"

    def _split(self, *elements: Tensor) -> Iterator[tuple[Any, ...]]:
        """Yields each factor with its part of each tensor."""
        *ends, _ = accumulate(each.dim for each in self.factors)
        parts = (ops.split(self._checked(each), ends, -1) for each in elements)
        return zip(self.factors, *parts, strict=True)


def _joined(parts: Iterator[Tensor]) -> Tensor:
    return ops.concatenate(list(parts), -1)
