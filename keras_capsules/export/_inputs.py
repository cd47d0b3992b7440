"""A model's inputs, and sample data to match them."""

import inspect
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules._common.inputs import given_name
from keras_capsules._common.types import Array
from keras_capsules.export._array_checks import check_equal_counts, checked_samples
from keras_capsules.export._report import ExportWarning

Samples = dict[str, Array]

# A stream may never end.
_MAX_STREAMED_SAMPLES = 2000
_RANDOM_SAMPLES = 32


@dataclass(frozen=True)
class _Input:
    name: str
    shape: tuple[int | None, ...] | None
    dtype: str = "float32"

    @property
    def is_float(self) -> bool:
        return bool(keras.backend.is_float_dtype(self.dtype))

    @property
    def file_dtype(self) -> str:
        return "float32" if self.is_float else self.dtype


class ModelInputs:
    """Translates between what a model takes and the named arrays that a file takes.

    Attributes:
        structure: The names, arranged as the model takes their values.
    """

    def __init__(self, model: keras.Model) -> None:
        # The video segmenter also takes strings, and turns them into its declared tokens.
        self._as_declared = getattr(model, "_as_declared_inputs", lambda batch: batch)
        tensors = getattr(model, "inputs", None)
        if not tensors:
            # A subclassed model declares no inputs, so their shapes have to come from the data.
            self.structure: Any = _structure_as_built(model)
            self._inputs = [_Input(name, None) for name in keras.tree.flatten(self.structure)]
            return
        structure = tensors[0] if len(tensors) == 1 else model.input
        if isinstance(getattr(model, "input", None), Mapping):
            structure = model.input
        if isinstance(structure, Mapping):
            self.structure = {key: key for key in structure}
        else:
            names = [given_name(each) or f"input_{index}" for index, each in enumerate(tensors)]
            self.structure = keras.tree.pack_sequence_as(structure, names)
        pairs = zip(*map(keras.tree.flatten, (self.structure, structure)), strict=True)
        self._inputs = [_Input(name, each.shape[1:], each.dtype) for name, each in pairs]

    def samples(self, argument: str, data: Any) -> Samples:
        """Checks a user's arrays, or stream of batches, against the inputs."""
        if inspect.isroutine(data):
            data = data()
        if is_lazy_data(data):
            samples = self._read_stream(argument, data)
        else:
            samples = self._read_batch(argument, data)
        if not samples or count_samples(samples) == 0:
            raise ValueError(f"{spelled(argument)} must hold at least one sample. Received: none.")
        return samples

    def random_samples(self) -> Samples:
        """Makes samples from 0 to 1, for a check when the user has given no data."""
        rng = np.random.default_rng(0)
        samples = {}
        for each in self._inputs:
            if each.shape is None or None in each.shape:
                raise ValueError(
                    f"A TFLite file has fixed sizes, and those of the input '{each.name}' "
                    f"are unknown: {each.shape}. Pass samples as {spelled('verification_data')}."
                )
            values = rng.random((_RANDOM_SAMPLES, *filter(None, each.shape)))
            samples[each.name] = (values if each.is_float else values.round()).astype(
                each.file_dtype
            )
        return samples

    def _read_batch(self, argument: str, batch: Any) -> Samples:
        names = [each.name for each in self._inputs]
        batch = self._as_declared(batch)
        if isinstance(batch, Mapping):
            named = dict(batch)
        elif len(names) > 1 and isinstance(batch, list | tuple):
            named = dict(zip(names, _unnested(batch, len(names)), strict=False))
        else:
            named = {names[0]: batch}
        if set(named) != set(names):
            received = f"keys {list(batch)}" if isinstance(batch, Mapping) else "one array"
            raise ValueError(
                f"{spelled(argument)} must have an array for each of the model's inputs, "
                f"{names}. Received: {received}."
            )
        samples = {}
        for each in self._inputs:
            values = checked_samples(argument, named[each.name], each.shape)
            if each.shape is None and values.dtype.kind in "ib":
                each = replace(each, dtype="int32" if values.dtype.kind == "i" else "bool")
            samples[each.name] = _as_input(argument, values, each)
        check_equal_counts(argument, samples)
        return samples

    def _read_stream(self, argument: str, stream: Any) -> Samples:
        if isinstance(stream, keras.utils.PyDataset):
            steps = itertools.islice(itertools.count(), stream.num_batches)
            stream = map(stream.__getitem__, steps)
        batches = []
        count = 0
        for batch in stream:
            # As in `fit`, a tuple is (x, y). TFLite's own generators yield [x].
            if isinstance(batch, tuple) or (isinstance(batch, list) and len(batch) == 1):
                batch = batch[0]
            batches.append(self._read_batch(argument, batch))
            count += count_samples(batches[-1])
            if count >= _MAX_STREAMED_SAMPLES:
                break
        names = batches[0] if batches else ()
        return {name: np.concatenate([each[name] for each in batches]) for name in names}


def _structure_as_built(model: keras.Model) -> Any:
    config = model.get_build_config() or {}
    shapes = config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), None)
    if isinstance(shapes, Mapping):
        return {key: key for key in shapes}
    if shapes and isinstance(shapes[0], list | tuple):
        return [f"input_{index}" for index in range(len(shapes))]
    return "input_0"


def _unnested(batch: Sequence[Any], count: int) -> list[Any]:
    """Flattens dicts of capsules. If that gives the wrong count, the batch is one array."""
    arrays = [
        array
        for each in batch
        for array in ([each[key] for key in sorted(each)] if isinstance(each, Mapping) else [each])
    ]
    return arrays if len(arrays) == count else [batch]


def is_lazy_data(data: Any) -> bool:
    is_lazy = inspect.isroutine(data) or hasattr(data, "element_spec")
    return is_lazy or isinstance(data, Iterator | keras.utils.PyDataset)


def count_samples(samples: Samples) -> int:
    return len(next(iter(samples.values())))


def _as_input(argument: str, values: Array, model_input: _Input) -> Array:
    converted = values.astype(model_input.file_dtype)
    if not model_input.is_float and np.any(converted != values):
        raise ValueError(
            f"{spelled(argument)} must hold whole numbers that fit the model's {model_input.dtype} "
            f"input. Received: {values.dtype} values from {values.min():g} to {values.max():g}."
        )
    # The comparison cannot reveal this mistake, since both models get the same data.
    if model_input.is_float and values.dtype.kind == "u" and values.max(initial=0) > 1:
        warnings.warn(
            f"{spelled(argument)} holds raw {values.dtype} values, and the model takes floats. If "
            "it was trained on pixels in 0..1, pass `x / 255`, or the file will be useless. If "
            'it was trained on raw values, pass `x.astype("float32")`.',
            ExportWarning,
            stacklevel=2,
        )
    return converted
