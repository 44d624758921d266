"""Reading steps as one row program, with the small work that XLA does before and after it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax

from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend.axes import not_basic
from jax_ops._kernels.frontend.builder import Builder, Operand
from jax_ops._kernels.frontend.decompose import Decomposition, odd_type
from jax_ops._kernels.frontend.frame import (
    NO_SUCH_ROW,
    Frame,
    Inexpressible,
    Obstacle,
    Unrelated,
    find_frame,
    refuse,
)
from jax_ops._kernels.frontend.narrowing import narrowed
from jax_ops._kernels.frontend.storage import Stored
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.jaxprs import FUSED_CALL
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.steps import JobStep, Step, Value, inputs_of, live_steps
from jax_ops._kernels.passes import inexact


class Mistyped(Exception):
    """On a mesh a job's results all vary as all its operands do. Those in `args` should not."""


@dataclass(frozen=True)
class Reading:
    """The `steps` that make `outputs`, of which a program makes the values in `stored`."""

    steps: Sequence[Step]
    outputs: Sequence[Value]
    program: RowProgram
    operands: Sequence[Operand]
    stored: dict[Value, Stored]

    def prepare(self, arrays: dict[Value, Any]) -> list[Array]:
        """The program's operands, from the inputs of the steps."""
        return [make(lambda x: jaxprs.run(self.steps, arrays, [x])[0]) for make in self.operands]

    def finish(self, arrays: dict[Value, Any], results: Sequence[Array]) -> list[Array]:
        """The outputs, from the inputs and the program's results."""
        made = {
            value: typed_like(value.aval, stored.from_common(x, value.shape))
            for (value, stored), x in zip(self.stored.items(), results, strict=True)
        }
        if mistyped := [value for value, x in made.items() if jax.typeof(x) != value.aval]:
            raise Mistyped(*mistyped)
        return jaxprs.run(self.steps, arrays | made, self.outputs)


def typed_like(aval: Any, x: Array) -> Array:
    """`x`, weakly typed if `aval` is, as `where(c, 1.0, 0.0)` is."""
    if not aval.weak_type:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def insists_on(step: Step, implementation: Backend | None) -> Backend | None:
    """The back end that one of our operators asks for, if it is another than `implementation`."""
    own = step.params["compiler"].implementation if step.name == FUSED_CALL else None
    own = step.implementation if isinstance(step, JobStep) else own
    return None if own == implementation else own


def joins(implementation: Backend | None) -> Callable[[Step], bool]:
    """Says of a call whether it becomes a part of a chain with this implementation."""
    return lambda step: not insists_on(step, implementation)


def is_known(step: Step, implementation: Backend | None) -> bool:
    """Whether nothing in the step alone keeps it out of a row program."""
    if any(_odd_steps([step], implementation)):
        return False
    return step.kind is not Kind.FOREIGN or step.reduces


def foreign_steps(steps: Sequence[Step], implementation: Backend | None) -> Iterator[Obstacle]:
    """The obstacles that show without any reading."""
    for step in steps:
        if not is_known(step, implementation):
            yield next(_odd_steps([step], implementation), Obstacle(not_basic(step), step))


def _odd_steps(steps: Sequence[Step], implementation: Backend | None) -> Iterator[Obstacle]:
    for step in steps:
        if own := insists_on(step, implementation):
            name = "fuse" if step.name == FUSED_CALL else step.name
            yield Obstacle(f"a {name} that asks for implementation {own!r}", step)
        elif why := odd_type(step):
            yield Obstacle(why, step)
        elif not all(x.size for x in step.values):
            yield Obstacle("an empty array", step)
        elif step.name == "iota" and step.result.shape[step.params["dimension"]] >= 2**31:
            yield Obstacle("an iota too long for 32 bits", step)


def _frame_of(
    steps: Sequence[Step],
    outputs: Sequence[Value],
    given: Collection[Value],
    opened: Collection[Step],
    own: Backend | None,
    has_room: Callable[[int], bool],
    strided: int | None,
) -> tuple[Decomposition, Frame]:
    decomposed = Decomposition(steps, given, opened, has_room)
    decomposed.steps = live_steps(decomposed.steps, outputs)
    refuse([NO_SUCH_ROW] if strided is not None and decomposed.slicer.windows else [])
    separable = {x for step in steps for x in step.results}

    def found() -> Frame:
        odd = {obstacle.step: obstacle for obstacle in _odd_steps(decomposed.steps, own)}
        return find_frame(decomposed.steps, odd, separable, given, strided)

    try:
        try:
            frame = found()
        except Unrelated:
            decomposed.unshare(outputs)
            frame = found()
    except Inexpressible as error:
        # A row program may hold complex numbers, but no kernel does, so they would come next.
        typed = ((s, x.dtype) for s in steps for x in s.results if "complex" in str(x.dtype))
        hints = (Obstacle(step.at_source(f"{step.name} of {dtype}")) for step, dtype in typed)
        traced_as = (o._replace(step=decomposed.origins.get(o.step)) for o in error.args)
        raise type(error)(*traced_as, *hints) from None
    return decomposed, frame


