"""Samples as `tf.data` batches, from memory or from disk."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from keras_capsules._common.backend import tensorflow
from keras_capsules._common.types import Array, Tensor
from keras_capsules.datasets._images.image_files import ImageFiles
from keras_capsules.datasets._pipeline.augment import augmented
from keras_capsules.datasets._pipeline.disk_array import DiskArray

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
    files = {at: each for at, each in enumerate(arrays) if isinstance(each, ImageFiles | DiskArray)}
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
