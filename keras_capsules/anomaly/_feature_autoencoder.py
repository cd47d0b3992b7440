"""Capsules that learn to redraw the features of normal images, and fail to where there is a defect."""

from collections.abc import Sequence

import keras

from keras_capsules.models._backbones import BackboneSource, backbone_and_images

_CAPSULE_DIM = 8


def feature_autoencoder(
    backbone: BackboneSource,
    *,
    input_shape: Sequence[int] | None = None,
    input_scale: float | None = None,
    input_offset: float | None = None,
    primary_capsules: int = 16,
    conv_capsules: int = 8,
    decoder_units: int = 256,
    name: str = "feature_autoencoder",
) -> keras.Model:
    """PROVISIONAL"""
    backbone, images = backbone_and_images(backbone, input_shape, input_scale, input_offset)
    fine, coarse = backbone.features(images, backbone.middle_maps(images.shape[1:3]))
    return images
