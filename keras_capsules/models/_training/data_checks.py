"""Looks at training data on the host, where an error can still be explained."""

import inspect
import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np

from keras_capsules._common.inputs import only_input
from keras_capsules._common.labels import check_label_shape, check_labels, holds_class_numbers
from keras_capsules._common.types import Shape, Tensor
from keras_capsules.models._training.streams import first_batch

# How far pixels may leave the expected range, in units of it, before a warning and before an error.
_OVERSHOOT_TO_WARN = 0.5
_OVERSHOOT_TO_REFUSE = 10.0
_RESCALE = (
    "Rescale the images (for 0..255 and a decoder of 0..1, `x / 255`), or build the model "
    "with `decoder=False`."
)


@dataclass(frozen=True)
class Preview:
    """What can be seen of some data without using any of it up.

    Attributes:
        x: What to hand on to Keras in place of the `x` that was previewed.
        inputs: All of an array, a stream's first batch, or only its `TensorSpec`. None
            if nothing can be seen.
        labels: Likewise.
    """

    x: Any
    inputs: Any = None
    labels: Any = None

    @property
    def has_values(self) -> bool:
        return self.inputs is not None and not hasattr(self.inputs, "is_compatible_with")

    def for_one_input(self, model: keras.Model) -> Self:
        return replace(self, inputs=only_input(self.inputs, model))


def preview(x: Any, y: Any) -> Preview:
    if isinstance(x, keras.utils.PyDataset):
        batch = first_batch(x)
    elif inspect.isgenerator(x):
        first = list(itertools.islice(x, 1))
        batch, x = next(iter(first), None), (each for each in itertools.chain(first, x))
    elif hasattr(x, "element_spec") and hasattr(x, "take"):
        # A dataset of unknown length may wrap a source that can be read only once.
        batch = next(iter(x)) if x.cardinality() > 0 else x.element_spec
    elif hasattr(x, "element_spec") or hasattr(x, "batch_sampler"):
        # A distributed dataset or a PyTorch loader. The loss still checks its labels.
        batch = None
    else:
        batch = (x, y)
    inputs, labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
    return Preview(x, inputs, labels)


def check_targets(data: Preview, num_classes: int) -> None:
    if isinstance(data.labels, Mapping):
        _check_objects(data, num_classes)
        return
    if data.labels is None or isinstance(data.labels, tuple):
        received = "no labels" if data.labels is None else f"a {type(data.labels).__name__}"
        raise ValueError(
            "CapsuleClassifier needs one array of labels: pass `y`, or a dataset of "
            f"(x, y) batches. Received: {received}."
        )
    if data.has_values:
        check_labels(np.asarray(data.labels), (None, num_classes))
    elif data.labels.shape.rank is not None:
        check_label_shape(tuple(data.labels.shape), (None, num_classes))


def _check_objects(data: Preview, num_classes: int) -> None:
    shapes = {key: tuple(np.shape(each)) for key, each in data.labels.items()}
    labels, objects = shapes.get("labels", ()), shapes.get("objects", ())
    image = tuple(np.shape(data.inputs))[1:]
    if len(shapes) != 2 or len(labels) != 2 or not labels[1] or objects != (*labels, *image):
        raise ValueError(
            "CapsuleClassifier needs one array of labels or, for several objects in an image, a "
            'dict of "labels", (batch, objects), and "objects", (batch, objects, '
            f"{', '.join(map(str, image))}). Received: a dict of shapes {shapes}."
        )
    if data.has_values:
        check_labels(np.asarray(data.labels["labels"]), (*labels, num_classes))


def check_same_label_form(training: Preview, validation: Preview, scores_shape: Shape) -> None:
    """Refuses mixed forms of labels, since Keras picks its "accuracy" for the first alone."""
    if not (training.has_values and validation.has_values):
        return
    shapes = [
        tuple(scores_shape if isinstance(each.labels, Mapping) else np.shape(each.labels))
        for each in (training, validation)
    ]
    if len({holds_class_numbers(shape, scores_shape) for shape in shapes}) > 1:
        raise ValueError(
            "`validation_data` must have labels in the same form as the training data: both "
            f"integers, or both one-hot. Received: shapes {shapes[0]} and {shapes[1]}. "
            "Convert one, for example with `keras.utils.to_categorical`."
        )


def with_pixels_checked(
    data: Preview, model: keras.Model, low: float, high: float, fix: str = _RESCALE
) -> Any:
    """Returns `data.x`, checked now if it can be seen, and otherwise as it is read."""
    rule = f"The decoder draws pixels from {low:g} to {high:g}, so `x` must be on that scale."
    if not data.has_values:
        slack = _OVERSHOOT_TO_REFUSE * (high - low)
        return _asserting_range(data.x, model, low - slack, high + slack, f"{rule} {fix}")
    pixels = np.asarray(data.inputs)
    least, most = (float(pixels.min()), float(pixels.max())) if pixels.size else (low, high)
    overshoot = max(low - least, most - high) / (high - low)
    message = f"{rule} Received: values from {least:g} to {most:g}. {fix}"
    if overshoot > _OVERSHOOT_TO_REFUSE:
        raise ValueError(message)
    if overshoot > _OVERSHOOT_TO_WARN:
        warnings.warn(message, stacklevel=4)
    return data.x


def _asserting_range(
    dataset: Any, model: keras.Model, low: float, high: float, message: str
) -> Any:
    """Checks within the input pipeline, which XLA does not compile."""
    import tensorflow as tf

    def check(*batch: Tensor) -> tuple[Tensor, ...]:
        pixels = tf.cast(only_input(batch[0], model), "float32")
        tf.debugging.Assert(~tf.reduce_any((pixels < low) | (pixels > high)), [message])
        return batch

    return dataset.map(check)
