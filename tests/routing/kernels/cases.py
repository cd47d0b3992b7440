"""Layers with inputs, and their results from stock ops and from the NumPy references."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np

import keras_capsules as kc
from keras_capsules import layers
from keras_capsules.routing import DynamicRouting, EMRouting
from tests import reference, reference_em
from tests.support import outputs_and_gradients, random_capsules, random_matrices, to_numpy

LAYERS = {
    "dense": (lambda: kc.CapsuleLayer(3, 5, use_bias=True), (7, 3)),
    "shared": (lambda: kc.CapsuleLayer(3, 5, share_weights=True), (65, 3)),
    "many_children": (lambda: kc.CapsuleLayer(3, 5), (67, 3)),
    "conv": (lambda: layers.ConvCapsule2D(3, 4, 3, strides=2, padding="same"), (3, 4, 2, 4)),
    "grid": (lambda: layers.DeepCapsConv(3, 4), (2, 3, 2, 4)),
    "matrix": (lambda: layers.MatrixCapsuleLayer(3), (2, 3)),
    "windows": (lambda: layers.MatrixConvCapsule2D(3, 2, padding="same"), (3, 2, 2)),
    "cosine": (lambda: kc.CapsuleLayer(3, 5, routing=DynamicRouting(agreement="cosine")), (67, 3)),
    "vector_em": (lambda: kc.CapsuleLayer(3, 5, routing=EMRouting(2)), (7, 3)),
}


def new_case(name, rng, batch=2):
    new_layer, shape = LAYERS[name]
    layer = new_layer()
    x = inputs_for(layer, rng, (batch, *shape))
    return with_random_weights(layer, x, rng), x


def inputs_for(layer, rng, shape):
    is_matrix = type(layer).__name__.startswith("Matrix")
    return random_matrices(rng, shape) if is_matrix else random_capsules(rng, shape)


def with_random_weights(layer, x, rng):
    layer.build(keras.tree.map_structure(np.shape, x))
    layer.set_weights([0.3 * rng.standard_normal(each.shape) for each in layer.weights])
    return layer


@contextlib.contextmanager
def stock_ops():
    with mock.patch.dict(os.environ, KERAS_CAPSULES_KERNELS="0"):
        yield


def step(layer, x, **options):
    return outputs_and_gradients(lambda x: layer(x, training=True, **options), x, layer.weights)


def assert_alike(found, expected, tolerance=2e-4):
    """Compares each array in proportion to its largest value."""
    for one, other in zip(*map(keras.tree.flatten, to_numpy([found, expected])), strict=True):
        atol = tolerance * np.abs(other).max(initial=0) + 1e-8
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, rtol=0, atol=atol, equal_nan=False)


def by_reference(layer, x, weights):
    """Returns the layer's outputs in float64, as if it had these weights."""
    arrays = {
        variable.name: SimpleNamespace(numpy=lambda values=values: values)
        for variable, values in zip(layer.weights, weights, strict=True)
    }
    routing = SimpleNamespace(**{**vars(layer.routing), **arrays})
    twin = SimpleNamespace(**{**vars(layer), **arrays, "routing": routing})
    if isinstance(x, dict):
        is_dense = isinstance(layer, layers.MatrixCapsuleLayer)
        function = reference_em.matrix_dense if is_dense else reference_em.matrix_conv
        samples = [function(*each, twin) for each in zip(x["pose"], x["activation"], strict=True)]
        return {name: np.array([each[name] for each in samples]) for name in x}
    bias = twin.bias.numpy() if layer.use_bias else 0
    return np.array([_route_vectors(layer, twin, sample, bias) for sample in x])


def _route_vectors(layer, twin, sample, bias):
    is_dense = isinstance(layer, kc.CapsuleLayer)
    votes = (
        reference.votes(sample, twin.kernel.numpy())
        if is_dense
        else reference.conv_votes(sample, twin, transposed="Transpose" in type(layer).__name__)
    )
    rows = votes.reshape(-1, *votes.shape[-3:])
    if not isinstance(layer.routing, DynamicRouting):
        lengths = np.linalg.norm(sample, axis=-1)
        edges = [
            reference_em.Edge((), i, *each)
            for i, each in enumerate(zip(lengths, votes, strict=True))
        ]
        means, activations, _ = reference_em.em_routing(edges, twin.routing, len(edges))
        poses = np.array(means[()]) + bias
        return poses * (activations[()] / np.linalg.norm(poses, axis=-1))[:, None]
    options = {"iterations": layer.routing.iterations, "bias": bias, "leaky": layer.routing.leaky}
    options["agreement"] = layer.routing.agreement
    groups = [rows] if isinstance(layer, layers.DeepCapsConv) else rows[:, None]
    poses = [reference.deepcaps_routing(each, **options)[0] for each in groups]
    return np.reshape(poses, (*votes.shape[:-3], *votes.shape[-2:]))


def assert_matches_reference(layer, x, results, rng):
    """Checks the outputs, and each gradient along a random direction by central differences."""
    outputs, gradients = to_numpy(results)
    arrays = to_numpy([*keras.tree.flatten(x), *layer.get_weights()])
    count = len(keras.tree.flatten(x))

    def evaluate(arrays):
        return by_reference(layer, keras.tree.pack_sequence_as(x, arrays[:count]), arrays[count:])

    def loss(index, change):
        moved = [each + change if at == index else each for at, each in enumerate(arrays)]
        values = np.concatenate([np.ravel(each) for each in keras.tree.flatten(evaluate(moved))])
        return np.mean(values * np.cos(np.arange(values.size)))

    assert_alike(outputs, evaluate(arrays), 1e-3)
    for index, gradient in enumerate(gradients):
        direction = rng.standard_normal(gradient.shape)
        slope = (loss(index, 1e-6 * direction) - loss(index, -1e-6 * direction)) / 2e-6
        error = abs(np.sum(gradient * direction) - slope)
        assert error < 5e-3 * np.linalg.norm(gradient) + 1e-7, index
