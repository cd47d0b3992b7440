"""Running a layer's `Routing` on its votes."""

import inspect
from collections.abc import Callable
from dataclasses import replace

import keras
from keras import ops

from keras_capsules._common.forms import is_quantization_aware
from keras_capsules._common.types import Capsules, Config, Tensor, shapes_of
from keras_capsules.routing import Routing, RoutingResult, Votes
from keras_capsules.routing._lookup import new_routing
from keras_capsules.routing._votes.fake_quantized import FakeQuantizedVotes


def own_routing(layer: keras.Layer, routing: str | Routing | Config) -> Routing:
    """Returns the layer's own copy of its `routing` argument."""
    routing = new_routing(routing, layer.dtype_policy)
    # Keras freezes sublayers when `trainable` is assigned, but not when it is passed.
    if not layer.trainable:
        routing.trainable = False
    return routing


def run_routing(routing: Routing, votes: Votes, training: bool | None) -> RoutingResult:
    if is_quantization_aware(routing):
        votes = FakeQuantizedVotes(votes)
    takes_training = "training" in inspect.signature(routing.route).parameters
    result = (
        routing.route(votes, training=bool(training)) if takes_training else routing.route(votes)
    )
    if not isinstance(result, RoutingResult):
        raise TypeError(
            f"{type(routing).__name__}.route must return `kc.routing.RoutingResult("
            f"poses, activations, couplings)`. Received: a {type(result).__name__}."
        )
    return result


def with_couplings(result: RoutingResult, votes: Votes) -> RoutingResult:
    """Computes the couplings if the routing put that off, as `(batch, children, parents)`."""
    links = result.couplings() if callable(result.couplings) else result.couplings
    return replace(result, couplings=votes.unpack(links))


def map_result(function: Callable[[Tensor], Tensor], result: RoutingResult) -> RoutingResult:
    return RoutingResult(*map(function, (result.poses, result.activations, result.couplings)))


def built_for(layer: keras.Layer, inputs: Capsules) -> Capsules:
    """Converts the inputs and builds the layer, as Keras does for `call` but not for `route`."""
    inputs = _as_tensors(inputs)
    if not layer.built:
        layer.build(shapes_of(inputs))
    return inputs


def _as_tensors(inputs: Capsules) -> Capsules:
    if isinstance(inputs, dict):
        return {name: ops.convert_to_tensor(each) for name, each in inputs.items()}
    if isinstance(inputs, list | tuple) and any(isinstance(each, dict) for each in inputs):
        return [_as_tensors(each) for each in inputs]
    return ops.convert_to_tensor(inputs)
