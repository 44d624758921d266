"""Elementary programs, which hold `lax` primitives and none of our jobs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from jax_ops._kernels.ir.jaxprs import trace
from jax_ops._kernels.ir.program import Result, RowProgram, View
from jax_ops._kernels.ir.rewrite import Code, Maker, just, rewrite
from jax_ops._kernels.ir.steps import JobStep, Step, Value


def trace_rows(function: Callable[..., Any], *operands: Any) -> RowProgram:
    """The program of one of our own functions, which works on its first operand's rows."""
    inputs, frame = tuple(Value(x.dtype, x.shape) for x in operands), operands[0].shape
    steps, outputs = trace(function, inputs, None)
    results = tuple(Result(value.dtype, value.shape == frame) for value in outputs)
    views = tuple(View(number, {}) for number in range(len(inputs)))
    traced = RowProgram(inputs, views, tuple(steps), tuple(outputs), results, len(frame))
    idle = {step.result for step in steps if step.rearranges}  # which the traced shapes show
    return traced.rewritten(lambda step, _: just(step.operands[0]) if step.result in idle else None)


def elementary(program: RowProgram) -> RowProgram:
    """`program` with each kernel job replaced by the `lax` primitives of its plain definition."""
    return program.rewritten(_definition)


def _definition(step: Step, _: Maker) -> Code | None:
    if not isinstance(step, JobStep):
        return None
    (x,) = step.operands
    inner = trace_rows(step.job.over_rows(2).definition, jax.ShapeDtypeStruct((2, 2), x.dtype))
    steps = [replace(part, source=step.source) for part in inner.steps]
    return rewrite(Code(steps, inner.outputs), same={inner.inputs[0]: x})
