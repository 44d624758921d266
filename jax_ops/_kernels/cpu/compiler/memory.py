"""A kernel's loads and stores: of its buffers, of its slots, and ahead of time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_ops._kernels.cpu.compiler import dtypes
from jax_ops._kernels.cpu.compiler.ir import Function, Vector
from jax_ops._kernels.cpu.compiler.layout import CACHE_LINE, Layout, padded, slot_size
from jax_ops._kernels.cpu.compiler.steps import Accumulator
from jax_ops._kernels.rows.program import Value
from jax_ops._kernels.rows.sweeps import Sweep

K = {"mode": "spread", "loc": 2, "out": 1, "stream": 0, "dist": 2048}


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

    def recall(self, value: Value, at: Vector, lanes: int) -> Vector:
        held = dtypes.in_registers(value.dtype)
        if value not in self.layout.slots:
            return self.code.constant(value.number.astype(held), held, lanes)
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

    def cursor(self, sweep: Sweep, row: Row) -> "Cursor":
        return Cursor(self, sweep, row)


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
            if K["stream"] and count == self.layout.lanes:
                self.code.stream(
                    self._address(buffer, column), bits, min(64, count * buffer.dtype.itemsize)
                )
            else:
                self.code.store(self._address(buffer, column), bits)

    def _prefetch(self, column: Vector) -> None:
        layout, code = self.layout, self.code
        passes = [s for s in layout.sweeps if s.reductions or s.outputs]
        block = layout.block * layout.width
        if K["mode"] == "none":
            return
        outs = bool(K["out"])
        if len(passes) == 1 or layout.split or block > 65536 or K["mode"] == "near":
            for b in (*self.inputs, *(self.outputs if outs else ())):
                if b.shape == layout.shape:
                    for line in range(0, layout.lanes * b.dtype.itemsize, CACHE_LINE):
                        code.prefetch(
                            code.address(self._address(b, column), K["dist"] + line), K["loc"]
                        )
            return
        n = passes.index(self.sweep)
        parts = len(passes)
        inside = self.row.slot * layout.width + column
        ahead = (self.row.number - self.row.slot) * layout.width + block
        for b in (*self.memory.inputs.values(), *(self.memory.outputs if outs else ())):
            if b.shape == layout.shape:
                at = (ahead + n * block // parts) * b.dtype.itemsize + (
                    (inside * (b.dtype.itemsize * 256 // parts + 1)) >> 8
                )
                for line in range(0, -(-layout.lanes * b.dtype.itemsize // parts), CACHE_LINE):
                    code.prefetch(code.address(b.base, at + line), K["loc"])
