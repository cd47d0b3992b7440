"""The layer between class capsules and a decoder."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import boolean
from keras_capsules._common.labels import check_label_shape, encode_labels
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Shape, Tensor
from keras_capsules.layers._common.capsules import (
    activation_of,
    check_capsules,
    pose_of,
    pose_shape,
)
from keras_capsules.ops._precision import saturating_cast


@saveable
class CapsuleMask(keras.layers.Layer):
    """Zeroes all class capsules but the chosen ones, and flattens them for a decoder.

    Called on `[capsules, labels]` it keeps the labelled classes; labels are integers,
    one-hot or multi-hot. Called on capsules alone it keeps the most active one.

    Args:
        class_independent: Give the chosen capsule alone, so that a decoder cannot tell
            its class, as in DeepCaps. Several chosen capsules are added.

    Input shape:
        `(batch, classes, dim)` or a dict of pose and activation, alone or in a list
        with the labels.

    Output shape:
        `(batch, classes * dim)`, or `(batch, dim)` if class-independent.

    Example:
        >>> capsules = np.array([[[0.1, 0.2], [0.5, 0.5]]])
        >>> np.array(kc.layers.CapsuleMask()(capsules))
        array([[0. , 0. , 0.5, 0.5]], dtype=float32)
        >>> np.array(kc.layers.CapsuleMask()([capsules, np.array([0])]))
        array([[0.1, 0.2, 0. , 0. ]], dtype=float32)
    """

    def __init__(self, *, class_independent: bool = False, **kwargs: Any) -> None:
        # Half precision would round a label such as 301 to another class.
        super().__init__(**{"autocast": False, **kwargs})
        self.class_independent = boolean("class_independent", class_independent)

    def build(self, input_shape: Any) -> None:
        capsules_shape, labels_shape = _split_shapes(input_shape)
        check_capsules(capsules_shape, type(self).__name__)
        shape = pose_shape(capsules_shape)
        if len(shape) != 3 or shape[1] is None:
            raise ValueError(
                "CapsuleMask expects one capsule for each class, of shape (batch, "
                f"classes, dim). Received: shape {shape}. Put it after a `CapsuleLayer`."
            )
        if labels_shape is not None:
            check_label_shape(labels_shape, shape[:-1])

    def call(self, inputs: Any) -> Tensor:
        capsules, labels = inputs if isinstance(inputs, Sequence) else (inputs, None)
        poses = saturating_cast(pose_of(capsules), self.compute_dtype)
        _, classes, dim = poses.shape
        if labels is None:
            # Keras writes `argmax` with an op that TFLite lacks.
            _, most_active = ops.top_k(activation_of(capsules), 1)
            keep = ops.equal(most_active, ops.arange(classes))
        else:
            keep = encode_labels(labels, tuple(poses.shape[:-1])).targets
        keep = ops.cast(ops.expand_dims(keep, -1), self.compute_dtype)
        if self.class_independent:
            return ops.sum(poses * keep, axis=1)
        return ops.reshape(poses * keep, (-1, classes * dim))

    def compute_output_shape(self, input_shape: Any) -> Shape:
        batch, *sizes = pose_shape(_split_shapes(input_shape)[0])
        return (batch, sizes[-1] if self.class_independent else math.prod(filter(None, sizes)))

    def get_config(self) -> Config:
        return {**super().get_config(), "class_independent": self.class_independent}


def _split_shapes(shape: Any) -> tuple[Any, Shape | None]:
    """Returns the shapes of the capsules and of the labels, if there are any."""
    if isinstance(shape, Mapping) or isinstance(shape[0], int | None):
        return shape, None
    if len(shape) != 2:
        raise ValueError(
            "CapsuleMask expects capsules, or the list [capsules, labels]. "
            f"Received: a list of {len(shape)} inputs."
        )
    return shape[0], shape[1]
