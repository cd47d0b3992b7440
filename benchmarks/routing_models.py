"""The networks that `benchmarks.routings` compares. They differ only after the stem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import keras

import keras_capsules as kc
from keras_capsules.routing import DynamicRouting, EMRouting, Routing, VariationalBayesRouting

BATCH_SIZE = 64


@dataclass(frozen=True)
class Head:
    """One row of the comparison. A head without a `routing` has no capsules."""

    title: str
    routing: str | Routing | None = None
    is_control: bool = False


HEADS = {
    "dynamic": Head("Dynamic", "dynamic"),
    "self_attention": Head("Self-attention", "self_attention"),
    "em": Head("EM, two passes", EMRouting(2)),
    "variational_bayes": Head(
        "Variational Bayes, two passes", VariationalBayesRouting(2, affine_logits=True)
    ),
    "inverted_attention": Head("Inverted attention", "inverted_attention"),
    "self_routing": Head("Self-routing", "self_routing"),
    "one_pass": Head("One pass, no routing", DynamicRouting(1), is_control=True),
    "pooled": Head("Pooling and a dense head", is_control=True),
    "dense": Head("A dense head on all positions", is_control=True),
}


def new_model(head: str, shape: Sequence[int], num_classes: int) -> keras.Model:
    if (routing := HEADS[head].routing) is not None:
        return kc.models.compact_capsnet(shape, num_classes, routing=routing, dropout=0.2)
    cnn = kc.models.compact_cnn(shape, num_classes, dropout=0.2)
    if head == "dense":
        return cnn
    *_, flatten, hidden, last = cnn.layers
    pooled = keras.layers.GlobalAveragePooling2D()(flatten.input)
    # The hidden layer widens, to keep the number of weights.
    units = (hidden.count_params() + last.count_params()) // (pooled.shape[1] + 1 + num_classes)
    x = keras.layers.Dense(units, activation="relu")(pooled)
    return keras.Model(cnn.input, keras.layers.Dense(num_classes, activation="softmax")(x))


def weights_in_use(head: str, model: keras.Model) -> int:
    """Self-routing's scores do not depend on the votes, so its class kernel does not count."""
    unused = math.prod(model.encoder.layers[-1].kernel.shape) if head == "self_routing" else 0
    return int(model.count_params() - unused)
