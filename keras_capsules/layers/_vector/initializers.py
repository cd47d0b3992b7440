"""Initial weights that keep capsules away from both length 0 and length 1.

Squash roughly squares a short vector's length, so Keras's usual initializers take a
few layers to exactly zero. Simply scaling them up fails too: routing then locks onto
random parents, and the others get no gradient. docs/reference/initialization.md has the method.
"""

import math

import keras
from keras import ops

from keras_capsules._common.types import Shape, Tensor
from keras_capsules.routing import Routing

# A layer with more parents gets a lower gain, or it would saturate as soon as it starts to learn.
_MAX_PARENTS_AT_FULL_GAIN = 32
_LAST_LAYER_GAIN = 1.3

# Stand-ins for sizes that vary from batch to batch.
_ASSUMED_CAPSULES = 64
_ASSUMED_SIDES = {1: 64, 2: 6, 3: 4}


class MirroredParents(keras.Initializer):
    """Gives all parents one kernel, each with its own pattern of flipped components.

    A flip changes no dot product, so every parent agrees equally with every child, and
    routing starts undecided however long the votes are.

    Args:
        stddev: The standard deviation of the weights.
        spread: How much of that is a parent's own, from 0 to 1.
    """

    def __init__(self, stddev: float, spread: float) -> None:
        normal = keras.initializers.RandomNormal
        self._common = normal(stddev=stddev * math.sqrt(1 - spread**2))
        self._own = normal(stddev=stddev * spread)
        self._flips = normal()

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        *children, parents, child_dim, dim = shape
        common = self._common((*children, 1, child_dim, dim), dtype)
        flips = ops.sign(self._flips((parents, 1, dim), dtype))
        return common * flips + self._own(shape, dtype)


class CellKernel(keras.Initializer):
    """The scale at which the authors of DeepCaps drew a cell's kernels.

    For a 3x3 window it is Keras 2's Glorot rule for a tensor of rank 6, which took both
    fans to be the root of the number of weights. Other windows get the same gain.
    """

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        *window, channels, filters = filter(None, shape)
        limit = 3 / math.sqrt(math.prod(window) * math.sqrt(channels * filters))
        return keras.initializers.RandomUniform(-limit, limit)(shape, dtype)


def default_gain(parents: int, stack_gain: float = Routing.stack_gain) -> float:
    return stack_gain * math.pow(min(1.0, _MAX_PARENTS_AT_FULL_GAIN / parents), 0.6)


def last_layer_gain(parents: int) -> float:
    return min(_LAST_LAYER_GAIN, default_gain(parents))


def routed_kernel(
    children: float, parents: int, dim: int, gain: float, taps: float = 1
) -> keras.Initializer:
    """Makes each parent's first sum of votes `gain` times as long as an input capsule.

    Each of the `children` votes is itself a sum over `taps` input capsules.
    """
    # How strongly each pass of routing magnifies a difference between parents.
    feedback = parents * (1 / dim + 1 / children)
    spread = min(0.5, 0.04 / feedback**2)
    return MirroredParents(gain * parents / math.sqrt(children * taps * dim), spread)


def whole_grid_kernel(children: int, competitors: int, dim: int, taps: float) -> keras.Initializer:
    """Makes votes as long as they can be before a few competitors take every child."""
    # A vote of length L gives a pose of about children * (L / competitors)^2, and the
    # logit, which is their product, should stay near 1.
    vote_gain = math.cbrt(competitors**2 / children)
    return keras.initializers.RandomNormal(stddev=vote_gain / math.sqrt(taps * dim))


def independent_children(input_shape: Shape, *, share_weights: bool) -> float:
    """Returns how many independent votes would have a sum as long as that of this input's votes."""
    _, *grid, capsules, _ = input_shape
    positions = assumed_positions(grid)
    # One type's capsules are alike across a grid, so a shared kernel's votes add almost linearly.
    return float((capsules or _ASSUMED_CAPSULES) * positions ** (1.7 if share_weights else 1))


def assumed_positions(grid: Shape) -> int:
    return math.prod(side or _ASSUMED_SIDES.get(len(grid), 2) for side in grid)


def primary_kernel(fan_in: int, dim: int) -> keras.Initializer:
    """Makes a capsule, before squash, twice as long as a typical feature."""
    return keras.initializers.RandomNormal(stddev=2 / math.sqrt(fan_in * dim))


def primary_bias(dim: int) -> keras.Initializer:
    """Makes a capsule about 0.5 long however faint the features are."""
    return keras.initializers.RandomNormal(stddev=1 / math.sqrt(dim))
