"""What the loops over contiguous and over strided rows share: stages, steps and numbers."""

import math
from collections.abc import Callable, Sequence

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.function import Function, Stage
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.rows import steps
from jax_ops._kernels.cpu.rows.accumulators import Accumulator
from jax_ops._kernels.cpu.rows.layout import BLOCK_ROWS, Layout
from jax_ops._kernels.cpu.rows.memory import Memory
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes.bounds import bounds
from jax_ops._kernels.passes.sweeps import Sweep

# One line of IR takes about as long, for each element, as reading this many bytes from memory.
_BYTES_PER_LINE = 0.15
_Values = dict[Value, Vector]


class Writer:
    def __init__(self, layout: Layout, target: Target) -> None:
        self.layout, self.program = layout, layout.program
        self.code = Function(target)
        self.converter = dtypes.Converter(target.has_float16)
        self.memory = Memory(self.code, layout, self.converter)
        self.bounds = bounds(self.program)
        inputs = self.memory.inputs
        self.taken = self.memory.numbers(
            b for x, b in inputs.items() if x not in self.memory.shared
        )
        self.given = self.memory.numbers(self.memory.outputs)
        self.stages: list[Stage] = []
        self.lines_per_element = 0

    def _stage(self, units: int, unit: Callable[[Vector], None]) -> None:
        stage, begin, end = map(self.code.argument, ("stage", "begin", "end"))
        self.lines_per_element = 0
        with self.code.when(stage.equals(len(self.stages))):
            self.code.loop(begin, end, 1, unit)
            if self.memory.streams:
                self.code.fence()
        cost = (
            self.lines_per_element
            and self.memory.bytes_per_element + _BYTES_PER_LINE * self.lines_per_element
        )
        self.stages.append(Stage(units, int(cost * math.prod(self.layout.shape))))

    def _read(self, value: Value, values: _Values, lanes: int) -> Vector:
        return values[value] if value in values else self.memory.constant(value, lanes)

    def _evaluate(self, todo: Sequence[Step], values: _Values, lanes: int) -> None:
        for step in todo:
            operands = [self._read(x, values, lanes) for x in step.operands]
            known = [self.bounds[x] for x in step.operands]
            values[step.result] = steps.evaluate(step, operands, self.converter, known)

    def _numbers_for(self, todo: Sequence[Step], more: Sequence[Value] = ()) -> list[Value]:
        """The values with one number a row that these steps take from their slots."""
        made = {step.result for step in todo}
        used = dict.fromkeys([*(x for step in todo for x in step.operands), *more])
        waiting = (x for x in used if x in self.layout.slots and x not in made)
        return [x for x in waiting if x not in self.layout.geometry.wide]

    def _prologue(self, sweep: Sweep, lanes: int, at: Vector) -> None:
        """Compute the new numbers of `lanes` rows at once. Rows past the end compute rubbish."""
        values = {x: self.memory.recall(x, at, lanes) for x in self._numbers_for(sweep.prologue)}
        self._evaluate(sweep.prologue, values, lanes)
        for step in sweep.prologue:
            if step.result in self.layout.slots:
                self.memory.keep(step.result, at, values[step.result])

    def _over_groups(self, step: Step, first: Vector) -> None:
        """Combine the numbers of one row's groups in order, and give each of them the total."""
        code, groups = self.code, self.layout.geometry.groups
        sums = Accumulator(step.reducer, step.result.dtype)

        def add(at: Vector, total: Vector) -> list[Vector]:
            x = self.memory.recall(step.operands[0], first + at, 1)
            return [sums.combine(total, x.astype(sums.total_dtype))]

        (total,) = code.loop(0, groups, 1, add, [code.constant(sums.identity, sums.total_dtype, 1)])
        # What this writes past the last group is overwritten by the next row, or never read.
        totals = self.converter.convert(total, step.result.dtype).splat(BLOCK_ROWS)
        code.loop(
            0, groups, BLOCK_ROWS, lambda at: self.memory.keep(step.result, first + at, totals)
        )
