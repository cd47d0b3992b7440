import keras
import pytest
from keras.layers import Conv2D, Dropout

import keras_capsules as kc
from tests.support import assert_close

CONSUMERS = [
    lambda: kc.CapsuleLayer(3, 4),
    lambda: kc.layers.CapsuleDropout(0.1),
    kc.layers.CapsuleActivation,
    kc.layers.CapsulePose,
    kc.layers.FlattenCapsules,
]


@pytest.mark.parametrize("make", [*CONSUMERS, lambda: kc.layers.ConvCapsule2D(2, 4, 1)])
@pytest.mark.parametrize(
    "stock", [keras.layers.UpSampling3D, keras.layers.MaxPooling3D, keras.layers.AveragePooling3D]
)
def test_capsules_may_pass_through_a_stock_layer(rng, stock, make):
    layers = [kc.layers.PrimaryCapsule2D(2, 4, 3), stock((2, 2, 1)), make()]
    model, x = keras.Sequential([keras.Input((6, 6, 1)), *layers]), rng.random((2, 6, 6, 1))
    assert_close(model(x), layers[2](layers[1](layers[0](x))))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: keras.layers.Reshape((-1, 8))(x),
        lambda x: keras.layers.Reshape((18, 2, 8))(x),
        lambda x: kc.layers.Squash()(x),
        lambda x: kc.ops.squash(x),
        lambda x: Dropout(0.1)(kc.layers.PrimaryCapsule2D(2, 8, 3)(x)),
    ],
)
def test_features_made_into_capsules_are_accepted(between):
    capsules = between(Conv2D(8, 3)(keras.Input((8, 8, 1))))
    assert kc.CapsuleLayer(3, 4)(capsules).shape == (None, 3, 4)


@pytest.mark.parametrize("make", [*CONSUMERS, kc.layers.CapsuleMask])
def test_flat_features_are_refused(make):
    with pytest.raises(ValueError, match=r"expects capsules.*shape \(None, 32\).*Reshape"):
        make()(keras.Input((32,)))


@pytest.mark.parametrize(
    "shapes", [{"pose": (3, 4)}, {"pose": (3, 4), "activation": (4,)}, {"a": (3, 4), "b": (3,)}]
)
def test_malformed_dict(shapes):
    with pytest.raises(ValueError, match=r"'pose' of shape.*Received shapes"):
        kc.layers.CapsuleActivation()({key: keras.Input(each) for key, each in shapes.items()})


def test_vector_layer_refuses_a_dict():
    with pytest.raises(ValueError, match=r"vector capsules.*CapsulePose"):
        kc.CapsuleLayer(3, 4)({"pose": keras.Input((3, 4)), "activation": keras.Input((3,))})
