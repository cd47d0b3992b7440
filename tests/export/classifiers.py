"""A small, untrained classifier of every family, with samples for it."""

import keras
import numpy as np

import keras_capsules as kc

IMAGE = (12, 12, 1)


def stack(shape, *layers, dtype="float32"):
    head = [kc.CapsuleLayer(5, 8), kc.layers.CapsuleActivation()]
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers, *head])


def own_squash(x):
    squared = keras.ops.sum(keras.ops.square(x), -1, keepdims=True)
    return squared / (1 + squared) * x / keras.ops.sqrt(squared + 1e-7)


BUILDERS = {
    "compact": lambda: kc.models.compact_capsnet(IMAGE, 10, filters=4),
    "capsnet": lambda: kc.models.capsnet((20, 20, 1), 10, decoder=False),
    "efficient": lambda: kc.models.efficient_capsnet((28, 28, 1), 10, decoder=False),
    "deepcaps": lambda: kc.models.deepcaps(
        (28, 28, 1), 10, filters=8, cell_capsules=4, capsule_dim=8, decoder=False
    ),
    "own_stack": lambda: stack(
        IMAGE,
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.BatchNormalization(),
        kc.layers.PrimaryCapsule2D(3, 4, 3),
        kc.layers.ConvCapsule2D(4, 4, 3, strides=2, padding="same", routing="self_attention"),
        kc.layers.ConvCapsule2D(3, 6, 2, share_weights=True),
        kc.CapsuleLayer(70, 4, routing=kc.routing.DynamicRouting(2, leaky=True)),
        keras.layers.Activation(own_squash),
    ),
    "signal": lambda: stack(
        (30, 3), kc.layers.PrimaryCapsule1D(4, 4, 5), kc.layers.ConvCapsule1D(4, 4, 3, strides=2)
    ),
    "volume": lambda: stack(
        (7, 7, 7, 1),
        kc.layers.PrimaryCapsule3D(2, 4, 3),
        kc.layers.ConvCapsule3D(3, 4, 3, strides=2),
    ),
    "text": lambda: stack(
        (70,),
        keras.layers.Embedding(20, 8, mask_zero=True),
        kc.layers.PrimaryCapsule1D(2, 4, 3, strides=2, padding="same"),
        kc.layers.ConvCapsule1D(3, 4, 3),
        dtype="int32",
    ),
    "matrix": lambda: kc.models.matrix_capsnet(
        (28, 28, 1),
        10,
        primary_capsules=2,
        conv_capsules=(3, 3),
        stem_padding="valid",
        routing=kc.routing.EMRouting(2),
        decoder=False,
    ),
    "group": lambda: kc.models.group_capsnet(
        (8, 8, 1), 10, filters=4, conv_capsules=(2, 2), control_points=3, decoder=False
    ),
    "steerable": lambda: kc.models.steerable_capsnet(IMAGE, 10, conv_capsules=(3, 4)),
}


def classifier(name, count=24):
    keras.utils.set_random_seed(0)
    model, rng = BUILDERS[name](), np.random.default_rng(0)
    shape = (count, *model.input_shape[1:])
    if name != "text":
        return model, (4 * rng.random(shape) ** 3).astype("float32")
    steps, ends = np.arange(shape[1]), np.sort(rng.integers(shape[1], size=(2, count, 1)), 0)
    return model, (
        rng.integers(1, 20, shape) * ((ends[0] <= steps) & (steps <= ends[1] + 6))
    ).astype("int32")
