"""The numerics contract in NumPy. It shares no code with the package and never calls JAX."""

import ml_dtypes
import numpy as np

f32 = np.float32
CODE_RANGES = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "float8_e4m3fn": (-448, 448),
    "float8_e5m2": (-57344, 57344),
}
quietly = np.errstate(all="ignore")


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def widen(x):
    """16-bit and 8-bit floats as float32."""
    x = np.asarray(x)
    return x.astype(f32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


@quietly
def reduce(kind, x, axis=None, keepdims=False):
    wide = np.abs(widen(x)) if kind == "absmax" else widen(x)
    reducer = np.min if kind == "min" else np.max
    return np.asarray(reducer(wide, axis, keepdims=keepdims)).astype(x.dtype)


def locate(kind, x, axis=None, keepdims=False):
    return np.asarray(getattr(np, f"arg{kind}")(widen(x), axis, keepdims=keepdims))


ELEMENTWISE = {
    "neg": np.negative,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "muls": np.multiply,
    "realdiv": np.divide,
    "less": np.less,
    "greater": np.greater,
    "equal": np.equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_not": np.logical_not,
}


@quietly
def elementwise(name, *operands):
    """`operands` are arrays of one dtype, and perhaps a Python scalar."""
    x = next(y for y in operands if hasattr(y, "dtype"))
    wide = [widen(y) if hasattr(y, "dtype") else widen(x).dtype.type(y) for y in operands]
    result = np.asarray(ELEMENTWISE[name](*wide))
    return result if result.dtype == bool else result.astype(x.dtype)


def _to_8_bits(integer):
    spacing = 2 ** max(abs(integer).bit_length() - 8, 0)
    whole, rest = divmod(integer, spacing)
    return float((whole + (2 * rest + whole % 2 > spacing)) * spacing)


@quietly
def cast(x, dtype):
    x, dtype = widen(x), np.dtype(dtype)
    if is_float(x.dtype) and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        clip = [
            0 if v != v else int(min(max(v, limits.min), limits.max)) for v in x.ravel().tolist()
        ]
        return np.array(clip, dtype).reshape(x.shape)
    if x.dtype.kind in "iu" and dtype == ml_dtypes.bfloat16:
        # ml_dtypes goes through float32, and float64 would round a 64-bit integer too.
        distinct, positions = np.unique(x, return_inverse=True)
        x = np.array([_to_8_bits(n) for n in distinct.tolist()], np.float64)[positions]
    if x.dtype == np.float64 and is_float(dtype) and dtype.itemsize < 4:
        # ml_dtypes rounds twice, through float32, so round to the target's spacing first.
        info = ml_dtypes.finfo(dtype)
        exponent = np.maximum(np.frexp(x)[1] - 1, info.minexp)
        spacing = np.ldexp(1.0, exponent - info.nmant)
        x = np.rint(x / spacing) * spacing
    return x.astype(dtype)


def code(value, dtype):
    dtype = np.dtype(dtype)
    if not is_float(dtype):
        value = np.where(np.isnan(value), f32(0), np.rint(value))
    return np.asarray(np.clip(value, *CODE_RANGES[dtype.name])).astype(dtype)


@quietly
def quantize(x, scale, offset=None, dtype=np.int8):
    value = np.asarray(x).astype(f32) / np.asarray(scale).astype(f32)
    return code(value if offset is None else value + np.asarray(offset).astype(f32), dtype)


@quietly
def dequantize(values, scale, offset=None, dtype=f32):
    value = np.asarray(values).astype(f32)
    if offset is not None:
        value = value - np.asarray(offset).astype(f32)
    return np.asarray(value * np.asarray(scale).astype(f32)).astype(dtype)


@quietly
def dynamic_quantize(x, axis=-1, asymmetric=False, dtype=np.int8, group_size=None):
    """(values, scale, offset), with offset None when symmetric."""
    x = np.asarray(x).astype(f32)
    if group_size is not None:
        axis %= x.ndim
        split = (*x.shape[:axis], x.shape[axis] // group_size, group_size, *x.shape[axis + 1 :])
        values, *rest = dynamic_quantize(x.reshape(split), axis + 1, asymmetric, dtype)
        return values.reshape(x.shape), *(p if p is None else p.squeeze(axis + 1) for p in rest)
    top = f32(CODE_RANGES[np.dtype(dtype).name][1])
    if asymmetric:
        lo, hi = x.min(axis, keepdims=True), x.max(axis, keepdims=True)
        lo, hi = np.where(lo == hi, [np.minimum(lo, f32(0)), np.maximum(hi, f32(0))], [lo, hi])
        spread = hi - lo
        r = f32(255) / spread
        scale, offset = spread / f32(255), top - hi * r
        values = np.rint((x - hi) * r) + top
    else:
        spread = np.abs(x).max(axis, keepdims=True)
        scale, offset, values = spread / top, None, x * (top / spread)
    broken = ~np.isfinite(spread)
    zeroed = broken | (spread < f32(2.0**-100))
    return (
        code(np.where(zeroed, f32(0), values), dtype),
        np.where(broken, f32(np.nan), np.where(zeroed, f32(0), scale)),
        None if offset is None else np.where(zeroed, f32(0), offset),
    )


def round_trip(x, axis=-1, group_size=None, **options):
    values, *parameters = dynamic_quantize(x, axis, group_size=group_size, **options)
    if group_size:
        parameters = [p if p is None else np.repeat(p, group_size, axis) for p in parameters]
    return dequantize(values, *parameters, dtype=x.dtype)
