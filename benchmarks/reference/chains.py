"""Chains that `fuse` must turn into one kernel each, with inputs and NumPy references."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

import jax_ops as ops
from benchmarks.reference import oracle

f32 = np.float32


@dataclass(frozen=True)
class Chain:
    """A function of matrices ("x"), int8 matrices ("codes") and float32 vectors ("channel").

    `reference` gives the leaves of the function's result, computed by NumPy. `prepare` turns random
    operands into ones whose result does not hang on the order of a sum.
    """

    function: Callable
    reference: Callable
    operands: tuple[str, ...]
    prepare: Callable = lambda *operands: operands

    def specs(self, rows, width, dtype=ml_dtypes.bfloat16):
        types = {
            "x": ((rows, width), dtype),
            "codes": ((rows, width), np.int8),
            "channel": ((width,), f32),
        }
        return [jax.ShapeDtypeStruct(*types[kind]) for kind in self.operands]

    def sample(self, rng, rows, width, dtype=ml_dtypes.bfloat16):
        draw = {
            "x": lambda: (3 * rng.standard_normal((rows, width), f32)).astype(dtype),
            "codes": lambda: rng.integers(-128, 128, (rows, width), np.int8),
            "channel": lambda: rng.uniform(0.5, 1.5, width).astype(f32),
        }
        return list(self.prepare(*(draw[kind]() for kind in self.operands)))


def smooth_quantize(x, residual, smoothing):
    return ops.quantize(ops.mul(ops.cast(ops.add(x, residual), f32), smoothing), 0.125)


def _smooth_quantize(x, residual, smoothing):
    return [oracle.quantize(oracle.elementwise("add", x, residual).astype(f32) * smoothing, 0.125)]


def add_norm_quantize(x, residual, gain):
    h = ops.add(x, residual)
    f = h.astype(f32)
    normed = f * lax.rsqrt(jnp.mean(f * f, -1, keepdims=True) + 1e-6)
    return h, ops.dynamic_quantize(ops.mul(normed, gain))


def _add_norm_quantize(x, residual, gain):
    h = oracle.elementwise("add", x, residual)
    f = h.astype(f32)
    normed = f / np.sqrt(np.mean(f * f, -1, keepdims=True) + f32(1e-6))
    return [h, *oracle.dynamic_quantize(normed * gain)[:2]]


def silu_gate_quantize(x, gate):
    product = jax.nn.silu(x.astype(f32)) * gate.astype(f32)
    return ops.dynamic_quantize(product, dtype=jnp.float8_e4m3fn)


def _silu_gate_quantize(x, gate):
    f = x.astype(f32)
    product = f / (1 + np.exp(-f)) * gate.astype(f32)
    return list(oracle.dynamic_quantize(product, dtype=ml_dtypes.float8_e4m3fn)[:2])


def gelu_gate_quantize(x, gate):
    return ops.dynamic_quantize(jax.nn.gelu(x.astype(f32)) * gate.astype(f32))


def _gelu_gate_quantize(x, gate):
    f = x.astype(f32)
    gelu = f * 0.5 * (1 + np.tanh(f32(np.sqrt(2 / np.pi)) * (f + 0.044715 * f * f * f)))
    return list(oracle.dynamic_quantize(gelu * gate.astype(f32))[:2])


def dequantize_add_tanh(codes, scale, x):
    return ops.tanh(ops.add(ops.dequantize(codes, scale / 64, dtype=x.dtype), x))


def _dequantize_add_tanh(codes, scale, x):
    total = oracle.elementwise("add", oracle.dequantize(codes, scale / 64, dtype=x.dtype), x)
    return [oracle.elementwise("tanh", total)]


def softmax(x):
    return jax.nn.softmax(x.astype(f32)).astype(x.dtype)


def _softmax(x):
    weights = np.exp(x.astype(f32) - x.astype(f32).max(-1, keepdims=True))
    return [(weights / weights.sum(-1, keepdims=True)).astype(x.dtype)]


def layer_norm(x, gain):
    centred = x.astype(f32) - x.astype(f32).mean(-1, keepdims=True)
    variance = jnp.mean(centred * centred, -1, keepdims=True)
    return (centred * lax.rsqrt(variance + 1e-6) * gain).astype(x.dtype)


def _layer_norm(x, gain):
    f = x.astype(float)
    normed = (f - f.mean(-1, keepdims=True)) / np.sqrt(f.var(-1, keepdims=True) + 1e-6)
    return [(normed * gain).astype(x.dtype)]


def _with_exact_sums(x, gain):
    """An element next to the mean would magnify the last bits of the sum."""
    return (np.rint(x.astype(f32) * 16) / 16).astype(x.dtype), gain


CHAINS = {
    function.__name__: Chain(function, oracle.quietly(reference), *rest)
    for function, reference, *rest in [
        (smooth_quantize, _smooth_quantize, ("x", "x", "channel")),
        (add_norm_quantize, _add_norm_quantize, ("x", "x", "channel")),
        (silu_gate_quantize, _silu_gate_quantize, ("x", "x")),
        (gelu_gate_quantize, _gelu_gate_quantize, ("x", "x")),
        (dequantize_add_tanh, _dequantize_add_tanh, ("codes", "channel", "x")),
        (softmax, _softmax, ("x",)),
        (layer_norm, _layer_norm, ("x", "channel"), _with_exact_sums),
    ]
}


def assert_close(actual, expected):
    """Agreement of two results whose sums and transcendental functions round differently.

    float32 is within 1e-5, relatively. In a narrower type that can tip a rounding, so up to 1% of
    the elements (or one) may be the neighbouring value.
    """
    leaves = [map(np.asarray, jax.tree.leaves(tree)) for tree in (actual, expected)]
    for got, want in zip(*leaves, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if got.dtype.itemsize >= 4:
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-37)
            continue
        a, b = got.astype(f32), want.astype(f32)
        if oracle.is_float(got.dtype):
            info = ml_dtypes.finfo(got.dtype)
            step = max(float(info.smallest_subnormal), 1e-37)
            np.testing.assert_allclose(a, b, rtol=float(info.eps), atol=step)
        else:
            np.testing.assert_allclose(a, b, rtol=0, atol=1)
        assert np.sum((a != b) & (a == a)) <= max(1, a.size // 100)
