"""A row program as text, under the lines of the user's code that its steps come from."""

import enum
import linecache
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jax_ops._kernels.formats import nbytes, type_name
from jax_ops._kernels.ir import source
from jax_ops._kernels.ir.steps import JobStep, Step, Value

if TYPE_CHECKING:
    from jax_ops._kernels.ir.program import RowProgram, View

# These describe the traced arrays, or what the result's dtype shows.
_UNSAID = ("axes", "new_dtype", "weak_type", "sharding", "out_sharding")


def sized(x: Any) -> str:
    """The type of an array and its memory."""
    return f"{type_name(x)} ({nbytes(x):,} bytes)"


class Printer:
    """Names the values of a program v0, v1 and so on. Each may have a word in `extents`."""

    def __init__(self, program: "RowProgram", extents: Mapping[Value, str] | None = None) -> None:
        self.program, self._extents = program, extents or {}
        made = (x for step in program.steps for x in step.results)
        self._numbers = {x: i for i, x in enumerate((*program.inputs, *made))}

    def number(self, value: Value) -> int:
        return self._numbers[value]

    def names(self, values: Iterable[Value]) -> str:
        own = self._numbers
        return ", ".join(f"v{own[x]}" if x in own else str(x.number[()]) for x in values)

    def place(self, output: int) -> str:
        return _part("result", self.program.places[output])

    def lines(self) -> Iterator[str]:
        program, shown = self.program, None
        for value, view in zip(program.inputs, program.views, strict=True):
            origin = "position in the row" if value is program.column else _part("operand", view)
            yield f"{self._typed(value)} = {origin}"
        for step in program.steps:
            if (line := source.line_of(step.source)) and line != shown:
                yield f"# {line[0]}:{line[1]}  {linecache.getline(*line).strip()}".rstrip()
                shown = line
            yield f"{', '.join(map(self._typed, step.results))} = {self._call(step)}"
        for i, (value, place) in enumerate(zip(program.outputs, program.places, strict=True)):
            result, text = program.results[place.array], self.names([value])
            if result.reducer and result.reduced:
                text = f"{result.reducer.primitive.name}({text}) over axes {list(result.reduced)}"
            yield f"{self.place(i)} = {text}"

    def _typed(self, value: Value) -> str:
        return f"{self.names([value])}: {value.dtype} {self._extents.get(value, '')}".rstrip()

    def _call(self, step: Step) -> str:
        params = {} if isinstance(step, JobStep) else step.params
        options = [
            f"{key}={x.name if isinstance(x, enum.Enum) else x}"
            for key, x in params.items()
            if key not in _UNSAID and x is not None
        ]
        call = f"{step.name}({', '.join([self.names(step.operands), *options])})"
        return f"{call} over the groups" if step.over_groups else call


def _part(kind: str, view: "View") -> str:
    def written(cut: slice) -> str:
        ends = ":".join("" if end is None else str(end) for end in (cut.start, cut.stop))
        return f"{ends}:{cut.step}" if cut.step else ends

    axes = range(max(view.slices, default=-1) + 1)
    index = ", ".join(written(view.slices.get(axis, slice(None))) for axis in axes)
    return f"{kind} {view.array}" + (f"[{index}]" if index else "")
