"""Every step that the row kernel accepts, in every dtype: interpreted, lowered and compiled.

The steps of one dtype share a kernel, because a kernel costs far more to check than a step.
"""

import functools
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from scipy import special

import jax_ops as ops
from benchmarks.gpu.offline import Case, spec
from benchmarks.reference import oracle
from benchmarks.reference.arrays import DTYPES, assert_same, sample
from jax_ops._kernels.ir.facts import Source
from jax_ops._kernels.ir.primitives import PRIMITIVES
from jax_ops._kernels.passes import elementary
from jax_ops._kernels.xla.bounded import bounded
from jax_ops._ops.elementwise import TABLE
from tests.support.fusing import read
from tests.support.gpu import compiler
from tests.support.interpreter import interpreted

FLOAT8S = ["float8_e4m3fn", "float8_e5m2"]
ALL = [*DTYPES, *FLOAT8S]
QUICK = ["bfloat16"]
every_dtype = pytest.mark.parametrize(
    "dtype", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ALL]
)
EDGES = [np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 127.5, -128.5, 255.5, 300]
EDGES += [448, 464, 465, -465, 57344, 61439, 61440, 65520, 2.0**31, -(2.0**31), 2.0**32, 2.0**63]


@pytest.fixture
def x64_in_every_thread():
    """The interpreter's callbacks may run on XLA's threads, which `enable_x64` does not reach."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


def _bits(x):
    return 8 * x.dtype.itemsize


def _largest(x):
    return x.dtype.type(np.iinfo(x.dtype).max)


def _shifted_out(x, count, shift, fill):
    return np.where((count >= 0) & (count < _bits(x)), shift(x, count % _bits(x)), fill)


def _half_away(x):
    return np.trunc(x.astype(np.longdouble) + np.copysign(0.5, x))


# name: the kinds of dtype, the function, and its NumPy reference (on float32 for narrow floats).
EXACT = {
    "maximum": ("biuf", jnp.maximum, np.maximum),
    "minimum": ("biuf", jnp.minimum, np.minimum),
    "le": ("biuf", lax.le, np.less_equal),
    "ge": ("biuf", lax.ge, np.greater_equal),
    "where": ("biuf", lambda x, y: jnp.where(x != y, x, y), lambda x, y: np.where(x != y, x, y)),
    "bits": ("biu", lambda x, y: (x & y) ^ ~(x | y), lambda x, y: (x & y) ^ ~(x | y)),
    "abs": ("if", lambda x, y: lax.abs(x), lambda x, y: np.abs(x)),
    "sign": ("iuf", lambda x, y: lax.sign(x), lambda x, y: np.sign(x)),
    "square": ("iuf", lambda x, y: lax.square(x), lambda x, y: x * x),
    "power": ("iuf", lambda x, y: lax.integer_pow(x, 2), lambda x, y: x * x),
    "clamp": ("iuf", lambda x, y: lax.clamp(y, x, x - x), lambda x, y: np.clip(x, y, x - x)),
    "floor": ("f", lambda x, y: lax.floor(x), lambda x, y: np.floor(x)),
    "ceil": ("f", lambda x, y: lax.ceil(x), lambda x, y: np.ceil(x)),
    "rint": ("f", lambda x, y: jnp.round(x), lambda x, y: np.rint(x)),
    "round": ("f", lambda x, y: lax.round(x), lambda x, y: _half_away(x)),
    "bounded": ("f", lambda x, y: bounded((x < y).astype(x.dtype), 0, 1) > 0, np.less),
    "isfinite": ("f", lambda x, y: lax.is_finite(x), lambda x, y: np.isfinite(x)),
    "largest": ("iu", lambda x, y: x ^ _largest(x), lambda x, y: x ^ _largest(x)),
    "bitcast": (
        "iu",
        lambda x, y: x.view(f"uint{_bits(x)}").view(f"int{_bits(x)}").view(x.dtype) + y,
        lambda x, y: x + y,
    ),
    "left": (
        "iu",
        lambda x, y: x << (y & 127),
        lambda x, y: _shifted_out(x, y & 127, np.left_shift, 0),
    ),
    "right": (
        "iu",
        lambda x, y: x >> (y & 127),
        lambda x, y: _shifted_out(x, y & 127, np.right_shift, -(x < 0).astype(x.dtype)),
    ),
    "max": ("biuf", lambda x, y: x.max(-1), lambda x, y: x.max(-1)),
    "min": ("biuf", lambda x, y: y.min(-1), lambda x, y: y.min(-1)),
    "sum": ("iu", lambda x, y: lax.reduce_sum(x, (1,)), lambda x, y: x.sum(-1, x.dtype)),
    "any": ("b", lambda x, y: x.any(-1), lambda x, y: x.any(-1)),
    "all": ("b", lambda x, y: (~y).all(-1), lambda x, y: (~y).all(-1)),
}
APPROXIMATE = {
    **{
        name: (getattr(jnp, name), getattr(np, name))
        for name in ("sqrt", "exp", "exp2", "log", "log2")
    },
    **{
        name: (getattr(jnp, name), getattr(np, name)) for name in ("log1p", "expm1", "sinh", "cosh")
    },
    **{name: (getattr(ops, name), getattr(np, name)) for name in ("sin", "cos", "tanh")},
    "asinh": (lax.asinh, np.arcsinh),
    "acosh": (lambda x: lax.acosh(jnp.ceil(x)), lambda x: np.arccosh(np.ceil(x))),
    "atanh": (lambda x: lax.atanh(x / 8), lambda x: np.arctanh(x / 8)),
    "lgamma": (lax.lgamma, special.gammaln),
    "digamma": (lambda x: lax.digamma(x / 8), lambda x: special.digamma(x / 8)),
    "rsqrt": (lax.rsqrt, lambda x: x**-0.5),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "reciprocal": (lambda x: x**-1, lambda x: 1 / x),
    "sum": (lambda x: lax.reduce_sum(x, (1,)), lambda x: x.sum(-1)),
}


NOT_IN_FLOAT64 = {
    "erf": (lax.erf, np.vectorize(math.erf)),
    "erfc": (lambda x: lax.erfc(x / 2), lambda x: np.vectorize(math.erfc)(x / 2)),
    "pow": (lambda x: x**x, lambda x: x**x),
}
APPROXIMATE |= NOT_IN_FLOAT64
if hasattr(lax, "sinpi"):
    APPROXIMATE["sinpi"] = (lambda x: lax.sinpi(x / 16), lambda x: np.sin(np.pi / 16 * x))
    APPROXIMATE["cospi"] = (lambda x: lax.cospi(x / 16), lambda x: np.cos(np.pi / 16 * x))


def kind(dtype):
    return "f" if oracle.is_float(dtype) else np.dtype(dtype).kind


def our_operators(dtype):
    """The rows of the element-wise table that round exactly."""
    inexact = {"cast", *APPROXIMATE}
    return [r for r in TABLE.values() if np.dtype(dtype) in r.dtypes and r.name not in inexact]


def arguments(row, x, y):
    return (x, 3) if row.name == "muls" else (x, y)[: row.arity]


def exact_steps(x, y):
    results = {row.name: row.function(*arguments(row, x, y)) for row in our_operators(x.dtype)}
    return results | {n: f(x, y) for n, (kinds, f, _) in EXACT.items() if kind(x.dtype) in kinds}


def approximate_steps(x):
    lacking = NOT_IN_FLOAT64 if x.dtype == np.float64 else ()
    return {name: f(x) for name, (f, _) in APPROXIMATE.items() if name not in lacking}


def casts(x, targets=ALL):
    return {name: ops.cast(x, name) for name in targets if name != x.dtype.name}


def in_one_kernel(function):
    return ops.fuse(function, implementation="pallas")


def operand(rng, dtype):
    """Three rows, the first with the values at which floats round, overflow and saturate."""
    x = sample(rng, (3, 40), dtype)
    if oracle.is_float(dtype):
        x[0, : len(EDGES)] = oracle.cast(np.array(EDGES), dtype)
    elif dtype != "bool":
        x[0, :3] = 0, np.iinfo(dtype).min, np.iinfo(dtype).max
    return x


@every_dtype
@oracle.quietly
def test_exact_steps(rng, x64_in_every_thread, dtype):
    x, y = operand(rng, dtype), operand(rng, dtype)[:, ::-1]
    y[2, :5] = x[2, :5]
    with interpreted():
        results = in_one_kernel(exact_steps)(x, y)
    for row in our_operators(dtype):
        assert_same(results.pop(row.name), oracle.elementwise(row.name, *arguments(row, x, y)))
    for name, result in results.items():
        expected = EXACT[name][2](oracle.widen(x), oracle.widen(y))
        expected = expected if expected.dtype == bool else expected.astype(dtype)
        assert_same(result, expected)


@every_dtype
def test_casts(rng, x64_in_every_thread, dtype):
    x = operand(rng, dtype)
    with interpreted():
        results = in_one_kernel(casts)(x)
    for name, result in results.items():
        assert_same(result, oracle.cast(x, name))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_approximate_steps(rng, dtype):
    x = rng.uniform(0.01, 6, (3, 40)).astype(dtype)
    with interpreted():
        results = in_one_kernel(approximate_steps)(x)
    for name, result in results.items():
        expected = APPROXIMATE[name][1](x.astype(np.float64))
        rtol = max(1e-6, float(ml_dtypes.finfo(dtype).eps))
        np.testing.assert_allclose(np.asarray(result, np.float64), expected, rtol, err_msg=name)


def slope(x):
    return jax.grad(lambda x: (jnp.tanh(x) * x).sum())(x)


def test_a_gradient_as_the_chain(rng):
    x = rng.uniform(0.01, 2, (3, 40)).astype(np.float32)
    with interpreted():
        result = in_one_kernel(slope)(x)
    np.testing.assert_allclose(result, np.tanh(x) + x / np.cosh(x) ** 2, 1e-5)


def test_these_tests_reach_every_step_that_the_kernel_accepts():
    reached = set()
    for function, dtypes in [
        *((exact_steps, [dtype] * 2) for dtype in ("float32", "int32", "uint32", "bool")),
        (approximate_steps, ["float32"]),
        (slope, ["float32"]),
        (functools.partial(casts, targets=["int8"]), ["float32"]),
    ]:
        arrays = [np.ones((2, 2), dtype) for dtype in dtypes]
        reading, *_ = read(function, *arrays)
        reached |= {step.primitive.name for step in elementary.elementary(reading.program).steps}
    accepted = {name for name, row in PRIMITIVES.items() if {*row.gpu.values()} - {Source.LIBRARY}}
    assert accepted - reached == {"sinpi", "cospi"} - set(dir(lax))


@pytest.mark.parametrize(
    ("function", "dtype", "named"),
    [
        (jnp.arctan, "float32", "atan"),
        (lambda x: lax.reduce_or(x, [1]), "int32", "reduce_or of int32"),
        (lambda x: x.prod(-1), "float32", "reduce_prod"),
        (lambda x: lax.div(x, x), "int32", "div of int32"),
        (lambda x: x * x, "complex64", "mul of complex64"),
        (lambda x: x.astype(jnp.int4), "int8", "convert_element_type of int4"),
        (lambda x: lax.select_n(x, x, x, x), "int32", "select_n"),
    ],
)
def test_other_steps_are_refused_by_name(function, dtype, named):
    with pytest.raises(ops.UnsupportedError, match=f"cannot express {named}"):
        compiler.lower(in_one_kernel(function), spec((4, 256), dtype))


def all_steps(x, y, wide, targets):
    approximate = approximate_steps(x) if x.dtype.name in DTYPES and kind(x.dtype) == "f" else {}
    return exact_steps(x, y), approximate, casts(x, targets)


def _case(dtype, width, targets):
    # The unused 64-bit argument turns 64-bit mode on.
    specs = [spec((64, width), dtype)] * 2 + [spec((), "int64")]
    return Case(in_one_kernel(functools.partial(all_steps, targets=targets)), specs)


# Vectors of one element (width 31) and of several go through different code in Mosaic.
CASES = {f"{d}-64": _case(d, 64, ALL) for d in ALL if d not in ("float8_e5m2", "uint16")}
CASES |= {f"{d}-31": _case(d, 31, ALL) for d in ("float8_e5m2", "uint16")}
CASES_SM_80 = {d: _case(d, 64, DTYPES) for d in ("bfloat16", "int16")}


@pytest.mark.parametrize("dtype", QUICK)
def test_steps_lower(dtype):
    case = CASES[f"{dtype}-64"]
    assert compiler.mosaic_calls(compiler.lower(case.fn, *case.specs)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("table", "architecture"), [("CASES", "sm_90a"), ("CASES_SM_80", "sm_80")])
def test_steps_compile(table, architecture):
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:{table}", architecture)
    assert {name: batch[name].mosaic_kernels for name in batch} == dict.fromkeys(batch, 1)
