"""A row program as one FFI call of a generated kernel."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_ops._kernels.cpu import calls
from jax_ops._kernels.cpu.llvm import dtypes, host, image
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.rows import loops, steps
from jax_ops._kernels.cpu.rows.layout import lay_out
from jax_ops._kernels.dispatch import notes
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.ir.facts import Trait
from jax_ops._kernels.ir.printing import sized
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.passes.listing import listing
from jax_ops._kernels.passes.shapes import Extent, Geometry
from jax_ops._kernels.xla.replay import from_kernel

NARROWEST = 8


def refusal(program: RowProgram) -> str | None:
    """Why there is no kernel for an elementary program, with a line for each reason, or None."""
    found = (step.at_source(why) for step in program.steps if (why := steps.obstacle(step)))
    moved = (f"an array of {x.dtype}" for x in program.outputs if not dtypes.is_real(x.dtype))
    return "\n".join(dict.fromkeys(found) or dict.fromkeys(moved)) or host.problem()


def drawback(program: RowProgram, *operands: Any) -> str | None:
    """Why XLA measures faster for an elementary program on such operands, or None."""
    geometry = Geometry(program, [x.shape for x in operands])
    (*leading, width), reasons = geometry.shape, []
    reduces = program.reduces or all(result.reduced for result in program.results)
    if not reduces and width < NARROWEST and math.prod(leading) > 1:
        reasons.append(f"a broadcast over rows of {width}, which leave a vector mostly empty")
    for step in program.steps:
        extent = geometry.extents[step.result]
        one_by_one = not steps.obstacle(step) and steps.calls_library(step)
        if extent is Extent.COLUMN and (one_by_one or step.name == "pow"):
            reasons.append(step.at_source(f"{step.name} that the kernel would repeat in each row"))
        elif extent is Extent.ELEMENT and one_by_one and step.has(Trait.VECTORS_IN_XLA):
            reasons.append(step.at_source(f"{step.name} of {step.result.dtype}, faster in XLA"))
    return "\n".join(dict.fromkeys(reasons)) or None


def build(geometry: Geometry, target: Target) -> image.Image:
    """Compile an elementary program."""
    layout = lay_out(geometry, target.register_bytes)
    notes.current().listings.append(functools.partial(listing, geometry, layout.sweeps))
    buffers = [
        jax.ShapeDtypeStruct(layout.array_shape(array), layout.array_dtype(array))
        for array in geometry.buffers
    ]
    if layout.split and layout.size:
        buffers.append(jax.ShapeDtypeStruct((layout.size,), np.uint8))
    count = sum(array < geometry.operands for array in geometry.buffers)
    inputs = dict(zip(geometry.buffers, buffers[:count], strict=False))
    scratch = 0 if layout.split else layout.size
    return image.assemble(*loops.write(layout, target), inputs, buffers[count:], scratch)


def run(program: RowProgram, place: Place, *operands: Array) -> list[Array]:
    """The results of an elementary program that has no `refusal`."""
    geometry = Geometry(program, [x.shape for x in operands])
    kernel = build(geometry, host.target())
    arrays = [operands[i].astype(spec.dtype) for i, spec in kernel.inputs.items()]
    converted = (
        operands[i] for i, spec in kernel.inputs.items() if operands[i].dtype != spec.dtype
    )
    notes.current().before += (f"a conversion of {sized(x)}" for x in converted)
    types = [(spec.shape, spec.dtype) for spec in kernel.results]
    for i, result in enumerate(program.results):
        if not result.reduced:  # unmerged, as merging may leave one axis
            types[i] = result.shape(geometry.full), types[i][1]
    results = calls.call("jax_ops_rows", arrays, types, kernel=kernel.content)
    pairs = zip(results[: len(program.results)], kernel.results, strict=False)
    return from_kernel(geometry, place, [x.reshape(spec.shape) for x, spec in pairs])
