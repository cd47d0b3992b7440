"""Training without labels, on a weighted sum of named terms."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
from keras import ops

from keras_capsules._common.arguments import batch_size_or_default, by_name, invalid, number
from keras_capsules._common.types import Config, Tensor
from keras_capsules.losses._reconstruction import AsGiven
from keras_capsules.models._training.base import CapsuleModel, needed_input
from keras_capsules.models._training.data_checks import Preview, preview
from keras_capsules.ops._precision import at_least_float32


class UnsupervisedModel(CapsuleModel):
    """Minimises its own terms, and logs each, unweighted, under its name."""

    _makes_own_layers = True
    _default_weights: ClassVar[Mapping[str, float]]
    # These are computed and logged only if `term_weights` names them.
    _optional: ClassVar[tuple[str, ...]] = ()
    _maximised: ClassVar[tuple[str, ...]] = ()
    _logged_only: ClassVar[tuple[str, ...]] = ()

    def __init__(self, term_weights: Mapping[str, float] | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        given = {} if term_weights is None else term_weights
        names = [*self._default_weights, *self._optional]
        if not isinstance(given, Mapping) or not set(given) <= set(names):
            raise invalid("term_weights", f"a dict with some of the keys {names}", term_weights)
        self.term_weights = {
            name: number(f"term_weights[{name!r}]", weight)
            for name, weight in {**self._default_weights, **given}.items()
        }
        self.term_means = [
            keras.metrics.Mean(name) for name in (*self.term_weights, *self._logged_only)
        ]

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return list(self.encoder.inputs)

    @property
    def input(self) -> Any:
        return self.inputs[0] if len(self.inputs) == 1 else self.inputs

    def loss_terms(self, x: Any, training: bool = False) -> dict[str, Tensor]:
        """Returns each unweighted term: a value for each sample, or one for the whole batch."""
        raise NotImplementedError

    def compile(self, optimizer: Any = "adam", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """Works as in Keras, but the model brings its own loss."""
        given = by_name(keras.Model.compile, self, optimizer, loss, *args, **kwargs)
        for name in ("loss", "loss_weights", "metrics", "weighted_metrics"):
            if value := given.get(name):
                fix = "Reweigh its terms with `term_weights`, and score it with `kc.metrics`."
                raise invalid(name, f"None, as {type(self).__name__} takes no labels", value, fix)
        super().compile(optimizer, None, *args, **kwargs)

    def _total_loss(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool
    ) -> Tensor:
        # `y_pred` lacks what the terms need, so they run the model again. A compiled step prunes
        # the unused first pass.
        terms = self.loss_terms(needed_input(x), training)
        zeros = ops.zeros_like(next(iter(terms.values())))
        for mean in self.term_means:
            mean.update_state(terms[mean.name] + zeros, sample_weight)
        total = zeros
        for name, weight in self.term_weights.items():
            if weight:
                total = total + terms[name] * (-weight if name in self._maximised else weight)
        # As in Keras's own loss, the sample weights do not apply to the regularisers.
        as_loss = AsGiven("total", dtype=at_least_float32(self.compute_dtype))
        penalty = sum(ops.sum(ops.cast(each, zeros.dtype)) for each in self.losses)
        return as_loss(zeros, total, sample_weight) + as_loss(zeros, zeros + penalty)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Works as in Keras, after checking the data. Labels are not needed, and not used."""
        kwargs = by_name(super().fit, x, y, *args, **kwargs)
        data = preview(x, y)
        kwargs["x"] = self._checked_data(data)
        size = _batch_size(data, batch_size_or_default(kwargs.get("batch_size")))
        if size is not None:
            self._check_batch_size(size)
        if (given := kwargs.get("validation_data")) is not None:
            kwargs["validation_data"] = self._checked_validation(given)
        return super().fit(**kwargs)

    def get_config(self) -> Config:
        return {**super().get_config(), "term_weights": dict(self.term_weights)}

    def _checked_data(self, data: Preview) -> Any:
        """Returns the `x` to hand on to Keras."""
        raise NotImplementedError

    def _checked_validation(self, given: Any) -> Any:
        if not isinstance(given, tuple | list):
            return self._checked_data(preview(given, None))
        # Keras would read a list of inputs as (x, y).
        if len(given) == len(self.inputs) > 1 and all(hasattr(each, "shape") for each in given):
            given = (list(given),)
        self._checked_data(preview(given[0], None))
        return given

    def _check_batch_size(self, size: int) -> None:
        """Accepts any size. A subclass with a term over the whole batch overrides this."""


def _batch_size(data: Preview, asked: int) -> int | None:
    """Returns the size of the batches, or None for a stream whose shapes are unknown."""
    shape = getattr(keras.tree.flatten(data.inputs)[0], "shape", None)
    if not shape or shape[0] is None:
        return None
    is_cut_by_keras = all(hasattr(each, "shape") for each in keras.tree.flatten(data.x))
    return int(min(shape[0], asked) if is_cut_by_keras else shape[0])
