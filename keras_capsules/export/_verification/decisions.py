"""What an application decides from an output: the top class, or yes and no for each score."""

from dataclasses import dataclass

import keras
import numpy as np

from keras_capsules._common.export_hooks import output_info
from keras_capsules._common.types import Array
from keras_capsules.export._inputs import Samples

# As a model's last layer, these give a score for each class, also at each token or pixel.
_KERAS_HEADS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D, keras.layers.Dense)
_MAX_IMAGE_CHANNELS = 4
# Scores are multi-label if this share of the rows has several above 0.5.
_MULTI_LABEL_SHARE = 0.05
# Up to this many columns may each have their own unit. More are taken as features.
_MAX_SEPARATE_COLUMNS = 32


@dataclass(frozen=True)
class Decision:
    """A rule that turns scores into answers.

    Attributes:
        threshold: Each score above it is a yes. None takes the top class instead.
        is_mask: Whether the scores are pixels, most of them background.
        is_certain: False for a rule that an application merely might use. Only the loss of most
            of a class counts against the file then.
    """

    threshold: float | None = None
    is_mask: bool = False
    is_certain: bool = True

    def answers(self, scores: Array) -> Array:
        return np.asarray(scores.argmax(-1) if self.threshold is None else scores > self.threshold)

    def positives(self, scores: Array) -> Array:
        """Returns `(decisions, classes)`, True where a class is found."""
        rows = scores.reshape(-1, scores.shape[-1] if scores.ndim > 1 else 1)
        answers = self.answers(rows)
        return answers[:, None] == np.arange(rows.shape[1]) if self.threshold is None else answers


@dataclass(frozen=True)
class OutputKind:
    """How to judge an output.

    Attributes:
        decisions: The rules that an application may use on it.
        has_separate_columns: Whether each column has a spread of its own. Class scores share one,
            since the score of a class that the samples lack barely varies.
    """

    decisions: tuple[Decision, ...]
    has_separate_columns: bool = False


def output_kinds(model: keras.Model, outputs: Samples, num_names: int) -> dict[str, OutputKind]:
    info = output_info(model)
    if info.kind == "mask":
        return dict.fromkeys(outputs, OutputKind((Decision(0.5, is_mask=True),)))
    if info.kind == "pixel_scores":
        return dict.fromkeys(outputs, OutputKind((Decision(),)))
    if info.kind == "anomaly_score" or info.threshold is not None:
        rules = () if info.threshold is None else (Decision(info.threshold),)
        return dict.fromkeys(outputs, OutputKind(rules))
    heads = last_layers(model, list(outputs))
    return {
        name: _kind(scores, heads.get(name), num_names, is_alone=len(outputs) == 1)
        for name, scores in outputs.items()
    }


def _kind(scores: Array, head: keras.Layer | None, num_names: int, *, is_alone: bool) -> OutputKind:
    width = scores.shape[-1] if scores.ndim > 1 else 1
    is_from_0_to_1 = bool(0 <= scores.min() <= scores.max() <= 1)
    activation = getattr(head, "activation", None)
    is_linear = activation is keras.activations.linear
    is_sigmoid = activation is keras.activations.sigmoid
    is_class_head = isinstance(head, _KERAS_HEADS) or output_info(head).kind == "class_scores"
    is_image = scores.ndim > 3 and width <= _MAX_IMAGE_CHANNELS and (is_linear or is_sigmoid)

    is_probability = is_sigmoid or (width == 1 and is_from_0_to_1 and scores.ndim <= 2)
    # Outside 0..1, the scores may be logits.
    rules = [Decision(0.5 if is_from_0_to_1 else 0, is_certain=is_probability and not is_linear)]
    if width > 1:
        is_multi_label = is_sigmoid and np.mean((scores > 0.5).sum(-1) > 1) >= _MULTI_LABEL_SHARE
        sums_to_one = is_from_0_to_1 and np.allclose(scores.sum(-1), 1, atol=1e-3)
        is_placed_as_scores = scores.ndim == 2 or (is_class_head and not is_image)
        is_scores = width == num_names or sums_to_one
        is_scores |= is_placed_as_scores and (is_alone or is_from_0_to_1)
        if not is_multi_label:
            rules.append(Decision(is_certain=bool(is_scores)))
    is_separate = is_linear or (not is_from_0_to_1 and width <= _MAX_SEPARATE_COLUMNS)
    # No application takes a top class or a threshold from features, poses or images.
    may_decide = scores.ndim <= 2 or is_class_head
    return OutputKind(tuple(each for each in rules if each.is_certain or may_decide), is_separate)


def last_layers(model: keras.Model, names: list[str]) -> dict[str, keras.Layer]:
    """Finds the layer behind each output, where the model is a graph of layers."""
    if isinstance(model, keras.Sequential):
        found = {names[0]: model.layers[-1]} if len(names) == 1 else {}
    elif isinstance(model, keras.Function):
        is_dict = isinstance(model.output, dict) and set(model.output) == set(names)
        ends = model.output if is_dict else {f"output_{i}": x for i, x in enumerate(model.outputs)}
        layers = {id(getattr(each, "output", None)): each for each in model.layers}
        found = {name: layers[id(ends[name])] for name in names if id(ends.get(name)) in layers}
    else:
        found = {}
    return {name: _innermost(layer) for name, layer in found.items()}


def _innermost(layer: keras.Layer) -> keras.Layer:
    if isinstance(layer, keras.layers.TimeDistributed):
        return _innermost(layer.layer)
    return _innermost(layer.layers[-1]) if isinstance(layer, keras.Sequential) else layer
