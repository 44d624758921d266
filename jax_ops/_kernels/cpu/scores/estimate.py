"""How long a score kernel takes if it skips no column, in the nanoseconds of `passes/costs.py`."""

import itertools
import math

from jax_ops._kernels.cpu.scores.layout import Layout
from jax_ops._kernels.passes import costs

# Factors of over so many bytes for each column leave the first level of the cache.
_DEEP, _SLOWER = 1024, 1.1
# A copy that transposes takes so many times as long, and one to memory.
_TURNING, _STORING = 2, 3
# A register block holds so many bytes of a row, however few lanes there are.
_NARROWEST = 64


def of_steps(layout: Layout) -> float:
    """Of the steps between the matmuls, for one score."""
    program = layout.program
    made = (filter(None, map(program.maker, own.makes)) for own in layout.rounds.all)
    steps = itertools.chain(program.row_reductions, *made)
    return sum(costs.for_each_element(step).kernel for step in steps)


def _of_matmuls(layout: Layout) -> float:
    """With all the copies, for one score."""
    program = layout.program
    matmuls = *program.scores.values(), *program.row_matmuls.values()
    terms = sum(layout.frame[matmul.depth] for matmul in matmuls)
    terms += sum(map(layout.padded_width, program.column_outputs))
    made = (x for own in layout.rounds.all for x in own.makes)
    tiles = sum(("tile", x) in layout.scratch[0] for x in made)
    rows = layout.block * (layout.blocks / layout.chunks if layout.whole else 1)
    copies = terms / rows + _TURNING * terms / layout.columns
    copies += tiles + _STORING * len(program.stored_outputs)
    is_deep = max(layout.column_factors.values()) * layout.itemsize > _DEEP
    time = terms * costs.MULTIPLY_ADD + copies * costs.PACKING
    return time * layout.itemsize / 4 * (_SLOWER if is_deep else 1)


def of(layout: Layout) -> float:
    program, scores = layout.program, layout.block * layout.columns
    block = scores * (of_steps(layout) + _of_matmuls(layout))
    block += costs.to_write(sum(layout.state.values())) / 2
    idle = max(1, _NARROWEST / (layout.lanes * layout.itemsize))
    time = block * idle * layout.positions * layout.blocks
    for i, x in enumerate(program.outputs):
        time += costs.to_write(math.prod(layout.result_shape(i)) * x.dtype.itemsize)
    read = dict(zip((view.array for view in program.views), program.inputs, strict=True))
    sizes = (math.prod(layout.shapes[i]) * x.dtype.itemsize for i, x in read.items())
    return time + sum(map(costs.to_read, sizes))
