"""The reductions, on every back end."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import DTYPES, FLOATS, assert_same, mode_for, sample
from jax_ops._kernels.xla.collapse import collapse

REDUCTIONS = {"max": ops.reduce_max, "min": ops.reduce_min, "absmax": ops.reduce_absmax}


def check(kind, x, axis, implementation, keepdims=False):
    with mode_for(x.dtype):
        result = REDUCTIONS[kind](x, axis, keepdims=keepdims, implementation=implementation)
        assert_same(result, oracle.reduce(kind, x, axis, keepdims))


@st.composite
def problems(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 16, 33]), max_size=5).filter(is_small))
    axes = [axis - draw(st.sampled_from([0, len(shape)])) for axis in range(len(shape))]
    axes = draw(st.permutations([axis for axis in axes if draw(st.booleans())]))
    dtype = draw(st.sampled_from(DTYPES))
    kind = draw(st.sampled_from(list(REDUCTIONS) if dtype in FLOATS else ["max", "min"]))
    return kind, shape, tuple(axes), dtype, draw(st.booleans())


def is_small(shape):
    return np.prod(shape) <= 4096


def test_any_shape_axes_and_dtype(implementation):
    @settings(max_examples=12 if implementation == "pallas" else 80)
    @given(problems())
    def agrees(problem):
        kind, shape, axes, dtype, keepdims = problem
        check(kind, sample(np.random.default_rng(0), shape, dtype), axes, implementation, keepdims)

    agrees()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sampled
def test_every_dtype(rng, dtype, implementation):
    x = sample(rng, (5, 200), dtype)
    check("max", x, 1, implementation)
    check("min", x, 0, implementation)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", REDUCTIONS)
@pytest.mark.sampled
def test_one_nan_of_either_sign_among_4096_ones(kind, dtype, implementation):
    x = np.ones((3, 4096), dtype)
    x[0, 1234], x[1, 4095] = np.nan, -np.array(np.nan, dtype)
    assert np.signbit(x[1, 4095])
    check(kind, x, 1, implementation)
    for row in x[:2] if implementation != "pallas" else ():
        check(kind, row, None, implementation)
        check(kind, row.reshape(64, 64), 0, implementation)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((9, 1100), 1), ((90, 70), 1), ((700, 7), 0), ((37, 300), 0), ((5, 4, 41, 9), (0, 2))],
    ids=str,
)
@pytest.mark.sampled
def test_xla_finds_a_nan_or_an_extreme_wherever_its_runs_end(rng, shape, axes, dtype):
    x = rng.standard_normal(shape).astype(dtype)
    x.flat[[0, x.size // 2, -1]] = np.nan, -np.nan, -np.inf
    x.flat[-2] = np.inf
    for kind in REDUCTIONS:
        check(kind, x, axes, "xla")


def test_xla_stores_no_flag_for_each_element():
    maximum = jax.jit(functools.partial(ops.reduce_max, axis=-1, implementation="xla"))
    memory = maximum.lower(jax.ShapeDtypeStruct((256, 4096), "float32")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 256 * 4096 // 4


def test_a_slice_of_nan_gives_nan(implementation):
    check("max", np.full(4096, np.nan, np.float32), None, implementation)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_slice_of_infinities_gives_that_infinity(dtype, implementation):
    check("max", np.full(37, -np.inf, dtype), None, implementation)
    check("min", np.full(37, np.inf, dtype), None, implementation)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_the_ends_of_an_integer_range(dtype, implementation):
    limits = np.iinfo(dtype)
    x = np.array([[limits.min] * 37, [limits.max] * 37, [limits.max - 1] * 37], dtype)
    check("max", x, 1, implementation)
    check("min", x, 1, implementation)


def test_float16_subnormals_are_kept(implementation):
    check("max", np.array([6e-8, 1.2e-7, 0], np.float16), None, implementation)


def test_a_kept_axis_may_be_empty(implementation):
    check("max", np.zeros((0, 4), np.float32), 1, implementation)


def test_no_axes_reduce_nothing(implementation):
    x = np.array([[-1, np.nan], [3, -4]], np.float32)
    check("max", x, (), implementation)
    check("absmax", x, (), implementation)
    check("absmax", np.array(-2, np.float32), None, implementation)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("max", [0.5, 0, 0.5, 0]), ("min", [0, 1, 0, 0]), ("absmax", [1 / 3, -1 / 3, 1 / 3, 0])],
)
def test_ties_share_the_gradient(kind, expected, implementation):
    gradient = jax.grad(functools.partial(REDUCTIONS[kind], implementation=implementation))
    assert_same(gradient(np.array([2, -2, 2, 1], np.float32)), np.array(expected, np.float32))


@pytest.mark.parametrize("kind", REDUCTIONS)
def test_a_nan_shows_in_the_gradient_of_its_slice(kind, implementation):
    def total(x):
        return REDUCTIONS[kind](x, 1, implementation=implementation).sum()

    gradient = jax.grad(total)(np.float32([[1, np.nan], [2, 2]]))
    assert_same(gradient, np.float32([[np.nan, np.nan], [0.5, 0.5]]))


@pytest.mark.parametrize(("kind", "sign"), [("max", 1), ("min", -1), ("absmax", 1)])
def test_an_infinite_tangent_of_a_loser_does_not_count(kind, sign):
    def extreme(x):
        return REDUCTIONS[kind](sign * jax.numpy.sqrt(x))

    assert jax.jvp(extreme, (np.float32([0, 4]),), (np.float32([1, 1]),))[1] == sign * 0.25


def test_70000_float16_ties_still_have_a_gradient():
    gradient = jax.grad(ops.reduce_max)(np.ones(70000, np.float16))
    assert_same(gradient, np.full(70000, 1 / 70000, np.float16))


@pytest.mark.parametrize(
    ("shape", "axes", "lengths"),
    [
        ((2, 3, 4), (2,), [6, 4, 1]),
        ((2, 3, 4), (0, 1), [1, 6, 4]),
        ((2, 1, 4), (0, 2), [1, 8, 1]),
        ((2, 3, 4, 5), (0, 2), [1, 2, 3, 4, 5]),
        ((2, 3), (), [6, 1, 1]),
    ],
)
def test_neighbouring_axes_merge(shape, axes, lengths):
    assert collapse(shape, axes) == lengths
