"""One Mosaic GPU kernel for any row program: `fuse`, and `dynamic_quantize` over the last axis."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ops._kernels.dispatch import devices, notes
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.ir.printing import sized
from jax_ops._kernels.ir.program import RowProgram, Shape, View
from jax_ops._kernels.pallas.buffers import on_own_buffers
from jax_ops._kernels.pallas.rows import block, carriers
from jax_ops._kernels.pallas.rows import steps as row_steps
from jax_ops._kernels.pallas.rows.schedule import Schedule, schedule_for, stored_dtype
from jax_ops._kernels.pallas.rows.tiles import INDEX_LIMIT, THREADS
from jax_ops._kernels.passes.listing import listing
from jax_ops._kernels.xla.replay import from_kernel, viewed

# All the groups of a row wait in one block's registers.
_MOST_GROUPED_PER_THREAD = 128


def refusal(program: RowProgram, *operands: Any) -> str | None:
    """Why the kernel cannot run an elementary program on such operands, or None."""
    uncarried, program = carriers.uncarried(program), carriers.with_carriers(program)
    steps = *uncarried, *program.steps
    found = (step.at_source(why) for step in steps if (why := row_steps.obstacle(step)))
    if obstacles := dict.fromkeys(found):
        return "\n".join(f"the GPU kernel cannot express {obstacle}" for obstacle in obstacles)
    if odd := [x.dtype for x in program.outputs if not row_steps.holds(x.dtype)]:
        return f"the GPU kernel cannot express an array of {odd[0]}"
    has_float8 = any(value.dtype.name in row_steps.FLOAT8S for value in program.values)
    if has_float8 and (reason := devices.older_than(8.9)):
        return f"fp8 needs {reason}"
    views = (*program.views, *program.places)
    if any(cut.step for view in views for cut in view.slices.values()):
        return "the GPU kernel cannot express a strided slice, or rows that interleave"
    return _misfit(schedule_for(*_inside(program, [x.shape for x in operands])))


def _inside(program: RowProgram, shapes: Sequence[Shape]) -> tuple[RowProgram, list[Shape]]:
    """The program and its shapes if each view that overhangs is a new operand, which XLA pads."""
    views, shapes = list(program.views), list(shapes)
    for i, view in enumerate(views):
        if view.overhangs(shapes[view.array]):
            views[i] = View(len(shapes), {})
            shapes.append(view.shape(shapes[view.array]))
    return dataclasses.replace(program, views=tuple(views)), shapes


def _misfit(schedule: Schedule) -> str | None:
    geometry, tiling, shape = schedule.geometry, schedule.tiling, schedule.geometry.full
    if (
        max(max(shape) for shape in geometry.arrays) >= INDEX_LIMIT
        or math.prod(schedule.grid) >= INDEX_LIMIT
    ):
        return f"the GPU kernel counts each axis and its blocks in 32 bits, too few for {shape}"
    if len(geometry.group_axes) > 1:
        return "the GPU kernel reduces the groups of a row along one axis, and these have several"
    held = tiling.rows * tiling.columns // (tiling.abreast * tiling.lanes)
    if geometry.group_axes and held > _MOST_GROUPED_PER_THREAD:
        return (
            f"a row of {geometry.groups} groups of {geometry.shape[-1]} does not fit in registers"
        )
    if (
        schedule.column_reductions
        and not schedule.summed
        and any(piece.overlap for piece in tiling.rest)
    ):
        return f"the sums of ragged rows of {geometry.shape[-1]} do not fit in shared memory"
    return None


def run(program: RowProgram, place: Place, *operands: Array) -> list[Array]:
    """The results of an elementary program that has no `refusal`."""
    noted = notes.current()
    noted.before += (
        f"a conversion of {sized(x)}"
        for x in operands
        if x.dtype == bool or carriers.is_carried(x.dtype)
    )
    noted.after += [
        f"a conversion to {x.dtype}" for x in program.results if carriers.is_carried(x.dtype)
    ]
    program, operands = carriers.with_carriers(program), tuple(map(carriers.carried, operands))
    schedule = schedule_for(*_inside(program, [x.shape for x in operands]))
    padded = [view for view in program.views if view.overhangs(operands[view.array].shape)]
    noted.before += (f"a pad of {sized(operands[view.array])}" for view in padded)
    noted.listings.append(functools.partial(listing, schedule.geometry, schedule.sweeps))
    operands = (*operands, *[viewed(view, operands) for view in padded])
    geometry, tiling = schedule.geometry, schedule.tiling
    accesses = {x.array: x for x in (*geometry.inputs, *geometry.outputs)}
    types = {
        array: jax.ShapeDtypeStruct(schedule.ref_shape(accesses[array]), stored_dtype(value.dtype))
        for array, value in geometry.buffers.items()
    }
    made = [array for array in types if array >= len(operands)]
    shared = [
        *((schedule.summed_columns, program.outputs[i]) for i in schedule.summed),
        *((tiling.columns, value) for value in schedule.kept if tiling.spans > 1),
    ]
    has_spare_threads = tiling.abreast * tiling.lanes < THREADS
    kernel = plgpu.kernel(
        functools.partial(block.body, schedule),
        out_type=[types[array] for array in made],
        scratch_types=[plgpu.SMEM((tiling.rows, n), stored_dtype(x.dtype)) for n, x in shared],
        grid=(math.prod(schedule.grid),),
        grid_names=(block.AXIS,),
        kernel_name="jax_ops_rows" if program.reduces else "jax_ops_map",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            # A thread reads only the memory that it wrote, and reductions have their own barriers.
            # But a spare thread must not read a sum, in shared memory or in the result, that its
            # twin has already added to. Mosaic then puts a barrier on either side of each store.
            unsafe_no_auto_barriers=not (schedule.column_reductions and has_spare_threads),
        ),
    )
    taken = (array for array in types if array not in made)
    results = on_own_buffers(
        kernel, *(operands[i].reshape(types[i].shape).astype(types[i].dtype) for i in taken)
    )
    arrays = [
        x.reshape(schedule.array_shape(array)) for x, array in zip(results, made, strict=True)
    ]
    pairs = zip(arrays, program.results, strict=True)
    return [from_kernel(geometry, place, to, carriers.restored(x, to.dtype)) for x, to in pairs]
