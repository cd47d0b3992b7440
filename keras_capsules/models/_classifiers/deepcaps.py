"""The DeepCaps network of Rajasegaran and others."""

import math
from collections.abc import Sequence

import keras

from keras_capsules._common.arguments import (
    boolean,
    image_shape,
    invalid,
    positive_int,
    positive_ints,
)
from keras_capsules.layers import CapsuleLayer, DeepCapsCell, FlattenCapsules
from keras_capsules.layers._vector.initializers import last_layer_gain
from keras_capsules.models._classifiers.classifier import CapsuleClassifier
from keras_capsules.models._classifiers.decoders import cropped, weight_for
from keras_capsules.models._stock_layers import (
    Conv2D,
    Conv2DTranspose,
    batch_normalization,
    input_policy,
)
from keras_capsules.routing import Routing

_MEAN_ERROR_WEIGHT = 0.4
# A side shorter than this is halved only by the last cell. On a tiny grid most taps read padding,
# and the signal would fade.
_MIN_HALVED_SIDE = 7
# The decoder starts from a grid whose sides are this long or less.
_SEED_SIDE = 8
_SEED_FILTERS = 16
# The width of each convolution that doubles the grid. The last repeats as needed.
_DOUBLING_FILTERS = (32, 16, 8)


def deepcaps(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    decoder: bool = True,
    routing: str | Routing = "dynamic",
    filters: int = 128,
    cell_capsules: int | Sequence[int] = 32,
    cell_dims: Sequence[int] = (4, 8, 8, 8),
    capsule_dim: int = 32,
    reconstruction_loss: str = "squared_error",
    reconstruction_weight: float | None = None,
    name: str = "deepcaps",
) -> CapsuleClassifier:
    """Builds a convolution, four residual capsule cells, and class capsules.

    Each cell halves the grid, unless that is small already, and the last one routes its
    skip. The class capsules read the last two cells. The decoder gets one class capsule,
    and not which class it is. The sizes are the paper's. For its second phase of
    training, see `MarginLoss.hard`.

    Args:
        input_shape: `(height, width, channels)`, at least 8x8. The paper's sizes suit
            28x28x1, 32x32x3 and 64x64x3.
        num_classes: The number of class capsules.
        decoder: Also learn to redraw the image, which must then lie in 0..1.
        routing: The algorithm of the last cell's skip and of the class layer.
        filters: The width of the first convolution.
        cell_capsules: The number of capsules at each position, in all cells or in each.
        cell_dims: The number of components in each cell's capsules. The last two must
            be equal.
        capsule_dim: The number of components in a class capsule.
        reconstruction_loss: `"squared_error"`, with a decoder that ends in a ReLU, or
            `"binary_crossentropy"`, with one that ends in a sigmoid.
        reconstruction_weight: Scales the decoder's error, summed over pixels. None selects
            0.4 over their number.
        name: The model's name.

    Returns:
        A built, uncompiled model.

    Example:
        >>> model = kc.models.deepcaps((28, 28, 1), 10)
        >>> sum(int(np.prod(each.shape)) for each in model.trainable_weights)
        8500337

    Reference:
        Rajasegaran et al., "DeepCaps: Going Deeper with Capsule Networks", 2019.
    """
    shape = image_shape(input_shape, least=8, fix="Enlarge or pad the images.")
    num_classes = positive_int("num_classes", num_classes)
    dims = positive_ints("cell_dims", cell_dims)
    if len(dims) < 2 or dims[-1] != dims[-2]:
        allowed = "two or more sizes, of which the last two are equal"
        raise invalid("cell_dims", allowed, cell_dims, "The class capsules read both cells.")
    counts = positive_ints("cell_capsules", cell_capsules, len(dims))

    images = keras.Input(shape, name="image")
    x = Conv2D(
        positive_int("filters", filters),
        3,
        padding="same",
        activation="relu",
        data_format="channels_last",
        dtype=input_policy(),
        name="conv",
    )(images)
    grids = [batch_normalization(input_policy())(x)]
    for number, sizes in enumerate(zip(counts, dims, strict=True), start=1):
        is_last = number == len(dims)
        cell = DeepCapsCell(
            *sizes,
            strides=[
                2 if is_last or side >= _MIN_HALVED_SIDE else 1 for side in grids[-1].shape[1:3]
            ],
            skip_routing=routing if is_last else None,
            name=f"cell_{number}",
        )
        grids.append(cell(grids[-1]))
    parts = keras.layers.Concatenate(axis=1, name="primary_capsules")(
        [FlattenCapsules()(grids[-1]), FlattenCapsules()(grids[-2])]
    )
    classes = CapsuleLayer(
        num_classes,
        capsule_dim,
        routing=routing,
        use_bias=True,
        initial_gain=last_layer_gain(num_classes),
        name="class_capsules",
    )(parts)

    last_activation = "sigmoid" if reconstruction_loss == "binary_crossentropy" else "relu"
    return CapsuleClassifier(
        keras.Model(images, classes, name="encoder"),
        _decoder(capsule_dim, shape, last_activation) if boolean("decoder", decoder) else None,
        class_independent=True,
        reconstruction_loss=reconstruction_loss,
        reconstruction_weight=weight_for(shape, reconstruction_weight, _MEAN_ERROR_WEIGHT),
        pixel_range=(0, 1),
        name=name,
    )


def _decoder(dim: int, shape: tuple[int, int, int], last_activation: str) -> keras.Model:
    doublings = max(0, math.ceil(math.log2(max(shape[:2]) / _SEED_SIDE)))
    seed_grid = [math.ceil(side / 2**doublings) for side in shape[:2]]
    widths = [_DOUBLING_FILTERS[min(each, len(_DOUBLING_FILTERS) - 1)] for each in range(doublings)]

    capsule = keras.Input((dim,), name="capsule")
    x = keras.layers.Dense(math.prod(seed_grid) * _SEED_FILTERS, activation="relu")(capsule)
    x = keras.layers.Reshape((*seed_grid, _SEED_FILTERS))(x)
    x = batch_normalization(None, momentum=0.8)(x)
    for filters, strides in [(64, 1), *((width, 2) for width in widths), (shape[2], 1)]:
        x = Conv2DTranspose(
            filters, 3, strides=strides, padding="same", data_format="channels_last"
        )(x)
    # In half precision a sigmoid soon rounds to 1, where cross-entropy has no gradient.
    x = keras.layers.Activation(last_activation, dtype="float32")(cropped(x, shape))
    return keras.Model(capsule, x, name="decoder")
