"""Type aliases, and helpers for shapes, in which None is a size that is not known yet."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import keras
from numpy.typing import NDArray

Tensor: TypeAlias = Any
Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = Sequence[int | None]
Config: TypeAlias = dict[str, Any]
Strategy: TypeAlias = Any

# One tensor of vectors, or {"pose": ..., "activation": ...}.
Capsules: TypeAlias = Any
CapsulesShape: TypeAlias = Shape | Mapping[str, Shape]


def shapes_of(tensors: Any) -> Any:
    """Returns a tuple for each tensor of a structure."""
    return keras.tree.map_structure(lambda each: tuple(each.shape), tensors)


def could_match(first: Shape, second: Shape) -> bool:
    """Whether the ranks are equal, and so is each pair of known sizes."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(None in pair or pair[0] == pair[1] for pair in pairs)
