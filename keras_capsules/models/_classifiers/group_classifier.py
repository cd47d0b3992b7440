"""A classifier with group capsules and, beside them, an optional ordinary head."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._common.arguments import boolean, invalid
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Array, Capsules, Config, Tensor
from keras_capsules.losses import MarginLoss, SpreadLoss
from keras_capsules.models._classifiers.classifier import CapsuleClassifier
from keras_capsules.models._classifiers.overlapping_objects import joint_labels

_OUTPUTS = ("pose", "activation", "scores", "code")
_CAPSULE_LOSSES = {"margin": MarginLoss, "spread": SpreadLoss}


@saveable
class GroupCapsuleClassifier(CapsuleClassifier):
    """A `CapsuleClassifier` of group capsules, which can tell each class's angle.

    `predict` gives the scores, and `encode` the class capsules. `fit` and `evaluate` add
    `capsule_loss` to the compiled loss. The remaining arguments are `CapsuleClassifier`'s.

    Args:
        encoder: A model that gives a dict of the class capsules' `"pose"` and `"activation"`.
            If the scores are not those activations, it also gives `"scores"` of
            `(batch, classes)`, and the `"code"` to decode.
        decoder: A model to as many values as one input has, from the masked poses or from the
            code. With a code it sees no labels, so those given to `reconstruct` change nothing.
        capsule_loss: For the activations: `"spread"`, `"margin"`, a `keras.losses.Loss`, or
            None. A `MarginSchedule` moves the margin of a `SpreadLoss` here too.

    Attributes:
        encoder: As given.
        decoder: As given, or None.

    Example:
        >>> model = kc.models.group_capsnet((8, 8, 1), 10, conv_capsules=(4, 4), decoder=False)
        >>> model.predict_angles(np.ones((2, 8, 8, 1))).shape
        (2, 10)

    Reference:
        Lenssen, Fey and Libuschewski, "Group Equivariant Capsule Networks", 2018.
    """

    def __init__(
        self,
        encoder: keras.Model,
        decoder: keras.Model | None = None,
        *,
        capsule_loss: str | keras.losses.Loss | Config | None = "spread",
        default_loss: str = "crossentropy",
        reconstruction_loss: str = "absolute_error",
        reconstruction_weight: float = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            encoder,
            decoder,
            default_loss=default_loss,
            reconstruction_loss=reconstruction_loss,
            reconstruction_weight=reconstruction_weight,
            **kwargs,
        )
        if self.class_independent:
            raise invalid("class_independent", "False, as the decoder takes all classes", True)
        self.capsule_loss = _capsule_loss(capsule_loss)

    def predict_angles(
        self, x: Any, *, degrees: bool = False, batch_size: int | None = None
    ) -> Array:
        """Returns each class's pose as an angle, `(batch, classes)`, from -pi to pi.

        Angles grow clockwise on the screen, since rows run downwards. Each class has its
        own learned zero. An image with no direction, such as a blank one, gives NaN.
        """
        boolean("degrees", degrees)
        poses = self.encode(x, batch_size=batch_size)["pose"]
        if poses.shape[-1] != 2:
            raise ValueError(
                f"Only poses in SO(2) are angles. Received: poses of shape {poses.shape}. "
                'Read them with `encode(x)["pose"]`.'
            )
        angles = np.where(poses.any(-1), np.arctan2(poses[..., 1], poses[..., 0]), np.nan)
        return np.degrees(angles) if degrees else angles

    def _has_own_terms(self) -> bool:
        return self.capsule_loss is not None or super()._has_own_terms()

    def _own_terms(
        self, x: Tensor, y: Tensor, encoded: Any, sample_weight: Tensor | None, training: bool
    ) -> Tensor:
        labels = joint_labels(y, self._num_classes)
        # A decoder of the code sees no labels, so it draws all objects at once.
        targets = labels if "code" in encoded else y
        terms = super()._own_terms(x, targets, encoded, sample_weight, training)
        if self.capsule_loss is None:
            return terms
        return terms + self.capsule_loss(labels, encoded["activation"], sample_weight)

    def _capsules(self, encoded: Any) -> Capsules:
        if not isinstance(encoded, Mapping) or set(encoded) not in map(
            set, (_OUTPUTS[:2], _OUTPUTS)
        ):
            raise ValueError(
                f"`encoder` must give a dict with the keys {_OUTPUTS}, or the first two. "
                f"Received: {encoded}. For vector capsules, use `kc.models.CapsuleClassifier`."
            )
        return {"pose": encoded["pose"], "activation": encoded["activation"]}

    def _scores(self, encoded: Any) -> Tensor:
        return ops.cast(encoded.get("scores", encoded["activation"]), encoded["activation"].dtype)

    def _decoder_input(self, encoded: Any, labels: Tensor | None) -> Tensor:
        return encoded["code"] if "code" in encoded else super()._decoder_input(encoded, labels)


def _capsule_loss(loss: Any) -> keras.losses.Loss | None:
    if isinstance(loss, str) and loss in _CAPSULE_LOSSES:
        return _CAPSULE_LOSSES[loss]()
    if isinstance(loss, Mapping):
        loss = keras.saving.deserialize_keras_object(loss)
    if not isinstance(loss, keras.losses.Loss | None):
        raise invalid("capsule_loss", "'spread', 'margin', a `keras.losses.Loss` or None", loss)
    return loss
