"""Every operator that rounds, as a step from an array to one like it, for us and for the oracle."""

import functools
import types

import numpy as np

from benchmarks.reference import oracle

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"

# The oracle under the names of the package, so that one chain can run on both.
NUMPY = types.SimpleNamespace(
    **{name: functools.partial(oracle.elementwise, name) for name in oracle.ELEMENTWISE},
    cast=oracle.cast,
    quantize=oracle.quantize,
    dequantize=oracle.dequantize,
    fake_quantize=oracle.round_trip,
    reduce_max=functools.partial(oracle.reduce, "max"),
)


def _through(dtype):
    return lambda m, x, y: m.cast(m.cast(x, dtype), x.dtype)


def _coded(dtype):
    return lambda m, x, y: m.dequantize(m.quantize(x, 0.07, y, dtype=dtype), 0.07, y, dtype=x.dtype)


# Each takes the package or `NUMPY`, the last result, and another array of its type.
STEPS = {
    "add": lambda m, x, y: m.add(x, y),
    "sub": lambda m, x, y: m.sub(y, x),
    "mul": lambda m, x, y: m.mul(x, y),
    "muls": lambda m, x, y: m.muls(x, 0.1),
    "add a number": lambda m, x, y: m.add(x, 1.0),
    "realdiv": lambda m, x, y: m.realdiv(x, y),
    "realdiv by a number": lambda m, x, y: m.realdiv(x, 7),
    **{f"cast to {dtype}": _through(dtype) for dtype in ("bfloat16", "float16", E4M3, E5M2)},
    **{f"quantize to {dtype}": _coded(dtype) for dtype in ("int8", E4M3)},
    "fake_quantize to fp8": lambda m, x, y: m.fake_quantize(x, dtype=E4M3),
    "fake_quantize with offsets": lambda m, x, y: m.fake_quantize(x, asymmetric=True),
}
# These match the oracle only where NumPy computes them on both sides.
INEXACT = {name: lambda m, x, y, f=name: getattr(m, f)(x) for name in ("sin", "cos", "tanh")}


def chain(names, m, x, y):
    """The steps in order, then a widening that would show a rounding that was left out."""
    for name in names:
        x = (STEPS | INEXACT)[name](m, x, y)
    return m.cast(x, np.float32) if x.dtype.itemsize < 4 else x
