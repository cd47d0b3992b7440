"""`compute_loss` is the whole loss, in `fit` and in a user's own loop."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import ops

import keras_capsules as kc
from tests.distribute.families import compiled, data, families
from tests.models.tiny import X, Y, tiny_classifier
from tests.support import BACKEND, assert_close, gradients_of, only_on, to_numpy


def own_step(model, x, y, *, pass_x):
    """Returns the loss and the gradients, computed as in Keras's guides."""
    x, y = keras.tree.map_structure(lambda v: None if v is None else ops.array(v), (x, y))
    if BACKEND == "jax":
        import jax

        def stateless(weights, others):
            y_pred, _ = model.stateless_call(weights, others, x, training=True)
            return model.compute_loss(x if pass_x else None, y, y_pred)

        groups = model.trainable_variables, model.non_trainable_variables
        values = ([each.value for each in group] for group in groups)
        return to_numpy(jax.jit(jax.value_and_grad(stateless))(*values))

    def loss_of(_):
        y_pred = model(x, training=True)
        loss = model.compute_loss(x=x if pass_x else None, y=y, y_pred=y_pred)
        return loss, loss

    return to_numpy(gradients_of(loss_of, [], model.trainable_variables))


def counting_classifier(*extra):
    calls = []

    class Counts(keras.Layer):
        def call(self, x):
            calls.append(1)
            return x

    layers = [keras.Input((4, 4, 1)), Counts(), *extra, kc.layers.PrimaryCapsule2D(2, 4, 3)]
    encoder = keras.Sequential([*layers, kc.CapsuleLayer(3, 4)])
    model = kc.models.CapsuleClassifier(encoder, keras.Sequential([keras.layers.Dense(16)]))
    model.compile("sgd")
    calls.clear()
    return model, calls


@pytest.mark.parametrize("name", families("CapsuleClassifier", "ConstellationAutoencoder"))
def test_a_users_loop_takes_the_step_of_fit(name):
    model, (x, y) = compiled(name, keras.optimizers.SGD(1.0)), data(name, 6)
    if isinstance(model, kc.models.SignalClassifier):
        model.adapt(x)
    twin = compiled(name, like=model)
    before = [each.numpy() for each in model.trainable_variables]
    loss = model.train_on_batch(x, y, return_dict=True)["loss"]
    moves = [old - new.numpy() for old, new in zip(before, model.trainable_variables, strict=True)]
    found, gradients = own_step(twin, x, y, pass_x=False)
    assert found == pytest.approx(loss, rel=1e-5)
    # On JAX, a traced value that was left in a variable could not be read.
    assert all(np.isfinite(each.numpy()).all() for each in twin.variables + twin.metrics_variables)
    assert_close(list(gradients), moves, atol=1e-4 * max(1, *(np.abs(x).max() for x in moves)))


@pytest.mark.parametrize("pass_x", [True, False])
def test_every_weight_gets_a_gradient(pass_x):
    _, gradients = own_step(tiny_classifier(), X, Y, pass_x=pass_x)
    assert len(gradients) == 5
    assert all(np.abs(each).max() > 1e-6 for each in gradients)


def test_the_encoder_runs_once_for_a_step():
    model, calls = counting_classifier()
    own_step(model, X, Y, pass_x=True)
    assert len(calls) == 1


def test_batch_statistics_move_once_for_a_step():
    norm = keras.layers.BatchNormalization(momentum=0.5)
    parts, _ = counting_classifier(norm)

    class ChangesScores(kc.models.CapsuleClassifier):
        def call(self, inputs, training=None):
            return 0.5 * super().call(inputs, training=training)

    model = ChangesScores(parts.encoder, parts.decoder)
    model.compile("sgd")
    model.train_on_batch(X, Y)
    assert norm.moving_mean.numpy() == pytest.approx(0.5 * X.mean(), rel=1e-5)


