"""A small capsule network that sizes itself to its input, and its twin without capsules."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules._common.arguments import boolean, image_shape, invalid, positive_int
from keras_capsules.layers import CapsuleLayer, PrimaryCapsule2D
from keras_capsules.layers._vector.initializers import last_layer_gain
from keras_capsules.models._classifiers.classifier import CapsuleClassifier
from keras_capsules.models._classifiers.compact_stem import Stage, apply_stem, plan_stem
from keras_capsules.models._classifiers.decoders import cropped, weight_for
from keras_capsules.models._stock_layers import Conv2D, Conv2DTranspose
from keras_capsules.routing import Routing


def compact_capsnet(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    decoder: bool = False,
    routing: str | Routing = "dynamic",
    stem: str = "strided",
    filters: int = 16,
    primary_capsules: int = 8,
    primary_dim: int = 8,
    capsule_dim: int = 16,
    dropout: float = 0.0,
    reconstruction_weight: float | None = None,
    name: str = "compact_capsnet",
) -> CapsuleClassifier:
    """Builds a small, quick capsule network for images of any size from 8x8.

    3x3 convolutions with batch normalisation halve each side until it is at most 8.
    Primary and class capsules follow. Larger images add convolutions, not capsules, so
    the model stays small.

    Args:
        input_shape: `(height, width, channels)`.
        num_classes: The number of class capsules.
        decoder: Also learn to redraw the image, which must then lie in 0..1.
        routing: The class layer's algorithm.
        stem: How the convolutions halve a side: `"strided"`, or `"pooled"`, which takes maxima
            and is slower and more accurate. Neither halves a side of 8. `"residual"` is for
            photos: it pools down to a side of 4, with a residual convolution after each step.
        filters: The width of the first convolution. Later ones have up to four times as many
            in the strided stem, and twice as many in the pooled one. The residual stem ends
            with four times as many, and each stage before that is half as wide.
        primary_capsules: The number of primary capsules at each position.
        primary_dim: The number of components in a primary capsule.
        capsule_dim: The number of components in a class capsule.
        dropout: The rate of dropout ahead of the primary capsules.
        reconstruction_weight: Scales the decoder's error, summed over pixels. None selects
            0.392 over their number.
        name: The model's name.

    Returns:
        A built, uncompiled model.

    Example:
        >>> kc.models.compact_capsnet((96, 128, 3), 5).output_shape
        (None, 5)
    """
    shape = image_shape(input_shape, least=8, fix="Enlarge or pad the images.")
    num_classes = positive_int("num_classes", num_classes)
    stages = plan_stem(stem, shape[:2], filters)

    images = keras.Input(shape, name="image")
    parts = PrimaryCapsule2D(
        positive_int("primary_capsules", primary_capsules),
        positive_int("primary_dim", primary_dim),
        **_last_window(stages),
        name="primary_capsules",
    )(apply_stem(images, stages, dropout))
    classes = CapsuleLayer(
        num_classes,
        capsule_dim,
        routing=routing,
        initial_gain=last_layer_gain(num_classes),
        name="class_capsules",
    )

    return CapsuleClassifier(
        keras.Model(images, classes(parts), name="encoder"),
        _mirrored_decoder(num_classes * capsule_dim, stages, shape)
        if boolean("decoder", decoder)
        else None,
        reconstruction_weight=weight_for(shape, reconstruction_weight),
        pixel_range=(0, 1),
        name=name,
    )


def compact_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    output_activation: Any = "softmax",
    stem: str = "strided",
    filters: int = 16,
    primary_capsules: int = 8,
    primary_dim: int = 8,
    capsule_dim: int = 16,
    dropout: float = 0.0,
    name: str = "compact_cnn",
) -> keras.Model:
    """Builds `compact_capsnet` without capsules, to show what they add.

    The stem is the same. An ordinary convolution takes the place of the primary capsules, and two
    dense layers that of the class capsules. Given the same sizes, the two models have nearly the
    same number of weights. The other arguments are those of `compact_capsnet`.

    Args:
        output_activation: `"softmax"`, or `"sigmoid"` for several labels an image.

    Returns:
        A built, uncompiled model, for a cross-entropy loss.

    Example:
        >>> kc.models.compact_cnn((28, 28, 1), 10).count_params()
        162073
    """
    shape = image_shape(input_shape, least=8, fix="Enlarge or pad the images.")
    num_classes = positive_int("num_classes", num_classes)
    stages = plan_stem(stem, shape[:2], filters)
    if num_classes == 1 and output_activation == "softmax":
        raise invalid("output_activation", "'sigmoid' for one class", output_activation)
    width = positive_int("primary_capsules", primary_capsules)
    width *= positive_int("primary_dim", primary_dim)

    images = keras.Input(shape, name="image")
    x = Conv2D(width, **_last_window(stages), activation="relu", data_format="channels_last")(
        apply_stem(images, stages, dropout)
    )
    x = keras.layers.Flatten("channels_last")(x)
    capsule_weights = x.shape[1] * num_classes * positive_int("capsule_dim", capsule_dim)
    units = max(1, round(capsule_weights / (x.shape[1] + 1 + num_classes)))
    x = keras.layers.Dense(units, activation="relu")(x)
    scores = keras.layers.Dense(num_classes, activation=output_activation, dtype="float32")(x)
    return keras.Model(images, scores, name=name)


def _last_window(stages: list[Stage]) -> dict[str, Any]:
    if stages[-1].is_residual:
        return {"kernel_size": 1}
    # An even side needs a wider window, or its last row would go unread.
    return {"kernel_size": [3 if side % 2 else 4 for side in stages[-1].grid], "strides": 2}


def _mirrored_decoder(width: int, stages: list[Stage], shape: tuple[int, int, int]) -> keras.Model:
    """Undoes the stem's strides. A dense decoder would grow with the pixel count."""
    filters = stages[0].filters
    masked = keras.Input((width,), name="masked_capsules")
    x = keras.layers.Dense(128, activation="relu")(masked)
    x = keras.layers.Dense(math.prod(stages[-1].grid) * filters, activation="relu")(x)
    x = keras.layers.Reshape((*stages[-1].grid, filters))(x)
    for stage in reversed(stages):
        is_last = stage is stages[0]
        x = Conv2DTranspose(
            shape[2] if is_last else filters,
            4,
            strides=stage.strides,
            padding="same",
            activation="sigmoid" if is_last else "relu",
            data_format="channels_last",
        )(x)
    return keras.Model(masked, cropped(x, shape), name="decoder")
