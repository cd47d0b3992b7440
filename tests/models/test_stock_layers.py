import keras
import pytest

import keras_capsules as kc
from keras_capsules.models import _stock_layers as stock
from tests.models.video.samples import segmenter
from tests.support import assert_close, only_on, outputs_and_gradients, randomize, tf

pytestmark = only_on("tensorflow")


@pytest.mark.parametrize("name", ["Conv3D", "Conv3DTranspose"])
@pytest.mark.parametrize(("size", "strides"), [(3, 1), (3, 2), ((2, 4, 5), (2, 1, 2))])
def test_3d_layers_give_what_those_of_keras_give(rng, name, size, strides):
    x = rng.normal(size=(2, 3, 4, 5, 2)).astype("float32")
    ours, theirs = (
        randomize(getattr(each, name)(3, size, strides, "same", activation="tanh"), x.shape, rng)
        for each in (stock, keras.layers)
    )
    ours.set_weights(theirs.get_weights())
    found, expected = (outputs_and_gradients(each, x, each.weights) for each in (ours, theirs))
    assert_close(found, expected, atol=1e-3)
    any_size = tf.function(ours, input_signature=[tf.TensorSpec([None] * 4 + [2])])
    assert_close(any_size(x), theirs(x), atol=1e-4)


@pytest.mark.parametrize(
    "new_model",
    [
        segmenter,
        lambda: keras.Sequential(
            [keras.Input((4, 4, 4, 1)), kc.layers.PrimaryCapsule3D(2, 4, 3, padding="same")]
        ),
    ],
)
def test_no_3d_convolution_pads_its_own_depth(new_model):
    """On AVX2, oneDNN would compute the kernel's gradient with its slow reference loop."""
    model = new_model()
    inputs = [tf.TensorSpec(each.shape, each.dtype) for each in model.inputs]
    graph = tf.function(model).get_concrete_function(inputs if inputs[1:] else inputs[0]).graph
    found = [
        (each.get_attr("padding"), each.inputs[1].shape[0])
        for each in graph.get_operations()
        if each.type.startswith("Conv3D")
    ]
    assert any(depth > 1 for _, depth in found)
    assert all(padding == b"VALID" or depth == 1 for padding, depth in found)


@pytest.mark.parametrize("name", ["Conv3D", "Conv3DTranspose"])
def test_no_plain_pad_feeds_a_3d_convolution(name):
    """With oneDNN, TensorFlow would try to fuse the two, fail, and log an error."""
    layer = getattr(stock, name)(3, 3, 2, "same")
    x = tf.ones((2, 4, 4, 4, 2))
    layer(x)
    graph = tf.function(lambda x: tf.gradients(layer(x), x)).get_concrete_function(x).graph
    sources = [each.inputs[0].op.type for each in graph.get_operations() if each.type == "Conv3D"]
    assert len(sources) == 1
    assert sources != ["Pad"]


@pytest.mark.parametrize(
    ("new_layer", "shape"),
    [
        (lambda: stock.Conv2D(8, 3, 2, "same"), (6, 4, 1, 8)),
        (lambda: stock.Conv2D(8, 3, 3, "same"), (6, 4, 2, 8)),
        (lambda: stock.Conv3D(8, (1, 3, 3), 2, "same"), (6, 3, 3, 1, 8)),
        (lambda: kc.layers.PrimaryCapsule2D(2, 4, 3, strides=2, padding="same"), (6, 4, 1, 8)),
    ],
)
@pytest.mark.parametrize("is_width_known", [True, False])
def test_bfloat16_gradient_of_an_input_narrower_than_the_stride(
    rng, new_layer, shape, is_width_known
):
    """On AVX-512, oneDNN's "same" padding would leave part of it uninitialised."""
    x = rng.normal(size=shape).astype("float32")
    full = randomize(new_layer(), shape, rng)
    keras.config.set_dtype_policy("mixed_bfloat16")
    mixed = randomize(new_layer(), shape, rng)
    mixed.set_weights(full.get_weights())
    spec = tf.TensorSpec(shape if is_width_known else (*shape[:-2], None, shape[-1]))

    def gradient(layer):
        return tf.function(lambda x: tf.gradients(layer(x), layer.weights[0].value)[0], [spec])

    expected, found = gradient(full), gradient(mixed)
    assert tf.norm(found(x) - expected(x)) < 0.03 * tf.norm(expected(x))
    # Fresh memory often holds zeros, and other processors lack the fault.
    operations = found.get_concrete_function().graph.get_operations()
    paddings = {each.get_attr("padding") for each in operations if "BackpropFilter" in each.type}
    assert paddings == {b"VALID"}


def test_a_loaded_backbone_takes_an_empty_batch(tmp_path, two_replicas):
    network = keras.Sequential(
        [keras.Input((9, 9, 3)), *(keras.layers.Conv2D(each, 3, 2) for each in (6, 8))]
    )
    kc.models.backbone_capsnet(network, 3).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    # Without oneDNN, Keras's own class would pass too.
    assert isinstance(model.encoder.get_layer("backbone"), stock.Functional)
    with two_replicas.scope():
        run = tf.function(lambda x: model(x), [tf.TensorSpec((None, 9, 9, 3))])
        assert run(tf.zeros((0, 9, 9, 3))).shape == (0, 3)
