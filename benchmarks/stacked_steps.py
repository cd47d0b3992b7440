"""The costly steps of a stacked capsule autoencoder, each as a layer on a batch of images."""

from typing import Any

import keras
import numpy as np
from keras import ops

import keras_capsules as kc
from keras_capsules.layers._stacked.affine import affine_map, invert
from keras_capsules.layers._stacked.warp import pixel_positions, warp

PARTS, MATRIX_SIDE = 16, 11


def hat_warp(templates: Any, poses: Any, positions: Any) -> list[Any]:
    """The same warp without a lookup: every pixel weighs every row and column of a template."""
    parts, height, width, _ = templates.shape
    inverse = ops.reshape(invert(ops.swapaxes(poses, 0, 1)), (parts, -1, 2, 3))

    def hats(axis: int, size: int) -> Any:
        places = (ops.matmul(inverse[:, :, axis], positions) + 1) * ((size - 1) / 2)
        places = ops.reshape(places, (parts, -1, 1))
        return ops.relu(1 - ops.abs(places - ops.arange(size, dtype=places.dtype)))

    rows, columns = hats(1, height), hats(0, width)
    return [
        ops.reshape(ops.sum(ops.matmul(rows, each) * columns, -1), (parts, -1, positions.shape[1]))
        for each in ops.unstack(templates, axis=-1)
    ]


class _Step(keras.Model):
    def build(self, input_shape: Any) -> None:
        self.raw_poses = self.add_weight(
            shape=(input_shape[0], PARTS, 6), initializer=keras.initializers.RandomNormal(0, 0.1)
        )


class Warp(_Step):
    """Warps a grey template and its alpha."""

    def __init__(self, by_hats: bool) -> None:
        super().__init__()
        self.warp = hat_warp if by_hats else warp
        self.templates = self.add_weight(shape=(PARTS, MATRIX_SIDE, MATRIX_SIDE, 2))

    def call(self, images: Any) -> Any:
        positions = pixel_positions(*images.shape[1:3]).astype("float32")
        return ops.stack(self.warp(self.templates, affine_map(self.raw_poses), positions))


class Likelihood(_Step):
    """The warp and the pixel mixture, at every pixel or at some."""

    def __init__(self, side: int, pixels: int | None) -> None:
        super().__init__()
        self.pixels = None if pixels is None else np.arange(pixels) * side**2 // pixels
        self.decoder = kc.layers.TemplateDecoder((side, side, 1), template_size=MATRIX_SIDE)
        self.decoder.build(
            {"pose": (None, PARTS, 6), "activation": (None, PARTS), "features": (None, PARTS, 6)}
        )

    def call(self, images: Any) -> Any:
        raw = ops.convert_to_tensor(self.raw_poses)
        parts = {"pose": affine_map(raw), "activation": ops.sigmoid(raw[..., 0]), "features": raw}
        return self.decoder.errors(parts, images, self.pixels)["nll"]


class WholeLoss(keras.Model):
    """Every term of a preset's model."""

    def __init__(self, side: int, preset: str) -> None:
        super().__init__()
        arguments = kc.models.stacked_preset(preset).arguments
        self.model = kc.models.StackedCapsuleAutoencoder((side, side, 1), **arguments)
        self.built = True

    def call(self, images: Any, training: bool = False) -> Any:
        return self.model.compute_loss(images, training=training)


def new_step(name: str, side: int) -> keras.Model:
    if name in ("warp", "hat_warp"):
        return Warp(by_hats=name == "hat_warp")
    if name in ("likelihood", "sampled_likelihood"):
        return Likelihood(side, None if name == "likelihood" else 128)
    return WholeLoss(side, name)
