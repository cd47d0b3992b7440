"""When the kernels run, on any backend, and what happens where they cannot."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules._common.forms import use_form
from keras_capsules.routing import DynamicRouting, EMRouting, RoutingResult
from keras_capsules.routing._kernels import threads
from tests.routing.kernels.cases import assert_alike, new_case, step, stock_ops
from tests.support import random_capsules, slow, to_numpy


def new_model(routing="dynamic", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((6, 4)),
            kc.CapsuleLayer(3, 4, routing=routing),
            kc.layers.CapsuleActivation(),
        ]
    )
    model.compile("sgd", kc.losses.MarginLoss(), **options)
    return model


def trained(model, batch_size=4):
    """Returns the weights' change over an epoch of three batches, of which the last is short."""
    x, before = random_capsules(np.random.default_rng(0), (10, 6, 4)), model.get_weights()
    model.fit(x, np.arange(10) % 3, batch_size=batch_size, shuffle=False, verbose=0)
    return model.get_weights()[0] - before[0]


@pytest.mark.parametrize(
    "options", [{}, slow({"steps_per_execution": 2}), {"run_eagerly": True}], ids=str
)
@pytest.mark.parametrize("routing", ["dynamic", "em"])
def test_a_plain_model_fits_and_predicts_with_kernels(routing, options, calls):
    with stock_ops():
        expected = trained(new_model(routing, **options))
    assert not calls
    assert_alike(trained(model := new_model(routing, **options)), expected, 2e-3)
    assert calls.count("backward") == 3
    calls.clear()
    model.predict(np.ones((5, 6, 4)), verbose=0)
    assert calls == ["forward"]


@pytest.mark.parametrize("policy", [slow("mixed_float16"), "mixed_bfloat16"])
def test_mixed_precision_uses_kernels(policy, calls):
    keras.config.set_dtype_policy(policy)
    assert np.abs(trained(new_model("em"))).max() > 0
    assert calls.count("backward") == 3


def test_replicas_take_stock_ops(two_replicas, calls):
    with two_replicas.scope():
        found = trained(new_model(), batch_size=10)
    assert not calls
    assert_alike(found, trained(new_model(), batch_size=10), 1e-3)


def test_quantization_aware_training_takes_stock_ops(calls):
    with kc.export.quantization_aware(model := new_model()):
        assert np.abs(trained(model)).max() > 0
    assert not calls


def test_an_accelerator_takes_stock_ops(rng, calls):
    with use_form(device="accelerator"):
        step(*new_case("dense", rng))
    assert not calls


@pytest.mark.parametrize("base", [DynamicRouting, EMRouting])
def test_a_subclass_keeps_its_own_algorithm(base, rng):
    class Silent(base):
        def route(self, votes):
            result = super().route(votes)
            return RoutingResult(0 * result.poses, result.activations, result.couplings)

    layer = kc.CapsuleLayer(3, 4, routing=Silent())
    assert not to_numpy(layer(random_capsules(rng, (2, 5, 4)), training=True)).any()


def test_work_goes_on_after_python_has_shut_its_thread_pools_down(monkeypatch):
    closed = ThreadPoolExecutor()
    closed.shutdown()
    monkeypatch.setattr(threads, "_pool", lambda process: closed)
    threads.run((done := []).append, ["a", "b", "c"])
    assert done == ["a", "b", "c"]


def test_the_switch_refuses_other_values(rng, monkeypatch):
    monkeypatch.setenv("KERAS_CAPSULES_KERNELS", "off")
    with pytest.raises(ValueError, match=r"KERAS_CAPSULES_KERNELS.*'0'.*'off'"):
        step(*new_case("dense", rng))
