"""The numerics contract in NumPy. It shares no code with the package and never calls JAX."""

import ml_dtypes
import numpy as np

f32 = np.float32
CODE_RANGES = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "float8_e4m3fn": (-448, 448),
    "float8_e5m2": (-57344, 57344),
    "int4": (-8, 7),
    "uint4": (0, 15),
    "float4_e2m1fn": (-6, 6),
}
# The code type and the group size of the formats with scales of their own.
BLOCK_FORMATS = {
    "mxfp8": ("float8_e4m3fn", 32),
    "mxfp4": ("float4_e2m1fn", 32),
    "nvfp4": ("float4_e2m1fn", 16),
}
quietly = np.errstate(all="ignore")


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def widen(x):
    """Narrower floats as float32, and 4-bit integers as int8."""
    x = np.asarray(x)
    x = x.astype(np.int8) if x.dtype.name in ("int4", "uint4") else x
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
    if "float8" not in dtype.name:
        value = np.where(np.isnan(value), f32(0), value if is_float(dtype) else np.rint(value))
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
    scale = np.asarray(scale).astype(f32)
    top = f32(min(float(ml_dtypes.finfo(dtype).max), float(np.finfo(f32).max)))
    finite = np.isfinite(value) & np.isfinite(scale)
    return np.where(finite, np.clip(value * scale, -top, top), value * scale).astype(dtype)


def _blocks(shape, axis, group_size):
    """How many elements share a scale along each axis."""
    axes = range(len(shape)) if axis is None else np.array(axis, int).ravel() % max(len(shape), 1)
    sizes = dict(zip(axes, np.broadcast_to(group_size, len(axes)), strict=True))
    return [(sizes[i] or n) if i in sizes else 1 for i, n in enumerate(shape)]


def _over_blocks(ufunc, x, blocks):
    for axis, size in enumerate(blocks):
        x = ufunc.reduceat(x, np.arange(0, x.shape[axis], size), axis) if size > 1 else x
    return x


def spread(parameter, blocks, shape):
    """For each element, the parameter of its block."""
    for axis, size in enumerate(blocks):
        if 1 < parameter.shape[axis] < shape[axis]:
            parameter = parameter.take(np.arange(shape[axis]) // size, axis)
    return parameter


def _microscaled(x, largest, codes, each):
    fraction, exponent = np.frexp(largest.astype(np.float64) / CODE_RANGES[codes][1])
    exponent = np.where(largest > 0, np.maximum(exponent - (fraction == 0.5), -127), -127)
    finite = np.isfinite(largest)
    scale = np.where(finite, exponent + 127, 255).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
    return code(np.where(each(finite), np.ldexp(x, -each(exponent)), f32(0)), codes), scale, None


def _in_two_levels(x, largest, codes, each):
    overall = np.abs(x).max(initial=0, where=np.isfinite(x), keepdims=True)
    coded, outer = overall >= f32(2.0**-100), overall / f32(448 * 6)
    relative = np.where(coded, largest / f32(6) / outer, f32(0))
    scale = code(np.where(np.isfinite(largest), relative, f32(np.nan)), "float8_e4m3fn")
    step = each(scale.astype(f32) * outer)
    values = code(np.where(step > 0, x * (1 / step), f32(0)), codes)
    return values, scale, None, np.where(coded, f32(448 * 6) / overall, f32(1))


@quietly
def dynamic_quantize(
    x, axis=-1, asymmetric=False, dtype=np.int8, group_size=None, integer_offset=False
):
    """(values, scale, offset), with offset None when symmetric. NVFP4 adds its divisor."""
    x, name = np.asarray(x).astype(f32), dtype if dtype in BLOCK_FORMATS else np.dtype(dtype).name
    codes, group_size = BLOCK_FORMATS.get(name, (name, group_size))
    blocks = _blocks(x.shape, axis, group_size)

    def each(parameter):
        return spread(parameter, blocks, x.shape)

    bottom, top = map(f32, CODE_RANGES[codes])
    if asymmetric or integer_offset:
        lo, hi = (_over_blocks(ufunc, x, blocks) for ufunc in (np.minimum, np.maximum))
        widened = [np.minimum(lo, f32(0)), np.maximum(hi, f32(0))]
        lo, hi = np.where((lo == hi) | integer_offset, widened, [lo, hi])
        wide, half = np.isinf(hi - lo), (top - bottom - 1) / 2
        extent = np.where(wide, np.maximum(hi, -lo), hi - lo)
        steps = np.where(wide, half, top - bottom)
        r, scale = steps / extent, extent / steps
        if integer_offset:
            offset = np.where(wide, top - half, bottom + np.rint(-lo / scale))
            values = np.rint(x / each(scale)) + each(offset)
        else:
            hi, top = np.where(wide, f32(0), hi), np.where(wide, top - half, top)
            offset, values = top - hi * r, np.rint((x - each(hi)) * each(r)) + each(top)
    else:
        extent = _over_blocks(np.maximum, np.abs(x), blocks)
        if name in BLOCK_FORMATS:
            return (_in_two_levels if name == "nvfp4" else _microscaled)(x, extent, codes, each)
        top = f32(7.5) if name == "int4" else top
        scale, offset, values = extent / top, None, x * each(top / extent)
    broken = ~np.isfinite(extent)
    zeroed = broken | (extent < f32(2.0**-100))
    return (
        code(np.where(each(zeroed), f32(0), values), codes),
        np.where(broken, f32(np.nan), np.where(zeroed, f32(0), scale)),
        None if offset is None else np.where(zeroed, f32(0), offset),
    )


@quietly
def round_trip(x, axis=-1, group_size=None, **options):
    values, scale, offset, *divisor = dynamic_quantize(x, axis, group_size=group_size, **options)
    group_size = BLOCK_FORMATS.get(options.get("dtype"), (None, group_size))[1]
    blocks = _blocks(x.shape, axis, group_size)
    scale = scale.astype(f32) / divisor[0] if divisor else scale
    parameters = (p if p is None else spread(p, blocks, x.shape) for p in (scale, offset))
    return dequantize(values, *parameters, dtype=x.dtype)


def exactly(q):
    """What the codes of a `QuantizedArray` stand for, in float64."""

    blocks = q.group_size or [n // groups for n, groups in zip(q.shape, q.scale.shape, strict=True)]

    def everywhere(parameter, otherwise):
        if parameter is None:
            return otherwise
        return spread(np.array(parameter, ndmin=q.ndim).astype(np.float64), blocks, q.shape)

    centred = np.asarray(q.values).astype(np.float64) - everywhere(q.offset, 0)
    return centred * everywhere(q.scale, 1) / everywhere(q.divisor, 1)
