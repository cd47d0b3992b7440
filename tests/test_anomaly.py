import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.conformance.table import small_backbone
from tests.datasets.images.samples import smooth_images, write_classes
from tests.models.tiny import X, Y, tiny_classifier
from tests.support import assert_close, slow

METHODS = ["activation", "reconstruction"]
FROM_ONE = kc.datasets.Dataset("from one", tuple("123"), X, Y, X, Y)


def always_drawing(pixels):
    encoder = keras.Sequential([keras.Input((2,)), keras.layers.Reshape((2, 1))])
    bias = keras.initializers.Constant(pixels)
    dense = keras.layers.Dense(2, kernel_initializer="zeros", bias_initializer=bias)
    return kc.models.CapsuleClassifier(encoder, keras.Sequential([dense]))


def test_reconstruction_check_values():
    model, x = always_drawing([3, 2]), np.array([[3.0, 4], [3, 2], [0, 0]])
    plain = kc.anomaly.score(model, x, method="reconstruction")
    squared = kc.anomaly.score(model, x, method="reconstruction", squared_norm=True)
    assert_close([plain[:2], squared[:2]], [np.array([0.8, 0]), np.array([0.16, 0])])
    assert np.isfinite([plain[2], squared[2]]).all()
    doubled = kc.anomaly.score(always_drawing([6, 4]), 2 * x[:1], method="reconstruction")
    assert doubled == pytest.approx([1.6])


@pytest.mark.parametrize("last", [[], [kc.layers.CapsuleActivation]])
def test_activation_takes_no_softmax(last):
    layers = [keras.layers.Reshape((3, 1)), *(each() for each in last)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    scores = kc.anomaly.score(model, np.array([[0.9, 0.9, 0], [0.6, 0, 0]]))
    assert scores == pytest.approx([0.1, 0.4], abs=1e-5)


@pytest.mark.release
def test_scores_of_colour_files_follow_the_longest_capsule_in_any_batch(tmp_path):
    files = kc.datasets.load(write_classes(tmp_path, smooth_images(10))).x_train
    model = kc.models.compact_capsnet((12, 16, 3), 4, filters=2, decoder=True, dropout=0.5)
    x = files[:]
    errors = ((x - model.reconstruct(x)) ** 2).sum((1, 2, 3)) / np.sqrt((x**2).sum((1, 2, 3)))
    for method, expected in zip(METHODS, [1 - np.max(model(x), 1), errors], strict=True):
        scorer = kc.anomaly.Scorer(model, method=method)
        assert_close(scorer.score(files, batch_size=3), expected)
        assert_close(scorer(x[:1], training=True), expected[:1])
    assert scorer.score(x[:0]).shape == (0,)


@pytest.mark.release
def test_group_and_matrix_models_are_scored_by_their_activations(rng):
    x = rng.random((3, 18, 18, 1), "float32")
    for model in (
        kc.models.group_capsnet((18, 18, 1), 3, conv_capsules=(2, 2)),
        kc.models.matrix_capsnet((18, 18, 1), 3, decoder=True),
    ):
        assert_close(kc.anomaly.score(model, x), 1 - model.encode(x)["activation"].max(1))
        assert kc.anomaly.score(model, x, method="reconstruction").min() > 0


def test_the_threshold_keeps_its_false_alarm_rate_on_new_data(rng):
    scorer = kc.anomaly.Scorer(always_drawing([0, 0]), method="reconstruction")
    scorer.fit_threshold(rng.random((2000, 2)), false_alarm_rate=0.1)
    assert scorer.is_anomaly(rng.random((4000, 2))).mean() == pytest.approx(0.1, abs=0.02)
    # The score is the norm, here 1 to 19, so a new one falls above all once in 20.
    assert scorer.fit_threshold(np.arange(1, 20)[:, None] * [1.0, 0]) == 19


# This untrained model's scores vary so little that int8 is off by a tenth of their spread, which
# is just where the warning starts. The test bounds the error itself.
@pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")
@pytest.mark.parametrize("quantization", [slow(None), "int8", slow("int16x8")])
@pytest.mark.parametrize("method", METHODS)
def test_a_scorer_saves_and_exports_with_its_threshold(tmp_path, rng, method, quantization):
    scorer, x = kc.anomaly.Scorer(tiny_classifier(), method=method), rng.random((200, 4, 4, 1))
    threshold, expected = scorer.fit_threshold(x, false_alarm_rate=0.2), scorer.score(x)
    scorer.save(tmp_path / "scorer.keras")
    loaded = keras.saving.load_model(tmp_path / "scorer.keras")
    assert_close(loaded.score(x), expected)
    options = {"quantization": quantization, "calibration_data": x, "min_agreement": 0.9}
    report = kc.export.to_tflite(loaded, tmp_path / "scorer.tflite", **options)
    file = kc.export.TFLiteModel(report.path)
    assert file.threshold == threshold
    assert np.abs(file.predict(x) - expected).mean() < (0.02 if quantization else 1e-5)
    verdicts = file.predict(x) > threshold
    assert report.agreement == pytest.approx(np.mean(verdicts == (expected > threshold)), abs=0.01)
    assert bool(report.float_ops) == (quantization is None)


def test_hold_out_renumbers_and_hides_the_class_in_every_split():
    data = kc.datasets.load("digits", validation_split=0.1)
    held = kc.anomaly.hold_out(data, "3")
    assert held.normal.class_names == tuple("012456789")
    for split in ("train", "val", "test"):
        x, y = (getattr(data, f"{each}_{split}") for each in "xy")
        assert_close(getattr(held.normal, f"x_{split}"), x[y != 3])
        digits = np.array([0, 1, 2, 4, 5, 6, 7, 8, 9])[getattr(held.normal, f"y_{split}")]
        assert digits.tolist() == y[y != 3].tolist()
    assert_close(held.anomalies, data.x_test[data.y_test == 3])


def test_auc_is_by_rank():
    assert kc.anomaly.auc(np.exp([10, 50]), np.exp([50, 90])) == 0.875
    assert (kc.anomaly.auc([1, 1], [1]), kc.anomaly.auc([-5, -4], [-3])) == (0.5, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: kc.anomaly.score(model, X, method="softmax"), "one of 'activation'"),
        (lambda model: kc.anomaly.score(model.encoder, X, method="reconstruction"), "decoder=True"),
        (lambda model: kc.anomaly.score(model, 255 * X, method="reconstruction"), "Rescale"),
        (lambda model: kc.anomaly.score(model, 255 * X), "Rescale"),
        (lambda model: kc.anomaly.hold_out(FROM_ONE, 1), "the name '1' or '2'"),
        (lambda model: kc.anomaly.score(model, X, squared_norm=True), "squared_norm"),
        (lambda model: kc.anomaly.Scorer(model).fit_threshold(X), "at least 20 samples"),
        (lambda model: kc.anomaly.Scorer(model).is_anomaly(X), "fit_threshold"),
        (lambda model: kc.anomaly.Scorer(model, threshold=0).is_anomaly(X * np.nan), "Sample 0"),
        (lambda model: kc.anomaly.hold_out(kc.datasets.load(), 10), "below 10"),
        (lambda model: kc.anomaly.auc([], [1]), "at least one"),
    ],
)
def test_wrong_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny_classifier())


