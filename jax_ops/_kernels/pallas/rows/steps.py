"""The steps of a row program in terms that Mosaic GPU lowers, with the results that XLA gives.

Mosaic has no arithmetic on bool or 8-bit types and no library functions for 16-bit floats, so each
step widens its operands to 32 bits and narrows its result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels import x64
from jax_ops._kernels.ir.facts import Rule, Source, letter, rule_for
from jax_ops._kernels.ir.intervals import UNBOUNDED, Bounds
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.maths import functions as maths
from jax_ops._kernels.pallas.rows.lanes import Registers

FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
_HELD = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *(*FLOAT8S, "float16", "bfloat16", "float32", "float64"),
}


def _like(x: Array, number: float) -> np.ndarray:
    return np.array(number, x.dtype)


def _select(condition: Array, yes: Array | np.ndarray, no: Array | np.ndarray) -> Array:
    return lax.select(condition, *(lax.broadcast(v, condition.shape[v.ndim :]) for v in (yes, no)))


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return _select(nearest > x, nearest - 1, nearest)


def _integer_pow(x: Array, y: int) -> Array:
    """Mosaic's own has no exponents below 2."""
    if y < 0:
        return lax.div(_like(x, 1), _integer_pow(x, -y))
    return lax.integer_pow(x, y) if y > 1 else x if y else lax.full_like(x, 1)


def _shift(shift: Callable[..., Array], x: Array, count: Array) -> Array:
    """LLVM leaves a count outside 0 to 31 undefined, where XLA shifts every bit out."""
    most = _like(x, 8 * x.dtype.itemsize - 1)
    valid = (count >= 0) & (count <= most)
    return _select(valid, shift(x, count & most), shift(shift(x, most), _like(x, 1)))


# The `OWN` rules for which Mosaic's will not do. Each takes the primitive's parameters too.
RULES: dict[str, Callable[..., Array]] = {
    "jax_ops_bounded": lambda x, **_: x,
    "integer_pow": _integer_pow,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "shift_left": functools.partial(_shift, lax.shift_left),
    "shift_right_logical": functools.partial(_shift, lax.shift_right_logical),
    "shift_right_arithmetic": functools.partial(_shift, lax.shift_right_arithmetic),
}


def _rule(step: Step) -> Rule | None:
    """A GPU has no C library."""
    rule = rule_for(step.facts.gpu, step.operands[0].dtype)
    return None if rule is Source.LIBRARY else rule


def holds(dtype: np.dtype) -> bool:
    return dtype.name in _HELD


def obstacle(step: Step) -> str | None:
    """What keeps a step out of the kernel, or None."""
    name = step.name
    if not step.facts.gpu:
        return name
    for value in (*step.operands, *step.results):
        if not holds(value.dtype):
            return f"{name} of {value.dtype}"
    if not _rule(step):
        return f"{name} of {step.operands[0].dtype}"
    if name == "select_n" and (step.operands[0].dtype != bool or len(step.operands) != 3):
        return "select_n other than between two cases by a bool"
    for option, chosen in _options(step).items():
        if option in ("accuracy", "out_dtype") and chosen is not None:
            return f"{name} with {option}"
    return None


def _options(step: Step) -> dict[str, Any]:
    """Mosaic takes no accuracy mode, and its functions are the most accurate that it has."""
    return {key: None if isinstance(x, lax.AccuracyMode) else x for key, x in step.params.items()}


def guarded_products(program: RowProgram) -> set[Value]:
    """The float32 products that pass through a select, which is how `rounded` hides them.

    They need a barrier too. LLVM moves the sum of `add(mul(x, y), 1.0)` into the select, and then
    fuses it with the product.
    """
    products = {step.result for step in program.steps if step.name == "mul"}
    selects = (step for step in program.steps if step.name == "select_n")
    guarded = (step.result for step in selects if products.intersection(step.operands))
    return {value for value in guarded if value.dtype == np.float32}


def constant(value: Value) -> np.ndarray:
    """A constant in a type that `convert` takes back. Mosaic cannot write the uint64 2**63."""
    dtype = np.int64 if value.dtype == np.uint64 else working_dtype(value.dtype)
    return value.number.astype(dtype)


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The type of at least 32 bits that holds every value of `dtype`."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype({"f": np.float32, "u": np.uint32}.get(letter(dtype), np.int32))


