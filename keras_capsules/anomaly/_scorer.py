"""Anomaly scores, as a model that saves and exports."""

import math
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsules._common.arguments import boolean, invalid, number, one_of
from keras_capsules._common.export_hooks import OutputInfo
from keras_capsules._common.inputs import only_input
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Array, Config, Shape, Tensor, shapes_of
from keras_capsules.datasets import ImageFiles
from keras_capsules.datasets._pipeline.batches import in_order
from keras_capsules.layers._common.capsules import activation_of, pose_shape
from keras_capsules.models import CapsuleClassifier
from keras_capsules.models._training.base import CapsuleModel
from keras_capsules.models._training.data_checks import Preview, with_pixels_checked

_METHODS = ("activation", "reconstruction", "heat_map")
# Keeps the score of a blank image finite.
_MIN_NORM = 1e-7
_BATCH_SIZE = 128
# A backbone needs far more memory for an image than a classifier of digits does.
_MAPS_AT_ONCE = 16
_LEAST_USUAL_ERROR = 0.5  # Of the mean over all places.


@saveable
class Scorer(CapsuleModel):
    """Gives each input one score, which is higher the more anomalous it is.

    With class capsules v, and x' decoded from the longest of them:

        "activation":      1 - max_k |v_k|
        "reconstruction":  |x - x'|^2 / |x|

    The paper's scores run the other way. `"heat_map"` is the root mean square of a map of errors.
    This model shares the weights of `model`, always runs it in inference mode, and goes to
    `export.to_tflite` like any other.

    Args:
        model: Trained on the normal classes alone. For `"activation"`, any model that ends in
            class capsules or their activations; for `"reconstruction"`, a `CapsuleClassifier` with
            a decoder; for `"heat_map"`, one that gives `(batch, rows, columns)`, as
            `feature_autoencoder` does.
        method: `"activation"`, `"reconstruction"` or `"heat_map"`.
        squared_norm: Divide the reconstruction error by `|x|^2` instead.
        threshold: The score above which an input counts as an anomaly. `fit_threshold` sets it.

    Input shape:
        That of `model`.

    Output shape:
        `(batch,)`.

    Example:
        >>> x = kc.datasets.load("digits").x_test[:99]
        >>> scorer = kc.anomaly.Scorer(kc.models.compact_capsnet((8, 8, 1), 9))
        >>> _ = scorer.fit_threshold(x, false_alarm_rate=0.1)
        >>> int(scorer.is_anomaly(x).sum())
        9

    Reference:
        Li, Kiringa, Yeap, Zhu and Li, "Exploring Deep Anomaly Detection Methods Based on Capsule
        Net", 2019.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        method: str = "activation",
        squared_norm: bool = False,
        threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(model, keras.Model):
            raise invalid("model", "a `keras.Model`", model)
        self.method = one_of("method", method, _METHODS)
        self.squared_norm = boolean("squared_norm", squared_norm)
        if method != "reconstruction" and squared_norm:
            raise invalid("squared_norm", "False unless method='reconstruction'", squared_norm)
        if method == "reconstruction" and not (
            isinstance(model, CapsuleClassifier) and model.decoder is not None
        ):
            fix = "Train a `CapsuleClassifier` with `decoder=True`."
            raise invalid("method", "'activation' for a model without a decoder", method, fix)
        if method == "heat_map" and np.shape(getattr(model, "output_shape", ())) != (3,):
            allowed = "one that gives a map, (batch, rows, columns), for method='heat_map'"
            raise invalid("model", allowed, model, "Use `feature_autoencoder`.")
        self.model = model
        self.threshold = None if threshold is None else number("threshold", threshold, -math.inf)
        if method == "heat_map":
            self._usual_errors = self.add_weight(
                model.output_shape[1:], "ones", "float32", trainable=False, autocast=False
            )
        self.built = True

    @property
    def inputs(self) -> list[keras.KerasTensor] | None:
        return getattr(self.model, "inputs", None)

    @property
    def input_shape(self) -> Any:
        return self.model.input_shape

    @property
    def output_shape(self) -> Shape:
        return (None,)

    def call(self, inputs: Tensor) -> Tensor:
        # The constructor cannot check this, since Keras builds a loaded model's parts last.
        if not self.model.built:
            raise invalid("model", "built", self.model, "Train it first.")
        if self.method == "heat_map":
            errors = ops.cast(self.model(inputs, training=False), "float32") / self._usual_errors
            places = math.prod(errors.shape[1:])
            return activation_of(ops.reshape(errors, (-1, places))) / math.sqrt(places)
        if not isinstance(self.model, CapsuleClassifier):
            return 1 - ops.max(_activations(self.model(inputs, training=False)), -1)
        inputs = only_input(inputs, self.model)
        encoded = self.model.encoder(inputs, training=False)
        if self.method == "activation":
            return 1 - ops.max(activation_of(self.model._capsules(encoded)), -1)
        drawn = self.model.decoder(self.model._decoder_input(encoded, None), training=False)
        flat = (-1, math.prod(drawn.shape[1:]))
        x, drawn = (ops.reshape(ops.cast(each, "float32"), flat) for each in (inputs, drawn))
        energy = ops.sum(x * x, -1)
        norm = ops.maximum(energy if self.squared_norm else ops.sqrt(energy), _MIN_NORM)
        return ops.sum((x - drawn) * (x - drawn), -1) / norm

    def compute_output_spec(self, inputs: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), "float32")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0],)

    def score(self, x: Any, *, batch_size: int | None = None) -> Array:
        """Returns the scores of `x`, which is anything that `predict` takes."""
        usual = _MAPS_AT_ONCE if self.method == "heat_map" else _BATCH_SIZE
        if isinstance(x, ImageFiles):
            x, batch_size = in_order(x, batch_size or usual), None
        elif isinstance(x, np.ndarray):
            if not len(x):
                return np.empty(0, "float32")
            # Only a model with a decoder requires pixels on a particular scale.
            if getattr(self.model, "pixel_range", None) and self.model.decoder is not None:
                low, high = self.model.pixel_range
                with_pixels_checked(Preview(x, x), self.model, low, high, "Rescale the images.")
            batch_size = batch_size or usual
        return np.asarray(self.predict(x, batch_size=batch_size, verbose=0))

    def heat_map(self, x: Any, *, batch_size: int | None = None) -> Array:
        """Returns the error at each place, as `(samples, rows, columns)`."""
        if self.method != "heat_map":
            raise invalid("method", "'heat_map' for a scorer that draws maps", self.method)
        batch_size = batch_size or _MAPS_AT_ONCE
        if isinstance(x, ImageFiles):
            x, batch_size = in_order(x, batch_size), None
        errors = self.model.predict(x, batch_size=batch_size, verbose=0)
        return np.asarray(errors / self._usual_errors.numpy())

    def fit_usual_errors(self, x_normal: Any) -> None:
        """Makes heat maps, and so scores, relative to the mean error of these images at each place.

        A part's edges and markings are always harder to redraw than its plain areas. Call this
        before `fit_threshold`, since it changes the scores. Training images serve.
        """
        usual = self.heat_map(x_normal).mean(0) * self._usual_errors.numpy()
        if not np.isfinite(usual).all():
            raise ValueError("`x_normal` gives errors that are not finite. Check it for NaN.")
        # A place that never changes, such as a masked border, would magnify rounding.
        self._usual_errors.assign(usual.clip(max(_LEAST_USUAL_ERROR * usual.mean(), _MIN_NORM)))

    def fit_threshold(self, x_normal: Any, *, false_alarm_rate: float = 0.05) -> float:
        """Sets and returns the threshold that at most this share of new normal inputs should pass.

        Args:
            x_normal: Normal inputs that the model was not trained on. Training images score
                too well, and would give more false alarms than asked for.
            false_alarm_rate: From 0 to 1. It takes at least `1 / false_alarm_rate` inputs.
        """
        if number("false_alarm_rate", false_alarm_rate, 0, 1) in (0, 1):
            raise invalid("false_alarm_rate", "above 0 and below 1", false_alarm_rate)
        self.threshold = threshold_above(self._finite_scores(x_normal), false_alarm_rate)
        return self.threshold

    def is_anomaly(self, x: Any) -> Array:
        """Returns whether each input's score is above the threshold."""
        if self.threshold is None:
            raise ValueError("`is_anomaly` needs a threshold. Call `fit_threshold` first.")
        return self._finite_scores(x) > self.threshold

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**{**config, "model": keras.saving.deserialize_keras_object(config["model"])})

    def _output_info(self) -> OutputInfo:
        return OutputInfo("anomaly_score", threshold=self.threshold)

    def _finite_scores(self, x: Any) -> Array:
        """Refuses NaN, which exceeds no threshold and so would count as normal."""
        scores = self.score(x)
        if not (is_finite := np.isfinite(scores)).all():
            raise ValueError(
                f"Sample {is_finite.argmin()} has no finite score. Check it for NaN and infinity."
            )
        return scores


