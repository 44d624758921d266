"""Reading a user's function as a row program: which axis of each value is which axis of the whole.

The *frame* is the shape that every value broadcasts into. Axes are matched by how the function
uses them, not by position, so `scale[:, None]` and the functions that vmap produces are read right.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_ops._kernels.program import (
    RESHAPES,
    RowProgram,
    Step,
    Value,
    assemble,
    flatten,
    live_steps,
    value_of,
)

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "one_minus_square", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "tanh", "sinh", "cosh", "asin", "acos", "atan", "atan2"),
    *("round", "floor", "ceil", "is_finite", "eq", "ne", "lt", "le", "gt", "ge", "select_n"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("convert_element_type", "bitcast_convert_type"),
}

_Axis = tuple[Value, int]


class Inexpressible(Exception):
    """The function is no row program. The message names what stands in the way."""


@dataclass(frozen=True)
class Reading:
    """A function as a row program.

    `operands` are the arguments and captured arrays that the program reads, reshaped to the frame's
    rank. `positions` says which of the function's results the program's outputs are; the others
    (constants, inputs passed through, results smaller than one value per row) are left to XLA.
    """

    program: RowProgram
    operands: list[Any]
    positions: list[int]


class _Axes:
    """Classes of axes that run together (a union-find). Axes of length 1 belong to none."""

    def __init__(self) -> None:
        self._parent: dict[_Axis, _Axis] = {}

    def find(self, axis: _Axis) -> _Axis:
        while axis in self._parent:
            axis = self._parent[axis]
        return axis

    def join(self, first: _Axis, second: _Axis) -> None:
        if first[0].shape[first[1]] != 1 and self.find(first) != self.find(second):
            self._parent[self.find(second)] = self.find(first)

    def of(self, value: Value) -> list[_Axis]:
        return [self.find((value, axis)) for axis in _long_axes(value)]


def _long_axes(value: Value, without: Sequence[int] = ()) -> list[int]:
    return [i for i, length in enumerate(value.shape) if length != 1 and i not in without]


def _reduced_axes(step: Step) -> list[int]:
    x = step.operands[0]
    job = step.params.get("job")
    axes = job.reduced_axes(len(x.shape)) if job else step.params["axes"]
    return [axis for axis in axes if x.shape[axis] != 1]


def _name(step: Step) -> str:
    return step.params["job"].name if "job" in step.params else step.primitive.name


def _link(step: Step, axes: _Axes) -> None:
    """Join the axes of a step's operands to those of its results."""
    name = step.primitive.name
    if name not in _ELEMENTWISE and name not in RESHAPES and not step.reduces:
        raise Inexpressible(f"{name}, which is neither element-wise nor a reduction of rows")
    if name == "reshape" and step.params.get("dimensions") is not None:
        raise Inexpressible("a reshape that transposes")
    for x in step.operands:
        for result in step.results:
            if name == "broadcast_in_dim":
                pairs = list(enumerate(step.params["broadcast_dimensions"]))
            elif len(x.shape) == len(result.shape) and name != "reshape":
                pairs = [(axis, axis) for axis in _long_axes(result)]
            elif name in _ELEMENTWISE and not x.shape and name != "bitcast_convert_type":
                pairs = []
            else:
                kept = _long_axes(x, _reduced_axes(step) if step.reduces else ())
                if [x.shape[i] for i in kept] != [n for n in result.shape if n != 1]:
                    raise Inexpressible(f"a {name} from {x.shape} to {result.shape}")
                pairs = list(zip(kept, _long_axes(result), strict=True))
            for source, target in pairs:
                axes.join((x, source), (result, target))


def _find_frame(steps: Sequence[Step], outputs: Sequence[Value], axes: _Axes) -> list[_Axis]:
    """The axis classes of the frame, in order, once every step is known to fit it."""
    for step in steps:
        _link(step, axes)
    for output in outputs:
        # Results of one shape that share no operand can still share the kernel.
        twin = next(value for value in outputs if value.shape == output.shape)
        if not set(axes.of(twin)) & set(axes.of(output)):
            for axis in _long_axes(output):
                axes.join((twin, axis), (output, axis))
    values = [value for step in steps for value in (*step.operands, *step.results)]
    if any(0 in value.shape for value in values):
        raise Inexpressible("an empty array")
    largest = max(values, key=lambda value: len(_long_axes(value)))
    frame = axes.of(largest)
    for value in values:
        own = axes.of(value)
        if len(set(own)) != len(own) or own != [axis for axis in frame if axis in own]:
            raise Inexpressible(f"shapes {value.shape} and {largest.shape} on unrelated axes")
    for step in filter(lambda step: step.reduces, steps):
        x = step.operands[0]
        reduced = [axes.find((x, axis)) for axis in _reduced_axes(step)]
        if reduced != frame[-1:] and (reduced or "job" in step.params):
            raise Inexpressible(f"{_name(step)} over other axes than the last one alone")
    return frame


def read(jaxpr: Any, arguments: Sequence[Any]) -> Reading:
    """Read a jaxpr applied to `arguments` as a row program, or raise `Inexpressible`."""
    arrays = {value_of(x): x for x in arguments}
    steps, results = flatten(jaxpr, list(arrays))
    steps = live_steps(steps, results)
    if not steps:
        raise Inexpressible("a function that computes nothing")
    axes = _Axes()
    frame = _find_frame(steps, results, axes)

    # A broadcast gives a value axes along which it does not vary, and is dropped from the program.
    for value in (value for step in steps for value in step.operands):
        if value.constant is not None and (
            value.shape or not isinstance(value.constant, np.ndarray | np.generic | int | float)
        ):
            arrays[value] = value.constant
    varies = {value: set(axes.of(value)) for value in arrays}
    computed: set[Value] = set()
    for step in steps:
        along = set().union(*(varies.get(value, ()) for value in step.operands))
        if step.reduces and _reduced_axes(step) and frame[-1] not in along:
            raise Inexpressible(f"{_name(step)} of a value that is constant along the row")
        varies.update({value: along.intersection(axes.of(value)) for value in step.results})
        if step.primitive.name not in RESHAPES or step.operands[0] in computed:
            computed.update(step.results)

    positions = [
        position
        for position, value in enumerate(results)
        if value in computed and varies[value] == {*axes.of(value), *frame[:-1]}
    ]
    outputs = [results[position] for position in positions]
    steps = live_steps(steps, outputs)
    inputs = [value for value in arrays if any(value in step.operands for step in steps)]
    if not inputs:
        raise Inexpressible("results that do not vary from row to row")

    def framed(value: Value) -> Any:
        own = axes.of(value)
        shape = [axis[0].shape[axis[1]] if axis in own else 1 for axis in frame]
        return arrays[value].reshape(shape or [1])

    wide = {value: bool(frame) and frame[-1] in varies[value] for value in inputs}
    return Reading(assemble(wide, steps, outputs), list(map(framed, inputs)), positions)
