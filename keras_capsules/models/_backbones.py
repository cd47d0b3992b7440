"""Pretrained networks that give feature maps: by name, from a file, or from a model hub."""

import inspect
import json
import math
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_capsules._common.arguments import image_shape, invalid, number, positive_number, spelled
from keras_capsules._common.backend import to_numpy
from keras_capsules._common.saving import load_model
from keras_capsules._common.types import Array, Tensor
from keras_capsules.models._classifiers.classifier import CapsuleClassifier
from keras_capsules.models._stock_layers import Conv2D, Functional

BACKBONE, NORMALIZATION = "backbone", "normalization"
# A model with a layer of this name holds its backbone only up to the middle maps.
MIDDLE_FEATURES = "middle_features"
# The size that nearly all ImageNet models were trained on.
_DEFAULT_SIDE = 224

_HUB = "hf://"
_ALLOWED = (
    "a `keras.applications` name such as 'MobileNetV2', a .keras file, or a timm model such as "
    "'hf://timm/resnet18.a1_in1k'"
)
# ITU-R 601, as in Pillow.
_LUMA = np.array([[0.299], [0.587], [0.114]])

BackboneSource: TypeAlias = str | os.PathLike[str] | keras.Model


@dataclass(frozen=True)
class Backbone:
    """A network that takes `pixels @ matrix + offset`, for pixels from 0 to 1."""

    network: keras.Model
    matrix: Array
    offset: Array
    ends_in_the_middle: bool = False

    def image_size(self, given: Sequence[int] | None) -> tuple[int, int]:
        """Returns the checked height and width, or the network's own for None."""
        own = self.network.input_shape[1:3]
        height, width = given or (side or _DEFAULT_SIDE for side in own)
        if own[0] not in (None, height) or own[1] not in (None, width):
            raise ValueError(
                f"The backbone takes images of {own[0]}x{own[1]} only. Received: {height}x{width}. "
                "Leave out the size."
            )
        return height, width

    def middle_maps(self, size: Sequence[int]) -> list[Tensor]:
        """Returns the last feature map on each of the two grids before the final one."""
        if self.ends_in_the_middle:
            return list(self.network.outputs)
        paddings = keras.layers.ZeroPadding2D | keras.layers.InputLayer | keras.Model
        layers = [each for each in self.network.layers if not isinstance(each, paddings)]
        maps = [each.output for each in layers if _is_feature_map(each.output)]
        maps.append(_last_feature_map(self.network))
        # A network that takes any size tells its grids only for a given one.
        images = keras.Input((*size, len(self.offset)))
        sized = keras.tree.flatten(keras.Model(self.network.inputs[0], maps)(images))
        by_grid = {x.shape[1:3]: each for x, each in zip(sized, maps, strict=True)}
        stages: list[tuple[int, ...]] = [sized[-1].shape[1:3]]
        for grid in sorted(by_grid, key=math.prod):
            # A convolution without padding shrinks the grid a little, within one stage.
            if math.prod(grid) >= 3 * math.prod(stages[0]):
                stages.insert(0, grid)
        return [by_grid[each] for each in stages[-3:-1] or stages]

    def features(self, images: Tensor, output: Any = None) -> Any:
        """Runs the frozen network up to `output`, by default its last feature map."""
        channels, matrix = images.shape[-1], self.matrix
        if channels != len(matrix):
            matrix = matrix.sum(0, keepdims=True) if channels == 1 else _LUMA @ matrix
        # One convolution scales, reorders and repeats the channels, and is one op in int8.
        normalization = Conv2D(
            matrix.shape[1], 1, trainable=False, data_format="channels_last", name=NORMALIZATION
        )
        normalized = normalization(images)
        normalization.set_weights([matrix[None, None], self.offset])
        output = _last_feature_map(self.network) if output is None else output
        # This replaces the network's own class, so that the file loads without that one's package.
        network = Functional(self.network.inputs[0], output, name=BACKBONE)
        network.trainable = False
        return network(normalized)


