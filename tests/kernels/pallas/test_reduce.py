"""The reduction kernels against NumPy, through the public API and the checking interpreter."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ops as ops
from benchmarks.reference import arrays as support
from benchmarks.reference import oracle
from jax_ops._kernels.pallas.reduce import tiling as reduce_tiling
from tests.support.interpreter import interpreted

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def reduce(kind, x, axis=None, **options):
    return getattr(ops, f"reduce_{kind}")(x, axis, implementation="pallas", **options)


def check(kind, x, axis=None, **options):
    with support.mode_for(x.dtype), interpreted():
        result = reduce(kind, x, axis, **options)
    support.assert_same(result, oracle.reduce(kind, x, axis, **options))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *(((5, width), -1) for width in (3, 100, 768, 1076, 4096, 11008)),
        ((3, 50257), -1),
        *(((21, width), 0) for width in (3, 768, 1076)),
        ((3, 21, 40), 1),
        ((3, 5, 4, 9), (0, 2)),
        ((3, 5, 4, 9), (1, 3)),
        ((7, 33), None),
        ((7, 33), ()),
        ((0, 8), 1),
        ((), None),
    ],
    ids=str,
)
def test_shapes(rng, shape, axis):
    check("max", support.sample(rng, shape, "bfloat16"), axis)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", support.DTYPES)
@pytest.mark.parametrize(("kind", "axis"), [("max", 1), slow("min", 1), slow("max", 0), ("min", 0)])
def test_dtypes(rng, dtype, kind, axis):
    x = support.sample(rng, (12, 20), dtype)
    check(kind, ~x if (dtype, kind) == ("bool", "min") else x, axis, keepdims=True)


@pytest.mark.parametrize("dtype", support.FLOATS)
@pytest.mark.parametrize("kind", ["absmax", slow("max"), slow("min")])
@pytest.mark.parametrize(("width", "axis"), [(4096, 1), slow(4111, 1), slow(40, 0)])
def test_nan_of_either_sign_and_infinities(rng, dtype, kind, width, axis):
    x = support.sample(rng, (6, width), dtype)
    x[0, 0], x[1, -1], x[2, width // 2] = np.nan, -np.nan, -np.nan
    x[3], x[4] = -np.inf, np.inf
    check(kind, x if axis else x.T.copy(), axis)


@pytest.mark.parametrize(
    "shape", [(1, 40_001, 1), slow((2, 40_000, 1)), slow((1, 300, 128))], ids=str
)
def test_a_long_axis_is_split_among_blocks(rng, shape):
    x = support.sample(rng, shape, "float32")
    assert reduce_tiling.choose(shape, x.itemsize).reduced.blocks > 1
    check("max", x, 1)
    x.flat[-1] = -np.nan
    check("min", x, 1)


def test_an_axis_beyond_reach_is_reduced_in_pieces(rng, monkeypatch):
    monkeypatch.setattr(reduce_tiling, "LONGEST_AXIS", 50)
    assert reduce_tiling.pieces(105) == 3
    check("max", support.sample(rng, (2, 105, 3), "float32"), 1)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.data())
def test_any_shape_axes_and_dtype(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 13]), min_size=1, max_size=4))
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    dtype = data.draw(st.sampled_from(support.DTYPES))
    kind = data.draw(st.sampled_from(["max", "min", "absmax"][: 2 + (dtype in support.FLOATS)]))
    check(kind, support.sample(np.random.default_rng(0), shape, dtype), axes)


@pytest.mark.parametrize(("outer", "inner", "axis"), [(0, 0, 2), (2, 1, 0), (0, 1, 1)])
def test_nested_vmap(rng, outer, inner, axis):
    x = support.sample(rng, (3, 5, 24), "float32")
    with interpreted():
        result = jax.vmap(jax.vmap(functools.partial(reduce, "max"), inner), outer)(x)
    support.assert_same(result, x.max(axis).T if outer == 2 else x.max(axis))


def test_ties_share_the_gradient():
    x = np.float32([[1, -3, 3, 0], [2, 0, 1, -1]])
    with interpreted():
        gradient = jax.grad(lambda x: reduce("absmax", x, 1).sum())(x)
    support.assert_same(gradient, np.float32([[0, -0.5, 0.5, 0], [1, 0, 0, 0]]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"])
def test_running_on_a_cpu_is_a_clear_error(wrap):
    x = jax.device_put(np.ones((2, 8), np.float32), jax.devices("cpu")[0])
    with pytest.raises(ops.UnsupportedError, match=r"reduce_max: .*'pallas'.* cuda .* on cpu"):
        wrap(functools.partial(reduce, "max"))(x)
