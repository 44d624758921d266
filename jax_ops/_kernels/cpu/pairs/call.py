"""A pair program as one FFI call of a generated kernel."""

import functools
from collections.abc import Sequence

import jax
from jax import Array

from jax_ops._kernels.cpu import calls
from jax_ops._kernels.cpu.llvm import host, image
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.pairs import loops
from jax_ops._kernels.cpu.pairs.layout import Layout, is_whole, lay_out
from jax_ops._kernels.cpu.rows import call as rows
from jax_ops._kernels.dispatch import notes
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.ir.pairs import PairProgram
from jax_ops._kernels.ir.printing import Printer
from jax_ops._kernels.xla.replay import over_columns


def refusal(program: PairProgram) -> str | None:
    """Why there is no kernel for a program, with a line for each reason, or None."""
    odd = [x.dtype for x in (*program.inputs, *program.outputs) if not is_whole(x)]
    return rows.refusal(program) or (f"an array of {odd[0]} among the pairs" if odd else None)


def build(layout: Layout, dtypes: Sequence[jax.typing.DTypeLike], target: Target) -> image.Image:
    """Compile a program for operands of these dtypes."""
    layout = layout.for_registers(target.register_bytes)
    inputs = dict(enumerate(map(jax.ShapeDtypeStruct, layout.shapes, dtypes)))
    results = [
        jax.ShapeDtypeStruct(layout.result_shape(number), result.dtype)
        for number, result in enumerate(layout.program.results)
    ]
    return image.assemble(*loops.write(layout, target), inputs, results, layout.slots[1])


def run(program: PairProgram, place: Place, *operands: Array) -> list[Array]:
    """The results of a program that has no `refusal`."""
    layout = lay_out(program, [x.shape for x in operands])
    notes.current().listings.append(functools.partial(_listing, layout))
    kernel = build(layout, [x.dtype for x in operands], host.target())
    types = [(x.shape, x.dtype) for x in kernel.results]
    arrays = calls.call("jax_ops_rows", operands, types, kernel=kernel.content)
    results = zip(program.results, arrays, strict=True)
    return [over_columns(result, place, x, layout.chunked) for result, x in results]


def _listing(layout: Layout) -> str:
    program = layout.program
    printer = Printer(program, {x: f"along {sorted(own)}" for x, own in program.varies.items()})
    work = f"lanes along axis {layout.axis}"
    work += f"; tiles along axis {layout.tiled}" if layout.tiled else ""
    work += f"; packs {printer.names(layout.packed)}" if layout.packed else ""
    lines = (f"  {line}" for line in printer.lines())
    return "\n".join([f"pair program of the frame {list(layout.frame)}", *lines, work])
