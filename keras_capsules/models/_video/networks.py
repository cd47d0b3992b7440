"""The convolutional networks on either side of visual-textual routing, and their feature maps.

Feature maps are `(batch, frames, height, width, channels)`.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.types import Shape, Tensor, could_match, shapes_of
from keras_capsules.models._stock_layers import Conv3D, Conv3DTranspose


def video_encoder(clip_shape: Shape, filters: Sequence[int], dtype: Any) -> keras.Model:
    """Returns a model with one output for each convolution.

    From the second on they halve the height and width, and from the third the frames too.
    """
    features = clips = keras.Input(clip_shape)
    maps = []
    for level, count in enumerate(filters):
        strides = (1 + (level > 1), 1 + (level > 0), 1 + (level > 0))
        features = _relu(Conv3D, count, 3, strides, "same", dtype)(features)
        maps.append(features)
    return keras.Model(clips, maps, name="video_encoder")


def mask_decoder(
    code_shape: Shape,
    map_shapes: Sequence[Shape],
    *,
    frames: int,
    filters: Sequence[int],
    skip_filters: int,
    first_kernel_size: int,
    first_padding: str,
    dtype: Any,
) -> keras.Model:
    """Takes masked poses and the encoder's maps. Gives logits for each level, the finest last."""
    features = code = keras.Input(code_shape)
    maps = [keras.Input(shape) for shape in map_shapes]
    skips = {each.shape[2:4]: each for each in maps}
    transposed, logits = Conv3DTranspose, []
    for level, count in enumerate(filters):
        is_last = level == len(filters) - 1
        wanted = frames if is_last else min(frames, 2**level)
        in_time = math.ceil(wanted / features.shape[1])
        window = ((max(3, in_time), 3, 3), (in_time, 2, 2), "same")
        if level == 0:
            window = (
                (in_time, first_kernel_size, first_kernel_size),
                (in_time, 1, 1),
                first_padding,
            )
        features = resized_in_time(_relu(transposed, count, *window, dtype)(features), wanted)
        if (skip := skips.get(features.shape[2:4])) is not None:
            skip = _relu(Conv3D, skip_filters, (1, 3, 3), 1, "same", dtype)(skip)
            features = keras.layers.Concatenate(dtype=dtype)(
                [features, resized_in_time(skip, wanted)]
            )
        head = Conv3D(1, 3 if is_last else 1, padding="same", dtype=dtype)
        logits.append(head(features))
    return keras.Model([code, *maps], logits, name="decoder")


def resized_in_time(x: Tensor, frames: int) -> Tensor:
    """Repeats or skips frames."""
    if x.shape[1] == frames:
        return x
    return ops.take(x, [(2 * each + 1) * x.shape[1] // (2 * frames) for each in range(frames)], 1)


def _relu(kind: Any, filters: int, size: Any, strides: Any, padding: str, dtype: Any) -> Any:
    return kind(
        filters, size, strides, padding, activation="relu", data_format="channels_last", dtype=dtype
    )


def frames_as_channels(features: Tensor) -> Tensor:
    """Moves the frames into the channels, so that a 2D window spans the whole clip."""
    _, frames, height, width, channels = features.shape
    by_position = ops.transpose(features, (0, 2, 3, 1, 4))
    return ops.reshape(by_position, (-1, height, width, frames * channels))


def with_time_axis(features: Tensor) -> Tensor:
    return features if len(features.shape) == 5 else ops.expand_dims(features, 1)


def checked_map_shapes(backbone: Any, clips: Tensor, stride: int) -> list[Shape]:
    """Returns the shapes of a backbone's maps, without the batch."""
    declared = [each.shape[1:] for each in getattr(backbone, "inputs", None) or [clips]]
    if len(declared) != 1 or not could_match(declared[0], clips.shape[1:]):
        raise ValueError(
            f"`backbone` must take one batch of clips, each of shape {clips.shape[1:]}. Received: "
            f"one that takes {declared}. For an image model, pass `keras.Model(clips, "
            "keras.layers.TimeDistributed(model)(clips))`, where `clips` is a `keras.Input`."
        )
    outputs = backbone(clips)
    shapes = [tuple(each.shape[1:]) for each in keras.tree.flatten(outputs)]
    wanted = tuple(side // stride for side in clips.shape[2:4])
    are_maps = all(len(each) in (3, 4) and None not in each for each in shapes)
    if isinstance(outputs, dict) or not are_maps or shapes[-1][-3:-1] != wanted:
        raise ValueError(
            "`backbone` must give a feature map, (frames, height, width, channels) with or "
            f"without the frames, or a list of them. The last must be {wanted[0]}x{wanted[1]}, "
            "since each of `decoder_filters` after the first doubles that. Received shapes: "
            f"{shapes_of(outputs)}. Change the number "
            "of `decoder_filters`, or cut the backbone elsewhere."
        )
    return [each if len(each) == 4 else (1, *each) for each in shapes]
