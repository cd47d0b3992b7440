import keras
import numpy as np
import pytest
from scipy.stats import entropy

import keras_capsules as kc
from keras_capsules.models._stacked.stacked_autoencoder import _explain
from tests import reference_stacked as reference
from tests.layers.stacked.samples import perturbed, sample, stacked
from tests.support import assert_close, slow, tf

OBJECT_TERMS = {
    "part_nll": 1,
    "deformation": 10,
    "within_prior": 2,
    "between_prior": 0.35,
    "within_entropy": 0.7,
    "between_entropy": -0.2,
}


@pytest.fixture
def x(digits):
    return digits.x_train[:9]


def test_default_sizes():
    model = kc.models.StackedCapsuleAutoencoder((40, 40, 1))
    assert model.part_autoencoder.encoder.layers[-1].position_bias.shape == (5, 5, 128)
    assert model.set_transformer.embedding.kernel.shape == (144, 16)
    shapes = [each.shape for each in model.object_decoder.kernels]
    assert shapes == [(32, 256, 128), (32, 128, 32), (32, 33, 128), (32, 128, 327)]
    assert (model.templates().shape, model.objects_per_example) == ((40, 11, 11, 1), 3.2)


def test_terms_match_the_loop_and_add_up_to_the_loss(rng, x):
    model = perturbed(stacked(), rng, 0.05)
    parts = model._parts(x)
    objects = model._objects(parts)
    found = [
        reference.part_terms(*sample([objects, parts["pose"], parts["activation"]], index))
        for index in range(len(x))
    ]
    log_likelihoods, masses = map(np.array, zip(*found, strict=True))
    presences = model.predict(x, verbose=0)
    expected = {
        "part_nll": -log_likelihoods.mean(),
        "deformation": np.square(objects["deformations"]).sum() / 2 / 9,
        "within_prior": np.square(presences.sum(1) - 5 / 2).mean(),
        "between_prior": np.square(presences.sum(0) - 9 / 2).mean(),
        "within_entropy": entropy(masses, axis=1).mean(),
        "between_entropy": entropy(masses.sum(0)),
    }
    model.compile()
    logs = model.evaluate(x, verbose=0, return_dict=True)
    assert set(logs) == {"loss", "mse", "image_nll", *expected}
    assert {name: logs[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    total = logs["image_nll"] + sum(weight * logs[name] for name, weight in OBJECT_TERMS.items())
    assert logs["loss"] == pytest.approx(total, rel=1e-5)
    assert_close(model.encode(x)["object_posterior"], masses)
    assert_close(model.encode(x)["object_activation"], presences)

    swapped = {**parts, "pose": parts["pose"][:, ::-1]}
    assert abs(np.sum(_explain(swapped, objects)[0] - _explain(parts, objects)[0])) > 0.1


@pytest.mark.parametrize("mode", ["log", "reference"])
def test_object_terms_reach_the_parts_through_their_features_alone(x, mode):
    model = stacked(presence_attention=mode)
    primary = model.part_autoencoder.encoder.layers[-1]
    with tf.GradientTape() as tape:
        terms = model.loss_terms(x)
        total = sum(tf.reduce_sum(terms[name]) for name in OBJECT_TERMS)
    weights = [primary.bias, *model.part_autoencoder.decoder.trainable_weights]
    bias, *drawing = tape.gradient(total, [w.value for w in weights], unconnected_gradients="zero")
    assert np.any(bias, 0).tolist() == [False] * 6 + [True] * 3 + [False]
    assert not any(np.any(each) for each in drawing)


def test_noise_only_in_training(x):
    model = stacked(sampled_pixels=10)
    assert_close(model.loss_terms(x), model.loss_terms(x), atol=0)
    assert np.abs(model(x, training=True) - model(x, training=True)).max() > 0.01


@pytest.mark.release
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_learns_with_a_short_last_batch_and_resumes(digits, policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    model, x = stacked(term_weights={"deformation": 1}), digits.x_train[:129]
    model.compile(keras.optimizers.Adam(0.003))
    history = model.fit(x, epochs=15, validation_data=(x[:8],), verbose=0).history
    for name in ("loss", "image_nll", "part_nll", "val_loss"):
        assert history[name][-1] < history[name][0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.term_weights == model.term_weights
    assert_close(loaded.optimizer.variables, model.optimizer.variables, atol=0)


@pytest.mark.release
def test_parts_first_and_then_objects_survives_saving(x, tmp_path):
    model = stacked()
    model.part_autoencoder.compile()
    model.part_autoencoder.fit(
        ((x,) for _ in range(2)), steps_per_epoch=2, shuffle=False, verbose=0
    )
    model.part_autoencoder.trainable = False
    model.compile()
    model.fit([x], verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert not loaded.part_autoencoder.trainable
    assert_close(loaded.trainable_weights, model.trainable_weights, atol=0)
    assert_close(loaded.optimizer.variables, model.optimizer.variables, atol=0)


def test_regularisers_count(x):
    model = stacked()
    before = float(model.compute_loss(x, training=False))
    model.object_decoder.relations.regularizer = keras.regularizers.L2(3.0)
    penalty = 3 * np.square(model.object_decoder.relations.numpy()).sum()
    assert float(model.compute_loss(x, training=False)) == pytest.approx(before + penalty)


def test_changing_one_weight_of_a_preset_keeps_the_others():
    model = kc.models.stacked_preset("cpu").new_model((28, 28, 1), term_weights={"part_nll": 2})
    assert (model.term_weights["part_nll"], model.term_weights["deformation"]) == (2, 100)


def test_sample_weights_scale_the_loss(x):
    model = stacked()
    plain, doubled = (model.compute_loss(x, None, None, w, False) for w in (None, np.full(9, 2.0)))
    assert float(doubled) == pytest.approx(2 * float(plain))


@pytest.mark.parametrize(("source", "count"), [("parts", 4), ("objects", 5)])
def test_decompositions_add_up(x, source, count):
    model = stacked()
    model.part_autoencoder.decoder.background.assign(-30)
    shares = model.decompose(x, source=source)
    assert shares.shape == (9, count, 8, 8, 1)
    assert_close(shares.sum(1), model.reconstruct({"image": x}, source=source, batch_size=4))


@pytest.mark.release
def test_encoder_exports_without_the_warp(x, tmp_path):
    model = stacked()
    report = kc.export.to_tflite(model.encoder, tmp_path / "encoder.tflite", verification_data=x)
    assert_close(kc.export.TFLiteModel(report.path).predict(x), model.encode(x), atol=1e-4)
    assert "FLOOR" not in report.ops


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objects_per_example": 6}, "at most `num_objects`, 5"),
        ({"term_weights": {"sparsity": 1}}, "some of the keys .*within_prior"),
        ({"term_weights": {"part_nll": -1}}, "at least 0"),
        ({"shape": (4, 4, 1)}, "at least 5x5"),
        ({"shape": (8, 8)}, "height, width, channels"),
        ({"strides": (1, 1, 1)}, "one for each of the filters"),
        ({"sampled_pixels": 65}, "at most 64"),
        ({"distortion": 3}, "from 0 to 2"),
        ({"normalize_parts": "yes"}, "True or False"),
        ({"presence_bias": -1}, "`presence_bias` must be a number of at least 0"),
        ({"presence_attention": "soft"}, "'log', 'reference'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        stacked(**arguments)


@pytest.mark.parametrize("name", [slow("cpu"), slow("contrastive"), slow("paper")])
def test_presets_train(digits, name):
    preset = kc.models.stacked_preset(name)
    x = kc.datasets.on_canvas(digits.x_train[:10], preset.canvas or 28)
    model = preset.new_model(x.shape[1:])
    # Training scores a random sample of the pixels, whose noise would hide ten steps' progress.
    before = model.evaluate(x, verbose=0, return_dict=True)
    assert np.isfinite(model.fit(x, epochs=10, verbose=0).history["loss"]).all()
    assert model.evaluate(x, verbose=0, return_dict=True)["image_nll"] < before["image_nll"]


def test_paper_preset_holds_its_rate_after_the_warm_up():
    config = kc.models.stacked_preset("paper").new_optimizer(300_000).get_config()
    rate = keras.optimizers.schedules.deserialize(config["learning_rate"])
    assert [float(rate(step)) for step in (50, 100, 299_999)] == pytest.approx([1.5e-5, 3e-5, 3e-5])


def test_canvas_holds_each_image_whole_at_every_offset():
    canvases = kc.datasets.on_canvas(np.ones((200, 2, 3, 1)), 4)
    assert set(canvases.sum((1, 2, 3))) == {6}
    assert len(np.unique(canvases, axis=0)) == 3 * 2
    with pytest.raises(ValueError, match="longer side, 3"):
        kc.datasets.on_canvas(np.ones((1, 2, 3, 1)), 2)


def test_bad_training_data(digits):
    model, x = stacked(num_classes=10), digits.x_train[:40]
    with pytest.raises(ValueError, match="term_weights"):
        model.compile("adam", "mse")
    with pytest.raises(ValueError, match="takes no labels"):
        model.compile("adam", metrics=["accuracy"])
    model.compile("adam")
    for data, arguments, message in [
        (x, {"batch_size": 8}, "at least `num_classes`, 10, samples. Received: batches of 8"),
        (tf.data.Dataset.from_tensor_slices(x).batch(8), {}, "batches of 8"),
        (x[:5], {}, "batches of 5"),
        (x[..., 0], {}, "channel axis"),
        (255 * x, {}, "x / 255"),
        (x, {"validation_data": (255 * x,)}, "x / 255"),
        (tf.data.Dataset.from_tensor_slices(x).batch(8, True).repeat(), {}, "batches of 8"),
        (tf.data.Dataset.from_tensor_slices(x), {}, "Add the batch axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(data, **arguments)
