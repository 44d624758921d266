"""The element-wise operators, alone and in chains that XLA would like to rewrite."""

import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import DTYPES, FLOATS, assert_same, mode_for, sample
from benchmarks.reference.rounding_chains import NUMPY
from jax_ops._ops.elementwise import TABLE

f32 = np.float32
# The largest error of each function, in units in the last place.
ULPS = {"sin": 1, "cos": 1, "tanh": 7}
BINARY = [name for name, row in TABLE.items() if row.arity == 2]
EXACT = [name for name in TABLE if name not in (*ULPS, "cast", "muls")]
CASTABLE = [*DTYPES, "float8_e4m3fn", "float8_e5m2"]


def with_edges(rng, dtype):
    x = sample(rng, 400, dtype)
    x[::7] = 0
    if oracle.is_float(dtype):
        edges = np.array([np.nan, np.inf, -np.inf, -0.0, 1, ml_dtypes.finfo(dtype).max], dtype)
        x[:100] = rng.choice(edges, 100)
    return x


def test_the_oracle_knows_every_operator():
    assert set(TABLE) == {"cast", *oracle.ELEMENTWISE}


def flushed(x):
    """Subnormal results may count as zero, except in float16."""
    if not oracle.is_float(x.dtype) or x.dtype == np.float16:
        return x
    return np.where(abs(oracle.widen(x)) < ml_dtypes.finfo(x.dtype).smallest_normal, 0, x).astype(
        x.dtype
    )


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operator_matches_numpy(rng, dtype):
    rows = [TABLE[name] for name in EXACT if np.dtype(dtype) in TABLE[name].dtypes]
    operands = with_edges(rng, dtype), with_edges(rng, dtype)
    with mode_for(dtype):
        results = jax.jit(lambda *xs: [row.function(*xs[: row.arity]) for row in rows])(*operands)
    for row, result in zip(rows, results, strict=True):
        expected = oracle.elementwise(row.name, *operands[: row.arity])
        assert_same(flushed(np.asarray(result)), flushed(expected))


@settings(max_examples=40)
@given(st.data(), st.sampled_from(BINARY), mutually_broadcastable_shapes(num_shapes=2, min_side=0))
def test_operands_broadcast(data, name, shapes):
    dtype = data.draw(st.sampled_from(TABLE[name].dtypes))
    rng = np.random.default_rng(0)
    x, y = (sample(rng, shape, dtype) for shape in shapes.input_shapes)
    with mode_for(dtype):
        assert_same(getattr(ops, name)(x, y), oracle.elementwise(name, x, y))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ULPS)
def test_transcendental_functions_are_within_their_stated_error(rng, name, dtype):
    x = (rng.standard_normal(4000) * np.logspace(-3, 4, 4000)).astype(dtype)
    exact = oracle.ELEMENTWISE[name](oracle.widen(x).astype(np.longdouble))
    info = ml_dtypes.finfo(dtype)
    ulp = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    with mode_for(dtype):
        result = np.asarray(getattr(ops, name)(x))
    assert result.dtype == dtype
    allowed = ULPS[name] if x.itemsize >= 4 else 0.51
    assert np.max(np.abs(oracle.widen(result) - exact) / ulp) <= allowed


@pytest.mark.sampled
@pytest.mark.parametrize("source", CASTABLE)
def test_every_cast_matches_numpy(rng, source):
    x = with_edges(rng, source)
    if source in FLOATS:
        x[100:108] = np.array([300, -300, 465, 2.5, -2.5, 255.9, 6e4, -0.9]).astype(source)
    with jax.enable_x64(True):
        results = jax.jit(lambda x: [ops.cast(x, dtype) for dtype in CASTABLE])(x)
    for dtype, result in zip(CASTABLE, results, strict=True):
        assert_same(result, oracle.cast(x, dtype))


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 10), ("bfloat16", 7)])
def test_float64_is_rounded_once(x64, dtype, bits):
    tie = 1 + 2.0 ** -(bits + 1)
    x = np.array([tie + 2**-40, tie, tie - 2**-40, -tie - 2**-40, 1e300])
    expected = np.array([1 + 2.0**-bits, 1, 1, -1 - 2.0**-bits, np.inf], dtype)
    assert_same(ops.cast(x, dtype), expected)


