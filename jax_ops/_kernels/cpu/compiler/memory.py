"""A kernel's loads and stores: of its buffers, of its slots, and ahead of time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_ops._kernels.cpu.compiler import dtypes
from jax_ops._kernels.cpu.compiler.ir import BOOL, Function, Vector
from jax_ops._kernels.cpu.compiler.layout import CACHE_LINE, Layout, padded, slot_size
from jax_ops._kernels.cpu.compiler.steps import Accumulator
from jax_ops._kernels.rows.program import Value
from jax_ops._kernels.rows.sweeps import Sweep

# Results of this size would leave the cache before anything reads them.
_CACHED_BYTES = 16 * 2**20
# A block of up to this many elements is fetched while the one before it is computed.
_FETCHED_ELEMENTS = 2**16
_FETCH_DISTANCE = 2048  # bytes ahead of the sweep, for any other


class Row(NamedTuple):
    """A row's number in the whole array, and among those whose values are in the slots."""

    number: Vector
    slot: Vector


class _Buffer(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    base: str

    @property
    def dtype(self) -> np.dtype:
        return dtypes.in_memory(self.value.dtype)


class Memory:
    def __init__(self, code: Function, layout: Layout, converter: dtypes.Converter) -> None:
        self.code, self.layout, self.converter = code, layout, converter
        program = layout.program

        def pointer(position: int) -> str:
            return code.value(f"load ptr, ptr {code.address('%buffers', 8 * position)}")

        values = [*program.inputs, *program.outputs]
        buffers = [_Buffer(x, layout.shapes[i], pointer(i)) for i, x in enumerate(values)]
        self.inputs = {buffer.value: buffer for buffer in buffers[: len(program.inputs)]}
        self.outputs = buffers[len(program.inputs) :]
        self.slots = pointer(len(buffers)) if layout.split and layout.size else "%scratch"
        self.bytes_per_element = sum(b.dtype.itemsize for b in buffers if b.shape == layout.shape)
        written = sum(math.prod(b.shape) * b.dtype.itemsize for b in self.outputs)
        # If so, and the buffers are aligned, every store is aligned to its own size.
        self.streams = written >= _CACHED_BYTES and (
            layout.rows == 1 or not layout.width % layout.lanes
        )
        cached = (*self.inputs.values(), *(() if self.streams else self.outputs))
        self.fetched = [buffer for buffer in cached if buffer.shape == layout.shape]

    def start(self, buffer: _Buffer, row: Vector) -> str:
        """The address of a row in a buffer, which may broadcast along any axes."""
        full, offset = self.layout.shape, self.code.index(0)
        if buffer.shape[:-1] == full[:-1]:
            offset = row * buffer.shape[-1]
        else:
            for axis, length in enumerate(buffer.shape[:-1]):
                if length > 1:
                    position = row // max(1, math.prod(full[axis + 1 : -1])) % length
                    offset += position * math.prod(buffer.shape[axis + 1 :])
        return self.code.address(buffer.base, offset * buffer.dtype.itemsize)

    def load(self, buffer: _Buffer, address: str, count: int, lanes: int) -> Vector:
        bits = self.code.load(address, dtypes.raw(buffer.dtype), count).resized(lanes)
        return self.converter.from_bits(bits, buffer.dtype)

    def take_numbers(self, row: Row) -> None:
        """Copy the inputs that have one number for this row to their slots."""
        for value, buffer in self.inputs.items():
            if buffer.shape[-1] != self.layout.width:
                self.keep(value, row.slot, self.load(buffer, self.start(buffer, row.number), 1, 1))

    def give_numbers(self, row: Row) -> None:
        """Store the results that have one number for this row."""
        for buffer in self.outputs:
            if buffer.shape[-1] != self.layout.width:
                bits = self.converter.to_bits(self.recall(buffer.value, row.slot, 1), buffer.dtype)
                self.code.store(self.start(buffer, row.number), bits)

    def _slot(self, value: Value, at: Vector) -> str:
        return self.code.address(self.slots, at * slot_size(value) + self.layout.slots[value])

    def keep(self, value: Value, at: Vector, x: Vector) -> None:
        self.code.store(self._slot(value, at), x.astype(dtypes.raw(x.dtype)))

    def constant(self, value: Value, lanes: int) -> Vector:
        held = dtypes.in_registers(value.dtype)
        return self.code.constant(value.number.astype(held), held, lanes)

    def recall(self, value: Value, at: Vector, lanes: int) -> Vector:
        if value.constant is not None:
            return self.constant(value, lanes)
        held = dtypes.in_registers(value.dtype)
        return self.code.load(self._slot(value, at), dtypes.raw(held), lanes).astype(held)

    def _partial(self, accumulator: Accumulator, row: Row, segment: Vector) -> str:
        position = row.slot * self.layout.segments + segment
        return self.code.address(
            self.slots, position * 8 + self.layout.partials[accumulator.step.result]
        )

    def partial(self, accumulator: Accumulator, row: Row, segment: Vector) -> Vector:
        return self.code.load(self._partial(accumulator, row, segment), accumulator.dtype, 1)

    def set_partial(self, accumulator: Accumulator, row: Row, segment: Vector, x: Vector) -> None:
        self.code.store(self._partial(accumulator, row, segment), x)


class Cursor:
    """What one sweep reads and writes along one row."""

    def __init__(self, memory: Memory, sweep: Sweep, row: Row) -> None:
        self.memory, self.sweep, self.row = memory, sweep, row
        self.code, self.layout = memory.code, memory.layout
        self.inputs = [memory.inputs[x] for x in sweep.reads if x in memory.inputs]
        self.outputs = [memory.outputs[i] for i in sweep.outputs]
        self.starts = {b.base: memory.start(b, row.number) for b in (*self.inputs, *self.outputs)}

    def _address(self, buffer: _Buffer, column: Vector) -> str:
        return self.code.address(self.starts[buffer.base], column * buffer.dtype.itemsize)

    def _in_slot(self, column: Vector) -> Vector:
        return self.row.slot * padded(self.layout.width) + column

    def read(self, column: Vector, count: int) -> dict[Value, Vector]:
        """The wide values that the sweep starts from. Only `count` lanes lie within the row."""
        lanes = self.layout.lanes
        self._prefetch(column)
        values = {
            b.value: self.memory.load(b, self._address(b, column), count, lanes)
            for b in self.inputs
        }
        for value in self.sweep.reads:
            if value not in values:
                values[value] = self.memory.recall(value, self._in_slot(column), lanes)
        return values

    def write(self, column: Vector, count: int, read: Callable[[Value], Vector]) -> None:
        for value in self.sweep.keeps:
            self.memory.keep(value, self._in_slot(column), read(value))
        for buffer in self.outputs:
            bits = self.memory.converter.to_bits(read(buffer.value), buffer.dtype).resized(count)
            address = self._address(buffer, column)
            if self.memory.streams and count == self.layout.lanes:
                aligned = Vector(self.code, BOOL, 1, "%aligned")
                with self.code.when(aligned):
                    self.code.stream(address, bits, min(CACHE_LINE, count * buffer.dtype.itemsize))
                with self.code.when(~aligned, rare=True):
                    self.code.store(address, bits)
            else:
                self.code.store(address, bits)

    def _prefetch(self, column: Vector) -> None:
        """Keep memory busy in every sweep: each one fetches its share of the next block."""
        layout = self.layout
        passes = [sweep for sweep in layout.sweeps if sweep.reductions or sweep.outputs]
        block = layout.block * layout.width
        shares = 1 if layout.split or block > _FETCHED_ELEMENTS else len(passes)
        if shares > 1:
            following = (self.row.number - self.row.slot) * layout.width + block
            share = following + passes.index(self.sweep) * block // shares
            # This divides by `shares`, well enough for a prefetch.
            position = share + (
                ((self.row.slot * layout.width + column) * (256 // shares + 1)) >> 8
            )
        for buffer in self.memory.fetched:
            size = buffer.dtype.itemsize
            if shares > 1:
                address = self.code.address(buffer.base, position * size)
            elif buffer.base in self.starts:
                address = self.code.address(self._address(buffer, column), _FETCH_DISTANCE)
            else:
                continue
            for line in range(0, -(-layout.lanes * size // shares), CACHE_LINE):
                self.code.prefetch(self.code.address(address, line))