def score(
    model: keras.Model,
    x: Any,
    *,
    method: str = "activation",
    squared_norm: bool = False,
    batch_size: int | None = None,
) -> Array:
    """Returns one value for each sample of `x`, higher if it is more anomalous.

    The arguments are those of `Scorer`, which is quicker for repeated calls.

    Example:
        >>> model = kc.models.compact_capsnet((8, 8, 1), 9, decoder=True)
        >>> kc.anomaly.score(model, np.ones((3, 8, 8, 1)), method="reconstruction").shape
        (3,)
    """
    return Scorer(model, method=method, squared_norm=squared_norm).score(x, batch_size=batch_size)


def threshold_above(scores: Array, false_alarm_rate: float) -> float:
    # n sorted scores leave n + 1 gaps, and a new normal score is equally likely in each.
    gaps_above = math.floor(false_alarm_rate * (len(scores) + 1))
    if not gaps_above:
        raise ValueError(
            f"`x_normal` must hold at least {math.ceil(1 / false_alarm_rate)} samples for a "
            f"false alarm rate of {false_alarm_rate}. Received: {len(scores)}."
        )
    return float(np.sort(scores)[-gaps_above])


def _activations(outputs: Any) -> Tensor:
    shape = pose_shape(shapes_of(outputs))
    if len(shape) not in (2, 3):
        raise ValueError(
            "`model` must end in class capsules, (batch, classes, dim), or their activations. "
            f"Received: an output of shape {shape}."
        )
    return ops.cast(outputs, "float32") if len(shape) == 2 else activation_of(outputs)
