"""Padding that a Keras mask marks changes nothing."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_capsules as kc
from keras_capsules import layers
from tests.support import (
    assert_close,
    assert_finite_and_learning,
    outputs_and_gradients,
    random_capsules,
    tf,
)

WINDOWS = [
    {"padding": "valid"},
    {"padding": "valid", "strides": 2},
    {"padding": "same", "strides": 2},
    {"padding": "same", "strides": 3},
    {"padding": "same", "dilation_rate": 2},
    {"padding": "causal", "strides": 2},
]
STRIDED = WINDOWS[2]


def text_model(window, routing="dynamic", between=()):
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(9, 6, embeddings_initializer="ones", mask_zero=True),
            layers.PrimaryCapsule1D(3, 4, 4, **window),
            layers.ConvCapsule1D(2, 4, 3, **window, routing=routing, use_bias=True),
            *between,
            kc.CapsuleLayer(3, 5, routing=routing, share_weights=True, use_bias=True),
        ]
    )
    rng = np.random.default_rng(0)
    model.set_weights([0.5 * rng.standard_normal(each.shape) for each in model.weights])
    return model


def words(rng, count):
    return rng.integers(1, 9, count, dtype="int32")


def padded_rows(text, total):
    """The text at every place in a row of `total` steps."""
    spare = total - len(text)
    return np.array([np.pad(text, (before, spare - before)) for before in range(spare + 1)])


@pytest.mark.parametrize("routing", ["dynamic", "self_attention"])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_padding_on_either_side_changes_no_output(rng, window, routing):
    model = text_model(window, routing)
    for length in (11, 12):
        text = words(rng, length)
        alone = model(text[None])
        for total in (length + 1, 21):
            rows = padded_rows(text, total)
            assert_close(model(rows), np.repeat(alone, len(rows), 0))
        assert np.abs(model(text[None, ::-1]) - alone).max() > 1e-3


@given(
    kernel_size=st.integers(1, 5),
    strides=st.integers(1, 7),
    padding=st.sampled_from(["valid", "same", "causal"]),
    length=st.integers(5, 12),
    before=st.integers(0, 9),
    after=st.integers(0, 9),
)
def test_the_unmasked_steps_are_those_of_the_bare_sequence(
    kernel_size, strides, padding, length, before, after
):
    layer = layers.PrimaryCapsule1D(2, 3, kernel_size, strides=strides, padding=padding)
    x = np.random.default_rng(0).standard_normal((1, length, 2)).astype("float32")
    padded = np.pad(x, [(0, 0), (before, after), (0, 0)], constant_values=np.nan)
    outputs = layer(keras.ops.array(padded), mask=keras.ops.isfinite(padded[..., 0]))
    kept = np.array(outputs._keras_mask).all(-1)
    assert_close(np.array(outputs)[kept], layer(x)[0])
    assert not np.array(outputs)[~kept].any()


@pytest.mark.parametrize("window", WINDOWS[:3], ids=str)
def test_a_batch_shorter_than_the_window_is_as_if_padded(rng, window):
    model = text_model(window)
    traced = tf.function(model, [tf.TensorSpec((None, None), "int32")], autograph=False)
    for length in (0, 1, 3):
        texts = words(rng, (5, length))
        expected = model(np.pad(texts, [(0, 0), (0, 12)]))
        assert_close((model(texts), traced(texts)), (expected, expected))


@pytest.mark.parametrize("window", WINDOWS[:3], ids=str)
def test_masked_steps_inside_a_sequence_are_read_as_zeros(rng, window):
    layer, x = layers.PrimaryCapsule1D(2, 3, 3, **window), rng.random((1, 8, 2), "float32")
    mask = np.array([[1, 1, 0, 1, 0, 1, 0, 1]], bool)
    outputs = layer(x, mask=mask)
    assert_close(outputs, layer(x * mask[..., None]))
    assert np.all(outputs._keras_mask)


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_stock_layers_take_the_mask_of_a_capsule_grid(rng, axis):
    tokens = keras.Input((None,), dtype="int32")
    embedded = keras.layers.Embedding(9, 6, mask_zero=True)(tokens)
    branches = [layers.PrimaryCapsule1D(2, 4, width, padding="same")(embedded) for width in (2, 3)]
    parts = keras.layers.Concatenate(axis)(branches)
    parts = keras.layers.BatchNormalization(beta_initializer="ones")(parts)
    model = keras.Model(tokens, kc.CapsuleLayer(3, 5, share_weights=True)(parts))
    text = words(rng, 6)
    padded = model(padded_rows(text, 8), training=True)
    assert_close(padded, np.repeat(model(text[None], training=True), 3, 0), atol=1e-4)


def test_int8_file_takes_tokens_and_keeps_the_mask(rng, tmp_path):
    rows = np.concatenate([padded_rows(words(rng, 11), 16) for _ in range(8)])
    path = tmp_path / "model.tflite"
    kc.export.to_tflite(text_model(STRIDED), path, quantization="int8", calibration_data=rows)
    outputs = kc.export.TFLiteModel(path).predict(rows[:6])
    assert_close(outputs, np.repeat(outputs[:1], 6, 0), atol=0.02)


def test_padding_changes_no_gradient(rng):
    model, text = text_model(STRIDED), words(rng, 9)
    alone, padded = (
        outputs_and_gradients(model, each[None], model.trainable_weights)[1]
        for each in (text, np.pad(text, (3, 4)))
    )
    assert_close(padded, alone)


@pytest.mark.parametrize("routing", ["dynamic", "self_attention"])
@pytest.mark.parametrize("window", WINDOWS[1:3], ids=str)
def test_a_row_of_padding_alone_is_finite(window, routing):
    model = text_model(window, routing)
    x = np.array([[0] * 12, [1, 2, 3] * 4], "int32")
    results = outputs_and_gradients(model, x, model.trainable_weights)
    assert_finite_and_learning(results)


@pytest.mark.release
@pytest.mark.parametrize("window", WINDOWS[1:3], ids=str)
def test_masks_survive_saving_graphs_xla_and_export(rng, window, tmp_path):
    between = [layers.CapsuleDropout(0.5), layers.FlattenCapsules(), layers.Squash()]
    model, text = text_model(window, between=between), words(rng, 11)
    rows = padded_rows(text, 16)
    expected = np.repeat(model(text[None]), len(rows), 0)

    inputs = keras.Input((None,), dtype="int32")
    x = inputs
    for layer in model.layers:
        x = layer(x)
    for each in (model, keras.Model(inputs, x)):
        each.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        assert_close(loaded.predict(rows, verbose=0), expected)
    loaded.compile(jit_compile=True)
    assert_close(loaded.predict(rows, verbose=0), expected)
    report = kc.export.to_tflite(loaded, tmp_path / "model.tflite", verification_data=rows)
    assert_close(kc.export.TFLiteModel(report.path).predict(rows), expected)


def test_branches_of_several_widths_keep_their_masks(rng):
    tokens = keras.Input((None,), dtype="int32")
    embedded = keras.layers.Embedding(9, 6, mask_zero=True)(tokens)
    branches = [layers.PrimaryCapsule1D(2, 4, width)(embedded) for width in (2, 3)]
    parts = keras.layers.Concatenate(axis=1)([layers.FlattenCapsules()(each) for each in branches])
    # A bias makes the padded capsules non-zero, so that only the mask can remove them.
    parts = keras.layers.Dense(4, bias_initializer="ones")(parts)
    model = keras.Model(tokens, kc.CapsuleLayer(3, 5, share_weights=True)(parts))
    text = words(rng, 6)
    assert_close(model(padded_rows(text, 8)), np.repeat(model(text[None]), 3, 0))


@pytest.mark.filterwarnings("ignore:Layer 'gru.*destroy the mask")
def test_a_mask_can_be_carried_past_a_layer_that_drops_it(rng):
    tokens = keras.Input((None,), dtype="int32")
    embedded = keras.layers.Embedding(9, 6, mask_zero=True)(tokens)
    steps = keras.layers.GRU(8, return_sequences=True)(embedded)
    classes = kc.CapsuleLayer(3, 5, share_weights=True, initial_gain=100)
    model = keras.Model(tokens, classes(steps, mask=keras.ops.not_equal(tokens, 0)))
    text = words(rng, 6)
    assert_close(model(padded_rows(text, 8)), np.repeat(model(text[None]), 3, 0))


def test_masking_layer_on_capsules(rng):
    x = random_capsules(rng, (1, 7, 2, 3))
    model = keras.Sequential(
        [
            keras.layers.Masking(-9.0),
            layers.ConvCapsule1D(2, 3, 3, **STRIDED, use_bias=True, bias_initializer="ones"),
            layers.CapsuleActivation(),
            keras.layers.GlobalAveragePooling1D(),
        ]
    )
    assert_close(model(np.pad(x, [(0, 0), (3, 2), (0, 0), (0, 0)], constant_values=-9)), model(x))


def test_route_honours_the_mask(rng):
    embed, primary, conv, dense = text_model(STRIDED).layers
    text = words(rng, 7)
    parts = primary(embed(np.pad(text, (1, 8))[None]))
    routed = conv.route(parts)
    assert_close(routed.poses, conv(parts))
    assert_close(np.sum(routed.couplings, -1)[0, :, 0], np.array([1, 1, 0, 0]))

    routed = dense.route(conv(parts))
    assert_close(routed.poses, dense(conv(primary(embed(text[None])))))
    assert_close(np.sum(routed.couplings, -1), np.array([[1] * 4 + [0] * 4]))
    given = dense.route(np.array(conv(parts)), mask=np.array([[True, True, False, False]]))
    assert_close(given.couplings, routed.couplings)


def test_own_weights_honour_a_mask_too(rng):
    layer, x = kc.CapsuleLayer(3, 4), random_capsules(rng, (2, 5, 2, 3))
    mask = np.arange(5) < np.array([[2], [4]])
    assert_close(layer(x, mask=mask), layer(x * mask[..., None, None]))


def test_unknown_length_without_shared_weights_names_the_fix():
    parts = layers.PrimaryCapsule1D(2, 4, 3)(keras.Input((None, 6)))
    with pytest.raises(ValueError, match="share_weights=True"):
        kc.CapsuleLayer(3, 5)(parts)


def test_mask_of_another_shape(rng):
    with pytest.raises(ValueError, match=r"`mask` must match.*\(2, 4\).*\(2, 5, 3\)"):
        kc.CapsuleLayer(3, 4)(random_capsules(rng, (2, 5, 3)), mask=np.ones((2, 4), bool))


# A short text has its telling word only once, and takes longer from some initial weights.
@pytest.mark.release
@pytest.mark.parametrize(("length", "epochs"), [(8, 16), (300, 8)])
def test_short_and_long_texts_are_learned_with_the_defaults(rng, length, epochs):
    labels = np.arange(256) % 2
    tokens = rng.integers(3, 20, (256, length))
    tokens[:, ::8] = 1 + labels[:, None]
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(20, 16, mask_zero=True),
            layers.PrimaryCapsule1D(4, 4, 3, padding="same"),
            layers.ConvCapsule1D(4, 4, 3, **STRIDED),
            kc.CapsuleLayer(2, 8, share_weights=True),
            layers.CapsuleActivation(),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), kc.losses.MarginLoss(), metrics=["accuracy"])
    assert model.fit(tokens, labels, 16, epochs=epochs, verbose=0).history["accuracy"][-1] > 0.9
