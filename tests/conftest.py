import gc
import socket

import hypothesis
import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules._common.backend import has_tensorflow
from keras_capsules.distribute._jax import DataParallel
from tests.support import BACKEND, tf

# Several devices, for the tests on replicas. This must come before the backend computes anything.
if BACKEND == "tensorflow":
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
elif BACKEND == "jax":
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    ALL_DEVICES = keras.distribution.list_devices()

# The frameworks' millions of objects live as long as the tests, and slow every collection down.
gc.freeze()

# JAX compiles each op anew for each shape that an example draws.
EXAMPLES = 2 if BACKEND == "jax" else 25
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=EXAMPLES
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _clean_keras_state():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    keras.distribution.set_distribution(None)


@pytest.fixture(autouse=True, scope="session")
def _one_device_by_default():
    """On JAX, `get_strategy` and the command would take all eight."""
    with pytest.MonkeyPatch.context() as patch:
        if BACKEND == "jax":
            patch.setattr(keras.distribution, "list_devices", lambda: ALL_DEVICES[:1])
        yield


@pytest.fixture
def eight_devices(monkeypatch):
    if BACKEND != "jax":
        pytest.skip("only on jax")
    monkeypatch.setattr(keras.distribution, "list_devices", lambda: ALL_DEVICES)
    return kc.distribute.get_strategy()


@pytest.fixture(autouse=True, scope="session")
def _skip_export_without_tensorflow():
    def skip(*args):
        pytest.skip("export needs TensorFlow")

    with pytest.MonkeyPatch.context() as patch:
        if not has_tensorflow():
            for module in ("export._export", "cli._export", "cli._results", "cli._train"):
                patch.setattr(f"keras_capsules.{module}.has_tensorflow", skip)
        yield


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("A test tried to use the network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture(scope="session")
def two_replicas():
    if BACKEND == "jax":
        return DataParallel(ALL_DEVICES[:2])
    if BACKEND == "torch":
        pytest.skip("torch trains on one device")
    strategy = kc.distribute.get_strategy("mirrored")
    assert strategy.num_replicas_in_sync == 2
    return strategy


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def digits():
    return kc.datasets.load("digits")


@pytest.fixture(scope="session")
def trained_model(digits):
    keras.utils.set_random_seed(0)
    model = kc.models.compact_capsnet(digits.input_shape, 10)
    model.compile("adam")
    model.fit(digits.x_train, digits.y_train, epochs=4, verbose=0)
    return model
