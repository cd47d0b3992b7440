import keras
import numpy as np
import pytest
from scipy.special import log_expit

import keras_capsules as kc
from keras_capsules.models._video.mask_loss import mask_crossentropy
from keras_capsules.models._video.tokenizer import Tokenizer
from tests.models.video.samples import segmenter
from tests.support import assert_close, only_on, tf

SENTENCES = ["The red ball.", "blue", "the blue ball", "red"]


@pytest.fixture
def x(rng):
    return {"video": rng.random((4, 3, 8, 12, 3), "float32"), "sentence": SENTENCES}


@pytest.fixture
def y(rng):
    return {"mask": rng.random((4, 3, 8, 12)) < 0.3, "label": np.array([0, 1, 1, 0])}


def loss_and_gradients(model, x, y, sample_weight=None):
    with tf.GradientTape() as tape:
        loss = model.compute_loss(x, y, None, sample_weight)
    return loss, [
        tf.convert_to_tensor(each) for each in tape.gradient(loss, model.trainable_weights)
    ]


def test_the_defaults_have_the_sizes_of_the_paper():
    model = kc.models.VisualTextualSegmenter((4, 224, 224, 3), 7, vocabulary=100)
    assert model.backbone.outputs[-1].shape == (None, 1, 28, 28, 832)
    assert model.joint.output["pose"].shape == (None, 20, 20, 8, 16)
    levels = [each.shape[1:3] for each in model.decoder.outputs]
    assert levels == [(1, 28), (2, 56), (4, 112), (4, 224)]


@pytest.mark.release
def test_the_sentence_moves_the_mask_between_actors_of_one_class(rng):
    is_red_left = rng.random(64) < 0.5
    red = np.zeros((64, 3, 8, 12), bool)
    red[..., :6] = True
    red = np.where(is_red_left[:, None, None, None], red, ~red)
    video = np.stack([red, 0 * red, ~red], -1).astype("float32")
    x = [np.concatenate([video, video]), ["red"] * 64 + ["blue"] * 64]
    masks = np.concatenate([red, ~red])
    model = segmenter(num_classes=1, filters=(8, 8), decoder_filters=(16, 8))
    model.compile(keras.optimizers.Adam(0.01), metrics=[kc.metrics.MeanSampleIoU()])
    model.fit(x, masks, batch_size=8, epochs=15, verbose=0)
    assert model.evaluate(x, masks, verbose=0, return_dict=True)["mean_iou"] > 0.9
    assert model.evaluate([x[0], x[1][::-1]], masks, verbose=0, return_dict=True)["mean_iou"] < 0.1


def test_the_label_chooses_the_poses_in_training_alone(x, y):
    model = segmenter(class_loss_weight=0)
    model.compile()
    other = {**y, "label": 1 - y["label"]}
    for training in (True, False):
        one, two = (float(model.compute_loss(x, each, training=training)) for each in (y, other))
        assert (one != two) == training
    assert model.test_on_batch(x, y, return_dict=True)["loss"] == pytest.approx(one)
    assert [each.name for each in model.inputs] == ["video", "sentence"]


def test_the_loss_is_a_mix_of_spread_and_masks(x, y):
    model = segmenter(class_loss_weight=0.25)
    model.compile(loss=kc.losses.SpreadLoss(0.6))
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    scores = model.classify(x, batch_size=3)
    assert_close(scores, model.encode(x)["activation"].mean((1, 2))[:, :2])
    spread = float(kc.losses.SpreadLoss(0.6)(y["label"], scores))
    assert logs["loss"] == pytest.approx(0.25 * spread + 0.75 * logs["mask_loss"], 1e-4)
    assert logs["class_accuracy"] == np.mean(scores.argmax(1) == y["label"])
    model.class_loss_weight.assign(1)
    assert model.evaluate(x, y, verbose=0, return_dict=True)["loss"] == pytest.approx(spread, 1e-4)


def test_each_level_is_scored_against_the_area_of_the_mask(rng):
    masks = rng.random((1, 3, 4, 6)) < 0.5
    levels = [rng.normal(size=(1, 3, *size)).astype("float32") for size in [(2, 3), (4, 6)]]
    shares = [masks.reshape(1, 3, 2, 2, 3, 2).mean((3, 5)), masks * 1.0]
    by_frame = sum(
        -(share * log_expit(logits) + (1 - share) * log_expit(-logits)).mean((0, 2, 3))
        for share, logits in zip(shares, levels, strict=True)
    )
    found = mask_crossentropy(masks, levels, tf.constant([[1.0, 0, 3]]))
    assert_close(found, np.array([(by_frame[0] + 3 * by_frame[2]) / 2]))


@pytest.mark.release
def test_frames_of_weight_zero_change_no_loss_gradient_or_metric(x, y):
    model = segmenter()
    model.compile(metrics=[kc.metrics.OverallIoU(), "binary_accuracy"])
    weights = np.array([[0, 1, 0], [1, 1, 0], [0, 0, 0], [1, 0, 1]])
    sparse = {**y, "frame_weight": weights}
    spoiled = {**sparse, "mask": np.where(weights[..., None, None], y["mask"], np.nan)}
    assert_close(*(loss_and_gradients(model, x, each) for each in (sparse, spoiled)), atol=1e-7)
    logs = model.evaluate(x, sparse, verbose=0, return_dict=True)
    assert model.evaluate(x, spoiled, verbose=0, return_dict=True) == logs
    assert model.evaluate(x, y, sample_weight=weights, verbose=0, return_dict=True) == logs
    is_right = (model.predict(x, verbose=0) > 0.5) == y["mask"]
    assert logs["binary_accuracy"] == pytest.approx(is_right[weights > 0].mean())


