"""The CapsNet of Sabour, Frosst and Hinton."""

from collections.abc import Sequence

import keras

from keras_capsules._common.arguments import boolean, image_shape, positive_int
from keras_capsules.layers import CapsuleLayer, PrimaryCapsule2D
from keras_capsules.layers._vector.initializers import last_layer_gain
from keras_capsules.models._classifiers.classifier import CapsuleClassifier
from keras_capsules.models._classifiers.decoders import dense_decoder, weight_for
from keras_capsules.models._stock_layers import Conv2D, input_policy
from keras_capsules.routing import Routing

_KERNEL_SIZE = 9


def capsnet(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    decoder: bool = True,
    routing: str | Routing = "dynamic",
    filters: int = 256,
    primary_capsules: int = 32,
    primary_dim: int = 8,
    capsule_dim: int = 16,
    class_bias: bool = False,
    decoder_units: Sequence[int] = (512, 1024),
    reconstruction_weight: float | None = None,
    name: str = "capsnet",
) -> CapsuleClassifier:
    """Builds the paper's network: a convolution, primary capsules, class capsules.

    The sizes are the paper's, and the initial weights are this package's. It is large
    and slow on a CPU; `compact_capsnet` is the better start for a new problem.

    Args:
        input_shape: `(height, width, channels)`, at least 17x17.
        num_classes: The number of class capsules.
        decoder: Also learn to redraw the image, which must then lie in 0..1.
        routing: The class layer's algorithm.
        filters: The width of the first 9x9 convolution.
        primary_capsules: The number of primary capsules at each position.
        primary_dim: The number of components in a primary capsule.
        capsule_dim: The number of components in a class capsule.
        class_bias: Give the class capsules a bias, as the authors' code does.
        decoder_units: The widths of the decoder's hidden layers.
        reconstruction_weight: Scales the decoder's error, summed over pixels. None selects
            0.392 over their number.
        name: The model's name.

    Returns:
        A built, uncompiled model.

    Example:
        >>> kc.models.capsnet((28, 28, 1), 10).count_params()
        8215568

    Reference:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017.
    """
    decoder = boolean("decoder", decoder)
    shape = image_shape(
        input_shape,
        least=2 * _KERNEL_SIZE - 1,
        fix="Use larger images, or `compact_capsnet`, which starts at 8x8.",
    )
    num_classes = positive_int("num_classes", num_classes)

    images = keras.Input(shape, name="image")
    features = Conv2D(
        positive_int("filters", filters),
        _KERNEL_SIZE,
        activation="relu",
        data_format="channels_last",
        dtype=input_policy(),
        name="conv",
    )(images)
    parts = PrimaryCapsule2D(
        positive_int("primary_capsules", primary_capsules),
        positive_int("primary_dim", primary_dim),
        _KERNEL_SIZE,
        strides=2,
        name="primary_capsules",
    )(features)
    classes = CapsuleLayer(
        num_classes,
        capsule_dim,
        routing=routing,
        use_bias=boolean("class_bias", class_bias),
        initial_gain=last_layer_gain(num_classes),
        name="class_capsules",
    )(parts)

    return CapsuleClassifier(
        keras.Model(images, classes, name="encoder"),
        dense_decoder(num_classes * capsule_dim, decoder_units, shape) if decoder else None,
        reconstruction_weight=weight_for(shape, reconstruction_weight),
        pixel_range=(0, 1),
        name=name,
    )
