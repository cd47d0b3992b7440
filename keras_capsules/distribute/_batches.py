"""Arrays as batches that divide among the replicas."""

import math
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from keras_capsules._common.arguments import boolean, invalid, positive_int
from keras_capsules._common.backend import is_on_tensorflow, tensorflow
from keras_capsules._common.types import Strategy
from keras_capsules.datasets._pipeline.batches import Epochs, between, shuffled
from keras_capsules.distribute._workers import data_parallel, num_replicas


def batches(
    strategy: Strategy,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int = 64,
    training: bool = True,
    seed: int = 0,
) -> Any:
    """Returns batches for `fit`, of which each replica will take its own part.

    They are a `tf.data.Dataset` on TensorFlow, and a `keras.utils.PyDataset` on other backends.

    Args:
        strategy: What `get_strategy` gave, or on JAX a `keras.distribution.DataParallel`.
        x: An array or `ImageFiles`, or a list or dict of them, as are `y` and `sample_weight`.
        batch_size: Over all replicas together. It must divide among them.
        training: Shuffle anew for each epoch and, on several replicas, drop the short last
            batch. Otherwise keep every sample, in order. TensorFlow then leaves no replica
            without one, which takes up to `replicas ** 2` samples in all.
        seed: Of the shuffling. All workers must pass the same.

    Example:
        >>> strategy = kc.distribute.get_strategy()
        >>> len(kc.distribute.batches(strategy, np.ones((10, 4)), np.arange(10), batch_size=4))
        3
    """
    if y is None and sample_weight is not None:
        fix = "A model without labels ignores them, so pass zeros."
        raise invalid("y", "given along with `sample_weight`", y, fix)
    parts = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
    parts = keras.tree.lists_to_tuples((x,) if y is None else parts)
    count = _count(parts)
    if boolean("training", training):
        dropping = drops_last_batch(strategy, batch_size, count)
        return sharded(shuffled(parts, batch_size, dropping, seed, data_parallel(strategy)))

    check_batch_size(strategy, batch_size)
    starts = list(range(0, count, batch_size))
    # A very short last batch joins the one before it, since oneDNN's convolutions fail on a replica
    # that gets no sample.
    replicas = num_replicas(strategy) if is_on_tensorflow() else 1
    while len(starts) > 1 and _leaves_one_empty(count - starts[-1], replicas):
        starts.pop()
    return sharded(between(parts, [*starts, count], data_parallel(strategy)))


def endless_batches(
    strategy: Strategy,
    x: Any,
    y: Any,
    *,
    batch_size: int,
    seed: int,
    first_epoch: int,
    augment: Collection[str] = (),
    balance: bool = False,
) -> Any:
    """Returns epoch after epoch, each in an order that does not depend on where a run began."""
    dropping = drops_last_batch(strategy, batch_size, len(x))
    epochs = Epochs(x, y, batch_size, dropping, augment, balance, seed)
    return sharded(epochs.batches(first_epoch, data_parallel(strategy)))


def steps_per_epoch(strategy: Strategy, batch_size: int, count: int) -> int:
    rounded = math.floor if drops_last_batch(strategy, batch_size, count) else math.ceil
    return rounded(count / batch_size)


def check_batch_size(strategy: Strategy, batch_size: int) -> None:
    replicas = num_replicas(strategy)
    if positive_int("batch_size", batch_size) % replicas:
        fix = f"Try {math.ceil(batch_size / replicas) * replicas}."
        raise invalid("batch_size", f"a multiple of the {replicas} replicas", batch_size, fix)


def drops_last_batch(strategy: Strategy, batch_size: int, count: int) -> bool:
    """Also checks that training on `count` samples would take a step."""
    check_batch_size(strategy, batch_size)
    if num_replicas(strategy) > 1 and count < batch_size:
        allowed = f"at most the {count} samples, since several replicas drop a short batch"
        raise invalid("batch_size", allowed, batch_size)
    return num_replicas(strategy) > 1


def sharded(dataset: Any) -> Any:
    """Shards each batch among the workers. TensorFlow would first try to shard by files."""
    if not is_on_tensorflow():
        return dataset
    tf = tensorflow("`tf.data`")
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return dataset.with_options(options)


def _count(parts: Any) -> int:
    shapes = [tuple(np.shape(each)) for each in keras.tree.flatten(parts)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            "`x`, `y` and `sample_weight` must be arrays with the same number of samples, at "
            f"least one. Received: shapes {shapes[:6]}. Turn a list of samples into an array."
        )
    return int(shapes[0][0])


def _leaves_one_empty(count: int, replicas: int) -> bool:
    return (replicas - 1) * math.ceil(count / replicas) >= count
