import io

import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.support import assert_close, slow

NAMES = ["$x^$", "a\nb", "é" * 50]


def drawn(figure):
    """Renders the figure, which is when bad text or a collapsed layout would show."""
    figure.savefig(io.BytesIO(), dpi=30)
    return figure


def pictures(figure):
    return [np.asarray(image.get_array()) for axes in figure.axes for image in axes.images]


@pytest.fixture(scope="module")
def model():
    model = kc.models.compact_capsnet((9, 14, 3), 3, filters=2, capsule_dim=18, decoder=True)
    model.class_names = NAMES
    return model


@pytest.fixture
def x(rng):
    return rng.random((2, 9, 14, 3), "float32")


def test_reconstructions(model, x):
    figure = drawn(kc.plots.reconstructions(model, x))
    assert_close(np.stack(pictures(figure)), np.concatenate([x, model.reconstruct(x)]))
    labels = ["$x^$", "a\\nb", "é" * 10 + "…" + "é" * 3 + "\n" + "é" * 6]
    assert figure.axes[2].get_xlabel().startswith(labels[np.argmax(model(x)[0])])


def test_each_object_has_its_own_colour(model, x):
    _, together, first, second = pictures(drawn(kc.plots.separated(model, x[:1])))
    best, next_best = np.argsort(-model(x[:1]))[0, :2]
    assert_close(first[..., 0], model.reconstruct(x[:1], [best])[0].mean(-1))
    assert_close(second[..., 2], model.reconstruct(x[:1], [next_best])[0].mean(-1))
    assert first[..., 2].max() == second[..., 0].max() == 0
    assert_close(together, (first + second).clip(max=1))


def test_perturbations_nudge_one_component_in_each_tile(model, x):
    top, bottom = pictures(drawn(kc.plots.perturbations(model, x, reach=5, steps=3)))
    assert (top.shape, bottom.shape) == ((29, 239, 3), (29, 29, 3))
    assert_close(top[10:19, :14], model.reconstruct(x[:1])[0])
    capsules, label = model.encode(x[:1]), np.argmax(model(x[:1]), 1)
    capsules[0, label, 17] += 5
    assert_close(bottom[20:, 15:], model.decoder(kc.layers.CapsuleMask()([capsules, label]))[0])


def test_couplings_lie_over_the_part_that_was_routed():
    parts, classes = (
        kc.layers.PrimaryCapsule2D(2, 4, 3, strides=3, use_bias=False),
        kc.CapsuleLayer(3, 4),
    )
    model = keras.Sequential([keras.Input((10, 14, 1)), parts, classes])
    x = np.zeros((1, 10, 14, 1), "float32")
    x[0, 3:6, 9:12] = 9
    figure = drawn(kc.plots.couplings(model, x))
    cells = figure.axes[1].images[1]
    assert list(cells.get_extent()) == [-0.5, 11.5, 8.5, -0.5]
    assert np.argwhere(np.abs(cells.get_array()) > 1e-2).tolist() == [[1, 3]]
    assert cells.get_array()[1, 3] > 0


@pytest.mark.parametrize(
    ("build", "options", "channels"),
    [
        (kc.models.efficient_capsnet, {"filters": (8,), "kernel_sizes": 3, "strides": 2}, 2),
        slow(kc.models.compact_capsnet, {"capsule_dim": 1}, 4),
        slow(kc.models.capsnet, {"filters": 4, "primary_capsules": 2}, 1),
        slow(kc.models.deepcaps, {"filters": 16, "cell_capsules": 4}, 3),
        slow(kc.models.matrix_capsnet, {}, 3),
        slow(kc.models.group_capsnet, {"conv_capsules": (2, 2)}, 1),
    ],
)
@pytest.mark.parametrize(("classes", "policy"), [(40, "float32"), slow(2, "mixed_bfloat16")])
def test_every_family_and_class_count(rng, build, options, channels, classes, policy):
    keras.config.set_dtype_policy(policy)
    x = rng.random((1, 18, 24, channels), "float32")
    model = build(x.shape[1:], classes, decoder=True, **options)
    plots = [kc.plots.couplings, kc.plots.reconstructions, kc.plots.perturbations]
    for plot in plots[:2] if build is kc.models.group_capsnet else plots:
        assert all(np.isfinite(each).all() for each in pictures(drawn(plot(model, x))))


