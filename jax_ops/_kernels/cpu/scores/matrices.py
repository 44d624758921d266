"""Small matrices in a kernel's memory: multiplying them in registers, and copying them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_ops._kernels.cpu.llvm.function import Function
from jax_ops._kernels.cpu.llvm.vector import Vector

Count = Vector | int
# Takes the address of some neighbours in the target, and the source's elements for those.
Put = Callable[[str, Vector], None]
# A count of rows that is only known at run time is rounded up to a multiple of this.
ROW_MULTIPLE = 12
_SQUARE = 8


class Matrix(NamedTuple):
    """Its `strides` count elements."""

    code: Function
    address: str
    strides: tuple[int, int]
    dtype: np.dtype

    @property
    def turned(self) -> "Matrix":
        return self._replace(strides=self.strides[::-1])

    def at(self, i: Count, j: Count) -> str:
        terms = [(x, n * self.dtype.itemsize) for x, n in zip((i, j), self.strides, strict=True)]
        address = self.address
        for x, n in terms:
            address = self.code.address(address, x * n) if isinstance(x, Vector) else address
        return self.code.address(address, sum(x * n for x, n in terms if isinstance(x, int)))

    def part(self, i: Count, j: Count) -> "Matrix":
        return self._replace(address=self.at(i, j))

    def load(self, i: Count, j: Count, count: int) -> Vector:
        return self.code.load(self.at(i, j), self.dtype, count)


def each(
    code: Function, begin: Count, end: Count, step: int, body: Callable[[Vector], None]
) -> None:
    """A loop over a range that may be empty."""
    if isinstance(begin, int) and isinstance(end, int):
        if begin < end:
            code.loop(begin, end, step, body)
        return
    with code.when(code.index(begin) < code.index(end)):
        code.loop(begin, end, step, body)


def multiply(
    c: Matrix,
    a: Matrix,
    b: Matrix,
    rows: Count,
    columns: int,
    terms: tuple[Count, Count],
    adds: bool,
    before: Callable[[int], None],
) -> None:
    """`c = a @ b`, or with `adds` `c += a @ b`, over a range of `terms` that is not empty.

    Each element sums its terms in order and from zero, so the shape of a register block changes no
    bit. The columns of `b` and `c` are neighbours, and `a` may lie in any way. Each block first
    calls `before` with the number of its elements.
    """
    code, target = c.code, c.code.target
    lanes = min(2 * target.register_bytes // c.dtype.itemsize, columns & -columns)
    # With two registers for each row, that leaves four of 16 or eight of 32 for the operands.
    most = 6 if target.architecture == "x86_64" and target.register_bytes < 64 else ROW_MULTIPLE

    def block(column: Vector, count: int, row: Vector) -> None:
        before(count * lanes)
        own_a, own_b, own_c = a.part(row, 0), b.part(0, column), c.part(row, column)

        def add(k: Vector, *sums: Vector) -> list[Vector]:
            y, xs = own_b.load(k, 0, lanes), own_a.part(0, k)
            return [xs.load(i, 0, 1).splat(lanes).multiply_add(y, x) for i, x in enumerate(sums)]

        for i, x in enumerate(
            code.loop(*terms, 1, add, [code.constant(0, c.dtype, lanes)] * count)
        ):
            code.store(own_c.at(i, 0), own_c.load(i, 0, lanes) + x if adds else x)

    def panel(column: Vector) -> None:
        if isinstance(rows, Vector):
            code.loop(0, rows, most, functools.partial(block, column, most))
            return
        blocks = -(-rows // most)
        least, longer = divmod(rows, blocks)
        middle = longer * (least + 1)
        each(code, 0, middle, least + 1, functools.partial(block, column, least + 1))
        each(code, middle, rows, least, functools.partial(block, column, least))

    code.loop(0, columns, lanes, panel)


def _transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Each round swaps the blocks beside the diagonal, in squares of twice their size."""
    rows, count = list(rows), len(rows)
    for half in (count >> i for i in range(1, count.bit_length())):
        low = [lane - half + count if lane & half else lane for lane in range(count)]
        for i in (i for i in range(count) if not i & half):
            x, y = rows[i], rows[i + half]
            rows[i], rows[i + half] = x.shuffle(low, y), x.shuffle([n + half for n in low], y)
    return rows


def copy(target: Matrix, source: Matrix, shape: tuple[Count, Count], put: Put) -> None:
    """It touches no element outside the `shape`. It uses vectors where both have neighbours."""
    code = target.code
    if (target.strides[1], shape[1] == 1) > (target.strides[0], shape[0] == 1) and shape[0] != 1:
        return copy(target.turned, source.turned, shape[::-1], put)
    is_straight, is_turned = source.strides[1] == 1, source.strides[0] == 1
    rows, columns = shape

    def whole(count: Count) -> Count:
        return count - count % _SQUARE

    def singly(i: Vector, first: Count) -> None:
        each(code, first, columns, 1, lambda j: put(target.at(i, j), source.load(i, j, 1)))

    def straight(i: Vector) -> None:
        def move(j: Vector) -> None:
            put(target.at(i, j), source.load(i, j, _SQUARE))

        each(code, 0, whole(columns), _SQUARE, move)
        singly(i, whole(columns))

    def square(i: Vector, j: Vector) -> None:
        own, out = source.part(i, j), target.part(i, j)
        for n, x in enumerate(_transposed([own.load(0, n, _SQUARE) for n in range(_SQUARE)])):
            put(out.at(n, 0), x)

    def turned(i: Vector) -> None:
        each(code, 0, whole(columns), _SQUARE, functools.partial(square, i))
        if isinstance(columns, Vector) or columns % _SQUARE:
            code.loop(i, i + _SQUARE, 1, lambda n: singly(n, whole(columns)))

    if target.strides[1] == 1 and is_straight:
        return each(code, 0, rows, 1, straight)
    done = whole(rows) if target.strides[1] == 1 and is_turned else 0
    each(code, 0, done, _SQUARE, turned)
    each(code, done, rows, 1, lambda i: singly(i, 0))
    return None
