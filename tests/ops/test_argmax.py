"""`reduce_argmax` and `reduce_argmin`, on every back end."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import DTYPES, FLOATS, assert_same, mode_for, sample

f32 = np.float32


def both(x, axis=None, keepdims=False, implementation=None):
    searches = ops.reduce_argmax, ops.reduce_argmin
    return [s(x, axis, keepdims=keepdims, implementation=implementation) for s in searches]


def expected(x, axis=None, keepdims=False):
    dtype = jax.dtypes.canonicalize_dtype(int)
    return [oracle.locate(kind, x, axis, keepdims).astype(dtype) for kind in ("max", "min")]


def check(x, axis, implementation, keepdims=False):
    with mode_for(x.dtype):
        assert_same(both(x, axis, keepdims, implementation), expected(x, axis, keepdims))


def with_ties(rng, shape, dtype):
    return rng.choice(sample(rng, 40, dtype), shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sampled
def test_the_first_of_equals_wins_in_every_dtype(rng, dtype, implementation):
    x = with_ties(rng, (70, 136), dtype)
    check(x[:5], 1, implementation)
    check(x, 0, implementation)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((), None), ((3, 1), 1), ((0, 4), 1), ((6, 7), None), ((2, 9, 3), -2), ((37, 3), 1)],
    ids=str,
)
def test_any_shape_and_axis(rng, shape, axis, implementation):
    check(with_ties(rng, shape, f32), axis, implementation, keepdims=len(shape) == 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.sampled
def test_the_first_nan_wins_and_zeros_are_equal(dtype, implementation):
    x, tiny = np.zeros((6, 300), dtype), ml_dtypes.finfo(dtype).smallest_subnormal
    nan = np.array(np.nan, dtype)
    x[0, [7, 8, 200, 250]] = np.inf, -np.inf, -nan, nan
    x[1, [299, 131, 5]] = -nan, nan, np.inf
    x[2, :100], x[3, 100:], x[4] = -0.0, -0.0, -np.inf
    x[5, [40, 41]] = tiny, -tiny
    check(x, 1, implementation)
    check(x.T, 0, implementation)


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize("shape", [(2, 400_001, 1), (1, 5000, 300), (3, 4, 30_000)], ids=str)
def test_ties_between_the_pieces_that_threads_take(rng, shape, implementation):
    check(np.minimum(abs(sample(rng, shape, f32)), 11).round(), 1, implementation)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_vmap(rng, axis, implementation):
    x = with_ties(rng, (5, 3, 40), f32)
    found = jax.vmap(functools.partial(both, axis=axis, implementation=implementation), 1)(x)
    assert_same(found, list(np.stack([expected(x[:, i], axis) for i in range(3)], 1)))


def test_an_index_can_be_used_under_grad(rng, implementation):
    x = sample(rng, 9, f32)
    gradient = jax.grad(lambda x: x[ops.reduce_argmax(x, implementation=implementation)])
    assert_same(gradient(jnp.asarray(x)), (x == x.max()).astype(f32))


@pytest.mark.parametrize(
    "search", [both, lambda x, axis: [x.argmax(axis), x.argmin(axis)]], ids=["ours", "jnp"]
)
def test_inside_fuse(rng, search, implementation):
    x = with_ties(rng, (5, 200), f32)
    x[0, [150, 170]] = np.nan
    fused = ops.fuse(lambda x: search(-x, -1), implementation=implementation)
    assert_same(fused(x), expected(-x, -1))


def test_an_export_with_symbolic_shapes(rng):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, width"), f32)
    exported = jax.export.export(jax.jit(lambda x: (both(x, 1), both(x))))(spec)
    x = with_ties(rng, (4, 50), f32)
    assert_same(exported.call(x), (expected(x, 1), expected(x)))


@pytest.mark.parametrize(
    ("x", "axis", "error", "text"),
    [
        (np.ones((2, 3), f32), (0, 1), ops.ArgumentError, "one axis or None"),
        (np.ones((2, 3), f32), (), ops.ArgumentError, "one axis or None"),
        (np.ones((2, 0), f32), 1, ops.ShapeError, "reduce_argmax"),
        (np.ones(3, np.complex64), None, ops.DTypeError, "complex64"),
    ],
)
def test_bad_input(x, axis, error, text):
    with pytest.raises(error, match=text):
        ops.reduce_argmax(x, axis)


def test_an_index_never_wraps():
    huge = jax.ShapeDtypeStruct((2**16, 2**16), np.int8)
    with jax.enable_x64(False), pytest.raises(ops.DTypeError, match="enable_x64"):
        jax.eval_shape(ops.reduce_argmax, huge)
    with jax.enable_x64(True):
        assert jax.eval_shape(ops.reduce_argmax, huge).dtype == np.int64
