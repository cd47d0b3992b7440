"""Checks a model against labels.

Comparing a file with Keras cannot reveal data on another scale or classes in another order, since
both get the same data. Labels can.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules._common.labels import check_labels
from keras_capsules._common.types import Array
from keras_capsules.export._inputs import Samples
from keras_capsules.export._verification.decisions import Decision

# The usual ranges of pixels, each with the `input_scale` and `input_offset` that state it.
_SCALES = {(0, 1): (0.00392157, 0), (-1, 1): (0.00784314, -1), (0, 255): (1, 0)}
_RESCALED_SAMPLES = 300
_MIN_TO_JUDGE = 10
# An accuracy is near chance if it closes less than this share of the gap between chance and 100%.
_NEAR_CHANCE = 0.1
_RARE, _USEFUL_AREA_UNDER_ROC = 0.25, 0.65
# The significance levels for refusing a model, and for confirming its classes.
_P_VALUE_TO_REFUSE, _P_VALUE_TO_CONFIRM = 0.001, 0.01


@dataclass(frozen=True)
class Labels:
    """The right answers for one output.

    Attributes:
        answers: In the form that `decision.answers` gives.
        names: Of the classes.
    """

    output: str
    answers: Array
    decision: Decision
    names: Sequence[str]

    @classmethod
    def checked(
        cls,
        labels: Any,
        outputs: Samples,
        class_names: Sequence[str] | None,
        threshold: float | None = None,
    ) -> Self:
        """Finds the output that the user's labels fit. `threshold` is an anomaly scorer's."""
        if isinstance(labels, Mapping):
            if len(labels) != 1 or not set(labels) <= set(outputs):
                raise ValueError(
                    f"{spelled('verification_labels')} must be an array, or a dict with the name "
                    f"of one of the outputs {list(outputs)}. Received: the keys {list(labels)}."
                )
            ((name, labels),) = labels.items()
            outputs = {name: outputs[name]}
        given = _as_numbers(np.asarray(labels), class_names)
        fitting = [name for name, each in outputs.items() if _fits(given.shape, each.shape)]
        if len(fitting) != 1:
            shapes = {name: each.shape for name, each in outputs.items()}
            raise ValueError(
                f"{spelled('verification_labels')} must hold a class, or a row of zeros and ones, "
                f"for each verification sample, and so fit just one of the outputs {shapes}. "
                f"Received: shape {given.shape}. To choose among several, pass "
                f"`{{output_name: labels}}`."
            )
        scores = outputs[output := fitting[0]]
        is_per_score = given.size == scores.size
        rows = given.reshape(-1, scores.shape[-1] if is_per_score and scores.ndim > 1 else 1)
        width = scores.shape[-1] if scores.ndim > 1 else 1
        try:
            check_labels(rows, (None, width))
        except ValueError as error:
            raise ValueError(
                f"{spelled('verification_labels')} must be class labels. {error}"
            ) from None
        names = class_names if class_names and len(class_names) == width else range(width)
        if is_per_score and (width == 1 or ((rows > 0.5).sum(1) != 1).any()):
            middle = 0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0
            decision = Decision(middle if threshold is None else threshold)
            return cls(output, given.reshape(scores.shape) > 0.5, decision, ("no", "yes"))
        answers = (rows.argmax(1) if is_per_score else rows).reshape(scores.shape[:-1])
        return cls(output, answers.astype("int64"), Decision(), tuple(map(str, names)))

    def accuracy(self, scores: Array) -> float:
        return float(self._is_right(scores).mean())

    def is_near_chance(self, scores: Array) -> bool:
        chance = self._chance(scores)
        # The margin is at most chance itself: among a thousand classes, 5% is well above it.
        margin = min(chance, _NEAR_CHANCE * (1 - chance))
        is_low = self.accuracy(scores) <= chance + margin and chance < 1
        return is_low and self.answers.size >= _MIN_TO_JUDGE and not self._ranks_well(scores)

    def confirm_scale(self, scores: Array, x: Array, predict: Callable[[Array], Array]) -> bool:
        """Whether the scores fit the labels better than with the input on any other usual scale.

        This compares Brier scores, since the top class of a network without biases is the same on
        any scale.
        """
        others = [self._brier(predict(each)) for each in _on_other_scales(x).values()]
        return bool(others) and self._brier(scores[:_RESCALED_SAMPLES]) < min(others)

    def confirm_classes(self, scores: Array) -> bool:
        """Whether accuracy is significantly above chance, and no better in another order."""
        from scipy.stats import binom

        is_right = self._is_right(scores)
        p_value = binom.sf(is_right.sum() - 1, is_right.size, self._chance(scores))
        is_in_order = self._best_order(scores)[1].sum() <= is_right.sum()
        return bool(p_value < _P_VALUE_TO_CONFIRM and is_in_order)

    def misfit(
        self, scores: Array, x: Array | None, predict: Callable[[Array], Array]
    ) -> str | None:
        """Says what is likely wrong, if anything. `predict` gives scores for a rescaled `x`."""
        is_right = self._is_right(scores)
        found = f"The Keras model's accuracy on these labels is {is_right.mean():.1%}"
        if x is not None and (scale := self._better_scale(is_right, x, predict)):
            return f"{found}, but {scale}"
        order, reordered = self._best_order(scores)
        if _beats(reordered, is_right):
            return f"{found}, but {reordered.mean():.1%} {self._order_in_words(order)}"
        if self.is_near_chance(scores):
            return (
                f"{found}, which is near the {self._chance(scores):.1%} of chance. Most likely "
                f"the data is not prepared as in training (see {spelled('input_scale')}), the "
                "labels belong to other samples or classes, or the model is not trained."
            )
        return None

    def _brier(self, scores: Array) -> float:
        """Returns the mean squared error of the scores, as probabilities."""
        from scipy.special import expit, softmax

        truths = self.answers[: len(scores)]
        if not 0 <= scores.min() <= scores.max() <= 1:
            scores = softmax(scores, -1) if self.decision.threshold is None else expit(scores)
        if self.decision.threshold is None:
            truths = truths[..., None] == np.arange(scores.shape[-1])
        return float(np.mean((scores - truths) ** 2))

    def _ranks_well(self, scores: Array) -> bool:
        """Whether a detector of rare events has a useful ROC curve, even if no score passes 0.5."""
        from sklearn.metrics import roc_auc_score

        share = self.answers.mean()
        if len(self.names) != 2 or not 0 < min(share, 1 - share) < _RARE:
            return False
        for_yes = scores if self.decision.threshold is not None else scores[..., 1] - scores[..., 0]
        return bool(roc_auc_score(self.answers.ravel(), for_yes.ravel()) > _USEFUL_AREA_UNDER_ROC)

    def _is_right(self, scores: Array) -> Array:
        return np.asarray(self.decision.answers(scores) == self.answers[: len(scores)])

    def _chance(self, scores: Array) -> float:
        """Returns the accuracy of the same answers in a random order."""
        truths, answers = (
            np.bincount(each.ravel(), minlength=len(self.names)) / each.size
            for each in (self.answers, self.decision.answers(scores))
        )
        # With a single class among the labels, any order would give the same accuracy.
        return 1 / len(self.names) if truths.max() == 1 else float(truths @ answers)

    def _better_scale(
        self, is_right: Array, x: Array, predict: Callable[[Array], Array]
    ) -> str | None:
        is_right, now = is_right[:_RESCALED_SAMPLES], _scale_of(x)
        if now is None or is_right.all():
            return None
        trials = {key: self._is_right(predict(each)) for key, each in _on_other_scales(x).items()}
        best, rescaled = max(trials.items(), key=lambda each: each[1].mean())
        # Require a large gain, since a weak model can improve a little from more contrast alone.
        is_far_better = rescaled.mean() - is_right.mean() > min(0.1, (1 - is_right.mean()) / 2)
        if not (is_far_better and _beats(rescaled, is_right)):
            return None
        cause = ", as one with a `Rescaling` layer inside does" * (best == (0, 255))
        scale, offset = _SCALES[best]
        settings = f"{spelled('input_scale')} {scale}"
        settings += f" and {spelled('input_offset')} {offset}" if offset else ""
        return (
            f"{rescaled.mean():.1%} if the data runs from {best[0]} to {best[1]} and not from "
            f"{now[0]} to {now[1]}. The model seems to take that scale{cause}. Give the data so, "
            f"with {settings}."
        )

    def _best_order(self, scores: Array) -> tuple[Array, Array]:
        """Returns the class that each score fits best, and which answers are right that way."""
        answers, truths = self.decision.answers(scores).ravel() * 1, self.answers.ravel() * 1
        # Cross-validate: the order is chosen on one half of the samples, and scored on the other.
        by_class = np.argsort(truths, kind="stable")
        halves, fitted = (by_class[::2], by_class[1::2]), np.zeros(len(truths), bool)
        for chooses, judges in (halves, halves[::-1]):
            order = _matching(answers[chooses], truths[chooses], len(self.names))
            fitted[judges] = order[answers[judges]] == truths[judges]
        as_text, shape = np.argsort(self.names), self.answers.shape
        if (is_right := as_text[answers] == truths).sum() >= fitted.sum():
            return as_text, is_right.reshape(shape)
        return _matching(answers, truths, len(self.names)), fitted.reshape(shape)

    def _order_in_words(self, order: Array) -> str:
        if self.decision.threshold is not None:
            return "with yes and no exchanged. The two classes seem to be in the other order."
        names = [self.names[each] for each in order]
        cause = ", which is how Keras sorts folders" * (names == sorted(self.names))
        return (
            f"if its scores stand for the classes in the order {names}{cause}. Pass "
            f"{spelled('class_names')} in the order of the scores, and number any labels likewise."
        )


def _scale_of(x: Array) -> tuple[int, int] | None:
    return next((each for each in _SCALES if each[0] <= x.min() <= x.max() <= each[1]), None)


def _on_other_scales(x: Array) -> dict[tuple[int, int], Array]:
    """Rescales the first samples, if they are on one of the usual scales."""
    if (now := _scale_of(x)) is None:
        return {}
    shares = (x[:_RESCALED_SAMPLES] - now[0]) / (now[1] - now[0])
    return {(low, high): low + shares * (high - low) for low, high in _SCALES if (low, high) != now}


def _matching(answers: Array, truths: Array, count: int) -> Array:
    from scipy.optimize import linear_sum_assignment

    # The diagonal breaks ties in favour of leaving a class where it is.
    matches = np.eye(count, dtype="float32") / 2
    np.add.at(matches, (answers, truths), 1)
    return np.asarray(linear_sum_assignment(matches, maximize=True)[1])


def _beats(first: Array, second: Array) -> bool:
    """A sign test on the samples that just one of the two gets right."""
    from scipy.stats import binom

    wins, losses = (first & ~second).sum(), (second & ~first).sum()
    return bool(binom.sf(wins - 1, wins + losses, 0.5) < _P_VALUE_TO_REFUSE)


def _as_numbers(labels: Array, class_names: Sequence[str] | None) -> Array:
    if labels.dtype.kind not in "OSU":
        return labels
    numbers = {name: number for number, name in enumerate(class_names or ())}
    if unknown := sorted(set(labels.astype(str).flat) - set(numbers)):
        raise ValueError(
            f"{spelled('verification_labels')} must be numbers, or among the "
            f"{spelled('class_names')}. Received: {[str(each) for each in unknown[:5]]}."
        )
    return np.asarray(np.vectorize(numbers.get)(labels.astype(str)))


def _fits(labels: tuple[int, ...], scores: tuple[int, ...]) -> bool:
    return labels in (scores, (*scores, 1)) or (
        len(scores) > 1 and labels in (scores[:-1], (*scores[:-1], 1))
    )
