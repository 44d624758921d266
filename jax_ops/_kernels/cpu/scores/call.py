"""A score program as one FFI call of a generated kernel."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax

from jax_ops._kernels.cpu import calls
from jax_ops._kernels.cpu.llvm import host, image
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.scores import loops
from jax_ops._kernels.cpu.scores.layout import Layout, lay_out
from jax_ops._kernels.dispatch import notes
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.ir.printing import Printer
from jax_ops._kernels.ir.scores import ScoreProgram
from jax_ops._kernels.xla.replay import over_columns


def build(layout: Layout, dtypes: Sequence[jax.typing.DTypeLike], target: Target) -> image.Image:
    """Compile a program for operands of these dtypes. Its buffers have their axes in order."""
    program = layout.program
    shapes = [*layout.shapes, *map(layout.result_shape, range(len(program.results)))]
    dtypes = [*dtypes, *(result.dtype for result in program.results)]
    types = [
        jax.ShapeDtypeStruct([shape[axis] for axis in order], dtype)
        for shape, order, dtype in zip(shapes, program.orders, dtypes, strict=True)
    ]
    types += [jax.ShapeDtypeStruct((layout.workspace[1],), np.uint8)] if layout.segments else []
    inputs, results = dict(enumerate(types[: len(layout.shapes)])), types[len(layout.shapes) :]
    return image.assemble(*loops.write(layout, target), inputs, results, layout.scratch[1])


def _others(program: ScoreProgram, order: Sequence[int]) -> list[int]:
    return [axis for axis in range(program.ndim) if axis not in order]


def in_memory(program: ScoreProgram, operands: Sequence[Array]) -> list[Array]:
    """The operands as the kernel reads them."""
    return [
        lax.transpose(
            lax.squeeze(x, _others(program, order)), list(map(sorted(order).index, order))
        )
        for x, order in zip(operands, program.orders, strict=False)
    ]


def from_memory(program: ScoreProgram, place: Place, arrays: Sequence[Array]) -> list[Array]:
    """The results, from what the kernel wrote."""
    found, orders = [], program.orders[-len(program.results) :]
    for result, order, x in zip(program.results, orders, arrays, strict=False):
        if (
            result.reducer
            and program.column_axis in result.axes
            and program.row_axis in result.reduced
        ):
            # XLA's loop over the few chunks is several times as fast as its reduction.
            axis = order.index(program.row_axis)
            x = functools.reduce(
                result.reducer.combine.bind, lax.split(x, [1] * x.shape[axis], axis)
            )
        x = over_columns(result, place, x, tuple(map(order.index, result.reduced)))
        # XLA does not cancel two transposes if one has further axes of length 1.
        x = lax.squeeze(x, [i for i, axis in enumerate(order) if axis not in result.axes])
        x = lax.transpose(x, np.argsort([axis for axis in order if axis in result.axes]).tolist())
        found.append(lax.expand_dims(x, _others(program, result.axes)))
    return found


def run(program: ScoreProgram, place: Place, *operands: Array) -> list[Array]:
    """The results of a program that the pair kernel has no `refusal` for."""
    layout = lay_out(program, [x.shape for x in operands])
    notes.current().listings.append(functools.partial(_listing, layout))
    kernel = build(layout, [x.dtype for x in operands], host.target())
    types = [(x.shape, x.dtype) for x in kernel.results]
    arrays = calls.call("jax_ops_rows", in_memory(program, operands), types, kernel=kernel.content)
    return from_memory(program, place, arrays)


def _listing(layout: Layout) -> str:
    program = layout.program
    printer = Printer(program, {x: f"along {sorted(own)}" for x, own in program.varies.items()})
    lines = [f"score program of the frame {list(layout.frame)}"]
    lines += (f"  {line}" for line in printer.lines())
    lines.append(
        f"blocks of {layout.block} rows along axis {program.row_axis}, and tiles of {layout.tile} "
        f"columns along axis {program.column_axis}"
    )
    for number, own in enumerate(layout.rounds.all, 1):
        parts = {
            "multiplies": [x for x in own.makes if x in program.scores],
            "reads": own.reads,
            "keeps": [x for x in own.makes if x in layout.rounds.tables],
            "reduces to": [step.result for step in own.reductions],
            "hands on": layout.rounds.final_scores if own is layout.rounds.all[-1] else [],
        }
        work = "; ".join(f"{verb} {printer.names(xs)}" for verb, xs in parts.items() if xs)
        lines.append(f"round {number}: {work}")
    lines += (f"skips columns where {printer.names([x])} is {dead}" for x, dead in layout.masks)
    lines.append(f"{layout.scratch[1]:,} bytes of scratch memory for each thread")
    return "\n".join(lines)
