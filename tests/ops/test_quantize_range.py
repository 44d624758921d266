"""At the ends of a float type's range, what is finite stays finite, and nothing else does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import FLOATS, NEWER_FORMATS, SCHEMES, assert_same, mode_for, named
from tests.support.rows import slow_unless

f32 = np.float32
FORMATS = [{"dtype": codes, "asymmetric": offset} for codes, offset in SCHEMES] + NEWER_FORMATS
QUICK = [("float16", "int4"), ("float16", "mxfp4"), ("float32", "uint8-asymmetric")]


def largest(dtype):
    return min(float(jnp.finfo(dtype).max), float(jnp.finfo(f32).max))


def extreme_rows(dtype):
    """Each has one value near an end of the range, and the last two have both."""
    x = np.zeros((8, 32))
    x[:, 0], x[:, 1] = [1, -1, 0.916, -0.916, 0.99, -0.99, 0.87, 1], 1e-3
    x[-2:, 2] = -0.3, -1
    return (x * largest(dtype)).astype(dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("axis", [1, slow_unless(False, 0)])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [slow_unless((d, named(o)) in QUICK, d, o) for d in FLOATS for o in FORMATS],
    ids=lambda x: named(x) if isinstance(x, dict) else x,
)
def test_a_finite_round_trip_is_finite(dtype, options, axis, implementation):
    x = extreme_rows(dtype)
    x, options = np.moveaxis(x, 1, axis), {"axis": axis, "implementation": implementation} | options

    def both(x):
        return ops.fake_quantize(x, **options), ops.dynamic_quantize(x, **options).dequantize(dtype)

    with mode_for(dtype):
        results = jax.jit(both)(x)
    del options["implementation"]
    assert_same(results, [oracle.round_trip(x, **options)] * 2)
    # The coarsest step, from 4 to 6 in 4-bit floats, is at most a third of the range.
    assert (abs(np.asarray(results[0], float) - x.astype(float)) < largest(dtype) / 5).all()


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [slow_unless(d in ("float16", "float32"), d) for d in FLOATS])
@pytest.mark.parametrize("axis", [0, 1])
def test_only_infinite_codes_and_parameters_give_infinities(dtype, axis, implementation):
    top, inf, nan = largest(dtype), np.inf, np.nan
    scale, offset = f32([top, -top, 1, inf, nan, 1, 1]), f32([0, 0, 0, 0, 0, inf, -top])
    expected = [
        [top, -top, 0, inf, nan],
        [-top, top, 0, -inf, nan],
        [2, -2, 0, inf, nan],
        [inf, -inf, nan, inf, nan],
        [nan] * 5,
        [-inf, -inf, -inf, nan, nan],
        [top, top, top, inf, nan],
    ]
    codes = np.tile(f32([2, -2, 0, inf, nan]), (7, 4))
    expected = np.tile(expected, (1, 4)).astype(dtype)
    codes, scale, offset, expected = (
        np.moveaxis(x.reshape(7, -1), 1, axis) for x in (codes, scale, offset, expected)
    )
    is_whole = np.isfinite(codes) & (offset == 0)

    @functools.partial(ops.fuse, implementation=implementation)
    def each(floats, integers, scale, offset):
        method = ops.QuantizedArray(floats, scale, offset).dequantize(dtype)
        return method, ops.dequantize(integers, scale, dtype=dtype)

    with mode_for(dtype):
        integers = np.where(is_whole, codes, 0).astype(np.int8)
        method, function = each(codes.astype(jnp.float8_e5m2), integers, scale, offset)
    assert_same([method, np.asarray(function)[is_whole]], [expected, expected[is_whole]])


def test_a_given_scale_and_wide_integers_saturate():
    x = np.float16([-65504, 65504])
    assert_same(ops.fake_quantize(x, dtype="int4", scale=10000.0), x)
    assert_same(ops.dequantize(np.int32([-(2**31), 70000]), np.float16(1)), x)
    assert_same(np.asarray(ops.dynamic_quantize(x, dtype="mxfp4"), np.float16), x)
