"""A capsule encoder as a classifier, regularised by an optional decoder."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsules._common.arguments import boolean, by_name, invalid, number, one_of
from keras_capsules._common.export_hooks import OutputInfo
from keras_capsules._common.inputs import only_input
from keras_capsules._common.labels import check_labels, checked_names
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Array, Capsules, Config, Shape, Tensor, shapes_of
from keras_capsules.callbacks._margin_schedule import with_margin_schedule
from keras_capsules.layers import CapsuleActivation, CapsuleMask
from keras_capsules.layers._common.capsules import pose_shape
from keras_capsules.losses import MarginLoss, SpreadLoss
from keras_capsules.losses._class_loss import Crossentropy
from keras_capsules.losses._reconstruction import PIXEL_ERRORS, ReconstructionLoss
from keras_capsules.models._classifiers.decoders import check_decoder, checked_range
from keras_capsules.models._classifiers.overlapping_objects import (
    each_object,
    joint_labels,
    one_weight,
)
from keras_capsules.models._training.base import CapsuleModel
from keras_capsules.models._training.data_checks import (
    Preview,
    check_same_label_form,
    check_targets,
    preview,
    with_pixels_checked,
)
from keras_capsules.models._training.forward_pass import with_added_losses

_LOSSES = {"margin": MarginLoss, "spread": SpreadLoss, "crossentropy": Crossentropy}


@saveable
class CapsuleClassifier(CapsuleModel):
    """Classifies by capsule activation, and may learn to redraw its input as well.

    Calling the model gives class scores and never runs the decoder, so `predict`,
    metrics and export need no labels. `compute_loss`, and so `fit` and `evaluate`, keep the
    labelled classes' capsules, decode them, and add to the compiled loss

        reconstruction_weight * sum over pixels of reconstruction_loss(x, decoded)

    For overlapping objects, `y` may be a dict of `"labels"`, `(batch, objects)`, and `"objects"`,
    `(batch, objects, *image)`. The loss and metrics then see multi-hot labels, and the decoder
    draws each object alone, from its own capsule.

    Args:
        encoder: A model from inputs to class capsules, `(batch, classes, dim)`.
        decoder: A model from masked capsules, `(batch, classes * dim)`, to as many
            values as one input has.
        default_loss: What `compile` uses when given no loss: `"margin"`, `"spread"` or,
            for scores that sum to one, `"crossentropy"`.
        class_independent: Give the decoder the chosen capsule alone, `(batch, dim)`.
        reconstruction_loss: `"squared_error"`, `"absolute_error"`, or
            `"binary_crossentropy"` for a decoder that ends in a sigmoid and pixels in 0..1.
        reconstruction_weight: Scales that loss.
        pixel_range: The lowest and highest value that the decoder can draw. If given,
            `fit` and `evaluate` tell you when the input is on another scale.
        class_names: In the order of the scores. They are saved with the model, and plots and
            exported files use them. The attribute may also be set later.
        threshold: For several labels an input: the score above which a class counts as present.
            Exported files store it, and the command's `predict` then gives every such class.

    Attributes:
        encoder: As given.
        decoder: As given, or None.

    Example:
        >>> encoder = keras.Sequential([
        ...     keras.Input((8, 8, 1)),
        ...     kc.layers.PrimaryCapsule2D(4, 8, 5),
        ...     kc.CapsuleLayer(10, 16),
        ... ])
        >>> decoder = keras.Sequential([keras.layers.Dense(64, activation="sigmoid")])
        >>> model = kc.models.CapsuleClassifier(encoder, decoder)
        >>> model.reconstruct(np.zeros((2, 8, 8, 1))).shape
        (2, 8, 8, 1)

    Reference:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017.
    """

    def __init__(
        self,
        encoder: keras.Model,
        decoder: keras.Model | None = None,
        *,
        default_loss: str = "margin",
        class_independent: bool = False,
        reconstruction_loss: str = "squared_error",
        reconstruction_weight: float = 0.0005,
        pixel_range: Sequence[float] | None = None,
        class_names: Sequence[Any] | None = None,
        threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        fix = "Wrap a layer in `keras.Sequential([...])`."
        if not isinstance(encoder, keras.Model):
            raise invalid("encoder", "a `keras.Model`", encoder, fix)
        if not isinstance(decoder, keras.Model | None):
            raise invalid("decoder", "a `keras.Model` or None", decoder, fix)
        if len(getattr(encoder, "inputs", None) or []) > 1:
            fix = "For several, end your own model with `CapsuleActivation`."
            raise invalid("encoder", "a model with one input", encoder, fix)
        self.encoder = encoder
        self.decoder: Any = decoder
        self.activation = CapsuleActivation(dtype=self.dtype_policy, name="scores")
        self.default_loss = one_of("default_loss", default_loss, _LOSSES)
        self.class_independent = boolean("class_independent", class_independent)
        if decoder is not None:
            self.masking = CapsuleMask(
                class_independent=class_independent, dtype=self.dtype_policy, name="masking"
            )
        self.reconstruction_loss = one_of("reconstruction_loss", reconstruction_loss, PIXEL_ERRORS)
        self.reconstruction_weight = number("reconstruction_weight", reconstruction_weight)
        self.pixel_range = checked_range(pixel_range, reconstruction_loss)
        self._freeze_layers_if_asked()
        self.class_names = class_names
        self.threshold = None if threshold is None else number("threshold", threshold, 0, 1)
        if encoder.built and getattr(encoder, "inputs", None):
            self.build(encoder.input_shape)

    @property
    def class_names(self) -> Sequence[Any] | None:
        return self._class_names

    @class_names.setter
    def class_names(self, names: Sequence[Any] | None) -> None:
        count = self._num_classes if self.built else None
        self._class_names = None if names is None else checked_names(names, count)

    @property
    def inputs(self) -> list[keras.KerasTensor] | None:
        return getattr(self.encoder, "inputs", None)

    @property
    def input_shape(self) -> Shape:
        return self._input_shape

    @property
    def output_shape(self) -> Shape:
        return (None, self._num_classes)

    def build(self, input_shape: Shape) -> None:
        self._input_shape = (None, *input_shape[1:])
        dtype = self.inputs[0].dtype if self.inputs else None
        encoded = self.encoder(keras.Input(self._input_shape[1:], dtype=dtype))
        shape = pose_shape(shapes_of(self._capsules(encoded)))
        if len(shape) != 3 or not all(isinstance(size, int) for size in shape[1:]):
            raise ValueError(
                "`encoder` must give one capsule for each class, of shape (batch, "
                f"classes, dim). Received: an output of shape {shape}. End it with a "
                "`CapsuleLayer`; the classifier adds `CapsuleActivation` itself."
            )
        if self.inputs:
            # With the encoder's own tensors, the model's `output` connects to its layers'.
            encoded = keras.tree.pack_sequence_as(encoded, self.encoder.outputs)
        self._num_classes: int = self.activation(self._capsules(encoded)).shape[1]
        self._symbolic_scores = self._scores(encoded)
        if self.class_names is not None:
            checked_names(self.class_names, self._num_classes)
        if self.decoder is not None:
            check_decoder(self.decoder, self._decoder_input(encoded, None), self._input_shape)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        encoded = self.encoder(only_input(inputs, self), training=training)
        self._last_pass.note(encoded=encoded)
        return self._scores(encoded)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return pose_shape(self._capsules(self.encoder.compute_output_shape(input_shape)))[:-1]

    def compute_output_spec(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return self._scores(self.encoder.compute_output_spec(inputs))

    def encode(self, x: Any, *, batch_size: int | None = None) -> Capsules:
        """Returns the class capsules of `x`, which is anything that `predict` takes."""
        return self._capsules(self._predict_with(self.encoder, only_input(x, self), batch_size))

    def reconstruct(self, x: Any, labels: Any = None, *, batch_size: int | None = None) -> Array:
        """Redraws `x` from the labelled classes' capsules, or from the most active."""
        if self.decoder is None:
            raise ValueError(
                "`reconstruct` needs a decoder, and this model has none. Build it with "
                "`decoder=True`, or pass a decoder to `CapsuleClassifier`."
            )
        x = only_input(x, self)
        self._build_for(x)
        encoded = self._predict_with(self.encoder, x, batch_size)
        count = len(keras.tree.flatten(encoded)[0])
        if labels is not None:
            labels = np.asarray(labels)
            check_labels(labels, self.output_shape)
            if len(labels) != count:
                raise ValueError(
                    f"`labels` must have one entry for each of the {count} samples. "
                    f"Received: {len(labels)}."
                )
        code = ops.convert_to_numpy(self._decoder_input(encoded, labels))
        decoded = self._predict_with(self.decoder, code, batch_size)
        return np.asarray(decoded, self.variable_dtype).reshape(count, *self.input_shape[1:])

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Works as in Keras, after checking the labels and the pixels' scale.

        A `SpreadLoss` without a fixed margin gets a `MarginSchedule`, unless you pass one.
        """
        kwargs = by_name(super().fit, x, y, *args, **kwargs)
        kwargs["callbacks"] = with_margin_schedule(self, kwargs.get("callbacks"))
        training = self._preview(x, y)
        kwargs["x"] = self._checked(training)
        if (given := kwargs.get("validation_data")) is not None:
            if isinstance(given, tuple | list) and len(given) > 1:
                validation = self._preview(*given[:2])
                self._checked(validation)
            else:
                validation = self._preview(given, None)
                kwargs["validation_data"] = self._checked(validation)
            if self.built:
                check_same_label_form(training, validation, self.output_shape)
        return super().fit(**kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Works as in Keras, after checking the labels and the pixels' scale."""
        # `fit` passes this flag after each epoch, with data that it has checked.
        if not kwargs.get("_use_cached_eval_dataset"):
            x = self._checked(self._preview(x, y))
        return super().evaluate(x, y, *args, **kwargs)

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(self._checked(self._preview(x, y)), y, *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(self._checked(self._preview(x, y)), y, *args, **kwargs)

    def compute_metrics(self, x: Any, y: Any, y_pred: Tensor, sample_weight: Tensor = None) -> Any:
        labels = joint_labels(y, self._num_classes)
        return super().compute_metrics(x, labels, y_pred, one_weight(sample_weight))

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Works as in Keras, and lists the encoder's and decoder's layers by default."""
        super().summary(*args, **{"expand_nested": True, **kwargs})

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        parts = {
            key: keras.saving.deserialize_keras_object(config[key])
            for key in ("encoder", "decoder")
        }
        return cls(**{**config, **parts})

    def _own_output(self) -> keras.KerasTensor:
        return self._symbolic_scores

    def _output_info(self) -> OutputInfo:
        return OutputInfo("class_scores", class_names=self.class_names, threshold=self.threshold)

    def _new_loss(self) -> keras.losses.Loss:
        return _LOSSES[self.default_loss]()

    def _total_loss(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool
    ) -> Tensor:
        own_terms = self._own_loss(x, y, y_pred, sample_weight, training)
        labels, sample_weight = joint_labels(y, self._num_classes), one_weight(sample_weight)
        return super()._total_loss(x, labels, y_pred, sample_weight, training) + own_terms

    def _compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """Keras's steps call this. It adds the decoder's loss if a subclass left that out."""
        self._last_pass.was_used = False
        loss = super()._compute_loss(x, y, y_pred, sample_weight, training)
        if self._last_pass.was_used:
            return loss
        return loss + self._own_loss(x, y, y_pred, sample_weight, training)

    def _own_loss(
        self, x: Any, y: Any, y_pred: Tensor, sample_weight: Tensor | None, training: bool
    ) -> Tensor:
        if not self._has_own_terms():
            return 0.0
        x, sample_weight = only_input(x, self), one_weight(sample_weight)
        if x is None:
            warnings.warn(
                "`compute_loss` left out the decoder's and the capsules' loss, since it got no `x` "
                "and `y_pred` is not what the model's last call gave. Pass `x`.",
                stacklevel=4,
            )
            return 0.0
        if (encoded := self._last_pass.results_for(y_pred).get("encoded")) is None:
            encoded = self.encoder(x, training=training)
        return with_added_losses(
            self, self.decoder, lambda: self._own_terms(x, y, encoded, sample_weight, training)
        )

    def _has_own_terms(self) -> bool:
        return self.decoder is not None

    def _own_terms(
        self, x: Tensor, y: Tensor, encoded: Any, sample_weight: Tensor | None, training: bool
    ) -> Tensor:
        """Returns what this model adds to the compiled loss."""
        if self.decoder is None:
            return 0.0
        error = ReconstructionLoss(self.reconstruction_loss)
        errors = []
        for target, labels in each_object(x, y):
            decoded = self.decoder(self._decoder_input(encoded, labels), training=training)
            errors.append(error(target, decoded, sample_weight))
        return self.reconstruction_weight * sum(errors)

    def _capsules(self, encoded: Any) -> Capsules:
        return encoded

    def _scores(self, encoded: Any) -> Tensor:
        return self.activation(encoded)

    def _decoder_input(self, encoded: Any, labels: Tensor | None) -> Tensor:
        return self.masking(encoded if labels is None else [encoded, labels])

    def _build_for(self, x: Any) -> None:
        if not self.built:
            self.build(tuple(np.shape(x)))

    def _preview(self, x: Any, y: Any) -> Preview:
        return preview(x, y).for_one_input(self)

    def _checked(self, data: Preview) -> Any:
        """Returns the `x` to hand on to Keras."""
        if data.inputs is None:
            return data.x
        self._build_for(data.inputs)
        check_targets(data, self._num_classes)
        if self.decoder is None or self.pixel_range is None:
            return data.x
        return with_pixels_checked(data, self, *self.pixel_range)
