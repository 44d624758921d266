"""How strided rows are cut into units of work. A lane of a vector is a row, so neighbours in
memory share a vector, and no reduction crosses lanes.
"""

import math
import os
from dataclasses import dataclass

import numpy as np

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.rows.layout import (
    BLOCK_ROWS,
    KEPT_BYTES,
    MOST_LANES,
    MOST_REPEATED_SWEEPS,
    Layout,
    ceil_power_of_two,
    row_slots,
    slot_size,
    waiting_numbers,
    whole_lines,
    widest_slot,
)
from jax_ops._kernels.passes import sweeps
from jax_ops._kernels.passes.shapes import Geometry

# A float sum adds a tile of elements in order, the tiles of a segment in float64, and then the
# segments. So its order depends on the row's length alone.
TILE, SEGMENT = 32, 1024
# The same on every processor, as a column reduction adds the lanes of a vector.
_VECTOR_BYTES = 128
# Under this many rows abreast, memory is read in pieces that are too short.
_NARROWEST_BLOCK, _WIDEST_BLOCK, _FEWEST_UNITS = 64, 512, 8
_SHARED_ELEMENTS, _UNITS_PER_THREAD = 2**17, 4


@dataclass(frozen=True)
class StridedLayout(Layout):
    """A `block` is of rows that lie side by side, and has `pitch` places in each slot.

    The `partials` of a reduction hold a number for each segment and row, in that order.
    """

    pitch: int = 0
    held: int = 0

    @property
    def span(self) -> int:
        """How many rows lie side by side."""
        return _span(self.geometry)

    @property
    def chunks(self) -> int:
        return -(-self.span // self.block)

    @property
    def blocks(self) -> int:
        return self.rows // self.span * self.chunks

    @property
    def segments(self) -> int:
        return -(-self.width // SEGMENT)

    def array_dtype(self, array: int) -> np.dtype:
        dtype = self.geometry.buffers[array].dtype
        return dtype if dtypes.bit_width(dtype) >= 8 else dtypes.in_registers(dtype)


def _span(geometry: Geometry) -> int:
    return math.prod(geometry.shape[axis] for axis in geometry.inner_axes)


def _multiple(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def lay_out(geometry: Geometry) -> StridedLayout:
    """The layout of an elementary program with strided rows."""
    program, wide, outputs = geometry.program, geometry.wide, geometry.wide_outputs
    span, width = _span(geometry), geometry.shape[-1]
    outer = math.prod(geometry.shape[:-1]) // span
    order = sweeps.schedule(program, wide, outputs, sweeps.shared_by_sweeps(program, wide, outputs))
    lanes = min(_VECTOR_BYTES // widest_slot(geometry, order), MOST_LANES, ceil_power_of_two(span))

    # Later sweeps find a block in the cache, if one that is wide enough fits there.
    again = {x for sweep in order[1:] for x in sweep.reads if x in geometry.read}
    each = row_slots(order, MOST_LANES)[1] // MOST_LANES + sum(map(slot_size, again))
    fitting = ceil_power_of_two(KEPT_BYTES // max(each * width, 1) + 1) // 2
    block = min(fitting, _WIDEST_BLOCK) if fitting >= _NARROWEST_BLOCK else _WIDEST_BLOCK
    while block > _NARROWEST_BLOCK and outer * -(-span // block) < _FEWEST_UNITS:
        block //= 2
    block = min(_multiple(block, math.lcm(lanes, geometry.groups)), span)
    blocks, pitch = outer * -(-span // block), _multiple(block, lanes)
    few = blocks < _UNITS_PER_THREAD * (os.cpu_count() or 1)
    split = few and width > SEGMENT and block * width >= _SHARED_ELEMENTS

    slots, size = row_slots(order, pitch * width)
    if size and (split or size > KEPT_BYTES) and len(order) <= MOST_REPEATED_SWEEPS:
        order, slots, size = sweeps.schedule(program, wide, outputs, {}), {}, 0
    split &= not size
    held = (blocks if split else 1) * (pitch + BLOCK_ROWS)
    for value in waiting_numbers(program, order, wide):
        slots[value], size = size, size + whole_lines(held * slot_size(value))
    partials = {}
    for step in (step for sweep in order for step in sweep.reductions):
        partials[step.result], size = size, size + whole_lines(8 * held * -(-width // SEGMENT))
    fields = geometry, order, lanes, block, 1, split, slots, partials, size
    return StridedLayout(*fields, may_stream=False, pitch=pitch, held=held)