def widen(x: Array) -> Array:
    """`x` in its working dtype."""
    if x.dtype == bool:
        return _select(x, np.array(1, np.int32), np.array(0, np.int32))
    return lax.convert_element_type(x, working_dtype(x.dtype))


def convert(x: Array, dtype: np.dtype, within: Bounds = UNBOUNDED) -> Array:
    """`x` as `dtype`, given that it lies `within` these bounds."""
    if x.dtype == dtype:
        return x
    x = widen(x)
    if dtype == np.bool_:
        return x != 0
    if letter(dtype) not in "fd":
        return _to_integer(x, dtype, within) if x.dtype.kind == "f" else x.astype(dtype)
    x = lax.convert_element_type(x, working_dtype(dtype))
    return _to_float8(x, dtype, within) if dtype.name in FLOAT8S else x.astype(dtype)


def _to_integer(x: Array, dtype: np.dtype, within: Bounds) -> Array:
    """Truncate and saturate, with 0 for NaN. Mosaic leaves NaN, and 300.0 as int8, undefined."""
    limits = np.iinfo(dtype)
    x = _select(x != x, _like(x, 0), x) if within.may_be_nan else x
    if within.lies_within(limits.min, limits.max):
        return x.astype(working_dtype(dtype)).astype(dtype)
    beyond = _like(x, float(limits.max + 1))
    highest = np.nextafter(beyond, _like(x, 0))
    whole = lax.min(lax.max(x, _like(x, float(limits.min))), highest).astype(working_dtype(dtype))
    if short := limits.max - int(highest):  # no float32 lies between 2**31 - 128 and 2**31
        whole = _select(x >= beyond, whole + short, whole)
    return whole.astype(dtype)


def _to_float8(x: Array, dtype: np.dtype, within: Bounds) -> Array:
    """The GPU's instruction saturates, where XLA gives NaN for 465 as float8_e4m3fn.

    In both types the code after the largest number is the one for overflow.
    """
    info = jnp.finfo(dtype)
    top = float(info.max)
    if within.lies_within(-top, top):
        return x.astype(dtype)
    tie = top + 2.0 ** (info.maxexp - info.nmant - 2)
    overflows = abs(x) >= tie if dtype.name == "float8_e5m2" else abs(x) > tie
    clipped = lax.min(lax.max(x, _like(x, -top)), _like(x, top))
    codes = widen(lax.bitcast_convert_type(clipped.astype(dtype), np.int8))
    return lax.bitcast_convert_type((codes + widen(overflows)).astype(np.int8), dtype)


def evaluate(step: Step, operands: Sequence[Array], within: Bounds) -> Array:
    """The result of an element-wise step on operands of one shape. `within` bounds the first."""
    name, dtype = step.name, step.result.dtype
    if name == "convert_element_type":
        return convert(operands[0], dtype, within)
    on_bits = name in ("and", "or", "xor", "not") and dtype == np.bool_
    if on_bits or name == "bitcast_convert_type" or (name == "abs" and _is_packed(operands[0])):
        return step.primitive.bind(*operands, **step.params)
    if name == "select_n":
        return convert(lax.select_n(operands[0], *map(widen, operands[1:])), dtype)
    if not callable(formula := _rule(step)):
        own = RULES.get(name, step.primitive.bind)
        return convert(own(*map(widen, operands), **_options(step)), dtype)
    with x64.mode(formula is maths.power):  # which works in float64
        result = formula(*(Registers(widen(x), RULES) for x in operands)).array
    return convert(result, dtype)


def _is_packed(x: Array) -> bool:
    """Whether abs, max and min of `x` take one instruction for two elements."""
    return x.dtype.name in ("float16", "bfloat16")


def accumulate(step: Step, x: Array, partial: Array | None, columns: int) -> Array:
    """Combine `partial` with every run of `columns` columns of `x`, within each thread."""
    reducer = step.reducer
    x = x if _is_packed(x) and reducer.ignores_repeats else widen(x)
    runs = [lax.slice(x, (0, i), (len(x), i + columns)) for i in range(0, x.shape[1], columns)]
    return functools.reduce(reducer.combine.bind, runs if partial is None else [partial, *runs])


def finish(step: Step, partial: Array) -> Array:
    """The result of a reduction for each row, from what `accumulate` left in each thread."""
    total = step.reducer.finish(widen(partial), (1,))
    return convert(total, step.result.dtype)
