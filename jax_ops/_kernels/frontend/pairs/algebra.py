"""Cheaper ways to do the steps of a formula. Each depends on the step and its operands alone, so
every kernel that repeats a formula gets the same bits.
"""

import functools
import operator
from collections.abc import Callable, Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.pairs import factors
from jax_ops._kernels.ir.rewrite import Code, Maker, just
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes.simplify import work_of

_FLOATS = np.float32, np.float64
_FOLDED: dict[str, Callable[..., object]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "convert_element_type": np.asarray,
}
# A product of so many factors stays within a few units in the last place.
_HIGHEST_POWER = 8


def key(step: Step) -> Hashable:
    if step.name in ("add", "mul"):
        return step.name, step.result.dtype, frozenset(x.identity for x in step.operands)
    return work_of(step)


def folds(step: Step) -> bool:
    """Whether a step on numbers becomes a number."""
    return step.name in _FOLDED and step.result.dtype in _FLOATS


def _constant(number: object, dtype: np.dtype) -> Value:
    return Value(dtype, (), np.asarray(number, dtype))


def _power(halves: int, x: Array) -> Array:
    if halves % 2:
        # The powers of -0 and of -inf are those of 0 and inf.
        x = jnp.where(x == -np.inf, np.inf, x)
        whole = lax.abs(lax.integer_pow(x, abs(halves) // 2) * lax.sqrt(x))
    else:
        whole = lax.integer_pow(x, abs(halves) // 2)
    return 1 / whole if halves < 0 else whole


def simpler(step: Step, _: Maker) -> Code | None:
    dtype, first, last = step.result.dtype, step.operands[0], step.operands[-1]
    if step.name == "convert_element_type" and first.dtype == dtype:
        return just(first)
    if dtype not in _FLOATS or step.reduces:
        return None
    with np.errstate(all="ignore"):
        if all(x.is_number for x in step.operands):
            function, numbers = _FOLDED.get(step.name), (x.number for x in step.operands)
            return just(_constant(function(*numbers), dtype)) if function else None
        if step.name == "mul" and factors(step):
            ones = [x.is_number and x.number == 1 for x in step.operands]
            return just(last if ones[0] else first) if any(ones) else None
        if not last.is_number:
            return None
        if step.name == "div" and np.finfo(dtype).tiny <= abs(1 / last.number) < np.inf:  # as XLA
            return jaxprs.trace(lax.mul, [first, _constant(1 / last.number, dtype)], step.source)
    halves = 2 * float(last.number) if step.name == "pow" else np.nan
    if halves.is_integer() and abs(halves) <= 2 * _HIGHEST_POWER:
        return jaxprs.trace(functools.partial(_power, int(halves)), [first], step.source)
    return None
