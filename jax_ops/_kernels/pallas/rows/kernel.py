"""One Mosaic GPU kernel for any row program: `fuse`, and `dynamic_quantize` over the last axis."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ops._kernels.dispatch import devices
from jax_ops._kernels.pallas.buffers import on_own_buffers
from jax_ops._kernels.pallas.rows import block, tiles
from jax_ops._kernels.pallas.rows import steps as row_steps
from jax_ops._kernels.pallas.rows.block import Plan
from jax_ops._kernels.pallas.rows.tiles import INDEX_LIMIT, THREADS, WARP
from jax_ops._kernels.rows import sweeps
from jax_ops._kernels.rows.program import RowProgram
from jax_ops._kernels.rows.shapes import Extent, extents, merge_axes

# What a thread loads before it computes: enough to hide the latency of memory, and far from
# spilling. A map has no row to hold, and does better with more blocks.
_BYTES_PER_THREAD = 256
_ELEMENTS_PER_THREAD = {True: 64, False: 32}
# Every GPU from sm_80 on gives a block this much shared memory.
_SHARED_BYTES = 96 * 1024


def refusal(program: RowProgram, *operands: Any) -> str | None:
    """Why the kernel cannot run an elementary program on such operands, or None."""
    found = (step.at_source(why) for step in program.steps if (why := row_steps.obstacle(step)))
    if obstacles := dict.fromkeys(found):
        return "\n".join(f"the GPU kernel cannot express {obstacle}" for obstacle in obstacles)
    values = (value for step in program.steps for value in (*step.operands, *step.results))
    has_float8 = any(value.dtype.name in row_steps.FLOAT8S for value in values)
    if has_float8 and (reason := devices.older_than(8.9)):
        return f"fp8 needs {reason}"
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if 0 in shape:
        return "the GPU kernel reduces no empty row" if program.reduces and not shape[-1] else None
    if max(shape) >= INDEX_LIMIT or math.prod(plan_for(program, operands).grid) >= INDEX_LIMIT:
        return f"the GPU kernel counts each axis and its blocks in 32 bits, too few for {shape}"
    return None


def run(program: RowProgram, *operands: Array) -> list[Array]:
    """The results of an elementary program that has no `refusal`."""
    shapes = program.result_shapes(*operands)
    dtypes = [value.dtype for value in program.outputs]
    if any(0 in shape for shape in shapes):
        return [jax.numpy.zeros(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    plan = plan_for(program, operands)
    tiling = plan.tiling
    kernel = plgpu.kernel(
        functools.partial(block.body, plan),
        out_type=[
            jax.ShapeDtypeStruct(shape, block.stored_dtype(dtype))
            for shape, dtype in zip(plan.output_shapes, dtypes, strict=True)
        ],
        scratch_types=[
            plgpu.SMEM((tiling.rows, tiling.columns), block.stored_dtype(value.dtype))
            for value in (plan.kept if tiling.spans > 1 else ())
        ],
        grid=(math.prod(plan.grid),),
        grid_names=(block.AXIS,),
        kernel_name="jax_ops_rows" if program.reduces else "jax_ops_map",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            # A thread reads only the shared memory that it wrote; reductions have their barriers.
            unsafe_no_auto_barriers=True,
        ),
    )
    results = on_own_buffers(
        kernel,
        *(
            x.reshape(shape).astype(block.stored_dtype(x.dtype))
            for x, shape in zip(operands, plan.input_shapes, strict=True)
        ),
    )
    return [x.reshape(s).astype(d) for x, s, d in zip(results, shapes, dtypes, strict=True)]


def plan_for(program: RowProgram, operands: Any) -> Plan:
    """How blocks and threads share the work of a program on such operands."""
    count = len(operands)
    shapes = [*(x.shape for x in operands), *program.result_shapes(*operands)]
    merged = merge_axes(shapes, program.reduces, INDEX_LIMIT)
    *outer, rows, width = np.broadcast_shapes(*merged)
    is_wide = [shape[-1] == width for shape in merged]

    inputs = {x: math.prod(merged[i]) for i, x in enumerate(program.inputs) if is_wide[i]}
    streamed = [x for x, size in inputs.items() if size == max(inputs.values())]
    outputs = [i for i in range(len(program.outputs)) if is_wide[count + i]]
    wide = {value for value, extent in extents(program, merged).items() if Extent.COLUMN in extent}
    kept = sweeps.worth_keeping(program, wide, streamed)

    # 128-bit loads of the widest input, unless a thread would then store more than a sector.
    sizes = [x.dtype.itemsize for x in streamed]
    vector = 16 // max([1, *sizes, *(program.outputs[i].dtype.itemsize // 2 for i in outputs)])
    working = max(row_steps.working_dtype(value.dtype).itemsize for value in wide)
    held = max(sweeps.bytes_per_column(inputs), working * max(len(kept), 1))
    if width % 2:
        held = max(held, 4 * len(inputs))  # unpacked, each element takes a register
    per_thread = tiles.floor_power_of_two(_BYTES_PER_THREAD // held)
    per_thread = min(per_thread, _ELEMENTS_PER_THREAD[program.reduces])
    if program.reduces and width > THREADS * per_thread:
        per_thread //= 2  # at least two spans, so that the row goes to shared memory
    per_thread = max(per_thread, THREADS // WARP)  # what a warp cannot hold must fill a block
    vector = min(vector, per_thread)
    ragged_end = not program.reduces and math.prod((*outer, rows)) == 1
    tiling = tiles.tile(rows, width, vector, per_thread, ragged_end)

    if tiling.columns * sweeps.bytes_per_column(kept) > _SHARED_BYTES:
        kept = []
    arrays = [shape if w else shape[:-1] for shape, w in zip(merged, is_wide, strict=True)]
    return Plan(
        program,
        tiling,
        sweeps.schedule(program, wide, outputs, dict.fromkeys(kept, 0)),
        kept,
        (*outer, rows, width),
        arrays[:count],
        arrays[count:],
    )