def backbone_and_images(
    source: BackboneSource | Backbone,
    input_shape: Sequence[int] | None,
    input_scale: float | None = None,
    input_offset: float | None = None,
) -> tuple[Backbone, keras.KerasTensor]:
    """Loads a backbone, unless it is loaded, and makes the input of a model that is built on it."""
    shape = None if input_shape is None else image_shape(input_shape, least=1, fix="")
    if not isinstance(source, Backbone):
        source = load_backbone(source, shape and shape[:2], input_scale, input_offset)
    channels = shape[2] if shape else len(source.matrix)
    if channels != len(source.matrix) and {channels, len(source.matrix)} != {1, 3}:
        raise ValueError(
            f"The backbone takes images of {len(source.matrix)} channels. Received: {channels}. "
            "Only grey and RGB convert to each other."
        )
    return source, keras.Input((*source.image_size(shape and shape[:2]), channels), name="image")


def load_backbone(
    source: BackboneSource,
    size: Sequence[int] | None = None,
    input_scale: float | None = None,
    input_offset: float | None = None,
) -> Backbone:
    """`size` is the height and width to build a named network for."""
    model = None
    if isinstance(source, keras.Model):
        network, scaling = _from_model(model := source)
    elif not isinstance(source, str | os.PathLike):
        raise invalid("backbone", f"a `keras.Model`, {_ALLOWED}", source)
    elif (name := os.fspath(source)).startswith(_HUB):
        network, scaling = _from_hub(name)
    elif name.lower().endswith(".keras"):
        if not (path := Path(name).expanduser()).is_file():
            raise invalid("backbone", _ALLOWED, name, "No such file exists.")
        network, scaling = _from_model(model := load_model(path))
        if scaling is None and input_scale is None and input_offset is None:
            warnings.warn(
                f"'{path}' does not say how to scale pixels, so it gets them from 0 to 1. If it "
                f"was trained on 0 to 255, pass {spelled('input_scale', 1)}.",
                stacklevel=3,
            )
    else:
        network, scaling = _from_applications(name, size)

    if scaling is not None and input_scale is None and input_offset is not None:
        allowed = f"left out, or given with {spelled('input_scale')}"
        raise invalid(
            "input_offset", allowed, input_offset, "The two replace the backbone's own scaling."
        )
    if scaling is None or input_scale is not None:
        channels = network.input_shape[-1]
        scale = 1 if input_scale is None else 255 * positive_number("input_scale", input_scale)
        offset = number("input_offset", input_offset or 0, -math.inf)
        scaling = scale * np.eye(channels), np.full(channels, offset)
    is_cut = model is not None and any(
        x.name == MIDDLE_FEATURES for x in inner_network(model).layers
    )
    matrix, offsets = scaling
    return Backbone(network, matrix, offsets, ends_in_the_middle=is_cut)


def inner_network(model: keras.Model) -> keras.Model:
    """A classifier or a scorer of this package keeps its layers in an inner model."""
    for part in ("model", "autoencoder", "encoder"):
        model = getattr(model, part, model)
    return model


def _from_model(model: keras.Model) -> tuple[keras.Model, tuple[Array, Array] | None]:
    if not model.built or len(getattr(model, "inputs", None) or []) != 1:
        raise invalid("backbone", "a model that is built on one `keras.Input`", model)
    network = inner_network(model)
    if len(network.input_shape) != 4:
        raise invalid("backbone", "a model of images, (batch, height, width, channels)", model)
    layers = {each.name: each for each in network.layers}
    if {BACKBONE, NORMALIZATION} <= set(layers):
        kernel, bias = layers[NORMALIZATION].get_weights()
        return layers[BACKBONE], (kernel[0, 0], bias)
    if isinstance(model, CapsuleClassifier):
        channels = network.input_shape[-1]
        return network, (np.eye(channels), np.zeros(channels))
    # Keras names its applications like "mobilenetv2_1.00_224" and "efficientnetv2-b0".
    matches = [name for name in _applications() if _letters(model.name).startswith(name)]
    if matches and network.input_shape[-1] == 3:
        return network, _scaling_of(_applications()[max(matches, key=len)][1])
    return network, None


