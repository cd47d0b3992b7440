"""Whatever exports, vectorises, shards or differentiates a JAX program again gets stock ops."""

import pytest

from tests.routing.kernels.cases import assert_alike, new_case, stock_ops
from tests.support import BACKEND, only_on

if BACKEND == "jax":
    import jax
    import jax.numpy as jnp

pytestmark = only_on("jax")


def new_loss(name, rng):
    layer, x = new_case(name, rng)
    x = jax.tree.map(jnp.asarray, x)
    return lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(layer(x, training=True))), x


def forward_mode(loss):
    return lambda x: jax.jvp(loss, [x], [x])


def second_derivative(loss):
    return jax.grad(lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(jax.grad(loss)(x))))


def forward_over_reverse(loss):
    return forward_mode(jax.grad(loss))


def vectorized(loss):
    return lambda x: jax.vmap(jax.grad(loss))(jax.tree.map(lambda x: jnp.stack([x, x / 2]), x))


def checkpointed(loss):
    return jax.grad(jax.checkpoint(loss))


def in_a_loop(loss):
    return jax.grad(lambda x: jax.lax.fori_loop(0, 2, lambda n, total: total + n * loss(x), 0.0))


@pytest.mark.parametrize("name", ["dense", "matrix"])
@pytest.mark.parametrize(
    "transform",
    [forward_mode, second_derivative, forward_over_reverse, vectorized, checkpointed, in_a_loop],
)
def test_transformations(transform, name, rng):
    loss, x = new_loss(name, rng)
    found = jax.jit(transform(loss))(x)
    with stock_ops():
        assert_alike(found, jax.jit(transform(lambda x: loss(x)))(x), 2e-3)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_step_that_has_run_kernels_can_be_exported(platform, rng, calls):
    loss, x = new_loss("dense", rng)
    step = jax.jit(jax.grad(loss))
    expected = jax.block_until_ready(step(x))
    exported = jax.export.export(step, platforms=[platform])(x)
    assert "callback" not in exported.mlir_module()
    if platform == "cpu":
        assert_alike(exported.call(x), expected)
    assert calls == ["forward", "backward"]


@pytest.mark.parametrize("is_mapped", [False, True])
def test_sharded_batches_take_stock_ops(is_mapped, rng, calls):
    loss, x = new_loss("dense", rng)
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.sharding.PartitionSpec("rows")
    step = jax.grad(loss)
    step = jax.shard_map(step, mesh=mesh, in_specs=rows, out_specs=rows) if is_mapped else step
    found = jax.block_until_ready(jax.jit(step)(jax.device_put(x, jax.NamedSharding(mesh, rows))))
    assert not calls
    assert_alike(found, jax.grad(loss)(x))
