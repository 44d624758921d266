"""A kernel's loads and stores: of its buffers and of its slots."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.function import Function
from jax_ops._kernels.cpu.llvm.packing import unpacked
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.rows.layout import Layout, slot_size
from jax_ops._kernels.ir.program import in_memory, row_last
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.passes.shapes import Access

# Results of this size would leave the cache before anything reads them.
CACHED_BYTES = 16 * 2**20
_Count = TypeVar("_Count", int, Vector)


class Row(NamedTuple):
    """A row's number in the whole array, and among those whose values are in the slots."""

    number: Vector
    slot: Vector


class Buffer(NamedTuple):
    """An input or an output, which begins `offset` elements into an array.

    It has every `turns`-th element of each row, from the one numbered `turn` on.
    """

    value: Value
    array: int
    base: str
    shape: tuple[int, ...]
    offset: int
    strides: list[int]
    turns: int
    turn: int
    overhangs: bool
    dtype: np.dtype

    @property
    def is_packed(self) -> bool:
        """Whether a byte holds two elements, the first in its low half."""
        return dtypes.bit_width(self.dtype) == 4

    def bytes_of(self, elements: _Count) -> _Count:
        return elements // 2 if self.is_packed else elements * self.dtype.itemsize

    def bytes_across(self, columns: _Count) -> _Count:
        return self.bytes_of(columns * self.turns)


