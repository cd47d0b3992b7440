"""A training step that gives the same answer on any number of `tf.distribute` replicas.

JAX needs none of this: its compiler splits one program over the devices.
"""

from typing import Any

import keras
from keras import ops

from keras_capsules._common.backend import num_replicas, tensorflow
from keras_capsules._common.types import Tensor


def train_step_on_replica(model: keras.Model, data: Any) -> Any:
    """Does what Keras's step does, but for two things.

    Keras weights all replicas alike however many samples they got, and it clips gradients and
    looks for overflow in each replica's share alone.
    """
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    with _tensorflow().GradientTape() as tape:
        outputs = model(x, training=True)
        loss = model._compute_loss(x, y, outputs, sample_weight, True)
        scaled = model.optimizer.scale_loss(_by_share_of_batch(loss, x))
    # Keras has divided each replica's loss by their number.
    tracker = next(metric for metric in model.metrics if metric.name == "loss")
    tracker.update_state(loss * num_replicas(), sample_weight=_count(x))
    if weights := model.trainable_weights:
        model.optimizer.apply(
            _all_reduced(tape.gradient(scaled, weights), model.optimizer), weights
        )
    return model.compute_metrics(x, y, outputs, sample_weight)


def sum_over_replicas(values: Tensor) -> Tensor:
    replica = _tensorflow().distribute.get_replica_context() if num_replicas() > 1 else None
    return values if replica is None else replica.all_reduce("SUM", values)


def rows_of_all_replicas(rows: Tensor) -> Tensor:
    """TensorFlow's gradient of this is wrong if the replicas have different numbers of rows."""
    replica = _tensorflow().distribute.get_replica_context() if num_replicas() > 1 else None
    return rows if replica is None else replica.all_gather(rows, 0)


def _count(x: Any) -> Tensor:
    return ops.shape(keras.tree.flatten(x)[0])[0]


def _by_share_of_batch(loss: Tensor, x: Any) -> Tensor:
    count = ops.cast(_count(x), loss.dtype)
    return loss * (num_replicas() * count / sum_over_replicas(count))


def _all_reduced(gradients: list[Tensor | None], optimizer: keras.Optimizer) -> list[Tensor | None]:
    """All-reduces gradients ahead of clipping or a check for overflow.

    All replicas but the first pass on zeros, since the optimizer sums them again.
    """
    needs_total = isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or any(
        (optimizer.clipnorm, optimizer.global_clipnorm, optimizer.clipvalue)
    )
    if not needs_total:
        return gradients
    tf = _tensorflow()
    present = [tf.convert_to_tensor(each) for each in gradients if each is not None]
    sums = iter(sum_over_replicas(present))
    # Multiplying by zero keeps an infinity visible as NaN, so all replicas skip an overflowing step
    # together.
    is_first = ops.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
    return [None if x is None else next(sums) * ops.cast(is_first, x.dtype) for x in gradients]


def _tensorflow() -> Any:
    return tensorflow("`tf.distribute`")
