"""How the blocks and threads of the GPU kernel share the work of a row program."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jax_ops._kernels.ir.program import RowProgram, Shape
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.pallas.rows import steps as row_steps
from jax_ops._kernels.pallas.rows import tiles
from jax_ops._kernels.pallas.rows.tiles import INDEX_LIMIT, THREADS, WARP, Tiling
from jax_ops._kernels.passes import sweeps
from jax_ops._kernels.passes.shapes import Access, Geometry
from jax_ops._kernels.passes.sweeps import Sweep

# What a thread loads before it computes: enough to hide the latency of memory, and far from
# spilling. A map has no row to hold, and does better with more blocks.
_BYTES_PER_THREAD = 256
_ELEMENTS_PER_THREAD = {True: 64, False: 32}
# Every GPU from sm_80 on gives a block this much shared memory.
_SHARED_BYTES = 96 * 1024
# A column reduction leaves a row of sums for each block. These are about four for each processor.
_CHUNKS, _SHORTEST_CHUNK = 512, 8


@dataclass(frozen=True)
class Schedule:
    """A program laid out for its `geometry`, whose frame is [..., rows, width].

    The values in `kept` stay on the chip after the first sweep: in registers if a row is one span,
    and else in shared memory. With a column reduction, a block does a `chunk` of tiles. Those in
    `summed` add up in shared memory meanwhile, and any others in their results.
    """

    geometry: Geometry
    tiling: Tiling
    sweeps: list[Sweep]
    kept: list[Value]
    summed: list[int]
    chunk: int = 1

    @property
    def program(self) -> RowProgram:
        return self.geometry.program

    @property
    def tiles(self) -> tuple[int, ...]:
        """How many tiles lie along each axis of the frame."""
        *outer, rows, _ = self.geometry.shape
        return *outer, rows // self.tiling.rows, 1 if self.program.reduces else self.tiling.spans

    @property
    def grid(self) -> tuple[int, ...]:
        """The blocks on each axis. They are launched as one: CUDA allows the others only 65535."""
        chunked = self.geometry.chunk_axis
        return tuple(-(-n // self.chunk) if i == chunked else n for i, n in enumerate(self.tiles))

    @property
    def column_reductions(self) -> list[int]:
        return [i for i, x in enumerate(self.geometry.outputs) if x.array in self.geometry.chunked]

    @property
    def summed_columns(self) -> int:
        """The columns that one block visits. In a map they are one span, and perhaps the rest."""
        others = 0 if self.program.reduces else self.tiling.spans - 1
        return self.tiling.columns - others * self.tiling.span

    def array_shape(self, array: int) -> Shape:
        """The shape of an operand or a result. The rows of a tile each have their own sums."""
        axis, shape = self.geometry.chunk_axis or 0, self.geometry.shape
        return self.geometry.in_chunks(
            array, self.grid[axis] * (self.tiling.rows if axis == len(shape) - 2 else 1)
        )

    def ref_shape(self, access: Access) -> Shape:
        """An array's shape in the kernel. With one number for each row, it has no last axis."""
        shape = self.array_shape(access.array)
        return shape if self.is_wide(access) else shape[:-1]

    def is_wide(self, access: Access) -> bool:
        return access.shape[-1] == self.geometry.shape[-1]


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Mosaic takes an array of bool for packed bits, where XLA stores bytes."""
    return np.dtype(np.int8) if dtype == np.bool_ else dtype


def schedule_for(program: RowProgram, shapes: Sequence[Shape]) -> Schedule:
    """The schedule of an elementary program for operands of these shapes."""
    geometry = Geometry(program, shapes, INDEX_LIMIT)
    width, wide, outputs = geometry.shape[-1], geometry.wide, geometry.wide_outputs
    inputs = {x: math.prod(a.shape) for x, a in geometry.read.items() if a.shape[-1] == width}
    streamed = [x for x, size in inputs.items() if size == max(inputs.values())]
    kept = sweeps.worth_keeping(program, wide, streamed)
    tiling = _tile(geometry, list(inputs), streamed, kept)
    schedule = Schedule(geometry, tiling, [], kept, [])

    sums = sweeps.bytes_per_column(program.outputs[i] for i in schedule.column_reductions)
    sums *= tiling.rows * schedule.summed_columns
    summed = schedule.column_reductions if sums <= _SHARED_BYTES else []
    if tiling.columns * sweeps.bytes_per_column(kept) + sums * bool(summed) > _SHARED_BYTES:
        kept = kept if tiling.spans == 1 else []
    order = sweeps.schedule(program, wide, outputs, dict.fromkeys(kept, 0))
    chunk = max(math.prod(schedule.tiles) // _CHUNKS, _SHORTEST_CHUNK)
    return replace(schedule, sweeps=order, kept=kept, summed=summed, chunk=chunk)


def _tile(
    geometry: Geometry, inputs: list[Value], streamed: list[Value], kept: list[Value]
) -> Tiling:
    program, (*outer, rows, width) = geometry.program, geometry.shape
    written = [program.outputs[i] for i in geometry.wide_outputs]
    # 128-bit loads of the widest input, unless a thread would then store more than a sector.
    sizes = [*(x.dtype.itemsize for x in streamed), *(x.dtype.itemsize // 2 for x in written)]
    vector = 16 // max([1, *sizes])
    windows = [a for a in (*geometry.inputs, *geometry.outputs) if a.at[-1] != slice(None)]
    for access in windows:
        vector = math.gcd(vector, geometry.arrays[access.array][-1], access.at[-1].start)  # type: ignore[union-attr]
    working = max([4, *(row_steps.working_dtype(x.dtype).itemsize for x in geometry.wide)])
    held = max(sweeps.bytes_per_column(inputs), working * max(len(kept), 1))
    if width % 2:
        held = max(held, 4 * len(inputs))  # unpacked, each element takes a register
    per_thread = tiles.floor_power_of_two(_BYTES_PER_THREAD // held)
    per_thread = min(per_thread, _ELEMENTS_PER_THREAD[program.reduces])
    if program.groups:
        return tiles.tile_groups(rows, width, vector)
    if program.reduces and width > THREADS * per_thread:
        per_thread //= 2  # at least two spans, so that the row goes to shared memory
    per_thread = max(per_thread, THREADS // WARP)  # what a warp cannot hold must fill a block
    ragged_end = not program.reduces and not program.cut_axes and math.prod((*outer, rows)) == 1
    if geometry.chunk_axis is not None:
        rows &= -rows  # tiles that overlapped would count some rows twice
    return tiles.tile(rows, width, min(vector, per_thread), per_thread, ragged_end)
