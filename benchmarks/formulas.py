"""Each job as a user would write it without jax_ops. `xp` is `jax.numpy`, `numpy` or `torch`."""

import numpy as np

from benchmarks.reference.pieces import PIECES


def to(xp, x, dtype):
    return x.to(getattr(xp, dtype)) if xp.__name__ == "torch" else x.astype(np.dtype(dtype))


def _name(dtype):
    return str(dtype).removeprefix("torch.")


def maximum(xp, x, axis, keepdims=False):
    return xp.amax(x, tuple(range(x.ndim)) if axis is None else axis, keepdims=keepdims)


def dynamic_quantize(xp, x, axis=-1, asymmetric=False, dtype="int8", group_size=None):
    if group_size:
        groups = x.reshape(*x.shape[:-1], -1, group_size)
        codes, *parameters = dynamic_quantize(xp, groups, -1, asymmetric, dtype)
        return codes.reshape(x.shape), *(p[..., 0] for p in parameters)
    x = to(xp, x, "float32")
    if asymmetric:
        lo, hi = xp.amin(x, axis, keepdims=True), xp.amax(x, axis, keepdims=True)
        r = 255 / (hi - lo)
        return to(xp, xp.round((x - hi) * r) + 127, dtype), (hi - lo) / 255, 127 - hi * r
    largest = xp.amax(xp.abs(x), axis, keepdims=True)
    top = 127 if dtype == "int8" else 448
    scaled = x * (top / largest)
    return to(xp, xp.round(scaled) if dtype == "int8" else scaled, dtype), largest / top


def quantize(xp, x, scale):
    return to(xp, xp.clip(xp.round(to(xp, x, "float32") / scale), -128, 127), "int8")


def dequantize(xp, codes, scale, dtype):
    return to(xp, to(xp, codes, "float32") * scale, dtype)


def softmax(xp, x):
    weights = xp.exp(x - xp.amax(x, -1, keepdims=True))
    return weights / xp.sum(weights, -1, keepdims=True)


def add_norm_quantize(xp, x, residual, gain):
    h = x + residual
    f = to(xp, h, "float32")
    return h, *dynamic_quantize(xp, f / xp.sqrt(xp.mean(f * f, -1, keepdims=True) + 1e-6) * gain)


def smooth_quantize(xp, x, residual, smoothing):
    return quantize(xp, to(xp, x + residual, "float32") * smoothing, 0.125)


def silu_gate_quantize(xp, x, gate):
    f = to(xp, x, "float32")
    product = f / (1 + xp.exp(-f)) * to(xp, gate, "float32")
    return dynamic_quantize(xp, product, dtype="float8_e4m3fn")


def gelu_gate_quantize(xp, x, gate):
    f = to(xp, x, "float32")
    gelu = 0.5 * f * (1 + xp.tanh(0.7978845608028654 * (f + 0.044715 * f * f * f)))
    return dynamic_quantize(xp, gelu * to(xp, gate, "float32"))


def dequantize_add_tanh(xp, codes, scale, x):
    return xp.tanh(dequantize(xp, codes, scale / 64, _name(x.dtype)) + x)


def layer_norm(xp, x, gain):
    if xp.__name__ == "torch":
        return xp.nn.functional.layer_norm(x, gain.shape, gain.to(x.dtype) if x.is_cuda else gain)
    f = to(xp, x, "float32")
    centred = f - xp.mean(f, -1, keepdims=True)
    variance = xp.mean(centred * centred, -1, keepdims=True)
    return to(xp, centred / xp.sqrt(variance + 1e-6) * gain, _name(x.dtype))


def wide_softmax(xp, x):
    if xp.__name__ == "torch":
        return xp.softmax(x, -1)
    return to(xp, softmax(xp, to(xp, x, "float32")), _name(x.dtype))


def chain(name):
    """The formula of one of `CHAINS`."""
    return globals()[name.replace("softmax", "wide_softmax")]


def piece(name, xp, *operands):
    """One of `PIECES`. Its `jnp` form is the function that we fuse."""
    if xp.__name__ != "torch":
        return PIECES[name].function(*operands)
    x, *others = operands
    return _IN_TORCH[name](xp, xp.nn.functional, x.float(), *others).to(
        xp.float32 if name == "cross_entropy" else x.dtype
    )


def _swiglu(torch, nn, x):
    gate, up = x.chunk(2, -1)
    return nn.silu(gate) * up


def _rope(torch, nn, x, cos, sin):
    first, second = x.view(len(x), -1, 2 * cos.shape[-1]).chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).view(x.shape)


def _interleaved_rope(torch, nn, x, cos, sin):
    even, odd = x.view(len(x), -1, cos.shape[-1], 2).unbind(-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).view(x.shape)


# Each takes `torch`, `torch.nn.functional` and float32.
_IN_TORCH = {
    "rms_norm": lambda _, nn, x, gain: nn.rms_norm(x, gain.shape, gain, 1e-6),
    "layer_norm": lambda _, nn, x, gain, bias: nn.layer_norm(x, gain.shape, gain, bias, 1e-6),
    "cross_entropy": lambda _, nn, x, labels: nn.cross_entropy(x, labels.long(), reduction="none"),
    "swiglu": _swiglu,
    "rope": _rope,
    "interleaved_rope": _interleaved_rope,
}

# The formula of each element-wise operator, and its name in ONNX.
ELEMENTWISE = {
    "cast": (lambda xp, x: to(xp, x, "float16"), "Cast <to = 10>"),
    "muls": (lambda xp, x: x * 0.5, None),
    "neg": (lambda xp, x: -x, "Neg"),
    "sin": (lambda xp, x: xp.sin(x), "Sin"),
    "cos": (lambda xp, x: xp.cos(x), "Cos"),
    "tanh": (lambda xp, x: xp.tanh(x), "Tanh"),
    "add": (lambda xp, x, y: x + y, "Add"),
    "sub": (lambda xp, x, y: x - y, "Sub"),
    "mul": (lambda xp, x, y: x * y, "Mul"),
    "realdiv": (lambda xp, x, y: x / y, "Div"),
    "less": (lambda xp, x, y: x < y, "Less"),
    "greater": (lambda xp, x, y: x > y, "Greater"),
    "equal": (lambda xp, x, y: x == y, "Equal"),
    "logical_and": (lambda xp, x, y: xp.logical_and(x, y), "And"),
    "logical_or": (lambda xp, x, y: xp.logical_or(x, y), "Or"),
    "logical_not": (lambda xp, x: xp.logical_not(x), "Not"),
}


def onnx_maximum(axes):
    listed = ", ".join(map(str, axes))
    return [
        f"axes = Constant <value_ints = [{listed}]> ()",
        "y0 = ReduceMax <keepdims = 0> (x0, axes)",
    ]


ONNX_DYNAMIC_QUANTIZE = [
    "last = Constant <value_ints = [-1]> ()",
    "top = Constant <value_float = 127.0> ()",
    "wide = Cast <to = 1> (x0)",
    "magnitude = Abs (wide)",
    "largest = ReduceMax <keepdims = 0> (magnitude, last)",
    "scale = Div (largest, top)",
    "y0 = QuantizeLinear <axis = 0, output_dtype = 3> (wide, scale)",
    "y1 = Unsqueeze (scale, last)",
]
