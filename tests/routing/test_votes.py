import numpy as np
import pytest

from keras_capsules._common.forms import use_form
from keras_capsules.routing._votes.base import Operands
from keras_capsules.routing._votes.blocks import Blocks
from keras_capsules.routing._votes.dense import (
    BlockedVotes,
    FactoredVotes,
    SharedKernelVotes,
    StoredVotes,
)
from keras_capsules.routing._votes.matrix import MatrixVotes
from tests import reference
from tests.support import assert_close, tf

BATCH, CHILDREN, PARENTS, CHILD_DIM, DIM = 2, 7, 5, 3, 4
ACTIVATIONS = np.random.default_rng(1).random((BATCH, CHILDREN))


@pytest.fixture(
    params=[
        (FactoredVotes, 1),
        (FactoredVotes, 2),
        (FactoredVotes, PARENTS),
        (BlockedVotes, 1),
        (BlockedVotes, 3),
        (BlockedVotes, CHILDREN),
        (SharedKernelVotes, 1),
        (StoredVotes, 1),
    ],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def votes_and_truth(request, rng, monkeypatch):
    form, block_size = request.param
    monkeypatch.setattr(Blocks, "for_cache", lambda count, _: Blocks(count, block_size))
    children = rng.standard_normal((BATCH, CHILDREN, CHILD_DIM))
    kernel = rng.standard_normal((CHILDREN, PARENTS, CHILD_DIM, DIM))
    kernel = kernel[0] if form is SharedKernelVotes else kernel
    activations = tf.constant(ACTIVATIONS)
    batch = [BATCH] if form in (FactoredVotes, BlockedVotes) else []
    votes = form(Operands(tf.constant(children), tf.constant(kernel), None, activations), *batch)
    return votes, np.array([reference.votes(sample, kernel) for sample in children])


def test_materialize(votes_and_truth):
    votes, truth = votes_and_truth
    assert_close(votes.materialize(), truth)


def test_weighted_sum(votes_and_truth, rng):
    votes, truth = votes_and_truth
    couplings = rng.random((BATCH, CHILDREN, PARENTS))
    expected = (couplings[..., None] * truth).sum(1)
    assert_close(votes.weighted_sum(votes.pack(couplings)), expected)
    assert_close(votes.sum(), truth.sum(1))
    assert_close(votes.weighted_sum(0.25), 0.25 * truth.sum(1))


@pytest.mark.parametrize("shape", [(1, CHILDREN, PARENTS), (BATCH, CHILDREN, 1), (1, 1, PARENTS)])
def test_packed_values_broadcast(votes_and_truth, rng, shape):
    votes, truth = votes_and_truth
    couplings = rng.random(shape)
    expected = (couplings[..., None] * truth).sum(1)
    assert_close(votes.weighted_sum(votes.pack(couplings)), expected)


def test_agreement(votes_and_truth, rng):
    votes, truth = votes_and_truth
    poses = rng.standard_normal((BATCH, PARENTS, DIM))
    expected = (truth * poses[:, None]).sum(-1)
    assert_close(votes.unpack(votes.agreement(tf.constant(poses))), expected)


@pytest.mark.parametrize("leaky", [False, True])
@pytest.mark.parametrize("file", [None, "float"])
def test_normalize(votes_and_truth, rng, leaky, file):
    votes, _ = votes_and_truth
    random = rng.standard_normal((BATCH, CHILDREN, PARENTS))
    for logits, links in [(random, votes.pack(random)), (0 * random, 0), (0 * random + 2, 2.0)]:
        expected = np.exp(logits) / (leaky + np.exp(logits).sum(-1, keepdims=True))
        with use_form(file=file):
            assert_close(votes.unpack(votes.normalize(links, leaky=leaky)), expected)


@pytest.mark.parametrize("form", [FactoredVotes, BlockedVotes])
def test_graph_stops_growing_with_the_size_of_the_layer(form):
    def count_ops(size):
        def agreement(children, kernel, poses):
            return form(Operands(children, kernel), 4096).agreement(poses)

        shapes = [(None, size, 8), (size, size, 8, 16), (None, size, 16)]
        traced = tf.function(agreement, autograph=False)
        return len(traced.get_concrete_function(*map(tf.TensorSpec, shapes)).graph.get_operations())

    assert count_ops(2048) == count_ops(256)


@pytest.mark.parametrize("file", [None, "float", "int8", "int16"])
def test_gaussians(votes_and_truth, rng, file):
    votes, truth = votes_and_truth
    logits, prior = rng.standard_normal((BATCH, CHILDREN, PARENTS)), rng.random((BATCH, PARENTS))
    couplings = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    weights = (couplings * ACTIVATIONS[..., None])[..., None]
    mean = (weights * truth).sum(1) / weights.sum(1)
    squares = (truth - mean[:, None]) ** 2
    variance = (weights * squares).sum(1) / weights.sum(1) + 0.1
    densities = -0.5 * (squares / variance[:, None] + np.log(2 * np.pi * variance[:, None])).sum(-1)
    with use_form(file=file):
        links = votes.pack(logits)
        found = votes.fit_gaussians(votes.normalize(links), variance_floor=0.1, logits=links)
        assert_close(votes.unpack(votes.log_normalize(links)), np.log(couplings))
        assert_close(votes.unpack(found.log_density(prior)), densities + prior[:, None], 1e-4)
    assert_close([found.mass, found.mean], [weights.sum((1, 3)), mean])
    assert_close([found.variance, found.sum_log_std], [variance, np.log(variance).sum(-1) / 2])


@pytest.mark.parametrize("form", [FactoredVotes, BlockedVotes, StoredVotes, MatrixVotes])
def test_making_votes_computes_nothing(form):
    def make(children, kernel):
        form(Operands(children, kernel), *[8] * (form in (FactoredVotes, BlockedVotes)))

    specs = map(tf.TensorSpec, [(None, 6, 4), (6, 3, 4, 4)])
    graph = tf.function(make, autograph=False).get_concrete_function(*specs).graph
    assert [op.type for op in graph.get_operations()] == ["Placeholder"] * 2
