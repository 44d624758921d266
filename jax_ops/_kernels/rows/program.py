"""Row programs: a traced function as a flat list of steps that fit any number of rows.

Every value is, for one row, either *wide* (one element per position of the last axis) or a single
number. Reshapes and broadcasts are gone, so the steps can be replayed on one row in a GPU kernel,
on a block of rows, or on a shard.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from jax_ops._kernels import compat, x64
from jax_ops._kernels.dispatch.job import Backend, Job
from jax_ops._kernels.dispatch.primitive import kernel_p
from jax_ops._kernels.rows import source
from jax_ops._kernels.rows.reducers import OF_BOOL, REDUCERS, Reducer

# Primitives that mean nothing but a call once gradients are out of the picture, and the parameter
# that holds the jaxpr.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "jax_ops_fused_call": "fast",
}
# Primitives that only rearrange or retype; `frame.py` checks that dropping them is sound.
RESHAPES = {
    *("broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient", "name"),
    *("pvary", "reshard"),
}


@dataclass(frozen=True, eq=False)
class Value:
    """An input, a step's result, or a `constant`. `shape` is the one it was traced with."""

    dtype: np.dtype
    shape: tuple[int, ...]
    constant: Any = None

    @property
    def number(self) -> np.ndarray:
        """A constant in its own dtype. JAX leaves some as Python numbers."""
        with np.errstate(over="ignore"):
            return np.asarray(self.constant).astype(self.dtype)


@dataclass(frozen=True, eq=False)
class Step:
    """An element-wise primitive, or one of `REDUCERS`. `source` is the stack that traced it."""

    primitive: Primitive
    params: Mapping[str, Any]
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    source: Any

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def reduces(self) -> bool:
        return self.name in REDUCERS

    @property
    def reducer(self) -> Reducer:
        return (OF_BOOL if self.result.dtype == np.bool_ else REDUCERS)[self.name]

    @property
    def axes(self) -> Sequence[int]:
        return self.params["axes"] if self.reduces else ()

    @property
    def reduced_axes(self) -> list[int]:
        """The axes longer than 1 that the step reduces, while its operand is the traced one."""
        return [axis for axis in sorted(self.axes) if self.operands[0].shape[axis] != 1]

    @property
    def rearranges(self) -> bool:
        """Whether the traced step computes nothing, as a sum over an axis of length 1."""
        return self.name in RESHAPES or (self.reduces and not self.reduced_axes)

    def at_source(self, text: str) -> str:
        """`text`, followed by the line of the user's code that this step comes from."""
        return source.at(text, self.source)

    def reading(self, same: Mapping[Value, Value]) -> Self:
        """The step with each operand that is in `same` replaced by the value it stands for."""
        return replace(self, operands=tuple(same.get(x, x) for x in self.operands))


@dataclass(frozen=True, eq=False)
class JobStep(Step):
    """One of our operators that has kernels of its own."""

    job: Job
    implementation: Backend | None

    @property
    def name(self) -> str:
        return self.job.name

    @property
    def reduces(self) -> bool:
        return True

    @property
    def axes(self) -> Sequence[int]:
        return self.job.reduced_axes(len(self.operands[0].shape))


@dataclass(frozen=True, eq=False, repr=False)
class RowProgram:
    """Steps in execution order. Constants are scalars, and every step feeds an output.

    Operands share one rank and broadcast against each other. Each result has the full leading
    shape, and a last axis of the full width if it is in `wide`, else of length 1.
    """

    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    wide: frozenset[Value]

    @functools.cached_property
    def reduces(self) -> bool:
        return any(step.reduces for step in self.steps)

    @functools.cached_property
    def values(self) -> list[Value]:
        """Inputs, constants and the results of steps."""
        used = (value for step in self.steps for value in (*step.operands, *step.results))
        return list(dict.fromkeys((*self.inputs, *used, *self.outputs)))

    @functools.cached_property
    def positions(self) -> dict[Value, int]:
        """For each value that a step makes, the number of that step."""
        return {value: i for i, step in enumerate(self.steps) for value in step.results}

    def result_shapes(self, *operands: Any) -> list[tuple[int, ...]]:
        *leading, width = jax.numpy.broadcast_shapes(*(x.shape for x in operands))
        return [(*leading, width if value in self.wide else 1) for value in self.outputs]

    def __repr__(self) -> str:
        return f"RowProgram({len(self.steps)} steps)"


