import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.losses._reconstruction import ReconstructionLoss
from tests.models.tiny import X, Y, tiny_classifier, weights_after_fit
from tests.support import assert_close, run_python, tf

with_and_without_decoder = pytest.mark.parametrize("decoder", [True, False])


@pytest.mark.release
@with_and_without_decoder
def test_every_form_of_data_trains_alike(decoder):
    expected = weights_after_fit(tiny_classifier(decoder), X, Y, batch_size=5)
    assert np.abs(expected[0] - tiny_classifier(decoder).get_weights()[0]).max() > 1e-4
    for data in [(X, np.eye(3)[Y]), (X, Y[:, None]), (X[..., 0].astype("float64"), Y)]:
        assert_close(weights_after_fit(tiny_classifier(decoder), *data, batch_size=5), expected)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)
    assert_close(weights_after_fit(tiny_classifier(decoder), dataset), expected)


def test_loss_is_margin_plus_reconstruction_plus_regularizers():
    model = tiny_classifier(metrics=["accuracy"])
    labels = np.eye(3)[Y] + np.eye(3)[(Y + 1) % 3]
    weights = np.linspace(0, 2, 12)
    scores = model.predict(X, verbose=0)
    margin = np.array(kc.losses.MarginLoss(reduction=None)(labels, scores))
    error = ((model.reconstruct(X, labels) - X) ** 2).sum((1, 2, 3))
    expected = np.mean(weights * (margin + 0.1 * error)) + float(sum(model.losses))

    loss, _ = model.evaluate(X, labels, sample_weight=weights, batch_size=5, verbose=0)
    assert loss == pytest.approx(expected, rel=1e-5)
    loss, _ = model.train_on_batch(X, labels, sample_weight=weights)
    assert loss == pytest.approx(expected, rel=1e-5)


def test_reconstruction_error_is_summed_over_pixels():
    error = ReconstructionLoss("squared_error")(np.zeros((2, 28, 28, 1)), np.ones((2, 784)))
    weight = kc.models.capsnet((28, 28, 1), 2, filters=2).reconstruction_weight
    assert weight * float(error) == pytest.approx(0.392)


@with_and_without_decoder
def test_class_weights_are_sample_weights_on_both_terms(decoder):
    by_class = weights_after_fit(tiny_classifier(decoder), X, Y, class_weight={0: 0, 1: 2, 2: 1})
    other_images = np.where((Y == 0)[:, None, None, None], 1 - X, X)
    by_sample = weights_after_fit(
        tiny_classifier(decoder), other_images, Y, sample_weight=np.array([0, 2, 1])[Y]
    )
    assert_close(by_class, by_sample, atol=1e-6)


def test_the_decoder_shapes_the_encoder_and_learns():
    alone = weights_after_fit(tiny_classifier(decoder=False), X, Y)
    before = tiny_classifier().get_weights()
    after = weights_after_fit(tiny_classifier(), X, Y)
    assert all(np.any(old != new) for old, new in zip(before, after, strict=True))
    assert np.abs(after[0] - alone[0]).max() > 1e-6


def test_predict_never_runs_the_decoder():
    model = tiny_classifier()
    model.decoder.set_weights([np.nan * each for each in model.decoder.get_weights()])
    assert_close(model.predict(X, verbose=0), np.linalg.norm(model.encode(X), axis=-1))


def test_reconstruct_uses_the_labels_or_the_longest_capsule():
    model = tiny_classifier()
    predicted = model.predict(X, verbose=0).argmax(-1)
    unlabelled = model.reconstruct(tf.data.Dataset.from_tensor_slices(X).batch(5))
    assert_close(model.reconstruct(X, predicted), unlabelled)
    assert np.abs(model.reconstruct(X, (predicted + 1) % 3) - unlabelled).max() > 1e-3


