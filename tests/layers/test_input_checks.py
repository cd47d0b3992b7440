import keras
import pytest
from keras.layers import BatchNormalization, Conv2D, Dropout, MaxPooling2D, ReLU

import keras_capsules as kc

CONSUMERS = [
    lambda: kc.CapsuleLayer(3, 4),
    lambda: kc.layers.CapsuleDropout(0.1),
    kc.layers.CapsuleActivation,
    kc.layers.CapsulePose,
    kc.layers.FlattenCapsules,
]


@pytest.mark.parametrize("make", CONSUMERS)
def test_feature_map_is_refused(make):
    model = keras.Sequential([keras.Input((8, 8, 1)), Conv2D(8, 3, name="stem")])
    with pytest.raises(ValueError, match=r"feature map from .*'stem'.*PrimaryCapsule2D"):
        model.add(make())


@pytest.mark.parametrize(
    "between",
    [
        lambda x: Dropout(0.1)(ReLU()(BatchNormalization()(x))),
        lambda x: MaxPooling2D()(x),
        lambda x: keras.layers.Concatenate()([x, x]),
        lambda x: keras.layers.Add()([x, ReLU()(x)]),
        lambda x: keras.Sequential([Conv2D(4, 1), ReLU()])(x),
    ],
)
def test_feature_map_is_found_behind_other_layers(between):
    features = between(Conv2D(8, 3)(keras.Input((8, 8, 1))))
    with pytest.raises(ValueError, match="Received: a feature map"):
        kc.CapsuleLayer(3, 4)(features)


def test_feature_map_is_refused_in_a_model_built_late():
    model = keras.Sequential([Conv2D(8, 3), kc.CapsuleLayer(3, 4)])
    with pytest.raises(ValueError, match="Received: a feature map"):
        model(keras.ops.ones((1, 8, 8, 1)))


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