def test_training_curves():
    history = {"loss": [4, 3, 2, 1], "val_loss": [5, 4], "per_class": [[1, 2]], "rate": [1]}
    loss, _ = drawn(kc.plots.training_curves(history)).axes
    assert [each.get_xydata().tolist() for each in loss.lines] == [
        [[1, 4], [2, 3], [3, 2], [4, 1]],
        [[2, 5], [4, 4]],
    ]


def test_confusion_matrix_has_true_classes_as_rows():
    figure = kc.plots.confusion_matrix(
        [0, 0, 0, 0, 1], np.eye(3)[[0, 2, 2, 2, 1]], class_names=NAMES
    )
    assert pictures(drawn(figure))[0].tolist() == [[0.25, 0, 0.75], [0, 1, 0], [0, 0, 0]]
    assert [each.get_text() for each in figure.axes[0].texts] == ["1", "3", "1"]
    many = drawn(kc.plots.confusion_matrix(np.arange(300), np.arange(300)[:, None]))
    assert len(many.axes[0].get_xticks()) == 50


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: kc.plots.reconstructions(model.encoder, x), "with a decoder"),
        (lambda model, x: kc.plots.perturbations(model, x[0]), "For one image"),
        (lambda model, x: kc.plots.couplings(model.decoder, x), "dense capsule layer"),
        (lambda model, x: kc.plots.couplings(model, x, class_names=["a"]), "each of the 3"),
        (lambda model, x: kc.plots.separated(model, x, objects=4), "at most 3"),
        (lambda model, x: kc.plots.confusion_matrix([[3, 5]], [3]), "one class"),
        (lambda model, x: kc.plots.training_curves([1, 2]), "what `fit` returns"),
        (lambda model, x: kc.plots.confusion_matrix([0, 1], [0]), "for each sample"),
        (lambda model, x: kc.plots.confusion_matrix([0, 3], [0, 1], class_names=NAMES), "0 to 2"),
    ],
)
def test_wrong_input(model, x, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, x)


def test_saliency_lies_on_what_decides_the_class(rng):
    """Only a square in the upper right tells the classes apart."""
    x, y = rng.uniform(0.3, 0.7, (64, 16, 16, 1)).astype("float32"), np.arange(64) % 2
    x[:, 2:6, 10:14] = y[:, None, None, None]
    layers = [kc.layers.PrimaryCapsule2D(2, 4, 4, strides=4), kc.CapsuleLayer(2, 4)]
    model = kc.models.CapsuleClassifier(keras.Sequential([keras.Input((16, 16, 1)), *layers]))
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(x, y, batch_size=8, epochs=10, verbose=0)
    figure = drawn(kc.plots.saliency(model, x[:2], labels=[0, 0], class_names=["dark", "light"]))
    for evidence in pictures(figure)[2::3]:
        assert evidence[2:6, 10:14].mean() > 2 * evidence[8:, :8].mean()
    titles = [each.get_title().split("  ")[0] for each in figure.axes]
    assert titles == ["", "dark", "labelled dark", "light"]


def test_heat_maps_share_the_thresholds_scale():
    images = keras.Input((4, 4, 1))
    scorer = kc.anomaly.Scorer(
        keras.Model(images, images[..., 0]), method="heat_map", threshold=0.4
    )
    x = np.array([0.2, 0.6], "float32")[:, None, None, None] * np.ones((4, 4, 1), "float32")
    figure = drawn(kc.plots.heat_maps(scorer, x, titles=["$a", "b"]))
    assert [each.get_title() for each in figure.axes] == ["$a", "normal  0.2", "b", "anomaly  0.6"]
    assert [each.mean() for each in pictures(figure)[2::3]] == pytest.approx(
        [-0.25, 0.25], abs=1e-4
    )


def test_a_true_class_that_was_never_predicted_is_coloured_and_void_is_not():
    true = np.array([[[0, 1, 2, 255]]])
    figure = kc.plots.overlays(np.zeros((1, 1, 4, 3)), true, np.zeros_like(true))
    plain, shown, predicted = (np.array(each.images[0].get_array()[0]) for each in figure.axes)
    assert len(np.unique(shown, axis=0)) == 4
    assert np.array_equal(shown[3], plain[3])
    assert np.array_equal(predicted, shown[[0] * 4])