def test_scores_from_elsewhere_get_the_whole_loss_from_x():
    model = tiny_classifier()
    whole, scores = model.evaluate(X, Y, verbose=0), model(X)
    model(1 - X)
    assert float(to_numpy(model.compute_loss(X, Y, scores))) == pytest.approx(whole, rel=1e-5)
    with pytest.warns(UserWarning, match="left out the decoder's.*Pass `x`"):
        assert float(to_numpy(model.compute_loss(y=Y, y_pred=scores))) < whole - 0.05


def test_a_model_without_labels_asks_for_x():
    with pytest.raises(ValueError, match="`x` must be given"):
        compiled("ConstellationAutoencoder").compute_loss(y_pred=ops.zeros((2, 2)))


def test_a_call_keeps_nothing_beyond_its_output():
    model, x = tiny_classifier(), ops.array(X)
    scores, kept = model(x), weakref.ref(x)
    del x
    assert kept() is not None
    del scores
    gc.collect()
    assert kept() is None


@pytest.mark.release
def test_a_subclass_still_sees_plain_inputs_and_scores():
    class WithPenalty(kc.models.CapsuleClassifier):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            loss = super().compute_loss(x, y, y_pred, sample_weight, training)
            return loss + ops.mean(y_pred) + ops.mean(x)

    plain = tiny_classifier()
    model = WithPenalty(plain.encoder, plain.decoder, reconstruction_weight=0.1)
    model.compile("sgd")
    expected = plain.evaluate(X, Y, verbose=0) + plain.predict(X, verbose=0).mean() + X.mean()
    assert model.train_on_batch(X, Y) == pytest.approx(expected, rel=1e-5)


def test_a_subclass_that_replaces_the_loss_still_trains_its_decoder():
    class OwnLoss(kc.models.CapsuleClassifier):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return kc.losses.MarginLoss()(y, y_pred) + sum(self.losses)

    plain = tiny_classifier()
    model = OwnLoss(plain.encoder, plain.decoder, reconstruction_weight=0.1)
    model.compile("sgd")
    expected = plain.evaluate(X, Y, verbose=0)
    assert model.train_on_batch(X, Y) == pytest.approx(expected, rel=1e-5)


def test_a_decoders_activity_regulariser_and_statistics_count():
    def with_penalty(strength):
        keras.utils.set_random_seed(0)
        penalty = keras.layers.ActivityRegularization(l2=strength)
        norm = keras.layers.BatchNormalization(momentum=0.5)
        decoder = keras.Sequential([keras.layers.Dense(16, bias_initializer="ones"), penalty, norm])
        model = kc.models.CapsuleClassifier(tiny_classifier().encoder, decoder)
        model.compile("sgd")
        return model.train_on_batch(X, Y), norm.moving_mean.numpy()

    (plain, _), (penalised, means) = with_penalty(0.0), with_penalty(1.0)
    assert penalised > plain + 10
    assert means == pytest.approx(0.5, abs=0.1)


@only_on("jax")
@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
@pytest.mark.parametrize("good_batches", [0, 3])
def test_an_error_in_a_step_leaves_the_weights(method, good_batches):
    model = tiny_classifier(optimizer=keras.optimizers.SGD(0.0))
    model.train_on_batch(X, Y)
    model.set_weights(before := [each + 1 for each in model.get_weights()])
    batches = (each for each in [(X, Y)] * good_batches + [(X[:, :2], Y)] * 3)
    options = {"shuffle": False} if method == "fit" else {}
    with pytest.raises(ValueError, match="shape"):
        getattr(model, method)(batches, verbose=0, **options)
    assert_close(model.get_weights(), before, atol=0)


@pytest.mark.parametrize("stream", [False, True])
def test_class_weights_reach_the_decoders_loss(stream):
    model, weights = tiny_classifier(optimizer=keras.optimizers.SGD(0.0)), {0: 0.0, 1: 3.0, 2: 1.0}
    expected = model.evaluate(X, Y, sample_weight=np.array([0, 3, 1.0])[Y], verbose=0)
    strategy = kc.distribute.get_strategy("default")
    given = [kc.distribute.batches(strategy, X, Y)] if stream else [X, Y]
    history = model.fit(*given, class_weight=weights, shuffle=False, verbose=0).history
    assert history["loss"] == pytest.approx([expected], rel=1e-5)
