"""Running optimised HLO text in NumPy, to see what XLA's GPU passes have left of a function.

Each instruction rounds to its own type, and a division is a true one. Arrays are kept by their
logical indices, so only `bitcast` looks at layouts.
"""

import functools
import re

import ml_dtypes
import numpy as np

from benchmarks.reference import oracle

_TYPES = {
    "pred": bool,
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3fn": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    **{f"f{name}": f"float{name[0]}_{name[1:]}" for name in ("4e2m1fn", "8e8m0fnu")},
    **{"s4": ml_dtypes.int4, "u4": ml_dtypes.uint4},
    **{f"{kind}{8 * n}": f"{kind.replace('s', 'i')}{n}" for kind in "fsu" for n in (1, 2, 4, 8)},
}
_ELEMENTWISE = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "abs")},
    **{"maximum": np.maximum, "minimum": np.minimum, "negate": np.negative, "select": np.where},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"sine": np.sin, "cosine": np.cos, "tanh": np.tanh, "round-nearest-even": np.rint},
    **{"clamp": lambda low, x, high: np.clip(x, low, high), "copy": np.copy},
    **{"shift-left": np.left_shift, "shift-right-arithmetic": np.right_shift},
    **{"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal},
    **{"GT": np.greater, "GE": np.greater_equal},
}
_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")


def run(text, *arguments):
    """The results of the entry computation, as a list."""
    bodies = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    module = {entry or name: _INSTRUCTION.findall(body) for entry, name, body in bodies}
    results = _call(module, "ENTRY ", arguments)
    return results if isinstance(results, list) else [results]


def _numbers(text):
    return tuple(map(int, re.findall(r"\d+", text)))


def _attribute(name, attributes):
    return re.search(rf"\b{name}=%?(\{{.*?\}}|[^,\s]+)", attributes)[1]


def _type(text):
    """The dtype, the shape, and the axes in the order of memory."""
    name, shape, layout = re.match(r"(\w+)\[(.*?)\]\{?([\d,]*)", text).groups()
    return np.dtype(_TYPES[name]), _numbers(shape), _numbers(layout)[::-1]


def _call(module, computation, arguments):
    values, types = {}, {}
    for name, kind, opcode, inside, attributes in module[computation]:
        names = re.findall(r"%([\w.-]+)", inside)
        operands, get = (
            [values[n] for n in names],
            functools.partial(_attribute, attributes=attributes),
        )
        if opcode == "parameter":
            value = arguments[int(inside)]
        elif opcode == "fusion":
            value = _call(module, get("calls"), operands)
        elif opcode == "tuple":
            value = operands
        elif opcode == "get-tuple-element":
            value = operands[0][int(get("index"))]
        elif opcode == "reduce":
            value = _reduce(module, operands, _numbers(get("dimensions")), get("to_apply"))
        elif opcode == "bitcast":
            dtype, shape, order = _type(kind)
            flat = operands[0].transpose(_type(types[names[0]])[2]).ravel().view(dtype)
            value = flat.reshape([shape[axis] for axis in order]).transpose(
                np.argsort(order).tolist()
            )
        else:
            value = _compute(opcode, *_type(kind)[:2], inside, operands, get)
        values[name], types[name] = value, kind
    return value


def _reduce(module, operands, axes, computation):
    count = len(operands) // 2
    totals = operands[count:]
    arrays = [np.moveaxis(x, axes, range(len(axes))) for x in operands[:count]]
    for index in np.ndindex(arrays[0].shape[: len(axes)]):
        totals = _call(module, computation, [*totals, *(x[index] for x in arrays)])
        totals = totals if isinstance(totals, list) else [totals]
    return totals if count > 1 else totals[0]


@oracle.quietly
def _compute(opcode, dtype, shape, inside, operands, get):
    if opcode == "constant":
        words = re.findall(r"[^{},\s]+", inside.replace("true", "1").replace("false", "0"))
        parse = float if oracle.is_float(dtype) else int
        return np.array(list(map(parse, words))).astype(dtype).reshape(shape)
    if opcode in ("iota", "broadcast"):
        axes = _numbers(get("iota_dimension" if opcode == "iota" else "dimensions"))
        x = operands[0] if operands else np.arange(shape[axes[0]], dtype=dtype)
        return np.broadcast_to(
            x.reshape([n if i in axes else 1 for i, n in enumerate(shape)]), shape
        )
    if opcode == "convert":
        x = operands[0]
        narrow = oracle.is_float(dtype) and dtype.itemsize < 4
        return oracle.cast(x.astype(np.float32) if narrow else x, dtype)  # XLA rounds twice
    if opcode == "bitcast-convert":
        return operands[0].view(dtype)
    if opcode == "reshape":
        return operands[0].reshape(shape)
    if opcode == "slice":
        ranges = re.findall(r"\[(.*?)\]", get("slice"))
        return operands[0][tuple(slice(*_numbers(text)) for text in ranges)]
    if opcode == "transpose":
        return operands[0].transpose(_numbers(get("dimensions")))
    if opcode == "dot":
        axes = [_numbers(get(f"{side}_contracting_dims")) for side in ("lhs", "rhs")]
        return np.tensordot(*(x.astype(dtype) for x in operands), axes)
    function = _ELEMENTWISE[get("direction") if opcode == "compare" else opcode]
    return np.asarray(function(*map(oracle.widen, operands))).astype(dtype)
