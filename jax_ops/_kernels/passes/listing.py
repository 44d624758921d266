"""What a kernel does, as text: its row program for one shape, and then its sweeps."""

from collections.abc import Iterator, Sequence

from jax_ops._kernels.ir.printing import Printer
from jax_ops._kernels.ir.steps import Step
from jax_ops._kernels.passes.shapes import Geometry
from jax_ops._kernels.passes.sweeps import Sweep


def listing(geometry: Geometry, sweeps: Sequence[Sweep]) -> str:
    extents = {value: str(extent.name).lower() for value, extent in geometry.extents.items()}
    printer = Printer(geometry.program, extents)
    *rows, width = geometry.shape
    title = f"row program of the frame {list(geometry.full)}, as {_times(rows)} rows of {width}"
    if geometry.inner_axes:
        title += f", which lie {_times([rows[i] for i in geometry.inner_axes])} abreast in memory"
    return "\n".join([title, *(f"  {line}" for line in printer.lines()), *_sweeps(printer, sweeps)])


def _times(lengths: Sequence[int]) -> str:
    return " by ".join(map(str, lengths))


def _sweeps(printer: Printer, sweeps: Sequence[Sweep]) -> Iterator[str]:
    def made(steps: Sequence[Step]) -> str:
        return printer.names(step.result for step in steps)

    number = 0
    for sweep in sweeps:
        if sweep.prologue:
            yield f"once for each row: {made(sweep.prologue)}"
        if sweep.over_groups:
            yield f"over the groups: {made(sweep.over_groups)}"
        if sweep.reductions or sweep.outputs:
            number += 1
            parts = {
                "reads": printer.names(sorted(sweep.reads, key=printer.number)),
                "computes": made(sweep.steps),
                "keeps": printer.names(sorted(sweep.keeps, key=printer.number)),
                "reduces to": made(sweep.reductions),
                "writes": ", ".join(map(printer.place, sweep.outputs)),
            }
            yield f"sweep {number}: " + "; ".join(f"{verb} {x}" for verb, x in parts.items() if x)
