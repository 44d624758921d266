"""A row program as one FFI call of a generated kernel."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._kernels.cpu import calls
from jax_ops._kernels.cpu.llvm import dtypes, host, image
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.rows import loops, steps, strided_layout, strided_loops
from jax_ops._kernels.cpu.rows.layout import Layout, lay_out
from jax_ops._kernels.dispatch import notes
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.ir.printing import sized
from jax_ops._kernels.ir.program import RowProgram, in_memory, row_last
from jax_ops._kernels.passes.listing import listing
from jax_ops._kernels.passes.shapes import Geometry
from jax_ops._kernels.xla.replay import from_kernel


class Reuse(NamedTuple):
    """An operand that nothing else needs, and a result that may overwrite it.

    XLA would copy the operand if it were reshaped, so the kernel takes it in its maker's `shape`.
    """

    operand: int
    result: int
    shape: tuple[int, ...]


def refusal(program: RowProgram) -> str | None:
    """Why there is no kernel for an elementary program, with a line for each reason, or None."""
    found = (step.at_source(why) for step in program.steps if (why := steps.obstacle(step)))
    moved = (f"an array of {x.dtype}" for x in program.outputs if not dtypes.is_real(x.dtype))
    return "\n".join(dict.fromkeys(found) or dict.fromkeys(moved)) or host.problem()


def geometry_of(program: RowProgram, operands: Sequence[Any]) -> Geometry:
    """That of a program on operands as they lie in memory."""
    return Geometry(program, [row_last(x.shape, program.inner) for x in operands])


def layout_of(geometry: Geometry, target: Target) -> Layout:
    if geometry.inner_axes:
        return strided_layout.lay_out(geometry)
    return lay_out(geometry, target.register_bytes)


def build(
    geometry: Geometry, target: Target, in_place: bool = False, continues: bool = False
) -> image.Image:
    """Compile an elementary program. One that works `in_place` has its results in the cache.

    One that `continues` the results of another kernel takes them as its last inputs.
    """
    layout = replace(
        layout_of(geometry, target), continued=continues * len(geometry.program.results)
    )
    layout = replace(layout, may_stream=False) if in_place else layout
    notes.current().listings.append(functools.partial(listing, geometry, layout.sweeps))
    shapes = [own.shape for own in geometry.placements]
    buffers = [
        jax.ShapeDtypeStruct(shapes[i] if shapes else layout.array_shape(i), layout.array_dtype(i))
        for i in geometry.buffers
    ]
    if layout.split and layout.size:
        buffers.append(jax.ShapeDtypeStruct((layout.size,), np.uint8))
    count = sum(array < geometry.operands for array in geometry.buffers)
    inputs = dict(zip(geometry.buffers, buffers[: count + layout.continued], strict=False))
    scratch = 0 if layout.split else layout.size
    if isinstance(layout, strided_layout.StridedLayout):
        code = strided_loops.write(layout, target)
    else:
        code = loops.write(layout, target)
    return image.assemble(*code, inputs, buffers[count:], scratch)


def run(
    program: RowProgram, place: Place, *operands: Array, reuse: Sequence[Reuse] = ()
) -> list[Array]:
    """The results of an elementary program that has no `refusal`. All lie as in memory."""
    geometry, target = geometry_of(program, operands), host.target()
    reuse = [own for own in reuse if layout_of(geometry, target).may_overwrite(*own[:2])]
    kernel = build(geometry, target, bool(reuse))
    arrays = {i: operands[i].astype(spec.dtype) for i, spec in kernel.inputs.items()}
    converted = (operands[i] for i, x in arrays.items() if operands[i].dtype != x.dtype)
    notes.current().before += (f"a conversion of {sized(x)}" for x in converted)
    types = [(spec.shape, spec.dtype) for spec in kernel.results]
    for i, result in enumerate(program.results):
        if not result.reduced:  # unmerged, as merging may leave one axis
            types[i] = in_memory(result.shape(geometry.full), program.inner), types[i][1]
    for operand, _, shape in reuse:
        if arrays[operand].size == math.prod(shape):  # it is no shard
            arrays[operand] = arrays[operand].reshape(shape)
    aliases = {list(arrays).index(own.operand): own.result for own in reuse}
    results = calls.call("jax_ops_rows", [*arrays.values()], types, aliases, kernel=kernel.content)
    return finish(geometry, place, kernel, results)


def finish(
    geometry: Geometry, place: Place, kernel: image.Image, arrays: Sequence[Array]
) -> list[Array]:
    """The results as they lie in memory, from what a kernel wrote."""
    program, found = geometry.program, []
    for number, (result, x) in enumerate(zip(program.results, arrays, strict=False)):
        shape, full = kernel.results[number].shape, result.shape(geometry.full)
        if not result.reduced and x.dtype == result.dtype:
            found.append(x.reshape(in_memory(full, program.inner)))
            continue
        inner = 0 if geometry.operands + number in geometry.chunked else len(geometry.inner_axes)
        x = jnp.moveaxis(x.reshape(in_memory(shape, inner)), -1 - inner, -1)
        found.append(jnp.moveaxis(from_kernel(geometry, place, result, x), -1, -1 - program.inner))
    return found
