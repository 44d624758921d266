"""`fake_quantize`: the round trip, its straight-through gradient, and training through it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import FLOATS, SCHEMES, assert_same, mode_for, sample
from benchmarks.reference.oracle import round_trip


@pytest.mark.parametrize(("codes", "asymmetric"), SCHEMES)
def test_round_trip_matches_numpy(rng, codes, asymmetric):
    x = sample(rng, (6, 32), "float32")
    x[1], x[2, 3], x[3, 4] = 0, np.nan, np.inf
    options = {"dtype": codes, "asymmetric": asymmetric}
    assert_same(ops.fake_quantize(x, **options), round_trip(x, **options))


@pytest.mark.parametrize("options", [{"axis": None}, {"axis": 0, "group_size": 3}], ids=str)
def test_axes_and_groups(rng, options):
    x = sample(rng, (6, 32), "float32")
    assert_same(ops.fake_quantize(x, **options), round_trip(x, **options))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_gradient_is_that_of_the_identity(rng, dtype):
    x, cotangent = sample(rng, (2, 6, 32), dtype)
    with mode_for(dtype):
        result, pull_back = jax.vjp(ops.fake_quantize, x)
        assert_same(result, round_trip(x))
        assert_same(pull_back(cotangent), cotangent)


@pytest.mark.parametrize("transform", [jax.vmap, jax.checkpoint, ops.fuse])
def test_value_and_tangent_under_transformations(rng, transform):
    x, tangent = sample(rng, (2, 6, 32), "float32")
    both = jax.jit(lambda x, t: jax.jvp(transform(ops.fake_quantize), (x,), (t,)))
    assert_same(both(x, tangent), (round_trip(x), tangent))


def test_second_derivatives_pass_through_too(rng):
    hessian = jax.jit(jax.hessian(lambda x: (ops.fake_quantize(x) ** 2).sum() / 2))
    assert_same(hessian(sample(rng, 5, "float32")), np.eye(5, dtype=np.float32))


def test_strict_settings(rng):
    x = sample(rng, (6, 32), "float16")
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        result = jax.jvp(lambda x: ops.fake_quantize(x, asymmetric=True), (x,), (x,))
    assert_same(result, (round_trip(x, asymmetric=True), x))


@pytest.mark.parametrize(
    ("x", "options", "error"),
    [
        (np.ones(4, np.int8), {}, ops.DTypeError),
        (np.ones(4, np.float64), {}, ops.DTypeError),
        (np.ones(4, np.float32), {"axis": 1}, ops.ShapeError),
        (np.ones(4, np.float32), {"group_size": 0}, ops.ArgumentError),
        (np.ones(4, np.float32), {"dtype": "uint8"}, ops.ArgumentError),
        (np.ones(4, np.float32), {"implementation": "fast"}, ops.ArgumentError),
    ],
)
def test_errors_name_the_operator(x, options, error):
    with pytest.raises(error, match=r"^fake_quantize: "):
        ops.fake_quantize(x, **options)


def test_a_network_trains_through_quantisation_and_then_runs_in_int8(rng):
    """The first layer learns only if its gradient crosses every quantised operator after it."""
    x = rng.standard_normal((256, 2), np.float32)
    labels = np.sign(x[:, 0] * x[:, 1])
    frozen = ops.dynamic_quantize(rng.standard_normal((32, 32), np.float32) / 6, axis=0)
    first = rng.standard_normal((2, 32), np.float32) / 100
    last = rng.standard_normal((32, 1), np.float32) / 6

    def network(linear, first, last):
        hidden = ops.quantized_matmul(jax.nn.relu(linear(x, first)), frozen)
        return linear(hidden, last)[:, 0]

    def training(x, w):
        return ops.fake_quantize(x) @ ops.fake_quantize(w, axis=0)

    def serving(x, w):
        return ops.quantized_matmul(x, ops.dynamic_quantize(w, axis=0))

    def step(first, _):
        gradient = jax.grad(lambda w: jax.nn.softplus(-labels * network(training, w, last)).mean())
        return first - 2 * gradient(first), None

    accuracy = jax.jit(lambda w: jnp.mean(jnp.sign(network(serving, w, last)) == labels))
    trained, _ = jax.lax.scan(step, first, length=200)
    assert accuracy(first) < 0.7
    assert accuracy(trained) > 0.95
