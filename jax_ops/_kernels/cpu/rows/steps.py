"""The steps of a row program as LLVM vectors, with the results that XLA defines."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.dtypes import F32, Converter
from jax_ops._kernels.cpu.llvm.vector import BOOL, Vector
from jax_ops._kernels.ir.steps import Step
from jax_ops._kernels.maths import functions as maths
from jax_ops._kernels.passes.bounds import UNBOUNDED, Bounds, makes_payload

# The functions of `src/library.cc`, in its order. They take one float64 at a time.
_LIBRARY = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("cbrt", "pow", "rem", "erf", "erfc", "erf_inv"),
)


def _from_library(name: str, *operands: Vector) -> Vector:
    x, code = operands[0], operands[0].code
    slots = [code.reserve(8 * x.count) for _ in operands]
    for slot, operand in zip(slots, operands, strict=True):
        code.store(slot, operand.astype(np.float64))
    arguments = f"i64 {_LIBRARY.index(name)}, ptr {slots[0]}, ptr {slots[-1]}, i64 {x.count}"
    code.lines.append(f"call void %library({arguments})")
    return code.load(slots[0], np.dtype(np.float64), x.count).astype(x.dtype)


def _up_to(limit: float, x: Vector, near: Vector, far: Callable[[], Vector]) -> Vector:
    """`near` up to the limit. `far()` is computed only for a vector with a lane beyond it."""
    beyond = x > limit
    return x.code.changed_when(beyond.any(), [near], lambda: [beyond.select(far(), near)], True)[0]


def _exp(x: Vector) -> Vector:
    """Without AVX-512, scaling by any power of two takes a third of the instructions."""
    if x.code.target.instruction_set == "avx512":
        return maths.exp(x)
    return _up_to(maths.EXP_LIMIT, x, maths.moderate_exp(x), lambda: maths.exp(x))


_HALF_TURNS = {"sin": 0, "cos": 0.5}


def _sine(name: str, x: Vector) -> Vector:
    """Huge arguments need hundreds of bits of pi, which the C library has."""
    near = maths.sine(x, _HALF_TURNS[name])
    return _up_to(maths.SINE_LIMIT, abs(x), near, lambda: _from_library(name, x))


def _short_sine(name: str, x: Vector) -> Vector:
    near = maths.short_sine(x, _HALF_TURNS[name])
    return _up_to(maths.SHORT_SINE_LIMIT, abs(x), near, lambda: _sine(name, x))


_FLOAT32: dict[str, Callable[..., Vector]] = {
    **{name: functools.partial(_sine, name) for name in _HALF_TURNS},
    "exp": _exp,
    "pow": maths.power,
    "erf": maths.erf,
    "erfc": maths.erfc,
}


def calls_library(step: Step) -> bool:
    """Whether the step is computed one element at a time."""
    held = dtypes.in_registers(step.result.dtype)
    return (
        step.name in _LIBRARY and held.kind == "f" and not (held == F32 and step.name in _FLOAT32)
    )


def _integer_pow(x: Vector, y: int) -> Vector:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    if y < 2:
        return x if y else x.like(1)
    squared = _integer_pow(x * x, y // 2)
    return squared * x if y % 2 else squared


def _divide(name: str, x: Vector, y: Vector) -> Vector:
    """The processor traps on 1 / 0 and -128 / -1, where XLA gives -1 and -128."""
    if x.dtype.kind == "f":
        return x / y
    traps = y.equals(0)
    if x.dtype.kind == "i":
        traps |= x.equals(np.iinfo(x.dtype).min) & y.equals(-1)
    divisor = traps.select(1, y)
    if x.dtype.itemsize == 8:
        quotient = x.apply("div", divisor)
    else:
        # Only floats divide in vectors. With this many bits to spare, truncating them is exact.
        exact, whole = (np.float64, x.dtype) if x.dtype.itemsize == 4 else (F32, dtypes.WORD)
        quotient = x.astype(whole).astype(exact) / divisor.astype(whole).astype(exact)
        quotient = quotient.astype(whole).astype(x.dtype)
    if name == "div":
        return y.equals(0).select(-1, quotient)
    return x - quotient * y


def _sign(x: Vector) -> Vector:
    return (x > 0).select(1, (x < 0).select(-1, x))


def _round(x: Vector, rounding_method: lax.RoundingMethod) -> Vector:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return x.nearest()
    whole = abs(x).apply("trunc")
    return (abs(x) - whole >= 0.5).select(whole + 1, whole).times_sign_of(x)


def _select(which: Vector, *cases: Vector) -> Vector:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = (which if which.dtype == BOOL else which >= number).select(case, result)
    return result


def _shift(name: str, x: Vector, count: Vector, bits: int) -> Vector:
    """LLVM leaves a count beyond the width undefined, where XLA shifts every bit out."""
    spare, count = 8 * x.dtype.itemsize - bits, count.view(f"u{x.dtype.itemsize}")
    if spare and name != "shift_left":
        x = (x << spare).apply(name, spare)
    shifted = x.apply(name, count.apply("min", bits - 1))
    return shifted if name == "shift_right_arithmetic" else (count < bits).select(shifted, 0)


_DIRECT = (
    *("add", "sub", "mul", "neg", "abs", "max", "min", "sqrt", "floor", "ceil"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not"),
)
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
_MATHS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "tanh", "sinh", "cosh")
# Each takes the operands, and then the parameters of the primitive that `_PARAMETERS` names.
_FORMULAS: dict[str, Callable[..., Vector]] = {
    **{name: lambda x, *others, name=name: x.apply(name, *others) for name in _DIRECT},
    **{name: getattr(maths, name) for name in _MATHS},
    **{name: functools.partial(_divide, name) for name in ("div", "rem")},
    "add_any": lambda x, y: x | y if x.dtype == BOOL else x + y,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (x + 1) * (1 - x),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "integer_pow": _integer_pow,
    "sign": _sign,
    "clamp": lambda low, x, high: x.apply("max", low).apply("min", high),
    "round": _round,
    "is_finite": lambda x: abs(x) < math.inf,
    "select_n": _select,
}
_PARAMETERS = ("y", "rounding_method")
# These give one of their operands, which needs no rounding.
_PICKS = ("select_n", "max", "min", "clamp")
# Nor do these, except in the narrower floats, which may lack -0 or a sign altogether.
_EXACT_IN_16_BITS = ("neg", "abs", "sign", "floor", "ceil", "round")


def obstacle(step: Step) -> str | None:
    """What keeps a step out of the kernel, or None."""
    for value in (*step.operands, *step.results):
        if not dtypes.is_real(value.dtype):
            return f"{step.name} of {value.dtype}"
    return None


def evaluate(
    step: Step, operands: Sequence[Vector], converter: Converter, known: Sequence[Bounds]
) -> Vector:
    """The result of an element-wise step, on operands with these `known` bounds."""
    name, dtype, x = step.name, step.result.dtype, operands[0]
    if name == "convert_element_type":
        return converter.convert(x, dtype, known[0])
    if name == "jax_ops_bounded":
        return x
    if name == "abs" and dtype in dtypes.HALVES:
        return converter.magnitude(x, dtype)
    if name == "bitcast_convert_type":
        return converter.from_bits(converter.to_bits(x, step.operands[0].dtype), dtype)
    if step.params.get("out_dtype") is not None:
        operands = [converter.convert(operand, dtype) for operand in operands]
    if calls_library(step):
        result = _from_library(name, *operands)
    elif name in _HALF_TURNS and dtype.itemsize < 4:
        result = _short_sine(name, x)
    elif name in _SHIFTS:
        result = _shift(name, x, operands[1], dtypes.bit_width(dtype))
    else:
        parameters = [step.params[key] for key in _PARAMETERS if key in step.params]
        formulas = _FLOAT32 if x.dtype == F32 and name in _FLOAT32 else _FORMULAS
        result = formulas[name](*operands, *parameters)
    exact = name in _PICKS or (name in _EXACT_IN_16_BITS and dtype in dtypes.HALVES)
    within = UNBOUNDED._replace(has_payload=makes_payload(step, known))
    return result if exact else converter.narrow(result, dtype, within)
