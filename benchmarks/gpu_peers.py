"""The timed operators as a user would write them, once for jnp and torch, with no special cases."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.oracle import CODE_RANGES


class _Library:
    """`xp` is the module, for the functions that jnp and torch spell alike."""

    def reduce(self, x, kind, axis):
        reducer = self.xp.amin if kind == "min" else self.xp.amax
        axes = tuple(range(x.ndim)) if axis is None else axis
        return reducer(abs(x) if kind == "absmax" else x, axes)

    def code(self, value, code):
        value = self.xp.round(value) if "int" in code else value
        return self.cast(self.xp.clip(value, *CODE_RANGES[code]), getattr(self.xp, code))

    def quantize(self, x, code="int8"):
        f, top = self.wide(x), CODE_RANGES[code][1]
        largest = self.xp.amax(abs(f), -1, keepdims=True)
        return self.code(f * (top / largest), code), largest / top

    def wide(self, x):
        return self.cast(x, self.xp.float32)


class Jnp(_Library):
    xp = jnp
    cast = staticmethod(jnp.astype)
    rsqrt = staticmethod(jax.lax.rsqrt)
    silu = staticmethod(jax.nn.silu)
    softmax = staticmethod(jax.nn.softmax)
    vjp = staticmethod(jax.vjp)


class Torch(_Library):
    def __init__(self):
        import torch  # optional

        self.xp, self.vjp = torch, torch.func.vjp
        self.rsqrt, self.silu, self.softmax = torch.rsqrt, torch.nn.functional.silu, torch.softmax

    def cast(self, x, dtype):
        return x.to(dtype)

    def tensor(self, x, device):
        """torch takes no bfloat16 from NumPy, so the bytes travel."""
        as_bytes = self.xp.from_numpy(x.view(np.uint8))
        return as_bytes.view(getattr(self.xp, x.dtype.name)).to(device)


def smooth_quantize(lib, x, residual, smoothing):
    return lib.code(lib.wide(x + residual) * smoothing / 0.125, "int8")


def add_norm_quantize(lib, x, residual, gain):
    h = x + residual
    f = lib.wide(h)
    return h, *lib.quantize(f * lib.rsqrt((f * f).mean(-1, keepdims=True) + 1e-6) * gain)


def silu_gate_quantize(lib, x, gate):
    return lib.quantize(lib.silu(lib.wide(x)) * lib.wide(gate), "float8_e4m3fn")


def gelu_gate_quantize(lib, x, gate):
    f = lib.wide(x)
    gelu = 0.5 * f * (1 + lib.xp.tanh(0.7978845608028654 * (f + 0.044715 * f * f * f)))
    return lib.quantize(gelu * lib.wide(gate))


def layer_norm(lib, x, gain):
    centred = lib.wide(x) - lib.wide(x).mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return lib.cast(centred * lib.rsqrt(variance + 1e-6) * gain, x.dtype)


def dequantize_add_tanh(lib, codes, scale, x):
    return lib.xp.tanh(lib.cast(lib.wide(codes) * (scale / 64), x.dtype) + x)


def softmax(lib, x):
    return lib.cast(lib.softmax(lib.wide(x), -1), x.dtype)
