"""Samples as NumPy batches, for the backends that may have no `tf.data`."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_capsules._common.data_parallel import placed
from keras_capsules._common.types import Array
from keras_capsules.datasets._images.image_files import ImageFiles
from keras_capsules.datasets._masks.rasters import Tiles
from keras_capsules.datasets._pipeline.augment import augmented_on_host
from keras_capsules.datasets._pipeline.disk_array import DiskArray


class HostBatches(keras.utils.PyDataset):
    """Rows of arrays, in an order and with changes that follow from a seed and the epoch.

    Args:
        parts: An array or `ImageFiles`, or a tuple or dict of them.
        limits: Where each batch of an epoch starts, and where the last one stops.
        order: Draws an epoch's row numbers. None keeps the rows in order.
        changes: What `augment` names. The parts are then those of `augmented`.
        first_epoch: If given, the batches start with this epoch and never end.
        distribution: A `DataParallel`, on whose devices the batches then go.

    Attributes:
        batch_sizes: All that occur, so that a model can tell whether they divide.
    """

    def __init__(
        self,
        parts: Any,
        limits: Sequence[int],
        order: Callable[[np.random.Generator], Array] | None = None,
        *,
        changes: Collection[str] = (),
        seed: int = 0,
        first_epoch: int | None = None,
        distribution: Any = None,
    ) -> None:
        super().__init__()
        self._parts = keras.tree.map_structure(_indexable, parts)
        self._limits, self._steps = limits, len(limits) - 1
        self._order, self._changes, self._distribution = order, changes, distribution
        # NumPy refuses a negative seed, which TensorFlow takes.
        self._seed, self._first_epoch, self._epoch = seed % 2**64, first_epoch, 0
        self._drawn: tuple[int, Array] | None = None
        self.batch_sizes = set(np.diff(limits).tolist())

    @property
    def num_batches(self) -> int | None:
        return self._steps if self._first_epoch is None else None

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        self.on_epoch_begin()
        yield from super().__iter__()

    def __getitem__(self, index: int) -> Any:
        batch = self.whole_batch(index)
        return keras.tree.map_structure(lambda each: placed(each, self._distribution), batch)

    def whole_batch(self, index: int) -> Any:
        """Returns NumPy arrays, not yet divided among devices or processes."""
        if self._first_epoch is None:
            epoch, step = self._epoch, range(self._steps)[index]
        else:
            epoch, step = divmod(self._first_epoch * self._steps + index, self._steps)
        return self.batch_at(epoch, step)

    def batch_at(self, epoch: int, step: int) -> Any:
        rows = self._rows(epoch, *self._limits[step : step + 2])
        batch = keras.tree.map_structure(lambda each: each[rows], self._parts)
        if self._changes:
            rng = np.random.default_rng([self._seed, epoch, step + 1])
            batch = augmented_on_host(batch, self._changes, rng)
        return batch

    def on_epoch_begin(self) -> None:
        self._epoch += 1

    def _rows(self, epoch: int, start: int, stop: int) -> Array:
        if self._order is None:
            return np.arange(start, stop)
        drawn = self._drawn
        if drawn is None or drawn[0] != epoch:
            drawn = self._drawn = epoch, self._order(np.random.default_rng([self._seed, epoch]))
        return drawn[1][start:stop]


def batch_limits(count: int, batch_size: int, drop_remainder: bool = False) -> list[int]:
    steps = count // batch_size if drop_remainder else math.ceil(count / batch_size)
    return [min(step * batch_size, count) for step in range(steps + 1)]


def is_on_disk(values: Any) -> bool:
    return isinstance(values, ImageFiles | DiskArray | Tiles)


def _indexable(values: Any) -> Any:
    return values if is_on_disk(values) else np.asarray(values)