def read(
    steps: Sequence[Step],
    outputs: Sequence[Value],
    implementation: Backend | None,
    given: Collection[Value] = (),
    has_room: Callable[[int], bool] = lambda _: True,
    strided: int | None = None,
) -> Reading:
    """Read the steps that make `outputs` as a row program, or raise `Inexpressible`.

    XLA computes the `given` values. It also gives the program any inexact one that both need.
    `strided` is as in `find_frame`.
    """
    steps = live_steps(steps, outputs)
    refuse([] if steps else [Obstacle("a function that computes nothing")])
    options = implementation, has_room, strided
    decomposed, frame = _frame_of(steps, outputs, given, (), *options)
    jobs = (step for step in decomposed.steps if isinstance(step, JobStep))
    if opened := {step for step in jobs if not frame.keeps_job(step)}:
        decomposed, frame = _frame_of(steps, outputs, given, opened, *options)
    by_column = _column_reductions(frame, decomposed.steps)
    made = _made_by_kernel(frame, steps, decomposed.steps, outputs, by_column)
    refuse([] if made else [Obstacle("results that only copy or repeat values")])
    if twice := _computed_twice(steps, outputs, decomposed, frame, made):
        if narrow := narrowed(steps):
            return read(narrow, outputs, implementation, given, has_room, strided)
        return read(steps, outputs, implementation, {*given, *twice}, has_room, strided)
    builder = Builder(frame, decomposed.steps, decomposed.slicer.windows, made, by_column)
    stored = {value: builder.storage.of(value) for value in made}
    return Reading(steps, outputs, builder.program, builder.operands, stored)


def _computed_twice(
    steps: Sequence[Step],
    outputs: Sequence[Value],
    decomposed: Decomposition,
    frame: Frame,
    made: Sequence[Value],
) -> list[Value]:
    """The inexact values of the program that XLA would compute too, before it or after it."""
    program, slicer = live_steps(decomposed.steps, made, frame.early), decomposed.slicer
    taken = (slicer.windows[x].array if x in slicer.windows else x for x in inputs_of(program))
    in_xla = [*live_steps(steps, taken), *live_steps(steps, outputs, set(made))]
    if not any(map(inexact.may_differ, in_xla)):
        return []
    computed = {slicer.wholes.get(x, x) for step in program for x in step.results}
    in_kernel = [step for step in steps if not computed.isdisjoint(step.results)]
    twice = inexact.in_two_places(inexact.numbered(steps), [in_kernel], in_xla)
    return [x for step in in_kernel if step in twice for x in step.results]


def _column_reductions(frame: Frame, steps: Sequence[Step]) -> dict[Value, Step]:
    """The reductions of whole rows over leading axes, by their results and by copies of those."""
    by_column: dict[Value, Step] = {}
    for step in steps:
        x = step.operands[0] if step.operands else None
        if step.rearranges and x in by_column and frame.axes.of(step.result) == frame.axes.of(x):
            by_column[step.result] = by_column[x]
        elif x and frame.reduced(step) & frame.leading and frame.varies[x] == {*frame.order}:
            is_last = x not in frame.late and step.results[0] in frame.late
            by_column |= {step.result: step} if is_last and step.reducer.in_chunks else {}
    return by_column


def _made_by_kernel(
    frame: Frame,
    original: Sequence[Step],
    steps: Sequence[Step],
    outputs: Sequence[Value],
    by_column: Collection[Value],
) -> list[Value]:
    """The last values on the way to `outputs` that reduce columns, or differ by row."""
    computed: set[Value] = set()
    for step in steps:
        if step.operands and (not step.rearranges or step.operands[0] in computed):
            computed.update(set(step.results) - frame.early)

    def fills_frame(x: Value) -> bool:
        rows = frame.leading - frame.groups if x in frame.over_groups else frame.leading
        return x not in frame.late and rows <= frame.varies[x] == frame.of(x)

    needed, made = set(outputs), set()
    for step in reversed(original):
        for value in needed.intersection(step.results) - frame.early:
            if value in by_column or (value in computed and fills_frame(value)):
                made.add(value)
            else:
                needed.update(step.operands)
    return [x for step in original for x in step.results if x in made]
