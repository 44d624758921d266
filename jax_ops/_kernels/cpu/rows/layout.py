"""How a row program is cut into units of work, and where its values wait between sweeps."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.passes import sweeps
from jax_ops._kernels.passes.shapes import Geometry
from jax_ops._kernels.passes.sweeps import Sweep

CACHE_LINE = 64
MOST_LANES = 64
# A float sum adds element i to partial sum i % SUM_LANES, and starts afresh in each segment of the
# row. So its order depends on the width alone, whatever the processor and the threads.
SUM_LANES, SEGMENT = 32, 4096
# Short rows are taken in blocks, so that one vector holds a number for each of them.
_BLOCK_ELEMENTS, _LONGEST_BLOCK, BLOCK_ROWS = 2048, 128, 16
# A column reduction takes chunks of rows, as many as this if their lengths allow. So its order
# too depends on the shape alone. The longest leave 1/256 of the rows for XLA to combine.
_CHUNKS, _SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 32, 256
# A longer row is computed again in each sweep, unless there are so many that the code would swell.
KEPT_BYTES, MOST_REPEATED_SWEEPS = 512 * 1024, 6
# From these widths on, with and without reductions, threads share each row if there are few.
_SHARED_WIDTHS, _ROWS_PER_THREAD = {True: 2**17, False: 2**14}, 4


@dataclass(frozen=True)
class Layout:
    """A program laid out for its `geometry`.

    A unit of work is a `block` of rows, whose values wait in the thread's scratch memory. If the
    rows are `split`, it is a segment of one row, each sweep is a stage that all threads finish
    before the next, and values wait in a workspace. Either memory has `size` bytes and holds, at
    the offset in `slots`, a number or a row for each of its rows. A reduction's `partials` hold a
    number for each segment of a split row, or else some lanes for each row of one segment.
    With a column reduction, a unit goes on for a `chunk` of rows. A kernel `may_stream` large
    results past the cache. If it goes on with `continued` results of another kernel, those follow
    its operands.
    """

    geometry: Geometry
    sweeps: list[Sweep]
    lanes: int
    block: int
    chunk: int
    split: bool
    slots: dict[Value, int]
    partials: dict[Value, int]
    size: int
    may_stream: bool = True
    continued: int = 0

    @property
    def program(self) -> RowProgram:
        return self.geometry.program

    @property
    def shape(self) -> tuple[int, ...]:
        return self.geometry.shape

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def segments(self) -> int:
        return _segments(self.width)

    @property
    def abreast(self) -> int:
        """How many rows' numbers are computed together."""
        return BLOCK_ROWS if self.program.groups else min(self.block, BLOCK_ROWS)

    @property
    def chunks(self) -> int:
        return _chunks(self.geometry, self.chunk)

    def may_overwrite(self, operand: int, result: int) -> bool:
        """Whether a result can take an operand's memory, as each element is read before that.

        XLA may hand over one buffer for several operands, so all of that size must allow it.
        """
        geometry, target = self.geometry, self.geometry.operands + result
        if operand not in geometry.buffers or geometry.result_at(target).reduced:
            return False
        written = {i: x for i, x in enumerate(geometry.outputs) if x.array == target}
        first = [n for n, sweep in enumerate(self.sweeps) if written.keys() & sweep.outputs][:1]
        if not first or self.type_of(operand) != self.type_of(target):
            return False
        later = {x for sweep in self.sweeps[first[0] + 1 :] for x in sweep.reads}
        places = [(x.at, x.shape) for x in written.values()]
        return all(
            value not in later and (x.at, x.shape) in places
            for value, x in geometry.read.items()
            if nbytes(self.type_of(x.array)) == nbytes(self.type_of(target))
        )

    def type_of(self, array: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.array_shape(array), self.geometry.buffers[array].dtype)

    def array_shape(self, array: int) -> tuple[int, ...]:
        return self.geometry.in_chunks(array, self.chunks)

    def array_dtype(self, array: int) -> np.dtype:
        """The dtype of a buffer. XLA packs those of under 8 bits, and so converts them, unless they
        have 4 and each access is to whole bytes.
        """
        geometry = self.geometry
        dtype = geometry.buffers[array].dtype
        in_bytes = all(
            x.shape[-1] == self.width
            and not (x.overhangs or x.at[-1].step or (x.at[-1].start or 0) % 2)  # type: ignore[union-attr]
            for x in (*geometry.inputs, *geometry.outputs)
            if x.array == array
        )
        is_even = not (self.width % 2 or geometry.arrays[array][-1] % 2)
        bits = dtypes.bit_width(dtype)
        return (
            dtype
            if bits >= 8 or (bits == 4 and in_bytes and is_even)
            else dtypes.in_registers(dtype)
        )


