"""Changing every batch of whatever `fit` takes."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import keras

# Takes and gives x, y and sample weights, of which the last two may be None.
Change = Callable[[Any, Any, Any], tuple[Any, Any, Any]]


def is_stream(x: Any) -> bool:
    kinds = hasattr(x, "element_spec") or hasattr(x, "batch_sampler")
    return kinds or isinstance(x, keras.utils.PyDataset) or inspect.isgenerator(x)


def first_batch(dataset: keras.utils.PyDataset) -> Any:
    """Returns the first batch on the host. Indexing would shard it over the devices."""
    return dataset.whole_batch(0) if hasattr(dataset, "whole_batch") else dataset[0]


def changed_stream(stream: Any, change: Change) -> Any:
    """Applies `change` to every batch.

    The first batch is changed at once, so that an error in it is not buried in one of the
    backend's.
    """

    def change_batch(*batch: Any) -> Any:
        parts = keras.utils.unpack_x_y_sample_weight(batch[0] if len(batch) == 1 else batch)
        x, y, sample_weight = change(*parts)
        return (x,) if y is None else keras.utils.pack_x_y_sample_weight(x, y, sample_weight)

    if isinstance(stream, keras.utils.PyDataset):
        change_batch(first_batch(stream))
        return _ChangedPyDataset(stream, change_batch)
    if inspect.isgenerator(stream):
        first = [change_batch(each) for each in itertools.islice(stream, 1)]
        return (each for each in itertools.chain(first, map(change_batch, stream)))
    # A distributed dataset or a PyTorch loader has no `map`, so it must already be in this form.
    return stream.map(change_batch) if hasattr(stream, "map") else stream


class _ChangedPyDataset(keras.utils.PyDataset):
    def __init__(self, source: keras.utils.PyDataset, change: Callable[[Any], Any]) -> None:
        # Never use processes, since `change` may run TensorFlow, which does not survive a fork.
        super().__init__(workers=source.workers, max_queue_size=source.max_queue_size)
        self._source, self._change = source, change
        self.batch_sizes = getattr(source, "batch_sizes", None)

    def __getitem__(self, index: int) -> Any:
        return self._change(self._source[index])

    @property
    def num_batches(self) -> Any:
        return self._source.num_batches

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()
