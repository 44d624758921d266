"""Making the row program of steps that fit a frame: each part of an array becomes a value."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import accumulating_dtype
from jax_ops._kernels.frontend.axes import Axis, classes, lengths
from jax_ops._kernels.frontend.frame import Frame
from jax_ops._kernels.frontend.moves import Move
from jax_ops._kernels.frontend.storage import Storage
from jax_ops._kernels.frontend.windows import Window
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.program import Result, RowProgram, View, in_memory, part_slices
from jax_ops._kernels.ir.reducers import MAX
from jax_ops._kernels.ir.steps import JobStep, Step, Value, inputs_of, live_steps
from jax_ops._kernels.xla.replay import viewed

# Which part is meant along each axis of parts.
_At = dict[Axis, int]
# Makes an operand of the program, given a way to get any of the function's arrays.
Operand = Callable[[Callable[[Value], Any]], Array]
_INT = np.dtype(np.int32)


class _Input(NamedTuple):
    operand: Operand
    slices: Mapping[int, slice]
    axes: list[Axis]


def _each(parts: Sequence[Axis]) -> Iterator[_At]:
    for numbers in itertools.product(*map(range, lengths(parts))):
        yield dict(zip(parts, numbers, strict=True))


class Builder:
    """The program that makes `outputs`, some of them `column_reductions`, and its `operands`."""

    def __init__(
        self,
        frame: Frame,
        steps: Sequence[Step],
        windows: Mapping[Value, Window],
        outputs: Sequence[Value],
        column_reductions: Mapping[Value, Step],
    ) -> None:
        self.frame, self.windows, self.column_reductions = frame, windows, column_reductions
        steps = live_steps(steps, outputs, frame.early)
        arrays = inputs_of(steps)
        self.storage = Storage(frame, [*arrays, *outputs])
        self.steps: list[Step] = []
        self.parts: dict[tuple[Any, ...], Value] = {}
        self.inputs: dict[Value, _Input] = {}
        self._taken: dict[tuple[Any, ...], Value] = {}
        self.counters: dict[Axis, Value] = {}
        for array in arrays:
            self._take(array)
        for step in steps:
            for at in _each(frame.parts_of(step.results[0])):
                for value, part in zip(step.results, self._emit(step, at), strict=True):
                    self.parts[self._key(value, at)] = part
        self.program, self.operands = self._assemble(outputs)

    def _key(self, value: Value, at: _At) -> tuple[Any, ...]:
        return value, *(at[axis] for axis in self.frame.parts_of(value))

    def _part(self, value: Value, at: _At) -> Value:
        return value if value.is_number else self.parts[self._key(value, at)]

    def _take(self, value: Value) -> None:
        """Make an input of each part of an array."""
        stored, (array, window) = self.storage.of(value), self.windows.get(value, (value, {}))
        same = array, *window.items(), *stored.own
        if (first := self._taken.setdefault(same, value)) is not value:
            for at in _each(stored.parts):
                self.parts[self._key(value, at)] = self._part(first, at)
            return
        # A window is read where it lies, unless its axis is split or is too short to be one.
        alone = [axes for axes in stored.held if len(axes) == 1 and axes[0] not in stored.parts]
        direct = {i: own[0] for i in window if (own := self.frame.axes.of(value, [i])) in alone}
        slices = {i: slice(positions.start, positions.stop) for i, positions in window.items()}
        # Reading past an end is slow, and a small array would make each row do so.
        if View(0, slices).overhangs(array.shape) and len(self.frame.of(value)) < len(
            self.frame.order
        ):
            direct = {}

        longer, in_place = {}, {}
        for i, axis in direct.items():
            merged = axis.length // value.shape[i]  # the length of the later axes that it took in
            longer[axis] = merged * array.shape[i]
            in_place[stored.position(axis)] = slice(
                merged * window[i].start, merged * window[i].stop
            )

        def operand(get: Callable[[Value], Any]) -> Array:
            x = viewed(View(0, {i: slices[i] for i in slices if i not in direct}), [get(array)])
            return stored.to_common(x, longer)

        cuts = part_slices(stored.counts, self.storage.ndim - 1)
        for at, cut in zip(_each(stored.parts), cuts, strict=True):
            part = self.parts[self._key(value, at)] = Value(value.dtype)
            self.inputs[part] = _Input(operand, in_place | cut, stored.own)

    def _counter(self, axis: Axis) -> Value:
        """The input that holds each position along an axis of the frame."""
        if axis not in self.counters:
            position, self.counters[axis] = self.storage.position(axis), Value(_INT)
            order = in_memory(range(self.storage.ndim), self.frame.inner)
            shape = [axis.length if i == position else 1 for i in order]
            self.inputs[self.counters[axis]] = _Input(
                lambda _: lax.broadcasted_iota(_INT, shape, order.index(position)), {}, [axis]
            )
        return self.counters[axis]

    def _apply(self, function: Callable[..., Array], step: Step, *operands: Value) -> Value:
        steps, (result,) = jaxprs.trace(function, operands, step.source)
        self.steps += steps
        return result

    def _convert(self, step: Step, x: Value, dtype: np.dtype) -> Value:
        return x if x.dtype == dtype else self._apply(lambda x: x.astype(dtype), step, x)

    def _emit(self, step: Step, at: _At) -> Sequence[Value]:
        """One part of each result of a step."""
        if isinstance(step, Move):
            return [self._moved(step, at)]
        if step.kind is Kind.IOTA:
            return [self._iota(step, at)]
        if step.rearranges:
            return [self._part(step.operands[0], at)]
        if step.reduces and not isinstance(step, JobStep):
            reduced = self.frame.axes.of(step.operands[0], step.reduced_axes)
            if reduced != [self.frame.row]:
                return [self._reduction(step, at)]
        operands = tuple(self._part(x, at) for x in step.operands)
        results = tuple(Value(x.dtype) for x in step.results)
        self.steps.append(replace(step, operands=operands, results=results))
        return results

    def _moved(self, move: Move, at: _At) -> Value:
        unit, cuts = self.frame.axes.moves[move]
        number = 0
        for axis in classes(cuts[-1:]):
            number = number * axis.length + at[axis]
        operand, number = move.sources(unit)[number]
        source = dict(at)
        for axis in reversed(classes([cuts[operand]])):
            number, source[axis] = divmod(number, axis.length)
        return self._part(move.operands[operand], source)

    def _iota(self, step: Step, at: _At) -> Value:
        total = None
        for axis in self.frame.axes.of(step.result, [step.params["dimension"]]):
            x = Value(_INT, (), at[axis]) if axis in at else self._counter(axis)
            if total is not None:
                x = self._apply(lambda t, x, n=axis.length: t * np.int32(n) + x, step, total, x)
            total = x
        return self._convert(step, total or Value(_INT, (), 0), step.result.dtype)

    def _within_row(self, step: Step, at: _At) -> Value:
        """All of a reduction that needs no other row, in a dtype that can be summed further."""
        (x,), dtype = step.operands, accumulating_dtype(step.result.dtype)
        parts = [self._part(x, at | more) for more in _each(self.frame.parts_of(x, step.axes))]
        combine = functools.partial(self._apply, step.reducer.combine.bind, step)
        total = functools.reduce(combine, (self._convert(step, part, dtype) for part in parts))
        return self._reduce(step, total) if self.frame.row in self.frame.reduced(step) else total

    def _reduce(self, step: Step, x: Value, over_groups: bool = False) -> Value:
        fields = {
            "primitive": step.reducer.primitive,
            "operands": (x,),
            "results": (Value(x.dtype),),
        }
        self.steps.append(replace(step, **fields, over_groups=over_groups))  # type: ignore[arg-type]
        return self.steps[-1].result

    def _reduction(self, step: Step, at: _At) -> Value:
        total = self.parts[step, *self._key(step.result, at)] = self._within_row(step, at)
        if self.frame.reduced(step) & self.frame.leading:
            # This step is dead if the result is only a column reduction.
            total = self._reduce(step, total, over_groups=True)
        return self._convert(step, total, step.result.dtype)

    def _result(self, value: Value) -> tuple[Result, list[Value]]:
        stored, step = self.storage.of(value), self.column_reductions.get(value)
        result = Result(value.dtype, self.frame.row in stored.own, stored.counts)
        if step is None:
            # The groups of a row may all have one number, of which any will do.
            if alike := self.frame.leading - self.frame.of(value):
                reduced = sorted(map(self.storage.position, alike))
                result = replace(result, reducer=MAX, reduced=tuple(reduced))
            return result, [self._part(value, at) for at in _each(stored.parts)]
        reduced = sorted(map(self.storage.position, self.frame.reduced(step) & self.frame.leading))
        parts = [self.parts[step, *self._key(step.result, at)] for at in _each(stored.parts)]
        return replace(result, reducer=step.reducer, reduced=tuple(reduced)), parts

    def _assemble(self, arrays: Sequence[Value]) -> tuple[RowProgram, list[Operand]]:
        results, parts = zip(*map(self._result, arrays), strict=True)
        outputs = tuple(itertools.chain(*parts))
        steps = live_steps(self.steps, outputs)
        inputs = inputs_of(steps, outputs)
        # The operands alone give the frame its shape, and a sum may run along a broadcast.
        present = {axis for x in inputs for axis in self.inputs[x].axes}
        needed = self.frame.leading
        if any(step.reduces for step in steps) or any(result.wide for result in results):
            needed = needed | {self.frame.row}
        inputs += (self._counter(a) for a in self.frame.order if a in needed and a not in present)
        inputs = inputs or [self._counter(self.frame.row)]
        taken = [self.inputs[x] for x in inputs]
        operands = list(dict.fromkeys(x.operand for x in taken))
        column = self.counters.get(self.frame.row)
        in_groups = self.frame.groups if any(step.over_groups for step in steps) else ()
        program = RowProgram(
            tuple(inputs),
            tuple(View(operands.index(x.operand), x.slices) for x in taken),
            tuple(steps),
            outputs,
            results,
            self.storage.ndim,
            column if column in inputs else None,
            tuple(sorted(map(self.storage.position, in_groups))),
            self.frame.inner,
        )
        return program, operands
