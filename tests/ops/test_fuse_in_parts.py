"""Functions that are only partly a chain get kernels for the parts that gain."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import (
    assert_near,
    cross_entropy,
    in_float64,
    rms_norm,
    with_gradients,
)
from tests.support import random_rows
from tests.support.fusing import whole_numbers
from tests.support.programs import generated_kernels

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32


def dropout_then_norm(x, gain, labels):
    kept = jax.random.bernoulli(jax.random.key(0), f32(0.9), x.shape)
    return rms_norm(x + jnp.where(kept, x / 0.9, 0), gain)


def mean_loss(x, gain, labels):
    return cross_entropy(x * gain, labels).mean()


def around_a_product(x, gain, labels):
    return jax.nn.softmax(rms_norm(x, gain) @ x.T / 16)


def centred_columns(x, gain, labels):
    y = jnp.tanh(x * gain)
    return jax.nn.silu(y - y.mean(0))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("function", "kernels"),
    [(dropout_then_norm, 1), (mean_loss, 1), (around_a_product, 2), (centred_columns, 1)],
)
def test_kernels_serve_the_chains_in_both_directions(rng, function, kernels, kernels_at_any_cost):
    arrays = [rng.standard_normal(shape, f32) for shape in [(80, 96), 96]]
    arrays.append(rng.integers(96, size=80, dtype=np.int32))
    forward = jax.jit(ops.fuse(function)).lower(*arrays).compile()
    assert generated_kernels(forward) == kernels
    arrays.append(rng.standard_normal(forward(*arrays).shape, f32))
    both = jax.jit(with_gradients(ops.fuse(function), 2)).lower(*arrays).compile()
    assert generated_kernels(both) >= 2 * kernels
    assert_near(both(*arrays), in_float64(with_gradients(function, 2), *arrays))


def test_each_large_leaf_of_a_tree_gets_a_kernel(rng):
    def step(weights, gradients, rate):
        return jax.tree.map(lambda w, g: w - rate * jnp.log1p(g * g), weights, gradients)

    trees = [[rng.standard_normal(s, f32) for s in [(270, 290), (90000,), 7]] for _ in range(2)]
    program = jax.jit(ops.fuse(step)).lower(*trees, 0.5).compile()
    assert generated_kernels(program) == 2
    assert_near(program(*trees, 0.5), in_float64(step, *trees, f32(0.5)))


def test_a_checkpoint_inside_still_holds_back_its_recomputation(rng):
    def block(x, w):
        return jax.checkpoint(lambda x: jax.nn.silu(jnp.tanh(x) @ w) @ w)(x * x + 1).sum()

    x = rng.standard_normal((80, 80), f32) / 9
    gradients = (jax.jit(jax.value_and_grad(f, (0, 1))) for f in (ops.fuse(block), block))
    ours, plain = (gradient.lower(x, x).as_text() for gradient in gradients)
    assert ours.count("optimization_barrier") == plain.count("optimization_barrier") > 0


@pytest.mark.sampled
@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 80))]
)
def test_random_functions_and_their_gradients(seed, kernels_at_any_cost):
    function, arrays = random_rows.draw(seed)
    plain = functools.partial(function, jnp)
    results, gradients = jax.jit(random_rows.pulled_back(ops.fuse(plain)))(*arrays)
    assert_same(results, function(np, *arrays))
    assert_near(gradients, in_float64(random_rows.pulled_back(plain), *arrays)[1])


def test_a_function_applied_at_an_index_is_no_assignment(rng):
    def function(x):
        return (x * 2 + 1).at[:, 3].apply(jnp.negative) - 1

    x = whole_numbers(rng, 64, 128)
    assert_same(ops.fuse(function)(x), function(jnp.asarray(x)))


def test_reading_indices_needs_no_transfer_that_a_guard_would_refuse(rng):
    x, labels = jnp.asarray(whole_numbers(rng, 8, 16)), jnp.arange(8)[::-1]
    fused = ops.fuse(lambda x, labels: (x + 1)[jnp.arange(8), labels], implementation="native")
    with jax.transfer_guard("disallow"):
        picked = fused(x, labels)
    assert_same(picked, (x + 1)[jnp.arange(8), labels])


def test_rows_of_indices_that_are_joined_do_not_count(rng):
    def function(x, more):
        indices = jnp.concatenate([jax.lax.broadcasted_iota(np.int32, (32, 2), 0), more])
        numbers = jax.lax.GatherDimensionNumbers((), (0, 1), (0, 1))
        return jax.lax.gather(x * 2, indices, numbers, (1, 1)) + 1

    arrays = whole_numbers(rng, 64, 128), rng.integers(64, size=(32, 2), dtype=np.int32)
    assert_same(ops.fuse(function)(*arrays), function(*arrays))


def test_a_step_under_two_settings_is_two_steps():
    def keys(key):
        with jax.threefry_partitionable(False):
            first = jax.random.split(key)
        with jax.threefry_partitionable(True):
            return jax.random.key_data(first), jax.random.key_data(jax.random.split(key))

    assert_same(ops.fuse(keys)(jax.random.key(0)), jax.jit(keys)(jax.random.key(0)))


def test_the_gradient_beside_an_empty_range():
    def function(x):
        return (x * jnp.concatenate([jnp.arange(0), jnp.arange(128)]) + x).sum()

    gradient = jax.grad(ops.fuse(function))(np.ones((64, 128), f32))
    assert_same(gradient, np.tile(np.arange(1, 129, dtype=f32), (64, 1)))
