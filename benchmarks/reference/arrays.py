"""Test data and comparisons."""

import contextlib

import jax
import ml_dtypes
import numpy as np

from benchmarks.reference import oracle

bfloat16 = ml_dtypes.bfloat16
FLOATS = ["float32", "float16", "bfloat16", "float64"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = [*FLOATS, *INTEGERS, "bool"]
# Every valid pair of code type and `asymmetric`.
SCHEMES = [
    ("int8", False),
    ("int8", True),
    ("uint8", True),
    ("float8_e4m3fn", False),
    ("float8_e5m2", False),
]
# The options of every other format.
NEWER_FORMATS = [
    *({"dtype": name} for name in ("int4", "float4_e2m1fn", "mxfp8", "mxfp4", "nvfp4")),
    *({"dtype": name, "asymmetric": True} for name in ("int4", "uint4")),
    *({"dtype": name, "integer_offset": True} for name in ("int8", "uint8", "int4", "uint4")),
]


def named(options):
    """The id of a test."""
    return "-".join(key if value is True else str(value) for key, value in options.items())


def sample(rng, shape, dtype):
    """Normal floats, integers over their whole range, or mostly false bools."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.05)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    return np.asarray(3 * rng.standard_normal(shape)).astype(dtype)


def mode_for(*dtypes):
    """64-bit mode where one of `dtypes` needs it."""
    wide = any(np.dtype(dtype).itemsize == 8 for dtype in dtypes)
    return jax.enable_x64(True) if wide else contextlib.nullcontext()


def assert_same(actual, expected):
    """Equal shapes, dtypes and values, leaf by leaf. NaN equals NaN, and 0 equals -0."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for got, want in zip(map(np.asarray, actual), map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_array_equal(oracle.widen(got), oracle.widen(want))


def nbytes(x):
    """The memory of a JAX array. Its own `nbytes` counts a byte for each 4-bit element."""
    return x.nbytes // 2 if x.dtype.name in ("int4", "uint4", "float4_e2m1fn") else x.nbytes
