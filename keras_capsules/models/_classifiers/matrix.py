"""The matrix capsule network of Hinton, Sabour and Frosst."""

from collections.abc import Sequence

import keras

from keras_capsules._common.arguments import (
    boolean,
    image_shape,
    one_of,
    positive_int,
    positive_ints,
)
from keras_capsules.layers import MatrixCapsuleLayer, MatrixConvCapsule2D, PrimaryMatrixCapsule2D
from keras_capsules.models._classifiers.classifier import CapsuleClassifier
from keras_capsules.models._classifiers.decoders import dense_decoder, weight_for
from keras_capsules.models._stock_layers import Conv2D, batch_normalization, input_policy
from keras_capsules.routing import Routing
from keras_capsules.routing._votes.matrix import POSE_DIM

_STEM_SIDE = 5
_WINDOW_SIDE = 3


def matrix_capsnet(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    decoder: bool = False,
    routing: str | Routing = "em",
    filters: int = 32,
    primary_capsules: int = 32,
    conv_capsules: Sequence[int] = (32, 32),
    stem_strides: int = 2,
    stem_padding: str = "valid",
    primary_bias: bool = False,
    normalize_input: bool = False,
    decoder_units: Sequence[int] = (512, 1024),
    reconstruction_weight: float | None = None,
    name: str = "matrix_capsnet",
) -> CapsuleClassifier:
    """Builds a network of 4x4 pose matrices, which trains with `SpreadLoss`.

    A 5x5 convolution feeds primary capsules, layers of convolutional capsules with 3x3
    windows, the first at stride 2, and class capsules with coordinate addition. The
    defaults are the paper's. The small variant, as Gritzman trained it, has `filters=64,
    primary_capsules=8, conv_capsules=(16, 16), stem_padding="same", primary_bias=True,
    normalize_input=True`.

    Args:
        input_shape: `(height, width, channels)`; by default at least 17x17. The two
            images of a stereo pair are two channels.
        num_classes: The number of class capsules.
        decoder: Also learn to redraw the image, which must then lie in 0..1.
        routing: The algorithm of every routed layer, such as `EMRouting(2)`.
        filters: The width of the first convolution.
        primary_capsules: The number of primary capsules at each position.
        conv_capsules: That of each convolutional capsule layer.
        stem_strides: The stride of the first convolution.
        stem_padding: Its padding, `"valid"` or `"same"`.
        primary_bias: Give the primary capsules a bias.
        normalize_input: Start with batch normalisation.
        decoder_units: The widths of the decoder's hidden layers.
        reconstruction_weight: Scales the decoder's error, summed over pixels. None selects
            0.392 over their number.
        name: The model's name.

    Returns:
        A built, uncompiled model. Its `encode` gives a dict of pose and activation.

    Example:
        >>> kc.models.matrix_capsnet((32, 32, 2), 5).count_params()
        316650

    Reference:
        Hinton, Sabour and Frosst, "Matrix capsules with EM routing", 2018.
    """
    decoder = boolean("decoder", decoder)
    num_classes = positive_int("num_classes", num_classes)
    widths = positive_ints("conv_capsules", conv_capsules)
    stem_strides = positive_int("stem_strides", stem_strides)
    one_of("stem_padding", stem_padding, ("valid", "same"))
    # The first window spans 3 positions, and each later one adds 2 of its strides of 2.
    min_input_size = 4 * len(widths) - 1 if widths else 1
    shape = image_shape(
        input_shape,
        least=(min_input_size - 1) * stem_strides + (_STEM_SIDE if stem_padding == "valid" else 1),
        fix='Use larger images, fewer `conv_capsules`, `stem_strides=1` or `stem_padding="same"`.',
    )

    x = images = keras.Input(shape, name="image")
    if boolean("normalize_input", normalize_input):
        x = batch_normalization(input_policy())(x)
    x = Conv2D(
        positive_int("filters", filters),
        _STEM_SIDE,
        strides=stem_strides,
        padding=stem_padding,
        activation="relu",
        kernel_initializer="he_normal",
        data_format="channels_last",
        dtype=input_policy(),
    )(x)
    x = PrimaryMatrixCapsule2D(
        positive_int("primary_capsules", primary_capsules),
        use_bias=boolean("primary_bias", primary_bias),
        name="primary_capsules",
    )(x)
    for depth, width in enumerate(widths, 1):
        x = MatrixConvCapsule2D(
            width,
            _WINDOW_SIDE,
            strides=2 if depth == 1 else 1,
            routing=routing,
            name=f"conv_capsules_{depth}",
        )(x)
    classes = MatrixCapsuleLayer(num_classes, routing=routing, name="class_capsules")(x)

    return CapsuleClassifier(
        keras.Model(images, classes, name="encoder"),
        dense_decoder(num_classes * POSE_DIM, decoder_units, shape) if decoder else None,
        default_loss="spread",
        reconstruction_weight=weight_for(shape, reconstruction_weight),
        pixel_range=(0, 1),
        name=name,
    )
