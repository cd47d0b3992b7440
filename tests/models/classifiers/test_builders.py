import inspect

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.models import capsnet, compact_capsnet, compact_cnn
from tests.support import outputs_and_gradients


@pytest.mark.parametrize(
    ("side", "options", "weights"),
    [
        (28, {}, 8_215_568),
        (28, {"decoder": False}, 6_804_224),
        (28, {"class_bias": True}, 8_215_728),
        (36, {"class_bias": True}, 11_361_968),
        (40, {"class_bias": True, "decoder": False}, 11_228_064),
    ],
)
def test_capsnet_weight_counts(side, options, weights):
    model = capsnet((side, side, 1), 10, **options)
    assert model.count_params() == weights
    assert model.built
    assert not model.compiled


@pytest.mark.release
@pytest.mark.parametrize(
    "shape",
    [(8, 8, 1), (9, 9, 3), (17, 33, 1), (32, 32, 3), (8, 224, 3), (65, 10, 2), (224, 224, 3)],
)
def test_compact_adapts_to_its_input(rng, shape):
    model = compact_capsnet(shape, 7, decoder=True)
    x = rng.random((2, *shape), "float32")
    scores, (gradient,) = outputs_and_gradients(model, x)
    assert scores.shape == (2, 7)
    assert np.all(np.any(gradient != 0, axis=(0, 3))), "some pixels are never read"
    assert model.reconstruct(x).shape == x.shape
    assert model.encoder.count_params() < 250_000
    assert model.decoder.count_params() < 250_000


@pytest.mark.parametrize(
    ("shape", "grids"),
    [
        ((8, 8, 1), [(8, 8)] * 4),
        ((28, 28, 1), [(14, 14), (14, 14), (7, 7), (7, 7)]),
        ((9, 129, 3), [(5, 65), (5, 65), (5, 33), (5, 17), (5, 9), (5, 5)]),
    ],
)
def test_the_pooled_stem_halves_each_side_as_needed(rng, shape, grids):
    model = compact_capsnet(shape, 3, stem="pooled", filters=4, decoder=True)
    stages = [each for each in model.encoder.layers if isinstance(each, keras.layers.ReLU)]
    assert [each.output.shape[1:3] for each in stages] == grids
    assert model.reconstruct(rng.random((2, *shape), "float32")).shape == (2, *shape)


def test_an_unknown_stem():
    with pytest.raises(ValueError, match="`stem` must be one of 'strided', 'pooled'"):
        compact_capsnet((8, 8, 1), 2, stem="deep")


def test_decoder_defaults():
    assert capsnet((17, 17, 1), 2, filters=2).decoder is not None
    assert compact_capsnet((8, 8, 1), 2).decoder is None


@pytest.mark.parametrize(
    ("build", "shape", "least"),
    [(capsnet, (16, 28, 1), "17x17"), (compact_capsnet, (28, 7, 1), "8x8")],
)
def test_too_small_an_input_names_the_least_size(build, shape, least):
    with pytest.raises(ValueError, match=f"`input_shape` must be at least {least}"):
        build(shape, 10)


@pytest.mark.parametrize("build", [capsnet, compact_capsnet])
@pytest.mark.parametrize("shape", [(28, 28), (None, 28, 28, 1), (None, None, 1), 28])
def test_malformed_input_shape(build, shape):
    with pytest.raises(ValueError, match=r"`input_shape` must be \(height, width, channels\)"):
        build(shape, 10)


@pytest.mark.parametrize("build", [capsnet, compact_capsnet])
@pytest.mark.parametrize(
    "options", [{"num_classes": 0}, {"decoder": "no"}, {"filters": 1.5}, {"primary_dim": 0}]
)
def test_bad_options_are_named_as_the_caller_wrote_them(build, options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        build((17, 17, 1), **{"num_classes": 2, **options})


@pytest.mark.release
@pytest.mark.parametrize("build", [capsnet, compact_capsnet])
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_huge_pixels_neither_give_nan_nor_spoil_the_weights(rng, build, policy):
    keras.config.set_dtype_policy(policy)
    model = build((17, 17, 1), 2, filters=4, decoder=False)
    model.compile("adam")
    x = 1e9 * rng.random((4, 17, 17, 1), "float32")
    before = model.get_weights()
    assert np.isfinite(model(x)).all()
    assert np.isfinite(model.train_on_batch(x, np.arange(4) % 2))
    assert all(np.isfinite(each).all() for each in model.get_weights())
    # A loss scaler may skip a step, but the model must go on learning from ordinary pixels.
    model.fit(x / 1e9, np.arange(4) % 2, epochs=20, verbose=0)
    assert np.any(model.get_weights()[0] != before[0])


def test_input_by_name_and_a_summary_that_shows_the_capsules(rng, capsys):
    model = compact_capsnet((8, 8, 1), 2, decoder=True)
    model.compile()
    x, y = rng.random((4, 8, 8, 1), "float32"), np.arange(4) % 2
    assert model.evaluate({"image": x}, y, verbose=0) == model.evaluate(x, y, verbose=0)
    model.summary(line_length=120)
    assert "CapsuleLayer" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    [
        x
        for x in kc.models.__all__
        if x.endswith(("net", "caps")) and not x.startswith(("backbone", "signal"))
    ],
)
def test_builders_share_their_options(name):
    build = getattr(kc.models, name)
    assert list(inspect.signature(build).parameters)[:3] == [
        "input_shape",
        "num_classes",
        "decoder",
    ]
    model = build((18, 18, 1), 2, decoder=False, reconstruction_weight=0.25, name="mine")
    assert (model.reconstruction_weight, model.name) == (0.25, "mine")


def test_the_cnn_refuses_a_softmax_over_one_class():
    with pytest.raises(ValueError, match="'sigmoid' for one class"):
        compact_cnn((8, 8, 1), 1)


@pytest.mark.parametrize("build", [capsnet, compact_capsnet])
def test_the_decoders_share_of_the_loss_does_not_grow_with_the_image(build):
    model = build((20, 20, 3), 2, filters=2, decoder=False)
    assert model.reconstruction_weight == pytest.approx(0.392 / 1200)
