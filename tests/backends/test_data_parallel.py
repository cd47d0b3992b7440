"""`keras.distribution.DataParallel` on eight CPU devices gives the answers of one."""

import json
import random
import re
import threading

import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.datasets.images.samples import smooth_images, write_classes
from tests.models.tiny import X, Y, tiny_classifier, weights_after_fit
from tests.support import ROOT, assert_close, only_on, run_python

pytestmark = only_on("jax")

# Two batches of eight, and one of five.
MORE_X, MORE_Y = np.concatenate([X, 1 - X[:9]]), np.concatenate([Y, Y[:9]])


def plain_model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([*tiny_classifier().encoder.layers, kc.layers.CapsuleActivation()])
    model.compile("sgd", kc.losses.MarginLoss())
    return model


def test_a_distribution_that_keras_sets_takes_batches_of_any_size(eight_devices):
    single = tiny_classifier()
    options = {"batch_size": 8, "validation_data": (X[:3], Y[:3])}
    expected = weights_after_fit(single, MORE_X, MORE_Y, **options)
    outputs = [single.predict(X[:3], verbose=0), single.reconstruct(X[:3])]
    scores = kc.anomaly.Scorer(single).score(X[:3])

    keras.distribution.set_distribution(
        active := keras.distribution.DataParallel(devices=devices())
    )
    model = tiny_classifier()
    assert_close(weights_after_fit(model, MORE_X, MORE_Y, **options), expected, atol=1e-6)
    assert_close(model.history.history, single.history.history)
    assert_close([model.predict(X[:3], verbose=0), model.reconstruct(X[:3])], outputs)
    assert_close(kc.anomaly.Scorer(model).score(X[:3]), scores)
    assert len(model.weights[0].value.devices()) == 8
    assert keras.distribution.distribution() is active


def devices():
    return keras.distribution.list_devices()


@pytest.mark.parametrize("batch_size", [16, 13])
def test_each_device_computes_on_its_own_rows(eight_devices, batch_size):
    """The same answer would also come if every device did all the work."""
    import jax

    with eight_devices.scope():
        model = tiny_classifier()
    programs, step = [], model.train_step

    def spy(state, data):
        programs.append(jax.jit(step).lower(state, data).compile().as_text())
        return jax.jit(step)(state, data)

    model.make_train_function = lambda: setattr(
        model, "train_function", lambda state, batches: spy(state, next(batches))
    )
    model.fit(MORE_X[:batch_size], MORE_Y[:batch_size], batch_size=batch_size, verbose=0)
    assert "all-reduce" in programs[0]
    # The primary capsules' convolution gives 2x2 positions of 8 channels.
    assert set(re.findall(r"f32\[(\d+),2,2,8\]\S* convolution", programs[0])) == {"2"}


@pytest.mark.parametrize("new", [tiny_classifier, plain_model])
def test_batches_spread_any_model_outside_the_scope(eight_devices, new):
    with eight_devices.scope():
        model = new()
    single = new()
    batches = kc.distribute.batches(eight_devices, MORE_X, MORE_Y, batch_size=8, training=False)
    assert [x.addressable_shards[0].data.shape[0] for x, _ in batches] == [1, 1, 5]
    expected = weights_after_fit(single, MORE_X, MORE_Y, batch_size=8)
    assert_close(weights_after_fit(model, batches), expected, atol=1e-6)
    loss = single.evaluate(MORE_X, MORE_Y, verbose=0)
    assert model.evaluate(batches, verbose=0) == pytest.approx(loss, rel=1e-5)


def test_a_plain_model_in_the_scope_is_told_of_a_short_batch(eight_devices):
    batches = kc.distribute.batches(eight_devices, MORE_X, MORE_Y, batch_size=8, training=False)
    with eight_devices.scope(), pytest.raises(ValueError, match=r"8 devices.*a batch of 5"):
        plain_model().evaluate(batches, verbose=0)


def test_a_folder_trains_with_augmentation_and_a_short_last_batch(eight_devices, tmp_path):
    data = kc.datasets.load(write_classes(tmp_path, smooth_images(10)))
    assert len(data.x_train) % 12
    histories = []
    for strategy in (kc.distribute.get_strategy("default"), eight_devices):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = kc.models.compact_capsnet(data.input_shape, 2, filters=2, decoder=True)
            model.compile("sgd")
            batches = data.batches(batch_size=12, augment=True)
            options = {"validation_data": data.batches("test"), "shuffle": False, "verbose": 0}
            histories.append(model.fit(batches, epochs=2, **options).history)
    assert_close(*histories, atol=1e-4)


def test_several_steps_at_once(eight_devices):
    with eight_devices.scope():
        model = tiny_classifier(steps_per_execution=2)
    batches = kc.distribute.batches(eight_devices, MORE_X, MORE_Y, batch_size=8, training=False)
    expected = weights_after_fit(tiny_classifier(), MORE_X, MORE_Y, batch_size=8)
    assert_close(weights_after_fit(model, batches), expected, atol=1e-6)


def test_auto_takes_every_device_and_default_one(eight_devices):
    assert isinstance(eight_devices, keras.distribution.DataParallel)
    assert eight_devices.num_replicas_in_sync == 8
    assert kc.distribute.get_strategy("mirrored").num_replicas_in_sync == 8
    assert kc.distribute.get_strategy("default").num_replicas_in_sync == 1
    with pytest.raises(ValueError, match="multiple of the 8 replicas"):
        kc.distribute.batches(keras.distribution.DataParallel(devices=devices()), X, batch_size=4)


def test_single_batches_of_any_size(eight_devices):
    with eight_devices.scope():
        model = tiny_classifier()
    single = tiny_classifier()
    for method in ("train_on_batch", "test_on_batch"):
        found, expected = (getattr(each, method)(X[:5], Y[:5]) for each in (model, single))
        assert found == pytest.approx(expected, rel=1e-5)


def test_steps_do_not_queue_up_on_cpu_devices(eight_devices):
    """XLA would deadlock, though only after hundreds of long steps."""
    with eight_devices.scope():
        model = tiny_classifier()
        model.make_train_function = lambda: None
    threads = set()

    class Spy(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, batch, logs=None):
            threads.add(threading.current_thread())

    model.train_function = lambda state, batches: ({"loss": next(batches)[0].sum()}, state)
    model.fit(X[:8], Y[:8], verbose=0, callbacks=[Spy()])
    assert threads == {threading.current_thread()}


def test_strings_stay_on_the_host(eight_devices):
    batches = kc.distribute.batches(eight_devices, np.array(["a"] * 8), X[:8], batch_size=8)
    ((words, images),) = batches
    assert (words.tolist(), len(images.devices())) == (["a"] * 8, 8)


def test_a_seed_decides_the_order_whatever_keras_would_shuffle():
    def trained(python_seed):
        model = tiny_classifier()
        random.seed(python_seed)
        batches = kc.distribute.batches(kc.distribute.get_strategy(), X, Y, batch_size=2)
        model.fit(batches, verbose=0, shuffle=bool(python_seed))
        return model.get_weights()

    assert_close(trained(0), trained(1), atol=0)


@pytest.mark.release
def test_the_tpu_example_on_two_devices(tmp_path):
    arguments = ["--quick", "--precision", "float32", "--out", tmp_path]
    run_python(ROOT / "examples/tpu.py", *arguments, env={"JAX_NUM_CPU_DEVICES": "2"})
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["replicas"], (tmp_path / "model.tflite").is_file()) == (2, True)
    assert results["test_accuracy"] > 0.5
