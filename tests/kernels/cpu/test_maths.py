"""The row compiler's functions keep the bounds of docs/numerics.md over their whole range."""

import math
import statistics

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as ops
from benchmarks.reference import oracle
from tests.support import guarded

pytestmark = pytest.mark.usefixtures("x64")
f32, f64 = np.float32, np.float64


def _erf_inv(x):
    """The normal quantile, from the tail on which no digit is lost."""
    if not abs(x) < 1:
        return x * math.inf if abs(x) == 1 else math.nan
    y = -statistics.NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2)
    excess = math.erf(y) - abs(x) if abs(x) < 0.5 else 1 - abs(x) - math.erfc(y)
    return math.copysign(y - excess * math.sqrt(math.pi) / 2 * math.exp(y * y), x)


def _sinpi(x):
    """From the nearest zero, as the rounding of `pi * x` would spoil the reference."""
    turn = np.fmod(abs(x), 2)
    near = np.select([turn < 0.5, turn < 1.5], [turn, 1 - turn], turn - 2)
    return np.sin(np.arccos(x.dtype.type(-1)) * near) * np.copysign(1, x)


def _cospi(x):
    return _sinpi(abs(np.fmod(abs(x), 2) - 1) - 0.5)


def one_by_one(function):
    return lambda x: np.array(list(map(function, x.astype(f64).tolist())))


# Each function, NumPy's, and the most ULP between them in float32 and in float64.
FUNCTIONS = {
    "exp": (lax.exp, np.exp, 1.5, 1.5),
    "exp2": (lax.exp2, np.exp2, 1.5, 1.5),
    "expm1": (lax.expm1, np.expm1, 2.5, 2.5),
    "log": (lax.log, np.log, 1.5, 1.5),
    "log1p": (lax.log1p, np.log1p, 2, 2),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x)), 3, 3),
    "tanh": (lax.tanh, np.tanh, 3, 3),
    "sinh": (lax.sinh, np.sinh, 3, 3),
    "cosh": (lax.cosh, np.cosh, 2, 2),
    "asinh": (lax.asinh, np.arcsinh, 2.5, 2.5),
    "acosh": (lax.acosh, np.arccosh, 3.5, 3.5),
    "atanh": (lax.atanh, np.arctanh, 3, 3),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 1.5, 1.5),
    "sin": (lax.sin, np.sin, 1, 1),
    "cos": (lax.cos, np.cos, 1, 1),
    "erf": (lax.erf, one_by_one(math.erf), 2, 1),
    "erfc": (lax.erfc, one_by_one(math.erfc), 6, 5),
    "tan": (lax.tan, np.tan, 1, 1),
    "asin": (lax.asin, np.arcsin, 1, 1),
    "acos": (lax.acos, np.arccos, 1, 1),
    "atan": (lax.atan, np.arctan, 1, 1),
    "cbrt": (lax.cbrt, np.cbrt, 1, 4),
    "erf_inv": (lax.erf_inv, one_by_one(_erf_inv), 1, 4),
}
if hasattr(lax, "sinpi"):
    FUNCTIONS |= {"sinpi": (lax.sinpi, _sinpi, 2, 2), "cospi": (lax.cospi, _cospi, 2, 2)}
SPECIAL = [0, 0.5, 1, 2, 3, 2.5, 1e30, np.inf, np.nan]
# Where results overflow or vanish, and where an algorithm changes.
SEAMS = [0.3466, 1, 4, 9.1, 10.1, 19.25, 41, 87.34, 88.72, 89.42, 128, 708.4, 709.78, 710.47, 2**20]
SEAMS += [2**60]


