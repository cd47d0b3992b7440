import numpy as np
import pytest
from scipy.spatial.distance import pdist

import keras_capsules as kc
from tests import reference_stacked as reference
from tests.layers.stacked.samples import constellation, perturbed, sample
from tests.support import assert_close, assert_finite_and_learning, outputs_and_gradients


def test_generated_sets_are_squares_and_triangles():
    sets = kc.datasets.constellations(4000)
    for points, presences, groups in zip(*sample([*sets.x, sets.groups], slice(20)), strict=True):
        for group, squares in enumerate([[1, 1, 1, 1, 2, 2], [1, 1.25, 1.25], [1, 1, 1, 1, 2, 2]]):
            sides = np.sort(pdist(points[groups == group]))
            assert np.square(sides / sides[0]) == pytest.approx(squares, abs=1e-3)
            assert 1 <= sides[0] * 40.25 / 4 <= 4
            assert np.ptp(presences[groups == group]) == 0
    assert np.mean(np.abs(sets.points) <= 1) > 0.999
    assert np.mean(sets.presences.sum(1) == 0) == pytest.approx(1 / 8, abs=0.02)
    assert np.mean(sets.groups[:, 0] == 1) == pytest.approx(3 / 11, abs=0.02)
    trivial = kc.metrics.constellation_accuracy(sets.groups, 0 * sets.groups, sets.presences)
    assert trivial == pytest.approx(27 / 44, abs=0.01)
    assert_close(kc.datasets.constellations(4000).x, sets.x, atol=0)


def test_terms_match_the_loop(rng):
    model, sets = perturbed(constellation(), rng), kc.datasets.constellations(6)
    terms, objects, owners = model.loss_terms(sets.x), model.encode(sets.x), model.assign(sets.x)
    for index in range(6):
        log_likelihood, lone, expected = reference.point_terms(
            sample(objects, index), *sample(sets.x, index)
        )
        assert float(terms["point_nll"][index]) == pytest.approx(-log_likelihood, abs=1e-4)
        assert float(terms["lone_points"][index]) == pytest.approx(lone, abs=1e-4)
        assert owners[index].tolist() == expected


def test_order_and_absent_points_change_nothing(rng):
    model, sets = perturbed(constellation(), rng), kc.datasets.constellations(6)
    moved = np.where(sets.presences[..., None] > 0, sets.points, np.nan)
    order = rng.permutation(11)
    changed = {"points": moved[:, order], "presences": sets.presences[:, order]}
    assert_close(model.loss_terms(changed), model.loss_terms(sets.x), atol=1e-3)


def test_an_empty_set_has_finite_loss_and_gradients():
    model, x = constellation(), [np.ones((2, 11, 2), "float32"), np.zeros((2, 11), "float32")]
    results = outputs_and_gradients(model.loss_terms, x, model.trainable_weights)
    assert_finite_and_learning(results)
    assert np.all(model.assign(x) == -1)


@pytest.mark.release
def test_validation_on_a_list_and_boolean_presences():
    model, sets = constellation(), kc.datasets.constellations(8)
    model.compile()
    logs = model.fit(sets.x, validation_data=sets.x, verbose=0).history
    assert logs["val_loss"][0] == pytest.approx(float(model.compute_loss(sets.x, training=False)))
    assert_close(model.assign([sets.points, sets.presences > 0]), model.assign(sets.x))
    with pytest.raises(ValueError, match=r"such as `sets\.x`"):
        model.fit(sets)


@pytest.mark.parametrize("shapes", [[(8, 11, 2)], [(8, 9, 2), (8, 9)], [(8, 11), (8, 11, 2)]])
def test_mismatched_shapes(shapes):
    model, x = constellation(), [np.ones(each) for each in shapes]
    model.compile()
    for method in (model.fit, model.assign, model.predict):
        with pytest.raises(ValueError, match=r"expects \[points, presences\]"):
            method(x)
