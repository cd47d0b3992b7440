"""A classifier small enough to train many times, with nothing random in a step."""

import keras
import numpy as np

import keras_capsules as kc

X = np.random.default_rng(0).random((12, 4, 4, 1), "float32")
Y = np.arange(12) % 3


def tiny_classifier(decoder=True, optimizer="sgd", **compile_options):
    keras.utils.set_random_seed(0)
    encoder = keras.Sequential(
        [keras.Input((4, 4, 1)), kc.layers.PrimaryCapsule2D(2, 4, 3), kc.CapsuleLayer(3, 4)]
    )
    dense = keras.layers.Dense(16, activation="sigmoid", kernel_regularizer="l2")
    model = kc.models.CapsuleClassifier(
        encoder,
        keras.Sequential([dense]) if decoder else None,
        reconstruction_weight=0.1,
        pixel_range=(0, 1),
    )
    model.compile(optimizer, **compile_options)
    return model


def weights_after_fit(model, *data, **options):
    model.fit(*data, shuffle=False, verbose=0, **options)
    return model.get_weights()