def flatten(
    jaxpr: Any, arguments: Sequence[Value], caller: Any = None
) -> tuple[list[Step], list[Value]]:
    """The steps and outputs of a jaxpr applied to `arguments`, with nested calls inlined.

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
        operands, params = tuple(map(read, equation.invars)), equation.params
        stack = inherited or equation.source_info.traceback
        if equation.primitive.name in _CALLS:
            inner, results = flatten(params[_CALLS[equation.primitive.name]], operands, stack)
            steps += inner
        else:
            results = [value_of(var.aval) for var in equation.outvars]
            fields = equation.primitive, params, operands, tuple(results), stack
            steps.append(JobStep(*fields, **params) if fields[0] is kernel_p else Step(*fields))
        values.update(zip(equation.outvars, results, strict=True))
    return steps, [read(atom) for atom in jaxpr.outvars]


def value_of(array: Any, constant: Any = None) -> Value:
    return Value(array.dtype, array.shape, constant)


def live_steps(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """Those of `steps` that `outputs` depend on."""
    needed, live = set(outputs), []
    for step in reversed(steps):
        if needed.intersection(step.results):
            needed.update(step.operands)
            live.append(step)
    return live[::-1]


def assemble(
    inputs: Mapping[Value, bool], steps: Sequence[Step], outputs: Sequence[Value]
) -> RowProgram:
    """The program of these steps, without reshapes. `inputs` says of each whether it is wide."""
    same = {value: value_of(value) for value in inputs}  # a captured array is no constant now
    fresh = tuple(same.values())
    wide = {same[value] for value, is_wide in inputs.items() if is_wide}
    kept = []
    for traced in steps:
        step = traced.reading(same)
        if traced.rearranges:
            same[step.results[0]] = step.operands[0]
            continue
        kept.append(step)
        if step.reduces:
            wide.update(v for v in step.results if v.shape == traced.operands[0].shape)
        elif not wide.isdisjoint(step.operands):
            wide.update(step.results)
    outputs = tuple(same.get(value, value) for value in outputs)
    return RowProgram(fresh, tuple(live_steps(kept, outputs)), outputs, frozenset(wide))


def trace_rows(function: Callable[..., Any], matrix: jax.ShapeDtypeStruct) -> RowProgram:
    """The program of one of our own functions, which is known to work on the rows of a matrix."""
    x = value_of(matrix)
    return assemble({x: matrix.shape[-1] > 1}, *flatten(jax.make_jaxpr(function)(matrix), [x]))


def elementary(program: RowProgram) -> RowProgram:
    """`program` with each kernel job replaced by the `lax` primitives of its plain definition."""
    steps: list[Step] = []
    same: dict[Value, Value] = {}
    wide = set(program.wide)
    for step in (step.reading(same) for step in program.steps):
        if not isinstance(step, JobStep):
            steps.append(step)
            continue
        (x,) = step.operands
        with x64.mode_for([x]):
            definition = step.job.over_rows(2).definition
            inner = trace_rows(definition, jax.ShapeDtypeStruct((2, 2), x.dtype))
        steps += [part.reading({inner.inputs[0]: x}) for part in inner.steps]
        same.update(zip(step.results, inner.outputs, strict=True))
        wide |= inner.wide
    outputs = tuple(same.get(value, value) for value in program.outputs)
    return RowProgram(program.inputs, tuple(live_steps(steps, outputs)), outputs, frozenset(wide))