def _from_applications(name: str, size: Sequence[int] | None) -> tuple[keras.Model, Any]:
    if _letters(name) not in _applications():
        fix = f"Write '{_HUB}{name}' for a hub model." * name.startswith("timm/")
        raise invalid("backbone", _ALLOWED, name, fix)
    build, preprocess = _applications()[_letters(name)]
    shape = (*(size or (_DEFAULT_SIDE, _DEFAULT_SIDE)), 3)
    try:
        with warnings.catch_warnings():
            # The MobileNets take the weights for 224 at any size that they have none for.
            warnings.filterwarnings("ignore", "`input_shape` is undefined or non-square")
            network = build(include_top=False, weights="imagenet", input_shape=shape)
    except Exception as error:  # Keras raises a bare `Exception` for a failed download.
        if isinstance(error, ValueError | MemoryError):
            raise
        raise _failed_download(name, error) from error
    return network, _scaling_of(preprocess)


def _applications() -> dict[str, tuple[Any, Any]]:
    """Returns each builder of `keras.applications`, with its `preprocess_input`."""
    return {
        name.lower(): (build, module.preprocess_input)
        for _, module in inspect.getmembers(keras.applications, inspect.ismodule)
        for name, build in inspect.getmembers(module, inspect.isfunction)
        if name[0].isupper()
    }


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _scaling_of(preprocess: Any) -> tuple[Array, Array]:
    """Every `preprocess_input` is affine, so black, red, green and blue tell all of it."""
    colours = 255 * np.eye(4, 3, -1, "float32").reshape(1, 1, 4, 3)
    black, *others = np.reshape(to_numpy(preprocess(colours, "channels_last")), (4, 3))
    return np.array(others) - black, black


def _from_hub(name: str) -> tuple[keras.Model, tuple[Array, Array]]:
    try:
        import huggingface_hub
        import keras_hub
    except ImportError as error:
        raise ValueError(
            f"The backbone '{name}' needs keras-hub ({error}). Run `pip install "
            '"keras-capsules[hub]"`, which takes a release that works with this Keras.'
        ) from error
    repository = name.removeprefix(_HUB)
    try:
        config = json.loads(
            Path(huggingface_hub.hf_hub_download(repository, "config.json")).read_bytes()
        )
        if "pretrained_cfg" in config:
            huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The hub's errors share no class with those of its HTTP client.
        raise _failed_download(name, error) from error
    if "pretrained_cfg" not in config:
        raise invalid("backbone", _ALLOWED, name, "That repository holds no timm model.")
    try:
        network = keras_hub.models.Backbone.from_preset(name)
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"keras-hub cannot load the backbone '{name}': {error} Choose one of timm's ResNets."
        ) from error
    mean, deviation = (np.array(config["pretrained_cfg"][key]) for key in ("mean", "std"))
    return network, (np.diag(1 / deviation), -mean / deviation)


def _failed_download(name: str, error: Exception) -> OSError:
    reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return OSError(
        f"Cannot download the backbone '{name}' ({reason}). Check its name, and your connection "
        "or proxy. Or run this on a machine that is online, and pass the file as the backbone: "
        f"kc.models.backbone_capsnet({name!r}, 2).save('backbone.keras')"
    )


def _is_feature_map(x: Any) -> bool:
    return isinstance(x, keras.KerasTensor) and x.ndim == 4 and tuple(x.shape[1:3]) != (1, 1)


def _last_feature_map(network: keras.Model) -> Tensor:
    """Leaves out the pooling and the dense layers of a classifier."""
    # A nested model's `input` and `output` belong to its own graph.
    layers = [each for each in network.layers if not isinstance(each, keras.Model)]
    for each in (network.outputs[-1], *(layer.input for layer in reversed(layers))):
        if _is_feature_map(each) and each is not network.inputs[0]:
            return each
    raise ValueError(
        "The backbone must give a feature map, (batch, rows, columns, channels), of more than one "
        f"position. Received: a model from {network.input_shape} to {network.output_shape}. Use "
        "larger images, or a convolutional network."
    )
