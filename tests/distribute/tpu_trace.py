"""Traces the named families under TensorFlow's real `TPUStrategy`, on two logical CPUs.

Only the resolver and the start of the TPU are stand-ins. Nothing is run: a CPU has no kernel for
the replicated computation.
"""

import json
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import keras_capsules as kc

CORES = 2


class CpuAsTpu(str):
    """A CPU's name, which passes the strategy's test for a TPU's."""

    __slots__ = ()

    def __contains__(self, part):
        return part == "device:TPU:" or super().__contains__(part)


class StubResolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
    def __init__(self, tpu):
        super().__init__(tf.train.ClusterSpec({}), num_accelerators={"TPU": CORES})
        self.tpu_hardware_feature = None

    def get_tpu_system_metadata(self):
        names = (f"/job:localhost/replica:0/task:0/device:CPU:{each}" for each in range(CORES))
        devices = [mock.Mock(device_type="TPU") for _ in range(CORES)]
        for device, name in zip(devices, names, strict=True):
            device.name = CpuAsTpu(name)
        return tf.tpu.experimental.TPUSystemMetadata(CORES, 1, CORES, None, devices)

    def get_master(self):
        return ""


def facts(name, strategy):
    from tests.distribute.families import compiled, data

    with strategy.scope():
        model = compiled(name, keras.optimizers.AdamW(global_clipnorm=1.0))
        x, y = data(name, 8)
        model._symbolic_build(data_batch=(x,) if y is None else (x, y))
    batches = kc.distribute.batches(strategy, x, y, batch_size=8)
    spec = strategy.experimental_distribute_dataset(batches).element_spec
    model.make_train_function()

    @tf.function(autograph=False)
    def step(batch):
        """What `fit` runs."""
        return model.train_function(iter([batch]))

    graph = step.get_concrete_function(spec).graph.as_graph_def(add_shapes=True)
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    types = {tf.as_dtype(x.attr["T"].type).name for x in nodes if x.attr["T"].type}
    # This op lists the axes to sum over. XLA folds it, since it depends on shapes alone.
    sized = [x for x in nodes if x.op != "BroadcastGradientArgs"]
    shapes = [shape for x in sized for shape in x.attr["_output_shapes"].list.shape]
    return {
        "ops": sorted({each.op for each in nodes}),
        "types": sorted(types),
        "unknown sizes": int(np.sum([size.size < 0 for shape in shapes for size in shape.dim])),
    }


if __name__ == "__main__":
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * CORES
    )
    keras.config.set_dtype_policy("mixed_bfloat16")
    with (
        mock.patch.object(tf.distribute.cluster_resolver, "TPUClusterResolver", StubResolver),
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system"),
    ):
        strategy = kc.distribute.get_strategy("tpu")
    assert isinstance(strategy, tf.distribute.TPUStrategy)
    assert strategy.num_replicas_in_sync == CORES
    print(json.dumps({name: facts(name, strategy) for name in sys.argv[1:]}))
