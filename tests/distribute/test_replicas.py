"""Two replicas give the answers of one device."""

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.distribute._workers import strategy_of
from tests.distribute.families import compiled, data, families
from tests.models.tiny import X, Y, tiny_classifier, weights_after_fit
from tests.support import assert_close


def assert_same_logs(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=1e-5, abs=1e-5), name


def largest_change(before, model):
    return max(np.abs(a - b).max() for a, b in zip(before, model.get_weights(), strict=True))


@pytest.mark.parametrize("name", families("CapsuleClassifier"))
def test_weights_and_logs_match(name, two_replicas):
    single = compiled(name, keras.optimizers.SGD(0.01, global_clipnorm=1.0))
    with two_replicas.scope():
        mirrored = compiled(name, keras.optimizers.SGD(0.01, global_clipnorm=1.0), like=single)
    before, histories = single.get_weights(), []
    for model in (single, mirrored):
        # The last batch splits as 2 and 1, and that of the validation as 1 and none.
        options = {"validation_data": data(name, 7), "batch_size": 6, "shuffle": False}
        histories.append(model.fit(*data(name, 15), **options, verbose=0).history)
        # One replica now trains on nothing.
        model.fit(*data(name, 7), batch_size=6, shuffle=False, verbose=0)
    assert largest_change(before, single) > 1e-4
    assert_close(mirrored.get_weights(), single.get_weights(), atol=1e-5)
    assert_same_logs(*histories)


@pytest.mark.release
@pytest.mark.parametrize("decoder", [False, True])
@pytest.mark.parametrize("clipping", [{}, {"clipnorm": 0.01}, {"clipvalue": 0.001}])
def test_sample_weights_clipping_and_an_empty_replica(decoder, clipping, two_replicas):
    def new():
        return tiny_classifier(decoder, keras.optimizers.SGD(0.5, **clipping))

    single = new()
    with two_replicas.scope():
        mirrored = new()
    options = {"batch_size": 4, "sample_weight": np.linspace(0, 2, 9)}
    weights = [weights_after_fit(model, X[:9], Y[:9], **options) for model in (single, mirrored)]
    assert_close(*weights, atol=1e-6)
    assert_same_logs(mirrored.history.history, single.history.history)


@pytest.mark.release
def test_an_overflow_on_one_replica_skips_the_step_on_both(two_replicas):
    keras.config.set_dtype_policy("mixed_float16")
    with two_replicas.scope():
        model = tiny_classifier()
    before = model.get_weights()
    weights = weights_after_fit(model, X[:4], Y[:4], sample_weight=np.array([1, 1, 1, 1e30]))
    assert_close(weights, before, atol=0)
    assert float(model.optimizer.dynamic_scale.numpy()) == model.optimizer.initial_scale / 2


@pytest.mark.release
def test_a_stock_model_takes_bytes_and_an_odd_first_batch(two_replicas):
    with two_replicas.scope():
        layers = [keras.layers.Rescaling(1 / 255), keras.layers.Reshape((4, 4))]
        model = keras.Sequential([*layers, kc.CapsuleLayer(3, 4), kc.layers.CapsuleActivation()])
        model.compile("sgd", kc.losses.MarginLoss())
    x = (255 * X).astype("uint8")
    model.fit(x, Y, batch_size=5, verbose=0)
    assert_close(model.predict(x, batch_size=5, verbose=0), model(x))


def test_a_local_copy_belongs_to_no_strategy(two_replicas):
    with two_replicas.scope():
        model = tiny_classifier()
        with pytest.raises(RuntimeError, match="outside"):
            kc.distribute.local_copy(model)
    copy = kc.distribute.local_copy(model)
    assert [strategy_of(each).num_replicas_in_sync for each in (model, copy)] == [2, 1]
    assert_close(copy.get_weights(), model.get_weights(), atol=0)
    assert kc.distribute.local_copy(copy) is copy


def test_a_local_copy_keeps_what_the_user_never_registered(two_replicas):
    class Double(keras.Layer):
        def call(self, x):
            return 2 * x

    def cubed(x):
        return x**3

    def own_loss(y, outputs):
        return keras.ops.mean(outputs)

    with two_replicas.scope():
        layers = [Double(), keras.layers.Lambda(lambda x: x + 1), keras.layers.Dense(2, cubed)]
        model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
        model.compile("sgd", own_loss)
    copy = kc.distribute.local_copy(model)
    assert_close(copy(X), model(X))
    assert copy.loss is own_loss
