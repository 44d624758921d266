"""Reading a user's function as a row program: which axis of each value is which axis of the whole.

The *frame* is the shape that every value broadcasts into. Axes are matched by how the function
uses them, not by position, so `scale[:, None]` and the functions that vmap produces are read right.
An axis that a reshape splits, as for groups, is as many axes of the frame as it has parts.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.rows.program import (
    RESHAPES,
    JobStep,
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
    *("convert_element_type", "bitcast_convert_type", "jax_ops_at_most"),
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
        self._splits: list[tuple[_Axis, list[_Axis]]] = []

    def _find(self, axis: _Axis) -> _Axis:
        while axis in self._parent:
            axis = self._parent[axis]
        return axis

    def join(self, first: Iterable[_Axis], second: Iterable[_Axis]) -> None:
        for one, other in zip(first, second, strict=True):
            if self._find(one) != self._find(other):
                self._parent[self._find(other)] = self._find(one)

    def split(self, whole: _Axis, parts: list[_Axis]) -> None:
        self._splits.append((whole, parts))

    def match_splits(self) -> None:
        """Join the parts of the splits of one axis, once every step is linked."""
        for (whole, parts), (other, others) in itertools.combinations(self._splits, 2):
            if self._find(whole) == self._find(other) and _lengths(parts) == _lengths(others):
                self.join(parts, others)
        for whole, parts in self._splits:
            if self.classes([whole]) != self.classes(parts):
                raise Inexpressible(f"an axis of {_lengths([whole])[0]} that is split in two ways")

    def classes(self, axes: Iterable[_Axis]) -> list[_Axis]:
        """The class of each axis, or the classes of its parts."""
        found = []
        for root in map(self._find, axes):
            parts = next((p for whole, p in self._splits if self._find(whole) == root), None)
            found += self.classes(parts) if parts else [root]
        return found

    def of(self, value: Value) -> list[_Axis]:
        return self.classes(_long_axes(value))


def _long_axes(value: Value, without: Sequence[int] = ()) -> list[_Axis]:
    return [(value, i) for i, length in enumerate(value.shape) if length != 1 and i not in without]


def _lengths(axes: Iterable[_Axis]) -> list[int]:
    return [value.shape[i] for value, i in axes]


def _open_jobs(
    steps: Sequence[Step], outputs: Sequence[Value], implementation: Backend | None
) -> tuple[list[Step], list[Value]]:
    """Replace by their steps the jobs that reduce no row: a nested `fuse`, or a row of length 1."""
    opened: list[Step] = []
    same: dict[Value, Value] = {}
    for step in (step.reading(same) for step in steps):
        if not isinstance(step, JobStep):
            opened.append(step)
            continue
        if (own := step.implementation) not in (None, implementation):
            raise Inexpressible(f"a {step.name} that asks for implementation {own!r}")
        if step.reduced_axes and not step.job.composite:
            opened.append(step)
            continue
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in step.operands]
        inner, results = flatten(jax.make_jaxpr(step.job.definition)(*specs), step.operands)
        opened += inner
        same.update(zip(step.results, results, strict=True))
    return opened, [same.get(value, value) for value in outputs]


def _link(step: Step, axes: _Axes) -> None:
    """Join the axes of a step's operands to those of its results."""
    name = step.name
    if name not in _ELEMENTWISE and name not in RESHAPES and not step.reduces:
        raise Inexpressible(f"{name}, which is neither element-wise nor a reduction of rows")
    if any(0 in value.shape for value in (*step.operands, *step.results)):
        raise Inexpressible("an empty array")
    for x, result in itertools.product(step.operands, step.results):
        source = _long_axes(x)
        if name == "reshape":
            _link_reshape(step, axes)
        elif name == "broadcast_in_dim":
            axes.join(source, [(result, step.params["broadcast_dimensions"][i]) for _, i in source])
        elif name == "bitcast_convert_type" and x.shape != result.shape:
            raise Inexpressible(f"a bitcast from {x.dtype} to {result.dtype}")
        elif name in _ELEMENTWISE:
            axes.join(source, [(result, i) for _, i in source])
        else:
            kept = source if x.shape == result.shape else _long_axes(x, step.reduced_axes)
            axes.join(kept, _long_axes(result))


