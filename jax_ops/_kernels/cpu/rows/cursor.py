"""What one sweep reads, writes and fetches along one row."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from jax_ops._kernels.cpu.llvm.packing import interleave_first, packed
from jax_ops._kernels.cpu.llvm.vector import BOOL, Vector
from jax_ops._kernels.cpu.rows.accumulators import Accumulator
from jax_ops._kernels.cpu.rows.layout import CACHE_LINE, padded
from jax_ops._kernels.cpu.rows.memory import Buffer, Memory, Row
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.passes.sweeps import Sweep

# If a block and its slots take no more cache than this, the next is fetched while it is computed.
_FETCHED_BYTES = 768 * 1024
_FETCH_DISTANCE = 2048  # bytes ahead of the sweep, for any other


class Cursor:
    def __init__(self, memory: Memory, sweep: Sweep, row: Row) -> None:
        self.memory, self.sweep, self.row = memory, sweep, row
        self.code, self.layout, self.geometry = memory.code, memory.layout, memory.geometry
        self.inputs = [memory.inputs[x] for x in sweep.reads if x in memory.inputs]
        self.outputs = [memory.outputs[i] for i in sweep.outputs]
        used = {(b.array, b.offset): b for b in (*self.inputs, *self.outputs)}
        self._starts = {key: memory.start(b, row.number) for key, b in used.items()}
        self._fetches = self._plan_fetches()
        if self.geometry.chunk_axis is not None:
            position = memory.position(self.geometry.chunk_axis, row.number)
            self._starts_chunk = (position % self.layout.chunk).equals(0)

    def _address(self, buffer: Buffer, column: Vector) -> str:
        start = self._starts[buffer.array, buffer.offset]
        return self.code.address(start, buffer.bytes_across(column))

    def _in_slot(self, column: Vector) -> Vector:
        return self.row.slot * padded(self.layout.width) + column

    def safe_length(self, begin: int, end: int) -> Vector:
        """The number of these columns, or 0 if reading them would leave an array."""
        length = self.code.index(end - begin)
        for b in self.inputs:
            if b.overhangs:
                first = self._address(b, self.code.index(begin))
                length = self.memory.holds(b, first, b.bytes_across(end - begin)).select(length, 0)
        return length

    def read(self, column: Vector, count: int, is_safe: bool) -> dict[Value, Vector]:
        """The wide values that the sweep starts from. Only `count` lanes lie within the row."""
        lanes = self.layout.lanes
        self._prefetch(column)
        inputs = [b._replace(overhangs=False) for b in self.inputs] if is_safe else self.inputs
        values = {
            b.value: self.memory.load(b, self._address(b, column), count, lanes) for b in inputs
        }
        for value in self.sweep.reads:
            if value is self.layout.program.column:
                values[value] = column.astype(np.int32).counting(lanes)
            elif value not in values:
                values[value] = self.memory.recall(value, self._in_slot(column), lanes)
        return values

    def write(self, column: Vector, count: int, read: Callable[[Value], Vector]) -> None:
        for value in self.sweep.keeps:
            self.memory.keep(value, self._in_slot(column), read(value))
        in_turns: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
        for buffer in self.outputs:
            in_turns[buffer.array, buffer.offset].append(buffer)
        for buffers in in_turns.values():
            first, address = buffers[0], self._address(buffers[0], column)
            values = [read(buffer.value) for buffer in buffers]
            if is_chunked := first.array in self.geometry.chunked:
                values = [
                    self._accumulate(b, address, count, x)
                    for b, x in zip(buffers, values, strict=True)
                ]
            bits = [self.memory.converter.to_bits(x, first.dtype) for x in values]
            stored = interleave_first(bits, count)
            stored = packed(stored) if first.is_packed else stored
            self._store(address, stored, count == self.layout.lanes and not is_chunked)

    def _accumulate(self, buffer: Buffer, address: str, count: int, x: Vector) -> Vector:
        """`x` combined with the earlier rows of its chunk, which the result holds."""
        reducer = self.geometry.result_at(buffer.array).reducer
        assert reducer
        earlier = self.memory.load(buffer, address, count, self.layout.lanes)
        return self._starts_chunk.select(x, Accumulator(reducer, buffer.dtype).combine(earlier, x))

    def _store(self, address: str, bits: Vector, may_stream: bool) -> None:
        if not (self.memory.streams and may_stream):
            return self.code.store(address, bits)
        aligned = Vector(self.code, BOOL, 1, "%aligned")
        alignment = math.gcd(CACHE_LINE, bits.count * bits.dtype.itemsize)
        self.code.either(
            aligned,
            lambda: self.code.stream(address, bits, alignment),
            lambda: self.code.store(address, bits),
        )

    def _plan_fetches(self) -> tuple[int, list[tuple[Buffer, str]]]:
        """Keep memory busy in every sweep: each one fetches its share of a row of the next block.

        Gives the number of shares, and where this sweep's begins in each buffer.
        """
        layout, fetched = self.layout, self.memory.fetched
        passes = [sweep for sweep in layout.sweeps if sweep.reductions or sweep.outputs]
        held = {(b.array, b.offset): b for b in (*fetched, *self.memory.inputs.values())}
        wide = (b for b in held.values() if b.shape[-1] == layout.width)
        size = layout.size + sum(b.bytes_across(layout.block * layout.width) for b in wide)
        if layout.split or size > _FETCHED_BYTES or len(passes) == 1:
            own = (b for b in fetched if (b.array, b.offset) in self._starts)
            return 1, [
                (b, self.code.address(self._starts[b.array, b.offset], _FETCH_DISTANCE))
                for b in own
            ]
        first, following = (
            passes.index(self.sweep) * layout.width // len(passes),
            self.row.number + layout.block,
        )
        starts = ((b, self.memory.start(b, following)) for b in fetched)
        return len(passes), [(b, self.code.address(at, b.bytes_across(first))) for b, at in starts]

    def _prefetch(self, column: Vector) -> None:
        shares, starts = self._fetches
        # This divides by `shares`, well enough for a prefetch.
        position = (column * (256 // shares + 1)) >> 8 if shares > 1 else column
        for buffer, start in starts:
            address = self.code.address(start, buffer.bytes_across(position))
            for line in range(0, -(-buffer.bytes_across(self.layout.lanes) // shares), CACHE_LINE):
                self.code.prefetch(self.code.address(address, line))
