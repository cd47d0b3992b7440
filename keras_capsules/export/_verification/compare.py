"""Runs a file beside its Keras model, and measures each output as suits its kind."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._common.backend import to_numpy
from keras_capsules._common.types import Array
from keras_capsules.export._conversion.convert import Forward
from keras_capsules.export._inputs import Samples, count_samples
from keras_capsules.export._report import ExportError
from keras_capsules.export._runner import TFLiteModel
from keras_capsules.export._verification.decisions import Decision, OutputKind

_KERAS_BATCH = 100
_MIN_ROWS_FOR_A_SPREAD = 10
# An output whose standard deviation is below this share of its size varies only by rounding.
_CONSTANT = 1e-5
_NEGLIGIBLE = 1e-4
# A class with fewer changed answers than this is ignored, since they may be near ties.
_MIN_CHANGES = 5


@dataclass(frozen=True)
class Positives:
    """For one score: how many Keras finds, how many of those the file keeps, and what it adds."""

    score: int
    in_keras: int
    kept: int
    added: int

    @property
    def change(self) -> float:
        return 1 - self.kept / (self.in_keras + self.added)


@dataclass(frozen=True)
class Comparison:
    """How one output of a file follows Keras.

    Attributes:
        agreement: The share of decisions that are the same, or None if the output makes none.
        relative_error: See `relative_error`.
        worst_class: The class whose positives change most, or None if hardly any do.
    """

    agreement: float | None
    relative_error: float
    worst_class: Positives | None


def keras_outputs(forward: Forward, samples: Samples) -> Samples:
    batches = []
    for start in range(0, count_samples(samples), _KERAS_BATCH):
        rows = slice(start, start + _KERAS_BATCH)
        inputs = {name: ops.convert_to_tensor(samples[name][rows]) for name in samples}
        with _full_precision_products():
            batches.append(to_numpy(forward(inputs)))
    return {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}


def check_finite(expected: Samples) -> None:
    if not all(np.isfinite(each).all() for each in expected.values()):
        raise ExportError(
            "The Keras model itself gives NaN or infinity, so a file cannot be checked "
            "against it. Check its weights, and the scale of the data."
        )


def file_outputs(path: Path, samples: Samples, names: list[str]) -> Samples:
    try:
        outputs = TFLiteModel(path).predict(samples)
    except (RuntimeError, ValueError) as error:
        raise ExportError(f"The model converted, but fails in LiteRT: {error}") from error
    found: Samples = outputs if len(names) > 1 else {names[0]: outputs}
    if not all(np.isfinite(each).all() for each in found.values()):
        raise ExportError(
            "The model converted, but gives NaN or infinity in LiteRT where Keras does "
            "not. Check the scale of the data, or try another `quantization`."
        )
    return found


def compare(found: Array, expected: Array, kind: OutputKind) -> Comparison:
    error = relative_error(found, expected, by_column=kind.has_separate_columns)
    agreements, classes = [], []
    for each in kind.decisions:
        if each.is_mask:
            return Comparison(mask_overlap(found, expected), error, None)
        if each.is_certain:
            agreements.append(float(np.mean(each.answers(found) == each.answers(expected))))
        if (worst := _worst_class(each, found, expected)) and (
            each.is_certain or worst.change > 0.5
        ):
            classes.append(worst)
    worst = max(classes, key=lambda each: each.change, default=None)
    return Comparison(min(agreements, default=None), error, worst)


def mask_overlap(first: Array, second: Array) -> float:
    """Returns the intersection over union. Plain agreement would be dominated by the background."""
    first, second = first > 0.5, second > 0.5
    return float(np.mean((first == second)[first | second])) if (first | second).any() else 1.0


def relative_error(found: Array, expected: Array, *, by_column: bool = False) -> float:
    """Returns the root mean square of the error, over the standard deviation of `expected`.

    An offset does not flatter this measure, and a few large errors are not averaged away. With
    `by_column`, it is that of the worst column.
    """
    width = expected.shape[-1] if expected.ndim > 1 else 1
    found, expected = (each.reshape(-1, width).astype("float64") for each in (found, expected))
    squares, variances = np.mean((found - expected) ** 2, 0), expected.var(0)
    sizes = np.abs(expected).max(0)
    if not by_column or len(expected) < _MIN_ROWS_FOR_A_SPREAD:
        squares, variances, sizes = squares.mean(), expected.var(), sizes.max()
    is_constant = np.sqrt(variances) <= _CONSTANT * sizes
    spreads = np.where(is_constant, max(np.max(sizes), _NEGLIGIBLE), np.sqrt(variances))
    return float(np.max(np.sqrt(squares) / spreads))


def _worst_class(decision: Decision, found: Array, expected: Array) -> Positives | None:
    """Finds the class whose positives change most.

    A file can lose a rare class entirely, and still agree on 99% of all samples.
    """
    found, expected = decision.positives(found), decision.positives(expected)
    changed = (found != expected).sum(0)
    shares = np.where(changed < _MIN_CHANGES, 0, changed / (found | expected).sum(0).clip(1))
    if not shares.any():
        return None
    found, expected = found[:, (worst := shares.argmax())], expected[:, worst]
    counts = (int(each.sum()) for each in (expected, expected & found, ~expected & found))
    return Positives(int(worst), *counts)


def _full_precision_products() -> contextlib.AbstractContextManager[Any]:
    """On a TPU, JAX multiplies float32 in bfloat16, and that error would be blamed on the file."""
    if keras.backend.backend() != "jax":
        return contextlib.nullcontext()
    import jax

    precision: contextlib.AbstractContextManager[Any] = jax.default_matmul_precision("highest")
    return precision