class Memory:
    def __init__(self, code: Function, layout: Layout, converter: dtypes.Converter) -> None:
        self.code, self.layout, self.converter = code, layout, converter
        self.geometry = geometry = layout.geometry
        self._bases = {
            array: code.buffer(i + layout.continued * (array >= geometry.operands))
            for i, array in enumerate(geometry.buffers)
        }
        self.inputs = {x: self._buffer(x, access) for x, access in geometry.read.items()}
        # The numbers that all rows share are read where they lie.
        self.shared = {
            x: b for x, b in self.inputs.items() if math.prod(b.shape) == 1 < layout.width
        }
        self.outputs = list(map(self._buffer, layout.program.outputs, geometry.outputs))
        workspace = len(self._bases) + layout.continued
        self.slots = code.buffer(workspace) if layout.split and layout.size else "%scratch"
        stored = [b for b in self.outputs if b.array not in geometry.chunked]
        read = [b for b in self.inputs.values() if b.shape == layout.shape]
        written = [b for b in stored if b.shape == layout.shape]
        self.bytes_per_element = sum(b.bytes_of(2) / 2 for b in (*read, *written))
        size = sum(b.bytes_of(math.prod(b.shape)) for b in stored)
        # If so, and the buffers are aligned, every store is aligned to its own size.
        is_aligned = not layout.width % layout.lanes or (
            layout.rows == 1 and not any(b.offset for b in stored)
        )
        if geometry.placements:
            steps = (n for b in written for n in (b.offset, *b.strides[:-1]))
            is_aligned &= not any(n % layout.lanes for n in steps)
        self.streams = size >= CACHED_BYTES and is_aligned and layout.may_stream
        cached = (*read, *(() if self.streams else written))
        self.fetched = list({(b.array, b.offset): b for b in cached}.values())

    def _buffer(self, value: Value, access: Access) -> Buffer:
        whole = self.layout.array_shape(access.array)
        inner = 0 if access.array in self.geometry.chunked else len(self.geometry.inner_axes)
        laid = in_memory(whole, inner)
        strides = row_last([math.prod(laid[axis + 1 :]) for axis in range(len(laid))], inner)
        first = 0
        if self.geometry.placements:
            _, first, strides = self.geometry.placements[access.array]
        starts = [i if isinstance(i, int) else i.start or 0 for i in access.at]
        turns = getattr(access.at[-1], "step", None) or 1
        turn = starts[-1] % turns
        offset = first + int(np.dot(starts, strides)) - turn
        kept = [strides[axis] for axis in self.geometry.kept]
        array, _, shape, overhangs = access
        base, dtype = self._bases[array], self.layout.array_dtype(array)
        return Buffer(value, array, base, shape, offset, kept, turns, turn, overhangs, dtype)

    def position(self, axis: int, row: Vector) -> Vector:
        """Where a row lies along a leading axis."""
        full = self.layout.shape
        position = row // max(1, math.prod(full[axis + 1 : -1]))
        return position % full[axis] if axis else position

    def _is_regular(self, buffer: Buffer) -> bool:
        """Whether each row lies the same distance after the one before."""
        full, pitch = self.layout.shape, buffer.strides[-2]
        return buffer.array not in self.geometry.chunked and all(
            length == full[axis]
            and (length == 1 or stride == pitch * math.prod(full[axis + 1 : -1]))
            for axis, (length, stride) in enumerate(
                zip(buffer.shape[:-1], buffer.strides, strict=False)
            )
        )

    def start(self, buffer: Buffer, row: Vector) -> str:
        """The address of a row in a buffer, which may broadcast along any axes."""
        offset, is_regular = self.code.index(buffer.offset), self._is_regular(buffer)
        chunked = self.geometry.chunk_axis if buffer.array in self.geometry.chunked else None
        if is_regular:
            offset += row * buffer.strides[-2]
        for axis, length in enumerate(() if is_regular else buffer.shape[:-1]):
            if length > 1:
                position = self.position(axis, row) // (self.layout.chunk if axis == chunked else 1)
                offset += position * buffer.strides[axis]
        return self.code.address(buffer.base, buffer.bytes_of(offset))

    def load(self, buffer: Buffer, address: str, count: int, lanes: int) -> Vector:
        if buffer.overhangs:
            address = self._within(buffer, address, buffer.bytes_across(count))
        if buffer.is_packed:
            bits = unpacked(self.code.load(address, np.dtype(np.uint8), count // 2))
        else:
            bits = self.code.load(address, dtypes.raw(buffer.dtype), count * buffer.turns)
        bits = bits.shuffle(range(buffer.turn, bits.count, buffer.turns)).resized(lanes)
        return self.converter.from_bits(bits, buffer.dtype)

    def _extent(self, buffer: Buffer, address: str) -> tuple[Vector, int]:
        """How many bytes into its array an address lies, and how many the array has."""
        length = math.prod(self.layout.array_shape(buffer.array)) * buffer.dtype.itemsize
        return self.code.number(address) - self.code.number(buffer.base), length

    def holds(self, buffer: Buffer, address: str, size: int) -> Vector:
        """Whether `size` bytes from an address all lie within the array."""
        first, length = self._extent(buffer, address)
        return first < max(length - size + 1, 0)

    def _within(self, buffer: Buffer, address: str, size: int) -> str:
        """`address`, or if some of its `size` bytes lie outside the array, a copy of the others."""
        code, byte = self.code, np.dtype(np.uint8)
        first, length = self._extent(buffer, address)
        copy, inside = code.reserve(size), self.holds(buffer, address, size)

        def take(i: Vector) -> None:
            source = code.address(buffer.base, (first + i < length).select(first + i, 0))
            code.store(code.address(copy, i), code.load(source, byte, 1))

        with code.when(~inside, rare=True):
            code.loop(0, size, 1, take)
        return code.value(f"select {inside}, ptr {address}, ptr {copy}")

    def numbers(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """Those of the buffers that have one number for a row."""
        return [buffer for buffer in buffers if buffer.shape[-1] != self.layout.width]

    def is_dense(self, buffer: Buffer) -> bool:
        """Whether such a buffer holds the numbers of all rows side by side."""
        return self._is_regular(buffer) and buffer.strides[-2] == 1 and not buffer.overhangs

    def take_numbers(self, buffers: Iterable[Buffer], row: Row, rows: int = 1) -> None:
        """Copy the numbers of so many rows to their slots."""
        for buffer in buffers:
            x = self.load(buffer, self.start(buffer, row.number), rows, rows)
            self.keep(buffer.value, row.slot, x)

    def give_numbers(self, buffers: Iterable[Buffer], row: Row, rows: int = 1) -> None:
        """The opposite, for results."""
        for buffer in buffers:
            bits = self.converter.to_bits(self.recall(buffer.value, row.slot, rows), buffer.dtype)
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
        if buffer := self.shared.get(value):
            return self.load(buffer, self.start(buffer, self.code.index(0)), 1, 1).splat(lanes)
        held = dtypes.in_registers(value.dtype)
        return self.code.load(self._slot(value, at), dtypes.raw(held), lanes).astype(held)

    def partial(self, result: Value, row: Row, segment: Vector) -> str:
        """The address of what one segment of a row gives for a reduction."""
        position = row.slot * self.layout.segments + segment
        return self.code.address(self.slots, position * 8 + self.layout.partials[result])

    def lanes_of(self, result: Value, slot: Vector, size: int) -> str:
        """The address of the `size` bytes that a whole row has left of a reduction."""
        return self.code.address(self.slots, slot * size + self.layout.partials[result])
