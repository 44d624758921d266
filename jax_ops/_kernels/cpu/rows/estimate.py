"""How long a generated kernel takes, in the nanoseconds of `passes/costs.py`."""

import math
from collections.abc import Collection, Sequence

import jax

from jax_ops._kernels.cpu.rows.layout import Layout
from jax_ops._kernels.cpu.rows.memory import CACHED_BYTES
from jax_ops._kernels.cpu.rows.strided_layout import StridedLayout
from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.ir.reducers import PROD
from jax_ops._kernels.ir.steps import Step
from jax_ops._kernels.passes import costs

# A step takes as long on fewer elements than this.
_LANES = 16
# For each row: a sweep, finishing a reduction, and a column reduction's addresses.
_SWEEP, _TOTAL, _COLUMNS = 0.7, 0.4, 3.0
# For each block of strided rows, each reduction of such a row, and each group's number.
_BLOCK, _ABREAST, _NUMBER = 10.0, 0.2, 1.5
_PIECE = 0.3  # for each load or store of a part of a vector
_FACTOR = 0.25  # for each element of a product
_SLOT = 0.003  # for each byte that waits between sweeps


def _arithmetic(steps: Sequence[Step]) -> float:
    factors = sum(step.reduces and step.reducer is PROD for step in steps)
    return sum(costs.for_each_element(step).kernel for step in steps) + _FACTOR * factors


def _in_vectors(count: int) -> int:
    return -(-count // _LANES) * _LANES


def of(layout: Layout, twins: Collection[int]) -> float:
    """The time of its arithmetic, its loops and its memory, without that of the call.

    The operands in `twins` are the same arrays as others, and so are in the cache.
    """
    geometry, rows, width = layout.geometry, layout.rows, layout.width
    passes = [sweep for sweep in layout.sweeps if sweep.reductions or sweep.outputs]
    each = sum(
        _arithmetic([*sweep.steps, *sweep.reductions])
        + _SLOT * sum(x.dtype.itemsize for x in (*sweep.keeps, *(sweep.reads if n else ())))
        for n, sweep in enumerate(passes)
    )
    for_row = sum(_arithmetic(s.prologue) + _NUMBER * len(s.over_groups) for s in layout.sweeps)
    totals = sum(len(sweep.reductions) for sweep in passes)
    if isinstance(layout, StridedLayout):
        elements = rows // layout.span * _in_vectors(layout.span) * width
        each += _TOTAL * len(geometry.chunked) / 4
        overhead = (
            layout.blocks * _BLOCK * len(layout.sweeps) + elements / width * _ABREAST * totals
        )
    else:
        elements = rows * _in_vectors(width)
        # What is left over of a row is moved in pieces.
        for_row += _PIECE * len(geometry.buffers) * max((width % layout.lanes).bit_count() - 1, 0)
        overhead = rows * (
            _SWEEP * len(passes) + _TOTAL * totals + _COLUMNS * len(geometry.chunked)
        )
    return elements * each + rows * for_row + overhead + _traffic(layout, twins)


def _traffic(layout: Layout, twins: Collection[int]) -> float:
    geometry, time = layout.geometry, 0.0
    for array in geometry.buffers.keys() - twins:
        shape, dtype = layout.array_shape(array), layout.array_dtype(array)
        size = nbytes(jax.ShapeDtypeStruct(shape, dtype))
        if array < geometry.operands:
            views = (math.prod(x.shape) for x in geometry.read.values() if x.array == array)
            time += costs.to_read(size) * min(1, sum(views) / math.prod(shape))
            continue
        time += costs.to_write(size, size < CACHED_BYTES or not layout.may_stream)
        time += costs.to_read(size) if geometry.result_at(array).reduced else 0
    return time
