"""Static quantisation, dynamic quantisation on every back end, and `QuantizedArray`."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import FLOATS, SCHEMES, assert_same, mode_for, sample

f32 = np.float32


def check(x, implementation, axis=-1, **options):
    with mode_for(x.dtype):
        result = ops.dynamic_quantize(x, axis, implementation=implementation, **options)
        assert_same(result, oracle.dynamic_quantize(x, axis, **options))
    return result


@pytest.mark.parametrize(
    ("x", "scale", "offset", "dtype", "expected"),
    [
        ([0.5, 1.5, 2.5, -0.5], 1, None, "int8", [0, 2, 2, 0]),
        ([np.inf, -np.inf, 2**32, -129, np.nan], 1, None, "int8", [127, -128, 127, -128, 0]),
        ([np.inf, -1, 255.5, np.nan], 1, 3, "uint8", [255, 2, 255, 0]),
        ([465, -np.inf, np.nan], 1, None, "float8_e4m3fn", [448, -448, np.nan]),
        ([61440, np.inf], 1, None, "float8_e5m2", [57344, 57344]),
        ([45.5, 45.5], 7, None, "int8", [6, 6]),
        (45.5, 7, None, "int8", 6),
        ([3e38, 3e38], 3e38, None, "int8", [1, 1]),
        ([1, -1, 0], 0, None, "int8", [127, -128, 0]),
    ],
)
def test_codes_round_to_even_and_saturate(x, scale, offset, dtype, expected):
    x, expected = np.array(x, f32), np.array(expected, f32).astype(dtype)
    assert_same(ops.quantize(x, scale, offset, dtype=dtype), expected)
    assert_same(jax.jit(lambda x: ops.quantize(x, scale, offset, dtype=dtype))(x), expected)
    assert_same(jax.jit(lambda s: ops.quantize(x, s, offset, dtype=dtype))(f32(scale)), expected)


def test_ties_survive_a_broadcast_divisor(rng):
    scale = rng.integers(3, 200, 512).astype(f32)
    x = (rng.integers(-127, 127, (64, 512)) + 0.5).astype(f32) * scale
    assert_same(ops.quantize(x, scale), oracle.quantize(x, scale))


@pytest.mark.sampled
@pytest.mark.parametrize("codes", oracle.CODE_RANGES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_per_channel_round_trip_matches_numpy(rng, dtype, codes):
    x, scale = sample(rng, (3, 40, 64), dtype), rng.uniform(0.01, 0.1, 64).astype(dtype)
    offset = sample(rng, (40, 1), "int8")
    with mode_for(dtype):
        values = ops.quantize(x, scale, offset, dtype=codes)
        assert_same(values, oracle.quantize(x, scale, offset, codes))
        restored = ops.dequantize(values, scale, offset)
        assert_same(restored, oracle.dequantize(values, scale, offset, dtype))


def test_dequantize_does_not_wrap():
    result = ops.dequantize(np.array([127, -128], np.int8), 1.0, np.array([-128, 127], np.int8))
    assert_same(result, np.array([255, -255], f32))


def test_dequantize_has_a_gradient_for_its_scale():
    gradient = jax.grad(lambda s: ops.dequantize(np.array([3, 4], np.int8), s, 1).sum())
    assert gradient(f32(2)) == 5


@st.composite
def problems(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 6, 16, 36]), min_size=1, max_size=3))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    divisors = [size for size in range(1, 37) if shape[axis] % size == 0]
    several = st.sets(st.integers(0, len(shape) - 1)).map(tuple)
    axes, group_size = draw(
        st.tuples(st.just(axis), st.sampled_from([None, *divisors]))
        | st.tuples(st.none() | several, st.none())
    )
    codes, asymmetric = draw(st.sampled_from(SCHEMES))
    options = {"axis": axes, "group_size": group_size, "dtype": codes, "asymmetric": asymmetric}
    return shape, draw(st.sampled_from(FLOATS)), options


@pytest.mark.thorough
def test_any_shape_axes_groups_and_scheme(implementation):
    @settings(max_examples=8 if implementation == "pallas" else 50)
    @given(problems())
    def agrees(problem):
        shape, dtype, options = problem
        check(sample(np.random.default_rng(0), shape, dtype), implementation, **options)

    agrees()


def special_rows(rng, dtype):
    largest = float(jax.numpy.finfo(dtype).max)
    x = sample(rng, (12, 100), dtype)
    x[0], x[1], x[2], x[3] = 0, 0.3, -0.3, 1e-37
    x[4, 7], x[5, 99], x[6, 0], x[7] = np.nan, np.inf, -np.inf, np.inf
    x[8, :2] = largest, -largest
    x[9] += np.array(1000, dtype)
    x[10] = np.arange(100) - 0.5
    x[10, 0] = 127
    return x


@pytest.mark.parametrize(("codes", "asymmetric"), SCHEMES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.sampled
def test_zero_constant_tiny_huge_and_broken_rows(rng, dtype, codes, asymmetric, implementation):
    x = special_rows(rng, dtype)
    result = check(x, implementation, dtype=codes, asymmetric=asymmetric)
    restored = np.asarray(result.dequantize())
    assert not restored[[0, 3]].any()
    np.testing.assert_allclose(restored[1:3], x[1:3].astype(f32), rtol=1e-6)
    assert np.isnan(restored[4:8]).all()
    if implementation != "pallas":
        check(np.ascontiguousarray(x.T), implementation, 0, dtype=codes, asymmetric=asymmetric)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_a_spread_counts_as_zero_only_below_2_to_the_minus_100(asymmetric, implementation):
    x = np.zeros((2, 64), f32)
    x[:, 5] = 2.0**-100, np.nextafter(f32(2.0**-100), f32(0))
    result = check(x, implementation, asymmetric=asymmetric)
    assert result.values[:, 5].tolist() == [127, 0]


@pytest.mark.parametrize(("codes", "asymmetric"), SCHEMES[:3])
def test_the_round_trip_error_is_half_a_step(rng, codes, asymmetric):
    x = sample(rng, (64, 512), f32) * np.logspace(-20, 20, 64, dtype=f32)[:, None]
    x[::2] += 30 * np.abs(x[::2, :1])
    result = ops.dynamic_quantize(x, dtype=codes, asymmetric=asymmetric)
    bound = np.asarray(result.scale) / 2 + 4 * np.spacing(np.abs(x).max(1, keepdims=True))
    assert (np.abs(np.asarray(result.dequantize(), np.float64) - x) <= bound).all()


@pytest.mark.parametrize("options", [{}, {"group_size": 4}, {"asymmetric": True}], ids=str)
def test_an_empty_batch(options, implementation):
    result = ops.dynamic_quantize(np.zeros((0, 8), f32), implementation=implementation, **options)
    assert result.dequantize().shape == (0, 8)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_square_array_dequantizes_along_the_axis_it_was_quantised_on(rng, axis):
    result = ops.dynamic_quantize(sample(rng, (8, 8), f32), axis, group_size=4, asymmetric=True)
    scale, offset = (np.repeat(p, 4, axis) for p in (result.scale, result.offset))
    assert result.shape == (8, 8)
    assert_same(result.dequantize(), oracle.dequantize(result.values, scale, offset))
    half = result.dequantize("float16")
    assert_same(half, oracle.dequantize(result.values, scale, offset, np.float16))


@pytest.mark.parametrize(
    "function",
    [lambda x: ops.dynamic_quantize(x).dequantize(), lambda x: ops.quantize(x, 0.1).astype(f32)],
)
def test_differentiating_through_rounding_is_refused(function):
    x = np.ones(4, f32)
    with pytest.raises(ops.UnsupportedError, match=r"fake_quantize.*stop_gradient"):
        jax.grad(lambda x: function(x).sum())(x)
    gradient = jax.grad(lambda x: (x * function(jax.lax.stop_gradient(x))).sum())(x)
    assert_same(gradient, function(x))
