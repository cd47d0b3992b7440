"""The segmenter beside Keras's and TensorFlow's own parts."""

import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.models.video.samples import segmenter
from tests.support import assert_close, needs_tensorflow, only_on, tf

VIDEO = np.random.default_rng(0).random((4, 3, 8, 12, 3), "float32")
X = {"video": VIDEO, "sentence": ["the red ball", "blue", "the ball", "red"]}
Y = {"mask": VIDEO[..., 0] > 0.5, "label": np.array([0, 1, 1, 0])}
WEIGHTS = np.float32([[1, 0, 0], [0, 1, 1], [1, 1, 1], [0, 0, 1]])


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    model = segmenter()
    model.compile(metrics=["accuracy", keras.metrics.Recall(name="recall")])
    return model


def batches(y):
    return tf.data.Dataset.from_tensor_slices((X, y)).batch(4)


@pytest.mark.release
def test_stock_metrics_count_the_pixels_of_labelled_frames(model):
    logs = model.evaluate(X, {**Y, "frame_weight": WEIGHTS}, verbose=0, return_dict=True)
    predicted, true = model.predict(X, verbose=0)[WEIGHTS > 0] > 0.5, Y["mask"][WEIGHTS > 0]
    assert logs["accuracy"] == pytest.approx(np.mean(predicted == true))
    assert logs["recall"] == pytest.approx(np.mean(predicted[true]))


@pytest.mark.release
@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"mask": 255.0 * Y["mask"]}, "masks_must_be_from_0_to_1"),
        ({"frame_weight": -WEIGHTS}, "frame_weights_must_be_0_or_more"),
    ],
)
def test_a_dataset_is_checked_as_arrays_are(model, changes, rule):
    with pytest.raises(tf.errors.InvalidArgumentError, match=rule):
        model.evaluate(batches({**Y, **changes}), verbose=0)


@pytest.mark.release
def test_validation_takes_a_weight_for_each_frame(model):
    history = model.fit(X, Y, validation_data=(X, Y, WEIGHTS), verbose=0).history
    expected = model.evaluate(X, Y, sample_weight=WEIGHTS, verbose=0, return_dict=True)
    assert history["val_loss"] == pytest.approx([expected["loss"]])


def test_a_dataset_is_classified_without_a_logged_warning(model, caplog):
    model.predict(batches(Y), verbose=0)
    assert_close(model.classify(batches(Y)), model.classify(X))
    assert "AutoGraph" not in caplog.text


@pytest.mark.release
@needs_tensorflow
def test_an_own_standardize_is_kept_and_loaded(tmp_path):
    def upper(text):
        return tf.strings.upper(text)

    words = keras.layers.TextVectorization(standardize=upper, vocabulary=["RED", "BLUE"])
    segmenter(vocabulary=words).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", custom_objects={"upper": upper})
    assert loaded.tokenize(["blue red"]).tolist() == [[3, 2, 0, 0, 0]]


def test_words_without_a_vector_are_counted():
    with pytest.warns(UserWarning, match=r"lacks 1 of the 2 words, such as \['ball'\]"):
        segmenter(vocabulary=np.array(["red", "ball"]), word_vectors={"red": [1], "Ball": [2]})


@pytest.mark.release
@only_on("tensorflow")
def test_saved_models_need_no_signature(model, tmp_path):
    autoencoder = kc.models.TransformingAutoencoder((4, 4, 1), num_capsules=2)
    cases = [
        (model, {"video": VIDEO, "sentence": model.tokenize(X["sentence"])}),
        (autoencoder, [np.ones((2, 4, 4, 1), "float32"), np.ones((2, 2), "float32")]),
    ]
    for each, x in cases:
        each.export(str(tmp_path / each.name), verbose=False)
        loaded = tf.saved_model.load(str(tmp_path / each.name))
        assert_close(loaded.serve(x), each(x))
