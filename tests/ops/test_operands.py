"""Random chains whose operands XLA can see: captured arrays, repeated values and Python numbers."""

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import FLOATS, assert_same, mode_for, sample
from benchmarks.reference.rounding_chains import NUMPY
from tests.support.rows import slow_unless

f32 = np.float32
SHAPE = (4, 32)
# Those for which a compiler has an identity, and those whose quotients lie next to a tie.
NUMBERS = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, np.inf, 45.5, 7.0, 3.0, 0.1, 25.0]
WRAPS = {"jit": jax.jit, "fuse": ops.fuse}


def numbers(rng, shape, dtype):
    chosen = rng.choice(NUMBERS, shape).astype(dtype)
    return np.where(rng.random(shape) < 0.7, chosen, sample(rng, shape, dtype))


def operand(rng, dtype):
    """A function of the package or `NUMPY`, and of the two arguments."""
    number, array = float(rng.choice(NUMBERS)), numbers(rng, SHAPE, dtype)
    kinds = [
        lambda m, x, y: x,
        lambda m, x, y: y[0],
        lambda m, x, y: m.cast(m.less(x, y), dtype),
        lambda m, x, y: array,
        lambda m, x, y: array[0],
        lambda m, x, y: np.full(SHAPE, number, dtype),
        lambda m, x, y: np.array(number, dtype),
        lambda m, x, y: number,
    ]
    return kinds[rng.integers(len(kinds))]


def apply(m, name, a, b, dtype):
    if isinstance(a, float) and (isinstance(b, float) or name in ("quantize", "dequantize")):
        a = np.array(a, dtype)
    if name in ("quantize", "dequantize"):
        a = m.mul(a, np.ones(SHAPE, dtype))  # the parameters broadcast to the shape of this one
        codes = m.quantize(a, b, 2.0) if name == "quantize" else m.cast(a, np.int8)
        return m.dequantize(codes, 1.0 if name == "quantize" else b, 0.0, dtype=dtype)
    return getattr(m, name)(a, b)


def random_chain(rng, dtype):
    names = rng.choice(["add", "sub", "mul", "realdiv", "quantize", "dequantize"], 3)
    first, *others = (operand(rng, dtype) for _ in range(4))
    sides = rng.choice([1, -1], 3)

    def chain(m, x, y):
        values = [first(m, x, y)]
        for name, other, side in zip(names, others, sides, strict=True):
            values.append(apply(m, name, *(values[-1], other(m, x, y))[::side], dtype))
        return values[1:]

    return chain


def assert_same_with_signs(results, expected):
    assert_same(results, expected)
    for got, want in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        got, want = oracle.widen(got), oracle.widen(want)
        np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(want)[want == 0])


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("seed", [slow_unless(seed == 0, seed) for seed in range(6)])
@pytest.mark.sampled
def test_random_chains(seed, dtype, wrap):
    rng = np.random.default_rng([seed, FLOATS.index(dtype)])
    x, y = numbers(rng, (2, *SHAPE), dtype)
    for _ in range(16):
        chain = random_chain(rng, dtype)
        with mode_for(dtype):
            results = WRAPS[wrap](lambda x, y, chain=chain: chain(ops, x, y))(x, y)
        assert_same_with_signs(results, chain(NUMPY, x, y))


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.realdiv(45.5, f32([7, 7])), 6.5),
        (lambda x: ops.cast(ops.quantize(f32([45.5, 45.5]), 7.0), f32), 6),
        (lambda x: ops.realdiv(1.0, ops.add(x, 0.0)), np.inf),
        (lambda x: ops.sub(x, -0.0), 0.0),
        (lambda x: ops.mul(ops.cast(ops.less(x, x), f32), ops.sub(np.inf, x)), np.nan),
    ],
)
def test_what_xla_would_fold_wrongly(function, expected, wrap):
    assert_same_with_signs(WRAPS[wrap](function)(f32([-0.0, -0.0])), f32([expected] * 2))


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64"])
def test_integers_next_to_a_tie_are_rounded_once(rng, source, wrap):
    limits, targets = np.iinfo(source), ["bfloat16", "float16", "float32", "float8_e5m2"]
    ties = [
        (2**digits + 2 * int(rng.integers(2 ** (digits - 1))) + 1) << shift
        for digits in (3, 8, 11, 24)
        for shift in list(range(limits.bits - digits)) * 4
    ]
    near = [sign * tie + step for tie in ties for sign in (1, -1) for step in (-1, 0, 1)]
    x = np.array(
        [n for n in (*near, limits.min, limits.max) if limits.min <= n <= limits.max], source
    )
    with mode_for(source):
        results = WRAPS[wrap](lambda x: [ops.cast(x, dtype) for dtype in targets])(x)
    assert_same(results, [oracle.cast(x, dtype) for dtype in targets])


def test_the_oracle_rounds_an_integer_once():
    assert oracle.cast(np.int32([16842753, 16842752]), "bfloat16").tolist() == [16908288, 2**24]
