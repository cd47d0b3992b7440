"""`capsule_segmenter` and its presets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_capsules._common.arguments import boolean, invalid, one_of, positive_int
from keras_capsules.models._segmenters import networks
from keras_capsules.models._segmenters.segmenter import CapsuleSegmenter
from keras_capsules.routing import DynamicRouting, Routing


@dataclass(frozen=True)
class _Preset:
    network: Callable[..., networks.Outputs]
    side_multiple: int
    loss: str = "crossentropy"
    agreement: str = "dot"
    share_weights: bool = False


_PRESETS = {
    "compact": _Preset(networks.compact, 16),
    "segcaps": _Preset(networks.segcaps, 8, "margin", share_weights=True),
    "ucaps": _Preset(networks.ucaps, 8, agreement="cosine", share_weights=True),
    "unet": _Preset(networks.unet, 16),
}


def capsule_segmenter(
    input_shape: Sequence[int | None],
    num_classes: int,
    *,
    preset: str = "compact",
    filters: int = 16,
    routing: str | Routing | None = None,
    share_weights: bool | None = None,
    decoder: bool = False,
    class_weight: Sequence[float] | Mapping[int, float] | None = None,
    ignore_class: int | None = None,
    name: str = "capsule_segmenter",
) -> CapsuleSegmenter:
    """Builds a network that gives each pixel of an image, or each voxel of a volume, a class.

    Args:
        input_shape: `(height, width, channels)`, or `(depth, height, width, channels)`. The model
            takes any sides. These are the ones that a TFLite file gets, and may be None.
        num_classes: The background counts as one. With 1, the score is that of the foreground.
        preset: `"compact"` suits a CPU and an NPU. It is a U-Net whose two coarsest grids hold
            capsules. `"segcaps"` and `"ucaps"` are the published SegCaps R3 and 3D-UCaps, and want
            a GPU. `"unet"` is the compact one without capsules, to show what they add.
        filters: The width of the first convolution. All other widths are in proportion.
        routing: The algorithm of the capsule layers. None selects three passes of dynamic routing,
            by the cosine for `"ucaps"`.
        share_weights: Convolve all input types of a capsule layer with one kernel. None does so in
            the published presets.
        decoder: Also learn to redraw the foreground of the image, which must then lie in 0..1.
        class_weight: A weight for each class, in the loss that `compile` supplies.
        ignore_class: The label of void pixels, which add nothing to that loss.
        name: The model's name.

    Returns:
        A built, uncompiled model. Its scores sum to 1, but for those of `"segcaps"`, which are the
        lengths of class capsules.

    Example:
        >>> kc.models.capsule_segmenter((37, 58, 3), 11).output_shape
        (None, 37, 58, 11)

    Reference:
        LaLonde and Bagci, "Capsules for Object Segmentation", 2018. Nguyen, Hua and Le,
        "3D-UCaps: 3D Capsules Unet for Volumetric Image Segmentation", 2021.
    """
    *grid, channels = _checked_shape(input_shape)
    chosen = _PRESETS[one_of("preset", preset, _PRESETS)]
    for argument, value in {"routing": routing, "share_weights": share_weights}.items():
        if preset == "unet" and value is not None:
            raise invalid(argument, "None for the U-Net, which has no capsules", value)
    image = keras.Input((*[None] * len(grid), channels), name="padded_image")
    outputs = chosen.network(
        image,
        positive_int("num_classes", num_classes),
        positive_int("filters", filters),
        boolean("decoder", decoder),
        routing=DynamicRouting(agreement=chosen.agreement) if routing is None else routing,
        share_weights=chosen.share_weights if share_weights is None else share_weights,
    )
    return CapsuleSegmenter(
        keras.Model(image, outputs, name="network"),
        grid=grid,
        side_multiple=chosen.side_multiple,
        default_loss=chosen.loss,
        class_weight=class_weight,
        ignore_class=ignore_class,
        name=name,
    )


def _checked_shape(input_shape: Any) -> list[Any]:
    if not isinstance(input_shape, Sequence) or len(input_shape) not in (3, 4):
        allowed = "(height, width, channels) or (depth, height, width, channels)"
        fix = "Leave out the batch axis; a grey image has 1 channel."
        raise invalid("input_shape", allowed, input_shape, fix)
    *grid, channels = input_shape
    sides = [None if side is None else positive_int("input_shape", side) for side in grid]
    return [*sides, positive_int("input_shape", channels)]
