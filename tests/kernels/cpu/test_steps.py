"""Each exact step of the row compiler, in each real dtype, gives what XLA gives for it alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import DTYPES
from tests.support.random_chains import flushed
from tests.support.rows import slow_unless

pytestmark = pytest.mark.usefixtures("x64", "instruction_set")
MINIFLOATS = [
    *(f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3", "e3m4", "e8m0fnu")),
    *(f"float8_{name}fnuz" for name in ("e4m3", "e5m2", "e4m3b11")),
    "float4_e2m1fn",
]
REALS = [*DTYPES, *MINIFLOATS, "int4", "uint4", "int2", "uint2"]
QUICK = ("float32", "bfloat16", "float16", "int8", "uint64", "bool", "float8_e4m3fn", "int4")
QUICK += ("float64", "float8_e5m2fnuz")
every_dtype = pytest.mark.parametrize("dtype", [slow_unless(d in QUICK, d) for d in REALS])

ORDER = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
ORDER += [lambda x, y: lax.select(x < y, y, x)]
BITS = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda x, _: ~x]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
NUMBERS = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lambda x, y: lax.clamp(y, x, lax.abs(y))]
to_even = functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN)


def of_first(*functions):
    return [lambda x, _, function=function: function(x) for function in functions]


def steps_for(dtype):
    if dtype == "bool":
        return ORDER + BITS
    common = ORDER + NUMBERS[:5] + of_first(lax.neg, lax.sign, lax.square)
    signed = (
        []
        if dtype.startswith("u") or dtype in ("int4", "int2")
        else NUMBERS[5:] + of_first(lax.abs)
    )
    if oracle.is_float(dtype):
        rounding = lax.floor, lax.ceil, lax.round, to_even
        return common + signed + of_first(lax.sqrt, lax.is_finite, *rounding)
    return common + signed + BITS + SHIFTS + of_first(lambda x: x**3)


@oracle.quietly
def edge_values(rng, dtype):
    """Every value of a type of 8 bits or fewer. Of others, the ends, ties, and random bits."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    info = (jnp.finfo if oracle.is_float(dtype) else jnp.iinfo)(dtype)
    if info.bits <= 8:
        values = np.arange(2**info.bits, dtype=np.uint8).view(dtype)
    else:
        values = np.frombuffer(rng.bytes(120 * dtype.itemsize), dtype)
        sizes = [0, 0.49999997, 0.5, 1, 1.5, 2.5, 3, 31, 32, 127.5, 256, 464, 465, 65520, 2**-10]
        sizes += [1 + 2.0**-n + 2.0**-40 for n in (1, 2, 3, 4, 5, 8, 11)]  # false ties in float32
        sizes += [2.0**n + step for n in (7, 15, 24, 31, 32, 63, 64) for step in (-1, 0, 1)]
        numbers = np.array([*sizes, np.inf, np.nan])
        ends = np.array([info.min, info.max], dtype)
        values = np.concatenate([values, ends, oracle.cast(np.hstack([numbers, -numbers]), dtype)])
    if oracle.is_float(dtype) and dtype != np.float16:
        size = abs(values.astype(np.float64))
        tiny = np.finfo(np.float64 if dtype.itemsize == 8 else np.float32).tiny
        values = values[~((size > 0) & (size < tiny))]  # subnormal numbers may count as zero
    return values


@oracle.quietly
def assert_identical(actual, expected, label):
    """The same values and the same signs of zero."""
    assert actual.dtype == expected.dtype, label
    got, want = np.asarray(actual), np.asarray(expected)
    if oracle.is_float(got.dtype):
        got, want = flushed(got).astype(np.float64), flushed(want).astype(np.float64)
        got, want = ([x, np.signbit(x) & (x == 0)] for x in (got, want))
    np.testing.assert_array_equal(got, want, label)


def compare(functions, *operands):
    def together(*arrays):
        return [function(*arrays) for function in functions]

    actual = ops.fuse(together, implementation="native")(*operands)
    # XLA rounds a float8_e3m4 square root twice, and turns float4_e2m1fn 6 into int8 127.
    narrow = operands[0].dtype.name in MINIFLOATS
    expected = jax.jit(together)(*(oracle.widen(x) if narrow else x for x in operands))
    for number, (got, want) in enumerate(zip(actual, expected, strict=True)):
        want = want.astype(got.dtype) if narrow else want
        assert_identical(got, want, f"function {number}, to {want.dtype}")


