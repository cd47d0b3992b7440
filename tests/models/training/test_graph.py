"""Ready models as recipes for Keras's functional models expect them: layers, ends and names."""

import re

import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.distribute.families import compiled, data, families
from tests.support import assert_close, outputs_and_gradients

X, OTHER = np.random.default_rng(0).random((2, 6, 12, 12, 1), "float32")
Y = np.arange(6) % 3
READY = families("compact_capsnet", "PartCapsuleAutoencoder", "TransformingAutoencoder")


@pytest.fixture
def model():
    return kc.models.compact_capsnet((12, 12, 1), 3, decoder=True)


@pytest.mark.parametrize("name", READY)
def test_input_and_output_span_the_model(name):
    model, (x, _) = compiled(name, "sgd"), data(name, 2)
    if isinstance(x, dict) and not isinstance(model.input, dict):
        x = [x[each.name] for each in model.inputs]
    assert_close(keras.Model(model.input, model.output)(x), model(x))
    assert [each.shape[1:] for each in model.outputs] == [tuple(model(x).shape[1:])]


def test_get_layer_finds_what_the_summary_lists(model):
    lines = []
    model.summary(print_fn=lambda text, **_: lines.append(text), line_length=250)
    names = re.findall(r"(\w+) \([A-Z]\w+\)", "".join(lines))
    assert {"class_capsules", "encoder", "decoder"} < set(names)
    assert [model.get_layer(each).name for each in names] == names
    assert model.get_layer(index=0) is model.encoder
    with pytest.raises(ValueError, match=r"No such layer: nothing.*class_capsules"):
        model.get_layer("nothing")


def test_a_name_in_two_parts_is_not_guessed():
    def dense(units):
        return keras.layers.Dense(units, name="twice")

    encoder = keras.Sequential([keras.Input((3, 4)), dense(4)], name="first")
    model = kc.models.CapsuleClassifier(encoder, keras.Sequential([dense(12)], name="second"))
    with pytest.raises(ValueError, match=r"in \['first', 'second'\]"):
        model.get_layer("twice")


@pytest.mark.release
@pytest.mark.parametrize("is_loaded", [False, True])
def test_grad_cam(model, tmp_path, is_loaded):
    if is_loaded:
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    features = model.get_layer("primary_capsules").input
    maps, scores = keras.Model(model.inputs[0], [features, model.output])(X)
    assert_close(scores, model(X))
    from_maps, (gradient,) = outputs_and_gradients(keras.Model(features, model.output), maps)
    assert_close(from_maps, scores)
    assert np.abs(keras.ops.convert_to_numpy(gradient)).max() > 0


def test_inside_another_graph_the_output_is_that_of_the_call(model):
    images = keras.Input((12, 12, 1))
    scores = model(images * 2)
    assert model.output is scores
    assert_close(keras.Model(model.inputs[0], model.outputs[0])(X), model(X))


@pytest.mark.release
@pytest.mark.parametrize("other", ["depth", "mask"])
def test_a_dict_is_read_by_name(model, other):
    named = {other: 255 * OTHER, "image": X}
    model.compile("sgd")
    scorer = kc.anomaly.Scorer(model, method="reconstruction")
    parts = kc.models.PartCapsuleAutoencoder((12, 12, 1), num_parts=2, filters=[2], strides=[2])
    for use in (model, model.encode, model.reconstruct, scorer, parts):
        assert_close(use(named), use(X))
    assert model.evaluate(named, Y, verbose=0) == model.evaluate(X, Y, verbose=0)


def test_a_dict_without_the_name(model):
    with pytest.raises(ValueError, match=r"its name, 'image'.*\['left', 'right'\]"):
        model({"left": X, "right": OTHER})
    with pytest.warns(UserWarning, match="called 'image', and gets the dict's only entry, 'x'"):
        assert_close(model({"x": X}), model(X))
