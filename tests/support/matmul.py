"""Operands and references for `quantized_matmul`."""

import numpy as np

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.oracle import exactly
from benchmarks.reference.rounding_chains import E4M3, E5M2

f32, f64 = np.float32, np.float64


def coded(x, axis, **options):
    return ops.QuantizedArray(*oracle.dynamic_quantize(x, axis, **options))


def assert_matmul(actual, x, w):
    """Within 8 float32 roundings of the sum of the terms' magnitudes."""
    x, w = exactly(x), exactly(w)
    assert (actual.shape, actual.dtype) == ((x @ w).shape, f32)
    assert np.all(abs(np.asarray(actual) - x @ w) <= 8 * 2.0**-24 * (abs(x) @ abs(w)))


def symmetric_matmul(x, w, bias):
    """The definition for int8 without offsets or groups, step by step."""
    values, scale, _ = oracle.dynamic_quantize(x)
    total = (values.astype(np.int64) @ w.values.astype(np.int64)).astype(f32)
    result = total * np.minimum(scale, w.scale[0]) * np.maximum(scale, w.scale[0])
    return (result + bias.astype(f32)).astype(x.dtype)


UINT8 = {"asymmetric": True, "dtype": "uint8"}

WEIGHTS = [
    {"dtype": "int8"},
    {"dtype": "int8", "group_size": 32},
    {"dtype": "uint8", "asymmetric": True},
    {"dtype": "int4", "group_size": 32},
    {"dtype": "uint4", "integer_offset": True, "group_size": 128},
    {"dtype": E4M3},
    {"dtype": E5M2, "group_size": 24},
    *({"dtype": name} for name in ("mxfp8", "mxfp4", "nvfp4")),
]
ACTIVATIONS = ("per_row", "per_group", "float")


def as_multiplied(x, w, activations):
    """What the rows stand for beside a [K, N] `w`, as a `QuantizedArray` even of floats."""
    if activations == "float":
        return ops.QuantizedArray(np.asarray(x, f32), np.ones((1,) * x.ndim, f32))
    size, groups = None, len(w.scale)
    if activations == "per_group":
        size = 32 if groups == 1 else w.group_size[0] if w.group_size else len(w.values) // groups
    codes = w.dtype.name if "float8" in w.dtype.name else "int8"
    parts = oracle.dynamic_quantize(x, dtype=codes, group_size=size)
    return ops.QuantizedArray(*parts, group_size=size and [None] * (x.ndim - 1) + [size])