@oracle.quietly
def arguments(rng, dtype, count):
    """Random bits, ordinary sizes, the seams, and the neighbours of multiples of pi / 2."""
    x = np.concatenate(
        [
            np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype),
            np.exp(rng.uniform(-12, 7, count)),
            np.outer(SEAMS, 1 + rng.uniform(-2e-3, 2e-3, count // 100)).ravel(),
            rng.integers(1, 2**20, count // 4) * (np.pi / 2),
            [*SPECIAL, np.finfo(dtype).max, np.finfo(dtype).tiny],
        ]
    ).astype(dtype)
    x = x[~((x != 0) & (abs(x) < np.finfo(dtype).tiny))]
    return np.concatenate([x, -x])


@oracle.quietly
def largest_error(actual, exact):
    """In ULP. NaN and signs must be right, and a subnormal result may count as zero."""
    info = jnp.finfo(actual.dtype)
    got, top = np.asarray(actual).astype(exact.dtype), exact.dtype.type(2) ** info.maxexp
    assert np.array_equal(np.isnan(got), np.isnan(exact))
    got, exact = got[got == got], exact[got == got]
    assert np.array_equal(np.signbit(got), np.signbit(exact))
    exact = np.where(abs(exact) > 1.0001 * top, exact * np.inf, exact)
    ends = np.isinf(exact) | (exact == 0)
    assert np.array_equal(got[ends], exact[ends])
    got, exact = np.clip(got[~ends], -top, top), np.clip(exact[~ends], -top, top)
    exponent = np.clip(np.frexp(exact)[1] - 1, info.minexp, info.maxexp - 1)
    errors = abs(got - exact) / np.ldexp(exact.dtype.type(1), exponent - info.nmant)
    flushed = (got == 0) & (abs(exact) < 1.00001 * float(info.tiny)) & (actual.dtype != np.float16)
    return errors[~flushed].max()


def wider(x):
    """The reference's type: float64, or for that the 80 or 128 bits of C's long double."""
    if x.dtype == f64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("NumPy has nothing wider than float64 here")
    return x.astype(np.longdouble if x.dtype == f64 else f64)


@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize("name", FUNCTIONS)
@oracle.quietly
@pytest.mark.sampled
def test_error_bounds(rng, target, name, dtype):
    function, reference, *bounds = FUNCTIONS[name]
    x = arguments(rng, dtype, 40_000)
    (actual,) = guarded.run(function, [x], target)
    exact = reference(wider(x)).astype(wider(x).dtype)
    assert largest_error(actual, exact) <= bounds[dtype == f64]


@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize(
    ("function", "reference"), [(lax.pow, np.power), (lax.atan2, np.arctan2)], ids=["pow", "atan2"]
)
@oracle.quietly
def test_functions_of_two_arguments(rng, target, function, reference, dtype):
    special = np.array([*SPECIAL, *np.negative(SPECIAL)])
    x = np.hstack([np.repeat(special, 18), np.exp(rng.uniform(-9, 9, 50_000)), -np.arange(999)])
    y = np.hstack([np.tile(special, 18), rng.uniform(-12, 12, 50_000), np.arange(999) % 9 - 4])
    x, y = x.astype(dtype), y.astype(dtype)
    (actual,) = guarded.run(function, [x, y], target)
    assert largest_error(actual, reference(wider(x), wider(y))) <= 1


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@oracle.quietly
def test_every_16_bit_argument_of_every_function(target, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    x = x[~((x != 0) & (abs(x.astype(f32)) < 2.0**-126))]
    functions = FUNCTIONS | {"ours": (ops.cos, np.cos)}
    results = guarded.run(lambda x: [row[0](x) for row in functions.values()], [x], target)
    for (name, (_, reference, *_)), actual in zip(functions.items(), results, strict=True):
        assert largest_error(actual, reference(x.astype(f64))) <= 0.51, name


@pytest.mark.skipif(not hasattr(lax, "log2"), reason="this jax divides the natural logarithm")
@pytest.mark.parametrize("dtype", [f32, f64])
@oracle.quietly
def test_log2(rng, target, dtype):
    x = arguments(rng, dtype, 40_000)
    (actual,) = guarded.run(lax.log2, [x], target)
    assert largest_error(actual, np.log2(wider(x))) <= 2.5