def _link_reshape(step: Step, axes: _Axes) -> None:
    """Each axis must stay, be split, or be merged from whole axes."""
    (x,), (result,) = step.operands, step.results
    if step.params.get("dimensions") is not None:
        raise Inexpressible("a reshape that transposes")
    sides = [_long_axes(x), _long_axes(result)]
    while sides[0]:
        fine, coarse = sorted(sides, key=lambda side: _lengths(side)[0])
        whole, parts = coarse.pop(0), [fine.pop(0)]
        (length,) = _lengths([whole])
        while math.prod(_lengths(parts)) < length:
            parts.append(fine.pop(0))
        if math.prod(_lengths(parts)) != length:
            raise Inexpressible(f"a reshape from {x.shape} to {result.shape}")
        if len(parts) == 1:
            axes.join([whole], parts)
        else:
            axes.split(whole, parts)


def _find_frame(steps: Sequence[Step], axes: _Axes) -> list[_Axis]:
    """The axis classes of the frame, in order, once every step is known to fit it."""
    for step in steps:
        _link(step, axes)
    axes.match_splits()
    values = [value for step in steps for value in (*step.operands, *step.results)]
    largest = max(values, key=lambda value: len(axes.of(value)))
    frame = axes.of(largest)
    for value in values:
        # Arrays of one shape that never meet can still share the kernel.
        if _lengths(own := axes.of(value)) == _lengths(frame):
            apart = [i for i, axis in enumerate(own) if axis not in frame]
            axes.join([frame[i] for i in apart], [own[i] for i in apart])
    frame = axes.of(largest)
    for value in values:
        own = axes.of(value)
        if len(set(own)) != len(own) or own != [axis for axis in frame if axis in own]:
            raise Inexpressible(f"shapes {value.shape} and {largest.shape} on unrelated axes")
    for step in steps:
        reduced = axes.classes((step.operands[0], i) for i in step.reduced_axes)
        if reduced and reduced != frame[-1:]:
            raise Inexpressible(f"{step.name} over other axes than the last one alone")
    return frame


def read(jaxpr: Any, arguments: Sequence[Any], implementation: Backend | None) -> Reading:
    """Read a jaxpr applied to `arguments` as a row program, or raise `Inexpressible`."""
    arrays = {value_of(x): x for x in arguments}
    steps, results = flatten(jaxpr, list(arrays))
    steps, results = _open_jobs(live_steps(steps, results), results, implementation)
    steps = live_steps(steps, results)
    if not steps:
        raise Inexpressible("a function that computes nothing")
    axes = _Axes()
    frame = _find_frame(steps, axes)

    for value in (value for step in steps for value in step.operands):
        is_number = isinstance(value.constant, np.ndarray | np.generic | int | float)
        if value.constant is not None and (value.shape or not is_number):
            arrays[value] = value.constant
    # A broadcast gives a value axes along which it does not vary, and is dropped from the program.
    varies = {value: set(axes.of(value)) for value in arrays}
    computed: set[Value] = set()
    for step in steps:
        along = set().union(*(varies.get(value, ()) for value in step.operands))
        if step.reduced_axes and frame[-1] not in along:
            raise Inexpressible(f"{step.name} of a value that is constant along the row")
        varies.update({value: along.intersection(axes.of(value)) for value in step.results})
        if not step.rearranges or step.operands[0] in computed:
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
        raise Inexpressible("results that only copy or repeat values")

    def framed(value: Value) -> Any:
        own = axes.of(value)
        shape = [n if axis in own else 1 for axis, n in zip(frame, _lengths(frame), strict=True)]
        return jax.numpy.reshape(arrays[value], shape or [1])

    wide = {value: bool(frame) and frame[-1] in varies[value] for value in inputs}
    return Reading(assemble(wide, steps, outputs), list(map(framed, inputs)), positions)
