"""The group equivariant capsule network of Lenssen, Fey and Libuschewski."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import keras

from keras_capsules._common.arguments import (
    boolean,
    image_shape,
    invalid,
    positive_int,
    positive_ints,
)
from keras_capsules._common.types import Tensor
from keras_capsules.layers import GroupConvCapsule2D, PoseAlignedConv2D, PrimaryGroupCapsule2D
from keras_capsules.models._classifiers.decoders import dense_decoder
from keras_capsules.models._classifiers.group_classifier import GroupCapsuleClassifier
from keras_capsules.models._stock_layers import MaxPooling2D, batch_normalization
from keras_capsules.ops._precision import at_least_float32


def group_capsnet(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    decoder: bool = True,
    filters: int | Sequence[int] = 16,
    conv_capsules: Sequence[int] = (16, 32, 32, 64),
    control_points: int = 5,
    iterations: int = 1,
    hidden_units: int = 32,
    hidden_activation: Any = None,
    per_channel: bool = False,
    normalize_features: bool = False,
    capsule_loss: str | keras.losses.Loss | None = "spread",
    decoder_units: Sequence[int] = (512, 1024),
    reconstruction_weight: float = 0.01,
    name: str = "group_capsnet",
) -> GroupCapsuleClassifier:
    """Builds a network whose scores no quarter turn of the image changes, whatever its weights.

    Each stage convolves the features along its capsules' poses, and then halves the grid of
    both. One more stage pools all that is left, into the class capsules and the scores. The
    image is padded equally all round, to a square that halves evenly. The defaults are those
    of the authors' code.

    Args:
        input_shape: `(height, width, channels)`, with even sides.
        num_classes: The number of scores, and of class capsules.
        decoder: Also learn to redraw the image, which must then lie in 0..1.
        filters: The width of the first convolution; the others have one filter for each
            capsule type. Or one width for each convolution, a multiple of its types.
        conv_capsules: The number of capsule types that each stage but the last makes.
        control_points: The side of the convolutions' turning kernels. Time grows as its square.
        iterations: The number of routing passes after the first mean.
        hidden_units: The width of the networks that give the votes' angles.
        hidden_activation: Their activation. With one, they have biases too.
        per_channel: Read a pose off each colour channel, not off their mean. A single
            `filters` is then rounded up to a multiple of the channels.
        normalize_features: Add batch normalisation before each pooling, to learn sooner.
        capsule_loss: What trains the class capsules; see `GroupCapsuleClassifier`.
        decoder_units: The widths of the decoder's hidden layers.
        reconstruction_weight: Scales the decoder's error, summed over pixels.
        name: The model's name.

    Returns:
        A built, uncompiled model. Its scores are a softmax, and it trains with cross-entropy.

    Example:
        >>> kc.models.group_capsnet((28, 28, 1), 10, decoder=False).count_params()
        310164

    Reference:
        Lenssen, Fey and Libuschewski, "Group Equivariant Capsule Networks", 2018.
    """
    decoder = boolean("decoder", decoder)
    shape = image_shape(input_shape, least=2, fix="Use larger images.")
    types = (
        *positive_ints("conv_capsules", conv_capsules),
        positive_int("num_classes", num_classes),
    )
    if not isinstance(filters, Integral):
        widths = positive_ints("filters", filters, len(types))
    else:
        edge_types = shape[-1] if boolean("per_channel", per_channel) else 1
        widths = (-(-positive_int("filters", filters) // edge_types) * edge_types, *types[:-1])
    # The features grow in proportion to the pixels, which may be too large for float16.
    dtype = at_least_float32(keras.config.dtype_policy().compute_dtype)

    images = keras.Input(shape, name="image", dtype=dtype)
    features = _padded(images, step=2 ** (len(types) - 1), dtype=dtype)
    parts = PrimaryGroupCapsule2D(per_channel=per_channel, name="primary_capsules")(features)
    for stage, (count, width) in enumerate(zip(types, widths, strict=True), 1):
        is_last = stage == len(types)
        features = PoseAlignedConv2D(
            width,
            control_points=control_points,
            activation="relu",
            scale_by_activation=stage > 1,
            dtype=dtype,
            name=f"aligned_conv_{stage}",
        )([features, parts])
        if boolean("normalize_features", normalize_features):
            features = batch_normalization(dtype)(features)
        window = features.shape[1] if is_last else 2
        parts = GroupConvCapsule2D(
            count,
            window,
            iterations=iterations,
            hidden_units=hidden_units,
            hidden_activation=hidden_activation,
            use_bias=hidden_activation is not None,
            name="class_capsules" if is_last else f"conv_capsules_{stage}",
        )(parts)
        pooling = MaxPooling2D(window, data_format="channels_last", dtype=dtype)
        features = pooling(features)
        if not is_last:
            features = keras.layers.Dense(widths[stage], dtype=dtype)(features)

    def flat(x: Tensor, *shape: int) -> Tensor:
        return keras.layers.Reshape(shape or (-1,), dtype=dtype)(x)

    code = [flat(features), flat(parts["activation"]), flat(parts["pose"])]
    outputs = {
        "pose": flat(parts["pose"], num_classes, 2),
        "activation": code[1],
        "scores": keras.layers.Dense(num_classes, "softmax", dtype=dtype, name="scores")(code[0]),
        "code": keras.layers.Concatenate(dtype=dtype, name="code")(code),
    }
    return GroupCapsuleClassifier(
        keras.Model(images, outputs, name="encoder"),
        dense_decoder(outputs["code"].shape[1], decoder_units, shape) if decoder else None,
        capsule_loss=capsule_loss,
        reconstruction_weight=reconstruction_weight,
        pixel_range=(0, 1),
        name=name,
    )


def _padded(images: Tensor, step: int, dtype: str) -> Tensor:
    """Pads to a square whose side is at least two steps, and a whole number of them."""
    sides = images.shape[1:3]
    target = max(2, -(-max(sides) // step)) * step
    if any((target - side) % 2 for side in sides):
        raise invalid(
            "input_shape",
            "even in height and width",
            images.shape[1:],
            "An odd side cannot be padded equally to one that halves, and a quarter turn would "
            "then change the scores. Resize the images to even sides.",
        )
    margins = [(target - side) // 2 for side in sides]
    return keras.layers.ZeroPadding2D(margins, data_format="channels_last", dtype=dtype)(images)
