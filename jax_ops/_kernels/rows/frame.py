"""Reading a user's function as a row program: which axis of each value is which axis of the whole.

The *frame* is the shape that every value broadcasts into. Axes are matched by how the function
uses them, not by position, so `scale[:, None]` and the functions that vmap produces are read right.
An axis that a reshape splits, as for groups, is as many axes of the frame as it has parts.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_ops._kernels import compat
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.rows import source
from jax_ops._kernels.rows.axes import Axes, Axis, lengths, long_axes
from jax_ops._kernels.rows.program import (
    JobStep,
    RowProgram,
    Step,
    Value,
    assemble,
    flatten,
    live_steps,
    value_of,
)


class Inexpressible(Exception):
    """The function is no row program. Each of `args` names something that stands in the way."""


def _refuse(obstacles: Iterable[str]) -> None:
    if distinct := dict.fromkeys(obstacles):
        raise Inexpressible(*distinct)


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
        insists = step.implementation not in (None, implementation)
        if insists or (step.reduced_axes and not step.job.composite):
            opened.append(step)
            continue
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in step.operands]
        jaxpr = jax.make_jaxpr(step.job.definition)(*specs)
        inner, results = flatten(jaxpr, step.operands, step.source)
        opened += inner
        same.update(zip(step.results, results, strict=True))
    return opened, [same.get(value, value) for value in outputs]


def _link(steps: Sequence[Step], axes: Axes, implementation: Backend | None) -> Iterator[str]:
    """Link the axes of every step, and give the obstacles that a step shows by itself."""
    for step in steps:
        if isinstance(step, JobStep) and step.implementation not in (None, implementation):
            own = step.implementation
            yield step.at_source(f"a {step.name} that asks for implementation {own!r}")
        elif obstacle := _odd_type(step) or axes.link(step):
            yield step.at_source(obstacle)
        elif step.reduced_axes and step.reduced_axes != [long_axes(step.operands[0])[-1][1]]:
            yield _not_a_row(step)
    yield from axes.match_splits()


def _odd_type(step: Step) -> str | None:
    for x in (*step.operands, *step.results):
        if not isinstance(x.dtype, np.dtype):
            return f"{step.name} of {x.dtype}"
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            return f"{step.name} of the symbolic shape {x.shape}"
    return None


def _side_effects(jaxpr: Any) -> list[str]:
    equations = compat.open_jaxpr(jaxpr)[0].eqns
    return [source.at("side effects", e.source_info.traceback) for e in equations if e.effects]


def _complex_steps(steps: Sequence[Step]) -> list[str]:
    """A row program may hold these, but no kernel does, so they would be the next obstacle."""
    found = ((step, x.dtype) for step in steps for x in step.results)
    return [s.at_source(f"{s.name} of {dtype}") for s, dtype in found if "complex" in str(dtype)]


def _not_a_row(step: Step) -> str:
    return step.at_source(f"{step.name} over other axes than the last one alone")


def _find_frame(steps: Sequence[Step], axes: Axes) -> list[Axis]:
    """The axis classes of the frame, in order, once every step is known to fit it."""
    # Each value, with the first step that uses or makes it.
    values = {
        x: step for step in reversed(steps) for x in reversed((*step.operands, *step.results))
    }
    largest = max(reversed(values), key=lambda value: len(axes.of(value)))
    frame = axes.of(largest)
    for value in reversed(values):
        # Arrays of one shape that never meet can still share the kernel.
        if lengths(own := axes.of(value)) == lengths(frame):
            apart = [i for i, axis in enumerate(own) if axis not in frame]
            axes.join([frame[i] for i in apart], [own[i] for i in apart])
    frame = axes.of(largest)

    def fits(own: list[Axis]) -> bool:
        return len(set(own)) == len(own) and own == [axis for axis in frame if axis in own]

    _refuse(
        values[x].at_source(f"shapes {x.shape} and {largest.shape} on unrelated axes")
        for x in reversed(values)
        if not fits(axes.of(x))
    )
    reduced = {s: axes.classes((s.operands[0], i) for i in s.reduced_axes) for s in steps}
    _refuse(_not_a_row(step) for step in steps if reduced[step] not in ([], frame[-1:]))
    return frame


def read(jaxpr: Any, arguments: Sequence[Any], implementation: Backend | None) -> Reading:
    """Read a jaxpr applied to `arguments` as a row program, or raise `Inexpressible`."""
    arrays = {value_of(x): x for x in arguments}
    steps, results = flatten(jaxpr, list(arrays))
    steps, results = _open_jobs(live_steps(steps, results), results, implementation)
    steps = live_steps(steps, results)
    axes = Axes()
    if obstacles := [*_side_effects(jaxpr), *_link(steps, axes, implementation)]:
        _refuse([*obstacles, *_complex_steps(steps)])
    if not steps:
        raise Inexpressible("a function that computes nothing")
    frame = _find_frame(steps, axes)

    for value in (value for step in steps for value in step.operands):
        is_number = isinstance(value.constant, np.ndarray | np.generic | int | float)
        if value.constant is not None and (value.shape or not is_number):
            arrays[value] = value.constant
    # A broadcast gives a value axes along which it does not vary, and is dropped from the program.
    varies = {value: set(axes.of(value)) for value in arrays}
    computed: set[Value] = set()
    obstacles = []
    for step in steps:
        along = set().union(*(varies.get(value, ()) for value in step.operands))
        if step.reduced_axes and frame[-1] not in along:
            obstacles.append(
                step.at_source(f"{step.name} of a value that is constant along the row")
            )
        varies.update({value: along.intersection(axes.of(value)) for value in step.results})
        if not step.rearranges or step.operands[0] in computed:
            computed.update(step.results)
    _refuse(obstacles)

    positions = [
        position
        for position, value in enumerate(results)
        if value in computed and varies[value] == {*axes.of(value), *frame[:-1]}
    ]
    outputs = [results[position] for position in positions]
    steps = live_steps(steps, outputs)
    used = {value for step in steps for value in step.operands}
    inputs = [value for value in arrays if value in used]
    if not inputs:
        raise Inexpressible("results that only copy or repeat values")

    def framed(value: Value) -> Any:
        own = axes.of(value)
        shape = [n if axis in own else 1 for axis, n in zip(frame, lengths(frame), strict=True)]
        return jax.numpy.reshape(arrays[value], shape or [1])

    wide = {value: bool(frame) and frame[-1] in varies[value] for value in inputs}
    return Reading(assemble(wide, steps, outputs), list(map(framed, inputs)), positions)
