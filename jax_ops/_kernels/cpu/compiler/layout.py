"""How a row program is cut into units of work, and where its values wait between sweeps."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_ops._kernels.cpu.compiler import dtypes
from jax_ops._kernels.rows import sweeps
from jax_ops._kernels.rows.program import RowProgram, Value
from jax_ops._kernels.rows.shapes import Extent, extents, merge_axes
from jax_ops._kernels.rows.sweeps import Sweep

CACHE_LINE = 64
MOST_LANES = 64
# A float sum adds element i to partial sum i % SUM_LANES, and starts afresh in each segment of the
# row. So its order depends on the width alone, whatever the processor and the threads.
SUM_LANES, SEGMENT = 32, 4096
# Short rows are taken in blocks, so that one vector holds a number for each of them.
_BLOCK_ELEMENTS, _BLOCK_ROWS = 2048, 16
# A longer row is computed again in each sweep, unless there are so many that the code would swell.
_KEPT_BYTES, _MOST_REPEATED_SWEEPS = 512 * 1024, 6
# From these widths on, with and without reductions, threads share each row if there are few.
_SHARED_WIDTHS, _ROWS_PER_THREAD = {True: 2**17, False: 2**14}, 4


@dataclass(frozen=True)
class Layout:
    """A program laid out for buffers of `shapes`, inputs first, that broadcast to `shape`.

    A unit of work is a `block` of rows, whose values wait in the thread's scratch memory. If the
    rows are `split`, it is a segment of one row, each sweep is a stage that all threads finish
    before the next, and values wait in a workspace. Either memory has `size` bytes and holds, at
    the offset in `slots`, a number or a row for each of its rows. A reduction's `partials` hold a
    number for each segment.
    """

    program: RowProgram
    shapes: list[tuple[int, ...]]
    shape: tuple[int, ...]
    extents: dict[Value, Extent]
    sweeps: list[Sweep]
    lanes: int
    block: int
    split: bool
    slots: dict[Value, int]
    partials: dict[Value, int]
    size: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def segments(self) -> int:
        return _segments(self.width)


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


def lay_out(program: RowProgram, shapes: Sequence[tuple[int, ...]], register_bytes: int) -> Layout:
    """The layout of an elementary program for inputs and outputs of these shapes."""
    merged = merge_axes(shapes, keep_last=program.reduces)
    shape = np.broadcast_shapes(*merged)
    rows, width = math.prod(shape[:-1]), shape[-1]
    found = extents(program, merged)
    wide = {value for value, extent in found.items() if Extent.COLUMN in extent}
    outputs = [i for i, own in enumerate(merged[len(program.inputs) :]) if own[-1] == width]

    few = rows < _ROWS_PER_THREAD * (os.cpu_count() or 1)
    split = few and width >= _SHARED_WIDTHS[program.reduces]
    block = (
        1
        if split
        else min(_BLOCK_ROWS, ceil_power_of_two(min(rows, _BLOCK_ELEMENTS // padded(width))))
    )
    held_rows = rows if split else block

    order = sweeps.schedule(program, wide, outputs, sweeps.needed_again(program, wide, outputs))
    slots, size = _row_slots(order, held_rows * padded(width))
    if size and (split or size > _KEPT_BYTES) and len(order) <= _MOST_REPEATED_SWEEPS:
        order, slots, size = sweeps.schedule(program, wide, outputs, {}), {}, 0
    for value in _waiting_numbers(program, order, wide):
        slots[value], size = size, size + _whole_lines(held_rows * slot_size(value))
    partials = {}
    for step in program.steps:
        if split and step.reduces:
            partials[step.result], size = size, size + _whole_lines(8 * rows * _segments(width))

    # Two registers of the widest type hide the latency of a step, and rarely spill.
    lanes = min(
        2 * register_bytes // max(map(slot_size, wide)), MOST_LANES, ceil_power_of_two(width)
    )
    return Layout(program, merged, shape, found, order, lanes, block, split, slots, partials, size)


def _whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def _row_slots(order: Sequence[Sweep], elements: int) -> tuple[dict[Value, int], int]:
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
                slots[value], size = size, size + _whole_lines(elements * slot_size(value))
    return slots, size


def _waiting_numbers(program: RowProgram, order: Sequence[Sweep], wide: set[Value]) -> list[Value]:
    """The values with one number a row that are used outside the prologue that makes them."""
    used = [*program.inputs, *program.outputs]
    for sweep in order:
        made = {step.result for step in sweep.prologue}
        used += (x for step in sweep.prologue for x in step.operands if x not in made)
        used += (x for step in (*sweep.steps, *sweep.reductions) for x in step.operands)
    return [x for x in dict.fromkeys(used) if x not in wide and x.constant is None]
