"""Samples as `tf.data` batches, from memory or from disk."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from keras_capsules._common.backend import tensorflow
from keras_capsules._common.types import Array, Tensor
from keras_capsules.datasets._pipeline.augment import augmented
from keras_capsules.datasets._pipeline.host_batches import HostBatches, is_on_disk

if TYPE_CHECKING:
    from keras_capsules.datasets._pipeline.batches import Epochs


def epochs(
    plan: "Epochs", parts: Any, steps: int, round_robin: Array | None, first_epoch: int | None
) -> Any:
    """Implements `Epochs.batches`. `round_robin` holds the indices that balance the classes."""
    tf, y, seed = _tensorflow(), plan.y, plan.seed
    random = tf.random.experimental

    def steps_of(epoch: Tensor) -> Any:
        """Gives each step's rows, and a seed for its distortions."""
        key = tf.stack([tf.constant(seed, "int64"), epoch])
        order = random.stateless_shuffle(tf.range(len(y)), key)
        if round_robin is not None:
            by_class = tf.gather(order, tf.argsort(tf.gather(y, order), stable=True))
            order = random.stateless_shuffle(tf.gather(by_class, round_robin), key + 1)
        rows = tf.data.Dataset.from_tensor_slices(order).batch(plan.batch_size, plan.drop_remainder)
        return rows.enumerate().map(lambda step, at: (at, random.stateless_fold_in(key, step)))

    def batches_of(numbers: Any) -> Any:
        batches = _gathered(numbers.flat_map(steps_of), parts)
        return batches.map(lambda batch, key: augmented(batch, plan.changes, key))

    return _of_each_epoch(batches_of, steps, seed, first_epoch)


def from_host(plan: "Epochs", batches: HostBatches, first_epoch: int | None) -> Any:
    """Wraps batches of two float32 arrays that NumPy makes."""
    tf, steps = _tensorflow(), len(batches)

    def batch(epoch: Tensor, step: Tensor) -> Any:
        x, y = tf.numpy_function(batches.batch_at, [tf.abs(epoch), step], ["float32", "float32"])
        return (
            tf.ensure_shape(x, [None, *plan.x.shape[1:]]),
            tf.ensure_shape(y, [None, *plan.y.shape[1:]]),
        )

    def batches_of(numbers: Any) -> Any:
        pairs = numbers.flat_map(lambda n: tf.data.Dataset.range(steps).map(lambda at: (n, at)))
        return pairs.map(batch)

    return _of_each_epoch(batches_of, steps, plan.seed, first_epoch).prefetch(2)


def _of_each_epoch(
    batches_of: Callable[[Any], Any], steps: int, seed: int, first_epoch: int | None
) -> Any:
    """`batches_of` takes a `tf.data.Dataset` of the numbers of epochs."""
    tf = _tensorflow()
    if first_epoch is not None:
        return batches_of(tf.data.Dataset.counter(first_epoch))
    numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    return batches_of(numbers.take(1)).apply(tf.data.experimental.assert_cardinality(steps))


def shuffled(parts: Any, count: int, batch_size: int, drop_remainder: bool, seed: int) -> Any:
    rows = _tensorflow().data.Dataset.range(count).shuffle(count, seed)
    return _gathered(rows.batch(batch_size, drop_remainder), parts)


def in_order(parts: Any, count: int, batch_size: int, drop_remainder: bool) -> Any:
    rows = _tensorflow().data.Dataset.range(count)
    return _gathered(rows.batch(batch_size, drop_remainder), parts)


def between(parts: Any, limits: Sequence[int]) -> Any:
    tf = _tensorflow()
    spans = tf.data.Dataset.from_tensor_slices((limits[:-1], limits[1:]))
    return _gathered(spans.map(lambda start, stop: tf.range(start, stop)), parts)


def _tensorflow() -> Any:
    return tensorflow("`tf.data`")


def _gathered(rows: Any, parts: Any) -> Any:
    """Turns a `tf.data.Dataset` of row numbers into those rows of each array in a structure.

    If the numbers come paired with something else, so do the batches.
    """
    tf = _tensorflow()
    arrays = tf.nest.flatten(parts)
    files = {at: each for at, each in enumerate(arrays) if is_on_disk(each)}
    layout = tf.nest.map_structure(lambda _: 0, parts)

    def read(at: int, chosen: Tensor, tensor: Tensor) -> Tensor:
        if at not in files:
            return tf.gather(tensor, chosen)
        images = tf.numpy_function(files[at].__getitem__, [chosen], "float32")
        return tf.ensure_shape(images, [*chosen.shape, *files[at].shape[1:]])

    def batch(chosen: Any, tensors: tuple[Tensor, ...]) -> Any:
        if isinstance(chosen, tuple):
            return batch(chosen[0], tensors), chosen[1]
        return tf.nest.pack_sequence_as(
            layout, [read(at, chosen, x) for at, x in enumerate(tensors)]
        )

    # The arrays go in as a dataset, since TensorFlow never frees a tensor that `map` captures.
    whole = tuple(0 if at in files else each for at, each in enumerate(arrays))
    return tf.data.Dataset.zip(rows, tf.data.Dataset.from_tensors(whole).repeat()).map(batch)
