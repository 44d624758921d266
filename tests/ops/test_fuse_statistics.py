"""A row's product, and the densities of `jax.scipy.stats` that need the gamma function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import in_float64
from tests.support.fusing import as_one_job

f32 = np.float32


def powers_of_two(rng, *shape):
    """Factors whose products are exact in any order. Each is followed by its inverse, or nearly."""
    exponents = np.diff(rng.integers(-1, 2, (*shape[:-1], shape[-1] + 1)))
    rare = rng.random(shape) < 8 / shape[-1]
    return (rng.choice([-1, 1], shape) * 2.0 ** np.where(rare, exponents, 0)).astype(f32)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
@pytest.mark.parametrize("shape", [(5, 3), (67, 24), (9, 100), (3, 1076), (2, 9001)], ids=str)
@as_one_job
def test_the_product_of_a_row(rng, implementation, shape, dtype):
    x = powers_of_two(rng, *shape)
    x = (x * 4 + 1 if dtype == "int32" else x).astype(dtype)
    fused = ops.fuse(lambda x: lax.reduce_prod(-x, (1,)), implementation=implementation)
    wide = -x if dtype == "int32" else -x.astype(f32)
    assert_same(fused(x), wide.prod(-1, wide.dtype).astype(dtype))


PRODUCTS = {
    "used in the row": lambda xp, x: x / x.prod(-1, keepdims=True),
    "of columns": lambda xp, x: (-x).prod(0),
    "of everything": lambda xp, x: xp.sign(x).prod(),
    "of groups": lambda xp, x: (-x).reshape(len(x), -1, 8).prod(-1),
    "of groups and their row": lambda xp, x: (
        (g := x.reshape(len(x), -1, 8)) * g.prod(-1, keepdims=True) / g.prod((1, 2), keepdims=True)
    ),
    "of joined parts": lambda xp, x: xp.concatenate([x, 1 / x, -x], -1).prod(-1),
    "of a broadcast": lambda xp, x: xp.broadcast_to(x.max(-1)[:, None], (len(x), 64)).prod(-1) > 1,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", PRODUCTS)
@as_one_job
def test_products_along_other_axes(rng, implementation, name):
    x = powers_of_two(rng, 70, 64)
    fused = ops.fuse(functools.partial(PRODUCTS[name], jnp), implementation=implementation)
    with np.errstate(over="ignore"):
        assert_same(fused(x), PRODUCTS[name](np, x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [64, 5000, 2**18])
def test_factors_that_cancel_their_neighbours_do_not_overflow(native, x64, dtype, width):
    x = np.resize(np.array([2.0**100, 2.0**-100], dtype), (2, width))
    assert ops.fuse(lambda x: (-x).prod(-1), implementation="native")(x).tolist() == [1, 1]


def test_a_zero_in_a_column_outweighs_an_overflow_as_under_jit():
    x = np.full((64, 512, 16), 3, f32)
    x[:, 0] = 0
    assert not ops.fuse(lambda x: (abs(x) * 2).prod(1))(x).any()


def test_a_product_of_float32_is_within_one_ulp(rng, native):
    x = np.exp(rng.standard_normal((40, 20_000)) / 20).astype(f32)
    actual = ops.fuse(lambda x: x.prod(-1), implementation="native")(x)
    np.testing.assert_array_max_ulp(actual, x.prod(-1, np.float64).astype(f32), 1)


@as_one_job
def test_zero_infinity_and_nan_among_the_factors(implementation):
    x = np.ones((4, 40), f32)
    x[:, 3], x[:, 37] = [0, -np.inf, 0, np.nan], [5, 2, np.inf, 0]
    actual = ops.fuse(lambda x: x.prod(-1), implementation=implementation)(x)
    assert_same(actual, f32([0, -np.inf, np.nan, np.nan]))


@pytest.mark.parametrize("width", [8, 37])
def test_the_gradient_of_a_product_with_zeros(rng, native, width):
    x = powers_of_two(rng, 600, width)
    x[::3, 2] = x[::6, 5] = 0

    def total(x):
        return (-x).prod(-1).sum()

    assert_same(jax.grad(ops.fuse(total))(x), jax.grad(total)(x))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_along_an_axis_that_is_split_over_devices(rng, axis):
    x, mesh = powers_of_two(rng, 64, 64), jax.sharding.Mesh(jax.devices(), "devices")
    spec = jax.P(*[None] * axis, "devices")
    actual = ops.fuse(lambda x: (-x).prod(axis))(jax.device_put(x, jax.NamedSharding(mesh, spec)))
    assert_same(actual, (-x).prod(axis))


DENSITIES = {
    "gamma": lambda x, a: stats.gamma.logpdf(x, a),
    "poisson": lambda x, a: stats.poisson.logpmf(jnp.floor(x), a),
    "student": lambda x, a: stats.t.logpdf(x, a * x),
    "negative binomial": lambda x, a: stats.nbinom.logpmf(jnp.floor(x), a, 0.3),
    "entropy of a gamma": lambda x, a: special.gammaln(x) + (1 - x) * special.digamma(x) + a,
    "johnson": lambda x, a: -0.5 * (a * jnp.arcsinh(x)) ** 2,
    "hyperbolic": lambda x, a: jnp.arccosh(1 + x * a) + jnp.arctanh(x / 8),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", DENSITIES)
def test_a_likelihood_and_its_gradient_store_no_array(rng, native, name):
    x, a = rng.uniform(0.2, 7, (512, 96)).astype(f32), rng.uniform(0.5, 4, 96).astype(f32)
    function = jax.value_and_grad(lambda a, x: DENSITIES[name](x, a).sum())
    plan = ops.plan(ops.fuse(function), a, x)
    assert "one generated kernel" in str(plan) and plan.workspace_size < x.nbytes / 4
    for actual, exact in zip(plan(a, x), in_float64(function, a, x), strict=True):
        np.testing.assert_allclose(actual, exact, 0, 1e-5 * abs(exact).max())
