"""TensorFlow's mirrored strategies, with a `reduce` that takes what Keras gives it.

To learn the shapes of the data, Keras averages a whole first batch over the replicas, whatever
its nesting, dtypes and split. With several workers it also reduces scalar logs along axis 0.
"""

import functools
from typing import Any

import tensorflow as tf

from keras_capsules._common.types import Tensor

_SUMMABLE = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64)


class _ReducesForKeras(tf.distribute.Strategy):
    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        return tf.nest.map_structure(functools.partial(self._reduce_one, reduce_op, axis), value)

    def _reduce_one(self, reduce_op: Any, axis: int | None, value: Any) -> Tensor:
        first = self.experimental_local_results(value)[0]
        if tf.is_tensor(first) and first.shape.rank == 0:
            axis = None
        elif (
            (reduce_op, axis) == ("MEAN", None)
            and tf.is_tensor(first)
            and not self._has_a_sum(value)
        ):
            return first
        return super().reduce(reduce_op, value, axis)

    def _has_a_sum(self, value: Any) -> bool:
        if not tf.executing_eagerly():
            return True
        if self.experimental_local_results(value)[0].dtype not in _SUMMABLE:
            return False
        sizes = self.gather(self.run(lambda each: tf.shape(each)[:1], (value,)), 0)
        return len(set(sizes.numpy())) == 1


class MirroredStrategy(_ReducesForKeras, tf.distribute.MirroredStrategy):
    """Several devices of one machine."""


class MultiWorkerMirroredStrategy(_ReducesForKeras, tf.distribute.MultiWorkerMirroredStrategy):
    """The devices of all the processes in `TF_CONFIG`."""
