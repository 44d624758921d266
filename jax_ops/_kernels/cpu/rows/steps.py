"""The steps of a row program as LLVM vectors, with the results that XLA defines."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.dtypes import F32, Converter
from jax_ops._kernels.cpu.llvm.vector import BOOL, Vector
from jax_ops._kernels.ir.facts import Rule, Source, Trait, rule_for
from jax_ops._kernels.ir.intervals import UNBOUNDED, Bounds
from jax_ops._kernels.ir.steps import Step
from jax_ops._kernels.maths import functions as maths
from jax_ops._kernels.passes.bounds import makes_payload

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


def _exp(x: Vector) -> Vector:
    """Without AVX-512, scaling by any power of two takes a third of the instructions."""
    if x.code.target.instruction_set == "avx512":
        return maths.exp(x)
    return maths.moderate_exp(x).but_rarely(x > maths.EXP_LIMIT, lambda: maths.exp(x))


_HALF_TURNS = {"sin": 0, "cos": 0.5}


def _sine(name: str, x: Vector) -> Vector:
    """Huge arguments need hundreds of bits of pi, which the C library has."""
    near = maths.sine(x, _HALF_TURNS[name])
    return near.but_rarely(abs(x) > maths.SINE_LIMIT, lambda: _from_library(name, x))


def _short_sine(name: str, x: Vector) -> Vector:
    near = maths.short_sine(x, _HALF_TURNS[name])
    return near.but_rarely(abs(x) > maths.SHORT_SINE_LIMIT, lambda: _sine(name, x))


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


def _shift(step: Step, x: Vector, count: Vector) -> Vector:
    """LLVM leaves a count beyond the width undefined, where XLA shifts every bit out."""
    name, bits = step.name, dtypes.bit_width(step.result.dtype)
    spare, count = 8 * x.dtype.itemsize - bits, count.view(f"u{x.dtype.itemsize}")
    if spare and name != "shift_left":
        x = (x << spare).apply(name, spare)
    shifted = x.apply(name, count.apply("min", bits - 1))
    return shifted if name == "shift_right_arithmetic" else (count < bits).select(shifted, 0)


def _any_sine(step: Step, x: Vector) -> Vector:
    return (_short_sine if step.result.dtype.itemsize < 4 else _sine)(step.name, x)


# The `OWN` rules that are more than one instruction. Each takes the step and its operands.
RULES: dict[str, Callable[..., Vector]] = {
    **dict.fromkeys(("div", "rem"), lambda step, x, y: _divide(step.name, x, y)),
    **dict.fromkeys(("shift_left", "shift_right_logical", "shift_right_arithmetic"), _shift),
    **dict.fromkeys(_HALF_TURNS, _any_sine),
    "exp": lambda _, x: _exp(x),
    "rsqrt": lambda _, x: 1 / x.apply("sqrt"),
    "integer_pow": lambda step, x: _integer_pow(x, step.params["y"]),
    "round": lambda step, x: _round(x, step.params["rounding_method"]),
    "select_n": lambda _, *operands: _select(*operands),
}


def _rule(step: Step) -> Rule | None:
    return rule_for(step.facts.cpu, step.operands[0].dtype)


def obstacle(step: Step) -> str | None:
    """What keeps a step out of the kernel, or None."""
    for value in step.values:
        if not dtypes.is_real(value.dtype):
            return f"{step.name} of {value.dtype}"
    return None if _rule(step) else f"{step.name} of {step.operands[0].dtype}"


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
    if callable(rule := _rule(step)):
        result = rule(*operands)
    elif rule is Source.LIBRARY:
        result = _from_library(name, *operands)
    elif name in RULES:
        result = RULES[name](step, *operands)
    else:
        result = operands[0].apply(name, *operands[1:])
    if step.has(Trait.CHOOSES) or (step.has(Trait.STAYS_IN_16_BITS) and dtype in dtypes.HALVES):
        return result
    within = UNBOUNDED._replace(has_payload=makes_payload(step, known))
    return converter.narrow(result, dtype, within)
