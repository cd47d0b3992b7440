"""The networks behind `capsule_segmenter`. Each takes an input, and gives a dict of outputs."""

from collections.abc import Callable
from typing import Any

import keras

from keras_capsules import layers
from keras_capsules._common.types import Tensor
from keras_capsules.models._segmenters.blocks import (
    as_channels,
    as_one_type,
    class_scores,
    convolve,
    enlarge,
    features,
    redraw,
    route,
    route_up,
)
from keras_capsules.routing import DynamicRouting

Outputs = dict[str, Tensor]

_TYPES = 4


def compact(image: Tensor, num_classes: int, filters: int, decoder: bool, **routed: Any) -> Outputs:
    """Convolves the three finest grids, where routing would be slow, and routes the two others."""

    def middle(x: Tensor) -> Tensor:
        primary = getattr(layers, f"PrimaryCapsule{len(x.shape) - 2}D")
        x = primary(_TYPES, filters, 3, strides=2, padding="same", name="primary_capsules")(x)
        skip = route(x, _TYPES, filters, 3, **routed)
        x = route(skip, _TYPES, 2 * filters, 3, strides=2, **routed)
        x = route(x, _TYPES, 2 * filters, 3, **routed)
        x = keras.layers.Concatenate(-2)([route_up(x, _TYPES, filters, **routed), skip])
        x = route(x, _TYPES, filters, 3, **routed)
        return as_channels(route_up(x, _TYPES, max(1, filters // 2), **routed))

    return _u_shape(image, num_classes, filters, decoder, middle)


def unet(image: Tensor, num_classes: int, filters: int, decoder: bool, **_: Any) -> Outputs:
    """`compact` with an ordinary convolution of the same size in place of each capsule layer."""

    def middle(x: Tensor) -> Tensor:
        width = _TYPES * filters
        skip = features(features(x, width, strides=2), width)
        x = features(features(skip, 2 * width, strides=2), 2 * width)
        x = features(keras.layers.Concatenate()([enlarge(x, width, 4), skip]), width)
        return enlarge(x, _TYPES * max(1, filters // 2), 4)

    return _u_shape(image, num_classes, filters, decoder, middle)


def segcaps(image: Tensor, num_classes: int, filters: int, decoder: bool, **routed: Any) -> Outputs:
    """SegCaps R3, with capsules throughout. The published `filters` is 16."""
    routed |= {"use_bias": True, "bias_initializer": keras.initializers.Constant(0.1)}
    first = as_one_type(convolve(image, filters, 5, activation="relu"))
    x = route(first, 2, filters, 5, strides=2, **routed | {"routing": DynamicRouting(1)})
    second = route(x, 4, filters, 5, **routed)
    x = route(second, 4, 2 * filters, 5, strides=2, **routed)
    third = route(x, 8, 2 * filters, 5, **routed)
    x = route(third, 8, 4 * filters, 5, strides=2, **routed)
    # On the way up, each step has a layer at the coarser grid and then one that doubles it.
    for skip, types, new_types in ((third, 8, 8), (second, 4, 4), (first, 4, 2)):
        x = route(x, types, filters if skip is first else 2 * filters, 5, **routed)
        x = keras.layers.Concatenate(-2)([route_up(x, new_types, skip.shape[-1], **routed), skip])
    # All couplings to a lone parent are 1, so further passes would change nothing.
    routed |= {"routing": DynamicRouting(1)} if num_classes == 1 else {}
    capsules = route(x, num_classes, filters, 1, name="class_capsules", **routed)
    outputs = {"scores": layers.CapsuleActivation(name="scores")(capsules)}
    return outputs | _redrawn(as_channels(capsules), image) if decoder else outputs


def ucaps(image: Tensor, num_classes: int, filters: int, decoder: bool, **routed: Any) -> Outputs:
    """3D-UCaps, which routes on the way down alone. The published `filters` is 16."""
    routed |= {"use_bias": True}
    x = features(features(image, filters, 5, is_first=True), 2 * filters, 5, dilation_rate=2)
    x = convolve(x, 4 * filters, 5, dilation_rate=2, use_bias=False, activation="tanh")
    # These children are not squashed, and so are several times as long as the usual gain expects.
    x = route(
        as_one_type(x), filters, 4, 3, initial_gain=0.7, **routed | {"routing": DynamicRouting(1)}
    )
    skips, half = [], max(1, filters // 2)
    for coarser, then in (
        ((filters, 8), (filters, 8)),
        ((half, 16), (half, 16)),
        ((half, 32), (num_classes, 4 * filters)),
    ):
        skips.append(as_channels(x))
        x = route(route(x, *coarser, 3, strides=2, **routed), *then, 3, **routed)
    outputs = {"coarse_scores": layers.CapsuleActivation(name="coarse_scores")(x)}
    x = as_channels(x)
    for width in (16 * filters, 8 * filters):
        x = features(keras.layers.Concatenate()([enlarge(x, width), skips.pop()]), width // 2)
    x = keras.layers.Concatenate()([enlarge(x, 4 * filters), skips.pop()])
    outputs["scores"] = class_scores(x, num_classes)
    return outputs | _redrawn(x, image) if decoder else outputs


def _u_shape(
    image: Tensor, num_classes: int, filters: int, decoder: bool, middle: Callable[[Tensor], Tensor]
) -> Outputs:
    """`middle` works at a quarter of the image's sides and below."""
    full = features(image, filters, is_first=True)
    half = features(features(full, 2 * filters, strides=2), 2 * filters)
    quarter = features(features(half, 4 * filters, strides=2), 4 * filters)
    x = features(keras.layers.Concatenate()([middle(quarter), quarter]), 4 * filters)
    for skip in (half, full):
        # A sum in place of the usual concatenation halves the work on the large grids.
        x = features(keras.layers.Add()([enlarge(x, skip.shape[-1]), skip]), skip.shape[-1])
    outputs = {"scores": class_scores(x, num_classes)}
    return outputs | _redrawn(x, image) if decoder else outputs


def _redrawn(x: Tensor, image: Tensor) -> Outputs:
    return {"reconstruction": redraw(x, image.shape[-1])}
