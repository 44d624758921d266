"""A generated kernel that overwrites some elements of an array, and touches no other."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jax_ops._kernels.cpu import calls
from jax_ops._kernels.cpu.llvm import host, image
from jax_ops._kernels.cpu.llvm.function import Function, Stage
from jax_ops._kernels.cpu.llvm.vector import INDEX, Vector
from jax_ops._kernels.formats import nbytes

_BYTE, _POSITION = np.dtype(np.uint8), np.dtype(np.uint32)
_CHUNK = 64  # bytes


def run(axes: tuple[int, ...], x: Array, new: Array, *positions: Array) -> Array:
    """The result of a `Scatter` along `axes`, in the memory of `x`."""
    operands = [x[0], new, *positions]
    types = [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in operands]
    code = _write(axes, x, new.shape, [own.shape for own in positions])
    kernel = image.assemble(code, [Stage(1, nbytes(new))], dict(enumerate(types)), types[:1], 0)
    return calls.call(
        "jax_ops_rows", operands, [(x.shape, x.dtype)], {0: 0}, kernel=kernel.content
    )[0]


def _write(
    axes: tuple[int, ...], x: Array, shape: tuple[int, ...], of_positions: Sequence[tuple[int, ...]]
) -> Function:
    """A loop for each axis of the new elements, but the last ones, which are one run in memory."""
    code = Function(host.target())
    source, target = code.buffer(1), code.buffer(2 + len(axes))
    varying = (axis for own in of_positions for axis, n in enumerate(own) if n != 1)
    depth = 1 + max(*axes, *varying, 0)
    length, bits = math.prod(shape[depth:]), jax.dtypes.itemsize_bits(x.dtype)

    def flat(at: Sequence[Vector], own: tuple[int, ...]) -> Vector:
        terms = (i * math.prod(own[axis + 1 :]) for axis, i in enumerate(at) if own[axis] != 1)
        return sum(terms, code.index(0))

    def loops(*at: Vector) -> None:
        if len(at) < depth:
            code.loop(0, shape[len(at)], 1, lambda i: loops(*at, i))
            return
        to, is_inside = list(at), code.index(0) < 1
        for number, (axis, own) in enumerate(zip(axes, of_positions, strict=True)):
            address = code.address(code.buffer(2 + number), flat(at, own) * _POSITION.itemsize)
            to[axis] = code.load(address, _POSITION, 1).astype(INDEX)  # -1 becomes huge
            is_inside &= to[axis] < x.shape[axis]
        with code.when(is_inside):
            starts = flat(at, shape), flat(to, x.shape)
            if length * bits % 8:
                _copy_nibbles(code, source, target, starts, length)
            else:
                read, written = (start * bits // 8 for start in starts)
                addresses = code.address(source, read), code.address(target, written)
                _copy_bytes(code, *addresses, length * bits // 8)

    loops()
    return code


def _copy_bytes(code: Function, source: str, target: str, count: int) -> None:
    def copy(at: Vector | int, size: int = _CHUNK) -> None:
        code.store(code.address(target, at), code.load(code.address(source, at), _BYTE, size))

    done = count - count % _CHUNK
    if done:
        code.loop(0, done, _CHUNK, copy)
    while done < count:
        size = 1 << (count - done).bit_length() - 1
        copy(done, size)
        done += size


def _copy_nibbles(
    code: Function, source: str, target: str, starts: tuple[Vector, Vector], count: int
) -> None:
    """The first element of a byte is its low half."""

    def find(buffer: str, element: Vector) -> tuple[str, Vector, Vector]:
        address = code.address(buffer, element // 2)
        return address, code.load(address, _BYTE, 1), (element % 2 * 4).astype(_BYTE)

    def copy(i: Vector) -> None:
        _, byte, shift = find(source, starts[0] + i)
        nibble = byte.apply("shift_right_logical", shift) & 15
        address, old, shift = find(target, starts[1] + i)
        kept = old & ~old.like(15).apply("shift_left", shift)
        code.store(address, kept | nibble.apply("shift_left", shift))

    code.loop(0, count, 1, copy)
