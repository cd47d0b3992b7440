"""Samples as batches: a `tf.data.Dataset` on TensorFlow, and a `keras.utils.PyDataset` elsewhere.

`tf.distribute` needs the first, and a hosted TPU has no TensorFlow to make it with.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules._common.backend import is_on_tensorflow
from keras_capsules._common.types import Array
from keras_capsules.datasets._images.image_files import without_antialiasing
from keras_capsules.datasets._masks.rasters import Tiles
from keras_capsules.datasets._pipeline import tf_batches
from keras_capsules.datasets._pipeline.host_batches import HostBatches, batch_limits
from keras_capsules.datasets._pipeline.patches import PatchBatches, check_patch_options


@dataclass(frozen=True)
class Epochs:
    """Training batches whose order and distortions follow from a seed and an epoch's number."""

    x: Any
    y: Array
    batch_size: int
    drop_remainder: bool
    changes: Collection[str]
    balance: bool
    seed: int

    def batches(self, first_epoch: int | None = None, distribution: Any = None) -> Any:
        """Gives a new epoch on each iteration or, with `first_epoch`, endless epochs."""
        limits = batch_limits(len(self.y), self.batch_size, self.drop_remainder)
        if isinstance(self.x, Tiles):
            return self._patches(limits, first_epoch, distribution)
        round_robin = _round_robin(self.y) if self.balance else None
        parts: tuple[Any, ...] = (self.x, self.y)
        if "resize_filter" in self.changes:
            parts += (without_antialiasing(self.x),)
        if is_on_tensorflow():
            return tf_batches.epochs(self, parts, len(limits) - 1, round_robin, first_epoch)

        def order(rng: np.random.Generator) -> Array:
            rows = rng.permutation(len(self.y))
            if round_robin is None:
                return rows
            return rng.permutation(rows[np.argsort(self.y[rows], kind="stable")][round_robin])

        return HostBatches(
            parts,
            limits,
            order,
            changes=self.changes,
            seed=self.seed,
            first_epoch=first_epoch,
            distribution=distribution,
        )

    def _patches(self, limits: list[int], first_epoch: int | None, distribution: Any) -> Any:
        check_patch_options(self.changes, balance=self.balance)
        patches = PatchBatches(
            (self.x, self.y),
            limits,
            lambda rng: rng.permutation(len(self.y)),
            changes=self.changes,
            seed=self.seed,
            first_epoch=first_epoch,
            distribution=distribution,
        )
        return tf_batches.from_host(self, patches, first_epoch) if is_on_tensorflow() else patches


def shuffled(
    parts: Any, batch_size: int, drop_remainder: bool, seed: int, distribution: Any = None
) -> Any:
    """Batches a structure of arrays, in a new order for each epoch."""
    count = _count(parts)
    if is_on_tensorflow():
        return tf_batches.shuffled(parts, count, batch_size, drop_remainder, seed)
    limits = batch_limits(count, batch_size, drop_remainder)
    return HostBatches(
        parts, limits, lambda rng: rng.permutation(count), seed=seed, distribution=distribution
    )


def in_order(parts: Any, batch_size: int, drop_remainder: bool = False) -> Any:
    """Batches a structure of arrays."""
    if is_on_tensorflow():
        return tf_batches.in_order(parts, _count(parts), batch_size, drop_remainder)
    return HostBatches(parts, batch_limits(_count(parts), batch_size, drop_remainder))


def between(parts: Any, limits: Sequence[int], distribution: Any = None) -> Any:
    """Gives the rows from each limit to the next as a batch."""
    if is_on_tensorflow():
        return tf_batches.between(parts, limits)
    return HostBatches(parts, limits, distribution=distribution)


def _count(parts: Any) -> int:
    return len(keras.tree.flatten(parts)[0])


def _round_robin(labels: Array) -> Array:
    """Returns indices into the rows sorted by class, which take one sample from each class in turn.

    No sample repeats before its class runs out.
    """
    if labels.ndim > 1:
        raise ValueError(f"{spelled('balance')} needs one label for each image. Leave it out.")
    _, counts = np.unique(labels, return_counts=True)
    rounds, classes = np.divmod(np.arange(len(labels)), len(counts))
    return np.asarray((np.cumsum(counts) - counts)[classes] + rounds % counts[classes])
