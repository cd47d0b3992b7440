"""What the layers that route vector capsules share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from keras import ops

from keras_capsules._common.arguments import number
from keras_capsules._common.types import Shape, Tensor
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._common.routing import RoutingInput, run_routing
from keras_capsules.layers._vector.initializers import default_gain
from keras_capsules.ops._precision import at_least_float32
from keras_capsules.ops._vectors import safe_to_square, split_vectors
from keras_capsules.routing import Routing, RoutingResult


def children_and_lengths(layer: KernelLayer, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the inputs in at least float32, and their lengths if the routing needs those."""
    children = ops.cast(layer._fake_quantized(inputs), at_least_float32(layer.compute_dtype))
    if not layer.routing.separate_activations:
        return children, None
    children = safe_to_square(children)
    return children, split_vectors(children)[1]


def route_vectors(
    routing: Routing, given: RoutingInput, training: bool | None, *, with_couplings: bool = False
) -> RoutingResult:
    """Runs a routing. If it gives separate activations, they become the lengths of the poses."""
    result = run_routing(routing, given, training, with_couplings=with_couplings)
    if not routing.separate_activations:
        return result
    directions, _ = split_vectors(result.poses)
    return replace(result, poses=directions * ops.expand_dims(result.activations, -1))


def checked_gain(initial_gain: float | None, parents: int, routing: Routing) -> float:
    default = default_gain(parents, routing.stack_gain)
    return number("initial_gain", default if initial_gain is None else initial_gain)


def refuse_routings_argument(kwargs: Mapping[str, Any], layer_name: str) -> None:
    """Older capsule scripts pass the number of passes as `routings`."""
    if "routings" in kwargs:
        raise ValueError(
            f"{layer_name} takes `routing`, an algorithm, in place of the older "
            f"layers' count. Received: routings={kwargs['routings']!r}. Pass "
            f"`routing=kc.routing.DynamicRouting({kwargs['routings']!r})`."
        )


def check_fits_kernel(layer: KernelLayer, shape: Shape, children: int | None) -> None:
    """Checks an input, which makes that many `children`, against a built layer's kernel."""
    if not layer.built:
        return
    expected, dim = None if layer.share_weights else layer.kernel.shape[-4], layer.kernel.shape[-2]
    count_fits = expected is None or children in (expected, None)
    if len(shape) < 3 or shape[-1] != dim or not count_fits:
        raise ValueError(
            f"{type(layer).__name__} '{layer.name}' was built for "
            f"{expected or 'any number of'} input capsules of {dim} components. "
            f"Received: shape {tuple(shape)}."
        )
