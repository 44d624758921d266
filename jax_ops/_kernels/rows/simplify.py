"""Dropping the steps that only XLA needs, for a compiler that rounds where it is told to."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.rows.program import RowProgram, Step, Value, live_steps

_PASS_NAN_ON = {"add", "sub", "mul", "div"}


def without_guards(program: RowProgram) -> RowProgram:
    """An elementary program without idle casts and selects, as are those of `xla/rounding.py`.

    A value that was wide may become a constant, or one with a number for each row.
    """
    made_by: dict[Value, Step] = {}
    same: dict[Value, Value] = {}
    for step in (step.reading(same) for step in program.steps):
        if equal := _equal_value(step, made_by):
            same[step.result] = equal
        else:
            made_by[step.result] = _without_widening(step, made_by) or step
    outputs = tuple(same.get(value, value) for value in program.outputs)
    steps = tuple(live_steps(list(made_by.values()), outputs))
    wide = program.wide | {same[value] for value in program.wide if value in same}
    return RowProgram(program.inputs, steps, outputs, wide)


def _equal_value(step: Step, made_by: dict[Value, Step]) -> Value | None:
    """A constant or an earlier value that the step's result always equals, or None."""
    first, *others = step.operands
    dtype = step.result.dtype
    if step.name == "jax_ops_at_most":
        return Value(dtype, (), False)
    if step.name == "convert_element_type":
        if first.dtype == dtype:
            return first
        if first.constant is not None and dtype == np.float32:
            return Value(dtype, (), first.number)
    if step.name == "select_n" and first.dtype == np.bool_ and len(others) == 2:
        no, yes = others
        if first.constant is not None:
            return yes if first.constant else no
        if _is_nan(yes) and _implies_nan(first, no, made_by):
            return no
    return None


def _without_widening(step: Step, made_by: dict[Value, Step]) -> Step | None:
    """For a cast back from a sine that was taken in float32, the sine of the narrow value."""
    sine = made_by.get(step.operands[0]) if step.name == "convert_element_type" else None
    if not sine or sine.name not in ("sin", "cos") or sine.result.dtype != np.float32:
        return None
    cast = made_by.get(sine.operands[0])
    if not cast or cast.name != step.name or cast.operands[0].dtype != step.result.dtype:
        return None
    is_narrow = step.result.dtype in (np.float16, jnp.bfloat16)
    return replace(sine, operands=cast.operands, results=step.results) if is_narrow else None


def _is_nan(value: Value) -> bool:
    return value.constant is not None and bool(value.number != value.number)


def _implies_nan(condition: Value, value: Value, made_by: dict[Value, Step]) -> bool:
    """Whether the condition only asks if `value`, or an operand that it inherits from, is NaN."""
    maker = made_by.get(value)
    sources = {value, *(maker.operands if maker and maker.name in _PASS_NAN_ON else ())}
    either = made_by.get(condition)
    tests = map(made_by.get, either.operands if either and either.name == "or" else [condition])
    return all(
        test and test.name == "ne" and any(_alike(x, *test.operands) for x in sources)
        for test in tests
    )


def _alike(*values: Value) -> bool:
    """Whether these are one value. Each use of a constant is a `Value` of its own."""
    keys = {x if x.constant is None else (x.dtype, x.number.tobytes()) for x in values}
    return len(keys) == 1
