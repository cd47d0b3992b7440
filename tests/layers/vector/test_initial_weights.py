"""It learns with its defaults."""

import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.support import outputs_and_gradients, random_capsules, slow


def assert_alive(model, x):
    capsules, gradients = outputs_and_gradients(model, x, model.trainable_weights)
    lengths = np.linalg.norm(capsules, axis=-1)
    assert 0.05 < lengths.mean() < 0.92
    assert np.median(lengths) > 0.05, "a few parents have taken all the children"
    # The loss behind these gradients is a mean over all outputs.
    assert min(np.abs(each).max() for each in gradients) * np.size(capsules) > 1e-4


@pytest.mark.parametrize("share_weights", [False, True])
@pytest.mark.parametrize("classes", [2, 10, 50, 200])
@pytest.mark.parametrize("children", [4, 72, slow(2000)])
def test_one_layer(rng, children, classes, share_weights):
    layer = kc.CapsuleLayer(classes, 16, share_weights=share_weights)
    layer.build((None, children, 8))
    for length in (0.5, 0.9):
        assert_alive(layer, random_capsules(rng, (4, children, 8), length))


@pytest.mark.parametrize(
    "sizes",
    [
        [(32, 8), (16, 8), (10, 16)],
        [(16, 8)] * 8,
        [(8, 16), (64, 8), (10, 16)],
        [(32, 8), (200, 16)],
    ],
    ids=["funnel", "deep", "wide", "many_classes"],
)
def test_stack(rng, sizes):
    model = keras.Sequential([keras.Input((288, 8)), *(kc.CapsuleLayer(*size) for size in sizes)])
    assert_alive(model, random_capsules(rng, (8, 288, 8)))


@pytest.mark.parametrize("share_weights", [False, True])
@pytest.mark.parametrize("brightness", [0.1, 1, 4])
def test_after_a_stock_convolution(rng, brightness, share_weights):
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Conv2D(64, 5, strides=2, activation="relu"),
            kc.layers.PrimaryCapsule2D(8, 8, 5, strides=2),
            kc.CapsuleLayer(10, 16, share_weights=share_weights),
        ]
    )
    assert_alive(model, brightness * rng.random((4, 28, 28, 1), "float32"))


@pytest.mark.parametrize("classes", [2, 10, 200])
@pytest.mark.parametrize(
    ("build", "options"), [(kc.models.compact_capsnet, {}), (kc.models.capsnet, {"filters": 32})]
)
def test_ready_models(rng, build, options, classes):
    model = build((20, 20, 1), classes, decoder=False, **options)
    assert_alive(model.encoder, rng.random((4, 20, 20, 1), "float32"))


@pytest.mark.parametrize("children", [8, 2000])
def test_standard_deviation_is_as_documented(children):
    layer = kc.CapsuleLayer(10, 16, initial_gain=1.5)
    layer.build((None, children, 8))
    assert np.std(layer.kernel.numpy()) == pytest.approx(1.5 * 10 / (children * 16) ** 0.5, rel=0.1)


def test_routing_starts_undecided_among_many_parents(rng):
    couplings = kc.CapsuleLayer(200, 16).route(random_capsules(rng, (4, 8, 8), 0.8)).couplings
    assert np.max(couplings) < 2 / 200


@pytest.mark.release
def test_two_hundred_classes_are_learned_from_eight_children(rng):
    labels = rng.integers(200, size=3200)
    x = random_capsules(rng, (200, 8, 8), 0.8)[labels] + random_capsules(rng, (3200, 8, 8), 0.2)
    model = keras.Sequential(
        [keras.Input((8, 8)), kc.CapsuleLayer(200, 16), kc.layers.CapsuleActivation()]
    )
    model.compile("adam", kc.losses.MarginLoss(), metrics=["accuracy"])
    assert model.fit(x, labels, epochs=2, verbose=0).history["accuracy"][-1] > 0.7


@pytest.mark.parametrize("routing", ["dynamic", "self_attention"])
@pytest.mark.parametrize("share_weights", [False, True])
@pytest.mark.parametrize("types", [2, 32])
def test_convolutional_stack_down_to_a_tiny_grid(rng, routing, share_weights, types):
    options = {"padding": "same", "routing": routing, "share_weights": share_weights}
    convs = [kc.layers.ConvCapsule2D(types, 8, 3, strides=n, **options) for n in (2, 1, 2, 1, 1, 1)]
    model = keras.Sequential([keras.Input((6, 6, 1)), kc.layers.PrimaryCapsule2D(8, 8, 1), *convs])
    assert_alive(model, rng.random((4, 6, 6, 1), "float32"))


@pytest.mark.release
@pytest.mark.parametrize(
    "middle",
    [
        lambda: [kc.layers.ConvCapsule2D(8, 8, 3), kc.layers.ConvCapsule2D(8, 8, 2, strides=2)],
        lambda: [kc.layers.ConvCapsule2D(8, 8, 3, routing="self_attention") for _ in range(2)],
        lambda: [kc.layers.DeepCapsConv(8, 8, strides=2)],
    ],
    ids=["dynamic", "self_attention", "deepcaps"],
)
def test_convolutional_capsules_learn_digits(digits, middle):
    model = keras.Sequential([keras.Input(digits.input_shape), kc.layers.PrimaryCapsule2D(4, 8, 3)])
    for layer in [*middle(), kc.CapsuleLayer(10, 16), kc.layers.CapsuleActivation()]:
        model.add(layer)
    model.compile("adam", kc.losses.MarginLoss(), metrics=["accuracy"])
    history = model.fit(digits.x_train, digits.y_train, epochs=4, verbose=0).history
    assert history["accuracy"][-1] > 0.8


@pytest.mark.release
def test_four_stacked_layers_learn_digits(digits):
    model = keras.Sequential(
        [
            keras.Input(digits.input_shape),
            kc.layers.PrimaryCapsule2D(4, 8, 4, strides=2),
            *(kc.CapsuleLayer(size, 8) for size in (16, 16, 16, 10)),
            kc.layers.CapsuleActivation(),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), kc.losses.MarginLoss(), metrics=["accuracy"])
    history = model.fit(digits.x_train, digits.y_train, epochs=8, verbose=0).history
    assert history["accuracy"][-1] > 0.7
