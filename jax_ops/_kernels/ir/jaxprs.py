"""From a jaxpr to a flat list of steps, and back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jax_ops._kernels import compat, x64
from jax_ops._kernels.dispatch.job import RowJob
from jax_ops._kernels.dispatch.primitive import kernel_p
from jax_ops._kernels.ir import source
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import JobStep, Step, Value, instead_of, live_steps, value_of

FUSED_CALL, HI_CALL = "jax_ops_fused_call", "call_hi_primitive"
_SOLVE = "custom_linear_solve"
# Primitives that mean nothing but a call once gradients are out of the picture, and the parameter
# that holds the jaxpr.
CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "eval_jaxpr": compat.EVALUATED,
    FUSED_CALL: "call_jaxpr",
}
# The other primitives that only run other code, and their parameters that hold it.
BODIES = {
    **dict.fromkeys(("scan", "shard_map"), ("jaxpr",)),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}


def _is_call(step: Step) -> bool:
    if step.name == HI_CALL:  # its values may be of types that only it can take apart
        return all(isinstance(x.aval, jax.core.ShapedArray) for x in step.values)
    return step.name in CALLS or step.name == _SOLVE


def _called(step: Step) -> tuple[Any, Sequence[Value]]:
    """What a call runs, and on which operands. A linear solve has more, for its derivatives."""
    if step.name != _SOLVE:
        return body_of(step.equation), step.operands
    counts = step.params["const_lengths"]
    own = step.operands[counts.matvec + counts.vecmat :][: counts.solve]
    return step.params["jaxprs"].solve, (*own, *step.operands[sum(counts) :])


def body_of(call: Any) -> Any:
    """The jaxpr that the equation of a call runs."""
    name = call.primitive.name
    return compat.expanded(call) if name == HI_CALL else call.params[CALLS[name]]


def bodies_of(name: str, params: Mapping[str, Any]) -> list[Any]:
    """The jaxprs that control flow runs."""
    held = (params[key] for key in BODIES.get(name, ()))
    return [body for own in held for body in (own if isinstance(own, tuple) else [own])]


def inputs_for(jaxpr: Any) -> list[Value]:
    """A new value for each argument of a jaxpr."""
    return [value_of(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars]


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr and of the calls in it."""
    for equation in compat.open_jaxpr(jaxpr)[0].eqns:
        yield equation
        if equation.primitive.name in CALLS:
            yield from equations_in(body_of(equation))


def flatten(
    jaxpr: Any,
    arguments: Sequence[Value],
    caller: Any = None,
    opens: Callable[[Step], bool] = lambda _: True,
) -> Code:
    """The steps and outputs of a jaxpr applied to `arguments`, with the calls it `opens` inlined.

    A library function is traced once for all its callers, so its steps get the stack of `caller`.
    """
    jaxpr, constants = compat.open_jaxpr(jaxpr)
    inherited = None if source.is_users(jaxpr.debug_info.func_filename) else caller
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, constant in zip(jaxpr.constvars, constants, strict=True):
        values[var] = value_of(var.aval, constant)

    def read(atom: Any) -> Value:
        return value_of(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

    steps: list[Step] = []
    for equation in jaxpr.eqns:
        if not (equation.outvars or equation.effects):
            continue
        operands, params = tuple(map(read, equation.invars)), equation.params
        stack = inherited or equation.source_info.traceback
        results: Sequence[Value] = [value_of(var.aval) for var in equation.outvars]
        fields = equation.primitive, params, operands, tuple(results), stack
        if equation.primitive is kernel_p and isinstance(params["job"], RowJob):
            step: Step = JobStep(*fields, **params, equation=equation)
        else:
            step = Step(*fields, equation=equation)
        if _is_call(step) and opens(step):
            own = None if step.name == FUSED_CALL else stack
            inner, results = flatten(*_called(step), own, opens)
            steps += inner
        else:
            steps.append(step)
        values.update(zip(equation.outvars, results, strict=True))
    return Code(steps, [read(atom) for atom in jaxpr.outvars])


def in_order(code: Code) -> Code:
    """The same code, in which each side effect needs the one before, and the outputs the last.

    Such a step gets a *token* as its first operand and as its last result.
    """
    steps, token = [], Value(np.dtype(bool), (), False)
    for step in code.steps:
        if step.acts:
            before, token = token, Value(token.dtype)
            step = replace(step, operands=(before, *step.operands), results=(*step.results, token))
        steps.append(step)
    return Code(steps, [*code.outputs, token])


def trace(function: Callable[..., Any], operands: Sequence[Value], caller: Any) -> Code:
    """The steps and outputs of one of our own functions, applied to `operands`."""
    with x64.mode_for(operands):
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        steps, outputs = flatten(jax.make_jaxpr(lambda *xs: function(*xs))(*specs), operands)
    return Code([replace(step, source=caller, keeps_nan=True) for step in steps], outputs)


def opened(step: Step, opens: Callable[[Step], bool]) -> list[Step]:
    """The steps inside a call that it `opens`, or else the step alone."""
    if step.acts or not (_is_call(step) and opens(step)):
        return [step]
    return instead_of(step, *flatten(*_called(step), step.source, opens))


def run(steps: Sequence[Step], arrays: dict[Value, Any], outputs: Sequence[Value]) -> list[Any]:
    """Bind the steps that `outputs` still need, and add what they make to `arrays`."""
    for step in live_steps(steps, outputs, arrays):
        results = [arrays.get(x, x.constant) for x in step.operands]
        if step.equation is not None:
            tokens = len(step.operands) - len(step.equation.invars)
            results = compat.bind_again(step.equation, results[tokens:], step.source)
            results += [None] * tokens
        for value, array in zip(step.results, results, strict=True):
            arrays.setdefault(value, array)
    return [arrays.get(x, x.constant) for x in outputs]


def as_jaxpr(steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value]) -> Any:
    """The closed jaxpr that makes `outputs` from `inputs`. A token among them is left out."""

    def function(*arrays: Any) -> list[Any]:
        results = run(steps, dict(zip(inputs, arrays, strict=True)), outputs)
        return [x for x, value in zip(results, outputs, strict=True) if value.aval is not None]

    with x64.mode_for(x for step in steps for x in step.values):
        return jax.make_jaxpr(function)(*(x.aval for x in inputs))