def stripes(count, rng):
    phases = rng.uniform(0, 6, (count, 1, 1, 1))
    x = (
        0.5
        + 0.2 * np.sin(np.arange(64)[:, None] + phases)
        + rng.normal(0, 0.02, (count, 64, 64, 1))
    )
    return x.astype("float32")


def test_a_feature_autoencoder_finds_a_stain_and_its_place(rng):
    sizes = {"primary_capsules": 4, "conv_capsules": 4, "decoder_units": 16}
    network = kc.anomaly.feature_autoencoder(small_backbone(), input_shape=(64, 64, 1), **sizes)
    network.compile(keras.optimizers.Adam(0.01), "mean_squared_error")
    network.fit(stripes(32, rng), np.zeros((32, 8, 8)), batch_size=4, epochs=10, verbose=0)
    scorer = kc.anomaly.Scorer(network, method="heat_map")
    good, stained = stripes(8, rng), stripes(8, rng)
    stained[:, 16:24, 40:48] = 0
    assert kc.anomaly.auc(scorer.score(good), scorer.score(stained)) == 1
    maps = scorer.heat_map(stained)
    assert np.unravel_index(maps.mean(0).argmax(), (8, 8)) == (2, 5)
    assert_close(scorer.score(stained), np.sqrt(np.mean(maps**2, (1, 2))), atol=1e-4)


def test_errors_count_against_what_is_usual_at_their_place():
    images = keras.Input((1, 3, 1))
    scorer = kc.anomaly.Scorer(keras.Model(images, images[..., 0]), method="heat_map")
    x = np.array([[2, 4, 0], [2, 4, 0]], "float32").reshape(2, 1, 3, 1)
    scorer.score(x)
    for _ in range(2):
        scorer.fit_usual_errors(x)
        assert_close(scorer.heat_map(x + 2)[0, 0], np.array([2, 1.5, 2]))
    assert_close(scorer.score(x), np.full(2, (2 / 3) ** 0.5), atol=1e-4)


def test_heat_maps_need_a_model_that_gives_maps():
    classifier = kc.models.compact_capsnet((8, 8, 1), 2, filters=2)
    with pytest.raises(ValueError, match="feature_autoencoder"):
        kc.anomaly.Scorer(classifier, method="heat_map")
    with pytest.raises(ValueError, match="'heat_map' for a scorer that draws maps"):
        kc.anomaly.Scorer(classifier).heat_map(np.zeros((1, 8, 8, 1)))
