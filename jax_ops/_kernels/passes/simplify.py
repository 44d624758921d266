"""Dropping the steps that only XLA needs, for a compiler that rounds where it is told to."""

from collections.abc import Hashable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._kernels import compat
from jax_ops._kernels.ir.facts import Trait
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.rewrite import Code, Maker, just
from jax_ops._kernels.ir.steps import Step, Value


@compat.weakref_lru_cache
def without_opaque(program: RowProgram) -> RowProgram:
    """An elementary program without `opaque` and the selects that it feeds.

    A value that was wide may become a constant, or one with a number for each row.
    """
    return program.rewritten(_seen_through, work_of)


@compat.weakref_lru_cache
def without_guards(program: RowProgram) -> RowProgram:
    """Such a program without idle casts and the selects of `rounded`, which keep off an FMA."""
    return program.rewritten(
        lambda step, maker: _unguarded(step, maker) or _without_widening(step, maker), work_of
    )


def as_choice(step: Step, maker: Maker) -> Code | None:
    """`x * mask` as `where(mask, x, 0)`. In `jnp` too that is 0 for an infinity under the mask."""
    if step.name != "mul" or not jnp.issubdtype(step.result.dtype, jnp.floating):
        return None
    for x, factor in (step.operands, step.operands[::-1]):
        cast, dtype = maker(factor), step.result.dtype
        is_mask = cast and cast.name == "convert_element_type" and cast.operands[0].dtype == bool
        if cast and is_mask and x.dtype == dtype:
            operands = cast.operands[0], Value(dtype, (), np.zeros((), dtype)), x
            choice = Step(lax.select_n_p, {}, operands, step.results, step.source)
            return Code([choice], step.results)
    return None


def work_of(step: Step) -> Hashable:
    """What two steps share if they give the same result. A derivative repeats many."""
    params = tuple(x for x in step.params.items() if x[0] != "axes" and "sharding" not in x[0])
    operands = (x.identity for x in step.operands)
    return step.name, params, step.over_groups, step.result.dtype, *operands


def _is_choice(step: Step) -> bool:
    return (
        step.name == "select_n" and len(step.operands) == 3 and step.operands[0].dtype == np.bool_
    )


def _seen_through(step: Step, _: Maker) -> Code | None:
    first, *others = step.operands
    if step.name == "jax_ops_opaque":
        return just(first)
    if step.name == "and" and others[0].constant is not None and not others[0].constant:
        return just(others[0])
    if _is_choice(step) and first.constant is not None:
        return just(others[bool(first.constant)])
    return None


def _unguarded(step: Step, maker: Maker) -> Code | None:
    first, *others = step.operands
    dtype = step.result.dtype
    if step.name == "convert_element_type":
        if first.dtype == dtype:
            return just(first)
        if first.constant is not None and dtype == np.float32:
            return just(Value(dtype, (), first.number))
    if _is_choice(step) and _is_nan(others[1]) and _implies_nan(first, others[0], maker):
        return just(others[0])
    return None


def _without_widening(step: Step, maker: Maker) -> Code | None:
    """For a cast back from a sine that was taken in float32, the sine of the narrow value."""
    sine = maker(step.operands[0]) if step.name == "convert_element_type" else None
    if not sine or sine.name not in ("sin", "cos") or sine.result.dtype != np.float32:
        return None
    cast = maker(sine.operands[0])
    if not cast or cast.name != step.name or cast.operands[0].dtype != step.result.dtype:
        return None
    is_narrow = step.result.dtype in (np.float16, jnp.bfloat16)
    narrow = replace(sine, operands=cast.operands, results=step.results)
    return Code([narrow], step.results) if is_narrow else None


def _is_nan(value: Value) -> bool:
    return value.constant is not None and bool(value.number != value.number)


def _implies_nan(condition: Value, value: Value, maker: Maker) -> bool:
    """Whether the condition only asks if `value`, or an operand that it inherits from, is NaN."""
    made = maker(value)
    sources = {value, *(made.operands if made and made.has(Trait.PASSES_NAN) else ())}
    either = maker(condition)
    tests = map(maker, either.operands if either and either.name == "or" else [condition])
    return all(
        test and test.name == "ne" and any(_alike(x, *test.operands) for x in sources)
        for test in tests
    )


def _alike(*values: Value) -> bool:
    return len({x.identity for x in values}) == 1
