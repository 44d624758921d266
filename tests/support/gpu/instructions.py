"""What the PTX instructions of our kernels compute, with one array element for each thread.

Approximate instructions, such as `div.full` and `ex2.approx`, give the correctly rounded result.
"""

import ml_dtypes
import numpy as np

WARP = 32
TYPES = {
    "pred": "u1",
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    **{f"f{bits}": f"f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{k}{8 * n}": f"{'i' if k == 's' else 'u'}{n}" for k in "bsu" for n in (1, 2, 4, 8)},
}


def _fma(a, b, c, down=False):
    exact = a.astype(np.longdouble) * b + c
    nearest = exact.astype(a.dtype)
    return np.where(down & (nearest > exact), np.nextafter(nearest, -np.inf), nearest)


_ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "not": np.invert},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"shl": np.left_shift, "shr": np.right_shift, "max": np.fmax, "min": np.fmin},
    **{"max.NaN": np.maximum, "min.NaN": np.minimum, "cvta.to.global": np.copy},
    **{"mul": np.multiply, "mul.lo": np.multiply, "mad.lo": lambda a, b, c: a * b + c},
    **{"div": np.divide, "div.full": np.divide, "rcp.approx": np.reciprocal},
    **{"ex2.approx": np.exp2, "sqrt.approx": np.sqrt, "rsqrt.approx": lambda a: 1 / np.sqrt(a)},
    **{"fma": _fma, "fma.rm": lambda *operands: _fma(*operands, down=True)},
    "copysign": lambda sign, size: np.copysign(size, sign),
    "bfe": lambda a, first, n: a << (8 * a.itemsize - first - n) >> (8 * a.itemsize - n),
}
_COMPARISONS = {
    **{"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "ne": lambda a, b: (a < b) | (a > b), "neu": np.not_equal},
    **{"nan": lambda a, b: (a != a) | (b != b), "num": lambda a, b: (a == a) & (b == b)},
}


def compute(name, kind, operands, get):
    """The result of `name.kind` on `operands`, which `get(operand, kind)` reads."""
    name = name.replace(".rn.", ".").removesuffix(".rn").removesuffix(".ftz")
    family, *options = name.split(".")
    x = [get(operand, kind) for operand in operands]
    thread = np.arange(len(x[0]))
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*x)
    if family == "setp":
        holds = _COMPARISONS[options[0]](*x[:2])
        return _ARITHMETIC[options[1]](holds, get(operands[2], "pred")) if options[1:] else holds
    if family == "selp":
        return np.where(get(operands[2], "pred"), *x[:2])
    if family == "cvt":
        converted = [_convert(value, *options) for value in x]
        return converted[0] if len(x) == 1 else np.stack(converted[::-1], 1)
    if name in ("mul.wide", "mul.hi", "mad.wide"):
        wide = f"{kind[0]}{2 * int(kind[1:])}"
        product = x[0].astype(TYPES[wide]) * x[1].astype(TYPES[wide])
        if family == "mad":
            return product + get(operands[2], wide)
        return product >> int(kind[1:]) if name == "mul.hi" else product
    if name == "shfl.sync.bfly":
        return x[0][thread ^ x[1]]
    if name == "shfl.sync.idx":
        return x[0][thread // WARP * WARP + x[1]]
    if name.startswith("redux.sync"):
        return _ARITHMETIC[options[1]].reduce(x[0].reshape(-1, WARP), 1, x[0].dtype).repeat(WARP)
    if name == "prmt":
        selectors = x[2][:, None] >> np.uint32([0, 4, 8, 12])
        picked = np.take_along_axis(np.stack(x[:2], 1).view(np.int8), selectors & 7, 1)
        return np.where(selectors & 8, picked >> 7, picked)
    raise NotImplementedError(f"{name}.{kind}")


def _convert(x, *options):
    *modifiers, kind = options
    dtype = np.dtype(TYPES[kind.removesuffix("x2")])
    for modifier in modifiers:
        if modifier == "sat":
            x = np.fmin(np.fmax(x, 0), 1)
        elif modifier == "satfinite":
            top = np.float32(ml_dtypes.finfo(dtype).max)
            x = np.clip(x, -top, top)
        else:
            x = {"rni": np.rint, "rzi": np.trunc}[modifier](x)
    if modifiers and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        x = np.clip(np.nan_to_num(x.astype(np.longdouble)), limits.min, limits.max)
    return x.astype(dtype)