def test_a_given_loss_replaces_the_default():
    model = tiny_classifier(decoder=False, loss="mse")
    expected = np.mean((model.predict(X, verbose=0) - np.eye(3)[Y]) ** 2)
    assert model.evaluate(X, np.eye(3)[Y], verbose=0) == pytest.approx(expected)


@pytest.mark.release
@pytest.mark.parametrize(
    "options", [{"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 2}]
)
def test_ways_of_running_a_step_agree(options):
    expected = weights_after_fit(tiny_classifier(), X, Y, batch_size=5)
    assert_close(weights_after_fit(tiny_classifier(**options), X, Y, batch_size=5), expected)


@pytest.mark.release
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_takes_the_same_step(policy):
    start = tiny_classifier().get_weights()[0]
    step = weights_after_fit(tiny_classifier(), X, Y)[0] - start
    keras.config.set_dtype_policy(policy)
    mixed_step = weights_after_fit(tiny_classifier(), X, Y)[0] - start
    assert_close(mixed_step, step, atol=0.1 * np.abs(step).max())


def test_an_encoder_without_an_input_is_built_by_fit():
    encoder = keras.Sequential([kc.layers.PrimaryCapsule2D(2, 4, 3), kc.CapsuleLayer(3, 4)])
    model = kc.models.CapsuleClassifier(encoder, keras.Sequential([keras.layers.Dense(16)]))
    model.compile("adam")
    losses = model.fit(X, Y, epochs=2, validation_split=0.25, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    assert model.output_shape == (None, 3)


@pytest.mark.release
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_training_resumes_in_a_new_process(tmp_path, policy):
    keras.config.set_dtype_policy(policy)
    model = tiny_classifier(optimizer="adam", metrics=["accuracy"])
    weights_after_fit(model, X, Y, epochs=2)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    script = (
        "import keras, keras_capsules, numpy as np\n"
        "model = keras.saving.load_model('model.keras')\n"
        "history = model.fit(**np.load('data.npz'), shuffle=False).history\n"
        "assert list(history) == ['accuracy', 'loss'], history\n"
        "np.savez('resumed.npz', *model.get_weights())"
    )
    run_python("-W", "error::UserWarning", "-c", script, cwd=tmp_path)
    with np.load(tmp_path / "resumed.npz") as resumed:
        assert_close(list(resumed.values()), weights_after_fit(model, X, Y), atol=1e-6)


@pytest.mark.release
def test_weights_file_round_trip(tmp_path):
    model, fresh = tiny_classifier(optimizer="adam"), tiny_classifier(optimizer="adam")
    weights_after_fit(model, X, Y)
    model.save_weights(tmp_path / "model.weights.h5")
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert_close(fresh.reconstruct(X), model.reconstruct(X), atol=0)


def test_mismatched_parts_are_explained():
    encoder = tiny_classifier().encoder
    classifier = kc.models.CapsuleClassifier
    with pytest.raises(ValueError, match=r"`encoder` must be a `keras.Model`"):
        classifier(kc.CapsuleLayer(3, 4))
    with pytest.raises(ValueError, match="adds `CapsuleActivation` itself"):
        classifier(keras.Sequential([keras.Input((3, 4)), kc.layers.CapsuleActivation()]))
    with pytest.raises(ValueError, match=r"`decoder` must give .*\(None, 15\)"):
        classifier(encoder, keras.Sequential([keras.layers.Dense(15)]))
    with pytest.raises(ValueError, match=r"`decoder` must take .*\(batch, 12\)"):
        classifier(encoder, keras.Sequential([keras.Input((4,)), keras.layers.Dense(16)]))
    with pytest.raises(ValueError, match="`pixel_range` must be"):
        classifier(encoder, pixel_range=255)
    with pytest.raises(ValueError, match="decoder=True"):
        classifier(encoder).reconstruct(X)
    with pytest.raises(ValueError, match="each of the 12 samples"):
        tiny_classifier().reconstruct(X, Y[:1])
