import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.routing import SelfRouting
from tests.reference_routings import self_routing
from tests.routing.spies import LAYERS, routed_rows, with_fixed_votes
from tests.routing.test_variational_bayes import ACTIVATIONS, VOTES
from tests.support import (
    assert_close,
    assert_finite_and_learning,
    joined,
    outputs_and_gradients,
    random_capsules,
    to_numpy,
)


def test_check_values():
    logits = np.array([(1, 0), (1, 0), (0, 1)], "float32")
    poses = np.array([(0.987933, 0.173362), (0.430225, 0.063308)])
    activations = np.array([0.630598, 0.369402])
    assert_close(self_routing(VOTES, ACTIVATIONS, logits)[:2], (poses, activations), atol=1e-6)

    layer, x = with_fixed_votes("self_routing", VOTES, ACTIVATIONS)
    layer.routing.gate_bias.assign(logits)
    assert_close(layer(x)[0], to_numpy(kc.ops.directions(poses)) * activations[:, None])


@pytest.mark.parametrize("name", LAYERS)
def test_matches_reference(name, rng):
    routing, rows = routed_rows(name, SelfRouting(), rng)
    kernel, bias = routing.get_weights()
    for row in rows:
        types = np.arange(len(row["children"])) % len(kernel)
        logits = np.einsum("id,idj->ij", row["children"], kernel[types]) + bias[types]
        expected = self_routing(row["votes"], row["child_activations"], logits)
        assert_close((row["poses"], row["activations"], row["couplings"]), expected, atol=1e-4)
        assert row["activations"].sum() == pytest.approx(1, abs=1e-5)


def test_a_new_layer_activates_all_parents_alike(rng):
    result = kc.CapsuleLayer(5, 4, routing="self_routing").route(random_capsules(rng, (2, 6, 3)))
    assert_close(result.activations, np.full((2, 5), 0.2))


def test_a_lone_parent_is_refused():
    with pytest.raises(ValueError, match="`num_capsules` must be at least 2 for self-routing"):
        kc.models.compact_capsnet((8, 8, 1), 1, routing="self_routing")


def test_a_sample_without_active_children_stays_finite(rng):
    layer = kc.CapsuleLayer(3, 4, routing="self_routing")
    x = joined(np.zeros((1, 5, 4), "float32"), random_capsules(rng, (1, 5, 4)))
    assert not to_numpy(layer(x))[0].any()
    assert_finite_and_learning(outputs_and_gradients(layer, x, layer.trainable_weights))


def test_a_transposed_layer_needs_patches_of_one_size(rng):
    x = random_capsules(rng, (1, 3, 3, 2, 4))
    layer = kc.layers.ConvCapsule2DTranspose(
        3, 4, 4, strides=2, padding="same", routing="self_routing"
    )
    assert layer(x).shape == (1, 6, 6, 3, 4)
    with pytest.raises(ValueError, match="a multiple of its `strides`"):
        kc.layers.ConvCapsule2DTranspose(3, 4, 3, strides=2, routing="self_routing")(x)