def test_every_weight_gets_a_gradient_and_sample_weights_scale_it(x, y):
    model = segmenter()
    model.compile()
    loss, gradients = loss_and_gradients(model, x, y)
    assert all(np.any(each) for each in gradients)
    assert_close(loss_and_gradients(model, x, y, np.full(4, 2.0))[0], 2 * loss)


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_every_kind_of_data_gives_the_same_scores(x, y):
    model = segmenter()
    model.compile()
    tokens = model.tokenize(SENTENCES)
    assert tokens[:2].tolist() == [[2, 3, 5, 0, 0], [4, 0, 0, 0, 0]]
    expected = model.evaluate(x, y, verbose=0)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(2)
    listed = [x["video"], np.array(SENTENCES)[:, None]]
    one_hot = {"mask": y["mask"][..., None], "label": np.eye(2)[y["label"]]}
    for data in [(listed, y), ({**x, "sentence": tokens}, one_hot), (dataset,)]:
        assert model.evaluate(*data, verbose=0) == pytest.approx(expected, 1e-4)
    assert_close(model.predict(dataset, verbose=0), model(x))
    assert_close(model.predict((each for each in [(x,)] * 3), verbose=0)[:4], model(x))


def test_unknown_words_are_alike_and_padding_does_nothing(x):
    model, longer = segmenter(), segmenter(max_words=9)
    longer.set_weights(model.get_weights())
    assert_close(longer(x), model(x))
    video = x["video"][:1]
    odd, other, known = (model([video, [each]]) for each in ("the zebra", "the Ünïcode", "the red"))
    assert_close(odd, other, atol=0)
    assert not np.array_equal(odd, known)
    assert model.tokenize(["red " * 9]).tolist() == [[3] * 5]


def test_an_empty_sentence_leaves_the_video_to_decide(x):
    model = segmenter()
    empty = {**x, "sentence": ["", " ", "?!", ""]}
    before = model(empty)
    for weight in [*model.sentence_encoder.weights, model.joint.sentence_kernel]:
        weight.assign(weight + 0.5)
    assert_close(model(empty), before)


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:`word_vectors` lacks")
@pytest.mark.parametrize("is_mapping", [True, False])
def test_given_word_vectors_stay_fixed(x, y, rng, tmp_path, is_mapping):
    table = np.zeros((6, 7), "float32")
    table[3:5] = rng.normal(size=(2, 7))
    vectors = {"red": table[3], "blue": table[4], "unused": table[0]} if is_mapping else table
    segmenter(word_vectors=vectors).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile()
    model.train_on_batch(x, y)
    assert_close(model.sentence_encoder.embedding.embeddings, table, atol=0)


@pytest.mark.release
def test_a_saved_model_keeps_its_vectorizer_and_trains_on(x, y, tmp_path):
    words = keras.layers.TextVectorization(standardize=None)
    words.adapt(["Größe red"])
    model = segmenter(vocabulary=words)
    model.compile(metrics=[kc.metrics.PrecisionAtIoU(0.6)])
    logs = model.fit(x, y, batch_size=2, validation_data=(x, y), verbose=0).history
    assert logs["margin"] == [pytest.approx(0.9)]
    model.class_loss_weight.assign(0.125)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.tokenize(["Größe größe"])[0, :2].tolist() == [int(words(["Größe"])[0, 0]), 1]
    steps = [each.train_on_batch(x, y, return_dict=True) for each in (model, loaded)]
    assert "precision_at_60" in steps[1]
    assert_close(loaded.get_weights(), model.get_weights())


@pytest.mark.release
@pytest.mark.parametrize("has_skip", [False, True])
def test_a_backbone_of_ones_own_serves_and_is_saved(x, y, tmp_path, has_skip):
    clips = keras.Input((None, None, None, 3))
    fine = keras.layers.BatchNormalization()(keras.layers.Dense(5)(clips))
    coarse = keras.layers.MaxPool2D()(keras.ops.mean(fine, 1))
    backbone = keras.Model(clips, [fine, coarse] if has_skip else coarse)
    backbone.layers[1].trainable = False
    model = segmenter(backbone=backbone)
    model.compile()
    model.train_on_batch(x, y)
    assert np.any(backbone.layers[2].moving_mean)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(x), model(x), atol=0)
    assert len(loaded.trainable_weights) == len(model.trainable_weights)


@pytest.mark.parametrize("frames", [1, 2, 5, 16])
def test_any_number_of_frames_will_do(frames):
    model = segmenter((frames, 8, 8, 1), filters=(2, 2, 2), decoder_filters=(2, 2, 2))
    assert model([np.zeros((1, frames, 8, 8, 1), "uint8"), ["red"]]).shape == (1, frames, 8, 8)


@pytest.mark.release
def test_a_model_with_words_exports_with_tokens(x, tmp_path):
    model = segmenter()
    as_list = [x["video"], SENTENCES]
    report = kc.export.to_tflite(model, tmp_path / "model.tflite", verification_data=as_list)
    x = {**x, "sentence": model.tokenize(SENTENCES)}
    assert_close(kc.export.TFLiteModel(report.path).predict(x), model(x))
    assert [name for name in report.ops if "HASH" in name or name == "CALL_ONCE"] == []


@only_on("tensorflow")
def test_sentences_become_the_tokens_that_keras_would_give():
    words = ["red", "ball", "its", "É", "é", "leftmost"]
    sentences = ["The RED, ball!", "it's\tleft-most\n", "É é", "", "red\xa0ball red\x0bball\x1c"]
    sentences += ["[UNK] red " * 9, b"red \xff ball"]
    expected = keras.layers.TextVectorization(vocabulary=words, output_sequence_length=5)
    assert Tokenizer(words, 5)(sentences).tolist() == expected(sentences).numpy().tolist()
