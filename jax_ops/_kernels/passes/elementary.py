"""Elementary programs, which hold `lax` primitives and none of our jobs."""

from collections.abc import Callable
from typing import Any

import jax

from jax_ops._kernels.ir.jaxprs import trace
from jax_ops._kernels.ir.program import Result, RowProgram, View
from jax_ops._kernels.ir.steps import JobStep, Step, Value


def trace_rows(function: Callable[..., Any], *operands: Any) -> RowProgram:
    """The program of one of our own functions, which works on its first operand's rows."""
    inputs, frame = tuple(Value(x.dtype, x.shape) for x in operands), operands[0].shape
    steps, outputs = trace(function, inputs, None)
    kept, same = [], dict[Value, Value]()
    for step in steps:
        if step.rearranges:
            same[step.result] = step.substitute(same).operands[0]
        else:
            kept.append(step.substitute(same))
    results = tuple(Result(value.dtype, value.shape == frame) for value in outputs)
    views = tuple(View(number, {}) for number in range(len(inputs)))
    return RowProgram(inputs, views, (), tuple(outputs), results, len(frame)).with_steps(kept, same)


def elementary(program: RowProgram) -> RowProgram:
    """`program` with each kernel job replaced by the `lax` primitives of its plain definition."""
    steps: list[Step] = []
    same: dict[Value, Value] = {}
    for step in (step.substitute(same) for step in program.steps):
        if not isinstance(step, JobStep):
            steps.append(step)
            continue
        (x,) = step.operands
        inner = trace_rows(step.job.over_rows(2).definition, jax.ShapeDtypeStruct((2, 2), x.dtype))
        steps += [part.substitute({inner.inputs[0]: x}) for part in inner.steps]
        same.update(zip(step.results, inner.outputs, strict=True))
    return program.with_steps(steps, same)