CHAINS = {
    "fma": lambda m, x, y, z: m.add(m.mul(x, y), z),
    "fma by a constant": lambda m, x, y, z: m.sub(m.muls(x, 0.1), z),
    "merged constants": lambda m, x, y, z: m.sub(m.add(x, 1e8), 1e8),
    "merged factors": lambda m, x, y, z: m.muls(m.muls(x, 0.1), 0.7),
    "nested quotient": lambda m, x, y, z: m.realdiv(x, m.realdiv(y, z)),
    "quotient of a quotient": lambda m, x, y, z: m.realdiv(m.realdiv(x, y), z),
    "constant divisor": lambda m, x, y, z: m.realdiv(x, 7),
    "broadcast divisor": lambda m, x, y, z: m.realdiv(x, y[0]),
    "constant dividend": lambda m, x, y, z: m.realdiv(np.full(x.shape, 45.5, x.dtype), y[0]),
    "widened sum": lambda m, x, y, z: m.cast(m.add(x, y), f32),
    "there and back": lambda m, x, y, z: m.cast(m.cast(x, "bfloat16"), x.dtype),
    "there and back in half": lambda m, x, y, z: m.add(m.cast(m.cast(x, "float16"), x.dtype), y),
    "through fp8": lambda m, x, y, z: m.cast(m.cast(x, "float8_e4m3fn"), x.dtype),
    "through int8": lambda m, x, y, z: m.add(m.muls(m.cast(m.cast(x, "int8"), x.dtype), 0.1), y),
    "compared sum": lambda m, x, y, z: m.greater(m.add(x, m.muls(y, 1e-3)), x),
    "reduced product": lambda m, x, y, z: m.cast(m.reduce_max(m.mul(x, y), 1), f32),
    "quantised product": lambda m, x, y, z: m.quantize(m.mul(x, y), 0.07, z),
    "dequantised sum": lambda m, x, y, z: m.add(
        m.dequantize(m.cast(x, "int8"), y[0], dtype=x.dtype), z
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CHAINS)
def test_a_jitted_chain_rounds_after_every_operator(rng, name, dtype):
    operands = sample(rng, (3, 32, 128), dtype)
    with mode_for(dtype):
        result = jax.jit(functools.partial(CHAINS[name], ops))(*operands)
    assert_same(result, CHAINS[name](NUMPY, *operands))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["constant divisor", "broadcast divisor", "quantised product"])
def test_a_quotient_is_not_written_to_memory(name, dtype):
    x = jax.ShapeDtypeStruct((512, 1024), dtype)
    assert ops.plan(functools.partial(CHAINS[name], ops), x, x, x).workspace_size < x.size / 100


def test_a_nested_quotient_does_not_overflow():
    x = np.full(4, 1e30, f32)
    assert_same(jax.jit(lambda a, b, c: ops.realdiv(a, ops.realdiv(b, c)))(x, x, x), x)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "traced"])
def test_a_python_scalar_keeps_its_value(wrap):
    small = np.array([1e-3], np.float16)
    for function in (ops.mul, ops.muls):
        assert_same(wrap(function)(small, 1e5), np.array([100.06], np.float16))
    assert_same(wrap(ops.sub)(3, np.array([1], np.uint8)), np.array([2], np.uint8))
    assert np.signbit(wrap(ops.muls)(small, -0.0)) and not np.signbit(wrap(ops.muls)(small, 0.0))


def test_a_traced_scalar_beyond_the_integer_type_compares_correctly():
    assert jax.jit(ops.less)(np.array([100], np.int8), 300)
    assert jax.jit(ops.greater)(np.array([1], np.uint8), -1)
    assert not jax.jit(ops.equal)(np.array([44], np.int8), 300)
    assert jax.jit(ops.logical_and)(np.array([1], np.int8), 256)


def test_gradients_are_those_of_the_formulas():
    def chain(x, y):
        quotient = ops.realdiv(ops.mul(ops.sin(x), y), ops.add(ops.tanh(y), 2))
        return ops.sub(ops.muls(quotient, 3), ops.neg(ops.cos(x)))

    x, y = 0.3, 0.8
    divisor = np.tanh(y) + 2
    expected = (
        3 * np.cos(x) * y / divisor - np.sin(x),
        3 * np.sin(x) * (divisor - y / np.cosh(y) ** 2) / divisor**2,
    )
    np.testing.assert_allclose(jax.grad(chain, (0, 1))(f32(x), f32(y)), expected, rtol=1e-6)