@every_dtype
@pytest.mark.sampled
def test_steps_on_every_pair_of_edge_values(rng, dtype):
    values = edge_values(rng, dtype)
    compare(steps_for(dtype), *(x.copy() for x in np.meshgrid(values, values)))


@every_dtype
@pytest.mark.sampled
def test_conversions(rng, dtype):
    others = [d for d in REALS if d != dtype and not (dtype == "float64" and "float16" in d)]
    casts = [functools.partial(lax.convert_element_type, new_dtype=d) for d in others]
    compare(casts, edge_values(rng, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float64_is_rounded_once_to_16_bits(rng, dtype):
    """XLA is no reference: it rounds through float32, except to float16 with AVX512-FP16."""
    x = edge_values(rng, "float64")
    actual = ops.fuse(lambda x: x.astype(dtype), implementation="native")(x)
    assert_identical(actual, oracle.cast(x, dtype), dtype)


def test_every_e8m0_byte_is_kept():
    codes = np.arange(256, dtype=np.uint8)

    def through_a_slot(codes):
        return lax.bitcast_convert_type(codes.max(-1), jnp.float8_e8m0fnu)

    kept = ops.fuse(through_a_slot, implementation="native")(np.stack([codes, codes], 1))
    np.testing.assert_array_equal(np.asarray(kept).view(np.uint8), codes)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_codes_that_are_known_to_fit_round_to_nearest_even_at_and_beside_every_tie(dtype):
    values = np.arange(2 ** jnp.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    ties = values[:-1] / 2 + values[1:] / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_identical(ops.dynamic_quantize(x, dtype=dtype).values, x.astype(dtype), dtype)
    assert_identical(ops.fake_quantize(x, dtype=dtype), x.astype(dtype).astype(np.float32), dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", *MINIFLOATS[:4]])
@oracle.quietly
def test_float32_rounds_to_nearest_even_at_and_beside_every_tie(dtype):
    codes = np.arange(2 ** jnp.finfo(dtype).bits).astype(f"u{np.dtype(dtype).itemsize}")
    values = np.unique(codes.view(dtype).astype(np.float32))
    ties = values[:-1] / 2 + values[1:] / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    x = np.append(x[~(abs(x) < 2.0**-126)], np.uint32([0x7FFFFFFF, 0x7F800001]).view(np.float32))
    rounded = ops.fuse(lambda x: x.astype(dtype), implementation="native")(x)
    assert_identical(rounded, x.astype(dtype), dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [slow_unless(d in QUICK, d) for d in REALS if "e8m0" not in d])
def test_reductions(rng, dtype):
    """XLA's maximum may drop NaN, so NumPy is the judge. JAX has none for float8_e8m0fnu."""
    x = rng.choice(edge_values(rng, dtype), (200, 37))
    wide = x if x.dtype.itemsize > 2 else x.astype(np.float32)

    def extremes(x):
        return x.max(-1), x.min(-1), (abs(x) if oracle.is_float(dtype) else x).max(-1)

    results = ops.fuse(extremes, implementation="native")(x)
    np.testing.assert_array_equal(np.array(results).astype(wide.dtype), extremes(wide))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
@pytest.mark.parametrize("width", [3, 70, 9000])
def test_bitwise_reductions(rng, dtype, width):
    x = (rng.random((9, width)) < 2 / width) << rng.integers(8, size=(9, width))
    functions = [lambda x: lax.reduce_or(x, [1]), lambda x: lax.reduce_and(~x, [1])]
    compare(functions, x.astype(dtype))


@pytest.mark.parametrize(
    "dtypes", [("float32", "int32"), ("bfloat16", "uint16"), ("float16", "int16")], ids=str
)
def test_bitcasts(rng, dtypes):
    for source, target in (dtypes, dtypes[::-1]):
        x = edge_values(rng, source)
        x = x[x == x]
        compare([functools.partial(lax.bitcast_convert_type, new_dtype=target)], x)