def _chunks(geometry: Geometry, chunk: int) -> int:
    return 1 if geometry.chunk_axis is None else -(-geometry.shape[geometry.chunk_axis] // chunk)


def _segments(width: int) -> int:
    """The last segment also takes what is left over."""
    return max(1, width // SEGMENT)


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def padded(width: int) -> int:
    """The length of a kept row, which is read and written in whole vectors."""
    return -(-width // MOST_LANES) * MOST_LANES if width > MOST_LANES else ceil_power_of_two(width)


def slot_size(value: Value) -> int:
    return dtypes.in_registers(value.dtype).itemsize


def lay_out(geometry: Geometry, register_bytes: int) -> Layout:
    """The layout of an elementary program."""
    program, shape, wide = geometry.program, geometry.shape, geometry.wide
    rows, width, outputs = math.prod(shape[:-1]), shape[-1], geometry.wide_outputs

    units, chunk = rows, 1
    if (axis := geometry.chunk_axis) is not None:
        chunk = min(max(math.prod(shape[: axis + 1]) // _CHUNKS, _SHORTEST_CHUNK), _LONGEST_CHUNK)
        units = math.prod(shape[:axis]) * _chunks(geometry, chunk)
    few = units < _ROWS_PER_THREAD * (os.cpu_count() or 1)
    split = few and width >= _SHARED_WIDTHS[program.reduces] and not program.groups
    if program.groups:
        block, held_rows = geometry.groups, -(-geometry.groups // BLOCK_ROWS) * BLOCK_ROWS
    elif split:
        block, held_rows = 1, rows
    else:
        block = min(_LONGEST_BLOCK, ceil_power_of_two(min(rows, _BLOCK_ELEMENTS // padded(width))))
        held_rows = block

    order = sweeps.schedule(program, wide, outputs, sweeps.shared_by_sweeps(program, wide, outputs))
    slots, size = row_slots(order, held_rows * padded(width))
    if size and (split or size > KEPT_BYTES) and len(order) <= MOST_REPEATED_SWEEPS:
        order, slots, size = sweeps.schedule(program, wide, outputs, {}), {}, 0
    for value in waiting_numbers(program, order, wide):
        slots[value], size = size, size + whole_lines(held_rows * slot_size(value))
    partials = {}
    for step in program.steps:
        if step.reduces and not step.over_groups and (split or width < 2 * SEGMENT):
            each = _segments(width) if split else BLOCK_ROWS
            partials[step.result], size = size, size + whole_lines(8 * held_rows * each)

    # Four registers of the widest type hide the latency of a step, or two of AVX-512.
    widest = widest_slot(geometry, order)
    lanes = min(min(4 * register_bytes, 128) // widest, MOST_LANES, ceil_power_of_two(width))
    return Layout(geometry, order, lanes, block, chunk, split, slots, partials, size)


def widest_slot(geometry: Geometry, order: Sequence[Sweep]) -> int:
    """The size of the widest type that any sweep holds."""
    swept = (x for sweep in order for step in sweep.reductions for x in step.operands)
    written = (geometry.program.outputs[i] for i in geometry.wide_outputs)
    return max(map(slot_size, (*geometry.wide, *swept, *written)), default=1)


def whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def row_slots(order: Sequence[Sweep], elements: int) -> tuple[dict[Value, int], int]:
    """Offsets for the kept rows, and their bytes. A sweep may overwrite one that it reads last."""
    last_read = {value: sweep for sweep in order for value in sweep.reads}
    slots: dict[Value, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    size = 0
    for sweep in order:
        for value in sweep.reads:
            if value in slots and last_read[value] is sweep:
                free[slot_size(value)].append(slots[value])
        for value in sweep.keeps:
            if unused := free[slot_size(value)]:
                slots[value] = unused.pop()
            else:
                slots[value], size = size, size + whole_lines(elements * slot_size(value))
    return slots, size


def waiting_numbers(program: RowProgram, order: Sequence[Sweep], wide: set[Value]) -> list[Value]:
    """The values with one number a row that are used outside the prologue that makes them."""
    used = [*program.inputs, *program.outputs]
    for sweep in order:
        made = {step.result for step in sweep.prologue}
        used += (x for step in sweep.prologue for x in step.operands if x not in made)
        used += (x for step in (*sweep.steps, *sweep.reductions) for x in step.operands)
        used += (x for step in sweep.over_groups for x in step.values)
    return [x for x in dict.fromkeys(used) if x not in wide and x.constant is None]
