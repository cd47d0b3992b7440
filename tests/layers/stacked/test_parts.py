"""Attention pooling, the warp, the pixel mixture and the part autoencoder."""

import keras
import numpy as np
import pytest
from scipy import ndimage, special

import keras_capsules as kc
from keras_capsules.layers._stacked.warp import pixel_positions, warp
from keras_capsules.models._stacked.part_autoencoder import edge_image
from tests import reference_stacked as reference
from tests.layers.stacked.samples import PART_SIZES, perturbed, sample
from tests.support import assert_close, tf


def random_parts(rng):
    poses = [reference.pose_matrix(each)[:2] for each in 0.2 * rng.normal(size=(6, 6))]
    return {
        "pose": np.reshape(poses, (2, 3, 6)),
        "activation": rng.uniform(size=(2, 3)),
        "features": rng.normal(size=(2, 3, 2)),
    }


def test_a_pose_takes_the_template_to_the_image():
    pose = np.array([[[0.25, 0, 0.5, 0, 0.25, 0]]])
    (image,) = warp(np.ones((1, 11, 11, 1)), pose, pixel_positions(40, 40))
    image = np.reshape(image, (40, 40))
    assert ndimage.center_of_mass(image) == pytest.approx((19.5, 29.25), abs=0.02)
    assert image[20].sum() == pytest.approx(10.7, abs=0.1)


def test_gradients_of_the_warp_match_finite_differences(rng):
    def draw(templates, poses):
        return tf.stack(warp(templates, poses, pixel_positions(5, 6)))

    arguments = [tf.constant(rng.normal(size=(3, 3, 4, 2))), tf.constant(random_parts(rng)["pose"])]
    exact, numerical = tf.test.compute_gradient(tf.function(draw), arguments, delta=1e-7)
    assert_close(list(exact), list(numerical), atol=1e-4)


@pytest.mark.parametrize(
    "arguments", [{}, {"use_alpha": False, "template_activation": "clip", "pixel_std": 0.3}]
)
def test_pixel_mixture_matches_the_loop(rng, arguments):
    layer = kc.layers.TemplateDecoder((7, 9, 2), template_size=(3, 4), **arguments)
    parts, images = random_parts(rng), rng.uniform(size=(2, 7, 9, 2))
    layer(parts)
    errors = sample(perturbed(layer, rng, 0.5).errors(parts, images), 1)
    log_likelihood, mean = reference.image_mixture(layer, sample(parts, 1), images[1])
    floor = 126 * np.log(np.sqrt(2 * np.pi) * layer.pixel_std)
    assert errors["nll"] + floor == pytest.approx(-log_likelihood, rel=1e-5)
    assert errors["mse"] == pytest.approx(np.square(mean - images[1]).mean(), rel=1e-5)
    assert_close(layer(parts)[1], mean)

    halves = [layer.errors(parts, images, np.arange(start, 63, 3))["nll"] for start in range(3)]
    assert np.mean(halves, 0)[1] == pytest.approx(errors["nll"], rel=1e-5)


def test_a_perfect_image_is_at_the_floor(rng):
    layer = kc.layers.TemplateDecoder((6, 6, 1))
    parts = {**random_parts(rng), "activation": np.zeros((2, 3))}
    assert_close(layer.errors(parts, layer(parts))["nll"], np.zeros(2))


def test_each_part_pools_over_positions_with_its_own_map(rng):
    layer, x = kc.layers.PrimaryPartCapsule2D(3, feature_dim=2), rng.normal(size=(1, 2, 4, 5))
    layer(x)
    found = sample(perturbed(layer, rng)(x), 0)
    features = (x[0] + layer.position_bias.numpy()).reshape(8, 5)
    maps = special.softmax(reference.dense(layer.attention, features), 0)
    for part in range(3):
        raw = maps[:, part] @ (features @ layer.kernel.numpy()[part] + layer.bias.numpy()[part])
        pose = reference.pose_matrix(raw[:6])[:2].ravel()
        expected = {"pose": pose, "features": raw[6:8], "activation": special.expit(raw[8])}
        assert_close(sample(found, part), expected)

    layer.attention.kernel.assign(np.zeros((5, 3)))
    average = features.mean(0) @ layer.kernel.numpy() + layer.bias.numpy()
    assert_close(layer(x)["features"][0], average[:, 6:8])


def test_scattered_parts_start_small_and_apart():
    poses = np.asarray(
        kc.layers.PrimaryPartCapsule2D(50, scatter=True)(np.zeros((1, 2, 2, 3)))["pose"]
    )
    assert_close(poses[0][:, [0, 1, 3, 4]], np.tile([0.279, 0, 0, 0.279], (50, 1)), atol=1e-3)
    assert np.ptp(poses[0, :, 2::3], axis=0) == pytest.approx([0.9, 0.9], abs=0.1)


def test_edge_image(rng):
    images = rng.uniform(size=(2, 6, 5, 3)).astype("float32")
    responses = np.sum(tf.image.sobel_edges(tf.constant(images)), -1)
    edges = np.abs(responses - np.median(responses, (1, 2), keepdims=True))
    edges -= edges.min((1, 2), keepdims=True)
    assert_close(edge_image(images), edges / edges.max((1, 2), keepdims=True))
    assert_close(edge_image(np.ones_like(images)), np.zeros_like(images))


def test_colour_images_are_drawn_as_edges(rng):
    x = rng.uniform(size=(2, 8, 8, 3)).astype("float32")
    for target, drawn in [(None, edge_image(x)), ("pixels", x)]:
        model = kc.models.PartCapsuleAutoencoder((8, 8, 3), target=target, **PART_SIZES)
        assert_close(model.loss_terms(x)["mse"], np.square(model(x) - drawn).mean((1, 2, 3)))


@pytest.mark.release
def test_parts_learn_alone_and_beat_the_mean_image(digits):
    sizes = {**PART_SIZES, "num_parts": 8, "filters": (16, 32), "noise": 0}
    model = kc.models.PartCapsuleAutoencoder((8, 8, 1), sampled_pixels=48, pixel_std=0.5, **sizes)
    # At twice this rate, some starts never leave a poor optimum.
    model.compile(keras.optimizers.Adam(0.005))
    model.fit(digits.x_train, epochs=30, verbose=0)
    error = model.evaluate(digits.x_test, verbose=0, return_dict=True)["mse"]
    assert error == pytest.approx(
        np.square(model.reconstruct(digits.x_test) - digits.x_test).mean()
    )
    assert error < digits.x_test.var(0).mean()


def test_decoder_refuses_other_parts_and_images(rng):
    layer, parts = kc.layers.TemplateDecoder((6, 6, 1)), random_parts(rng)
    with pytest.raises(ValueError, match="PrimaryPartCapsule2D"):
        layer(parts["pose"])
    layer(parts)
    with pytest.raises(ValueError, match=r"'pose' \(batch, 3, 6\)"):
        layer({name: each[:, :2] for name, each in parts.items()})
    with pytest.raises(ValueError, match=r"`images` must be of shape"):
        layer.errors(parts, np.zeros((2, 4, 9, 1)))
