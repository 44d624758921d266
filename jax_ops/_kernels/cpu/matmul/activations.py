"""The rows of `x`, copied once into the order in which every panel reads them."""

import functools
import operator

import numpy as np

from jax_ops._kernels.cpu.llvm.dtypes import F32, WORD, raw
from jax_ops._kernels.cpu.llvm.function import Function
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.matmul.sums import Chunk, Sums
from jax_ops._kernels.cpu.matmul.tiling import Tiling, ceil_div

_CHUNK_BYTES = 4 * len(Chunk._fields)
_MANTISSA, _BIAS = 23, 127
# A row of floats is shifted until its largest exponent is at least this.
_LOWEST = -32
# The bits of a code less its offset, which dynamic quantisation makes as large as 255 * 2^24.
_CODE_BITS, _OFFSET_BITS = 16, 34


class Activations:
    """The workspace has terms as [matrix, tile, row, term], then each row's `Chunk`s or its shift.

    The last band is filled with copies of the last row.
    """

    def __init__(self, code: Function, tiling: Tiling, sums: Sums, buffers: dict[str, str]) -> None:
        self.code, self.tiling, self.sums, self.buffers = code, tiling, sums, buffers
        self.problem = problem = tiling.problem
        self.rows = tiling.bands * tiling.band
        self.run = 4 * tiling.tile * tiling.terms
        self.chunks_start = problem.stack * tiling.tiles * self.rows * self.run
        chunks = problem.stack * self.rows * problem.chunks * problem.has_row_scales
        shifts = problem.stack * self.rows * problem.shifts_rows
        self.size = self.chunks_start + chunks * _CHUNK_BYTES + shifts * 4

    def terms(self, matrix: Vector, tile: Vector, row: Vector) -> str:
        index = (matrix * self.tiling.tiles + tile) * self.rows + row
        return self.code.address(self.buffers["workspace"], index * self.run)

    def term(self, terms: str, row: int, index: Vector) -> Vector:
        """One of the `terms`, or of those of a later row, in every lane."""
        address = self.code.address(terms, index * 4 + row * self.run)
        return self.code.load(address, self.sums.dtype, 1).splat(self.tiling.lanes)

    def _fields(self, matrix: Vector, chunk: Vector, row: Vector) -> list[str]:
        index = (matrix * self.problem.chunks + chunk) * self.rows + row
        start = index * _CHUNK_BYTES + self.chunks_start
        workspace = self.buffers["workspace"]
        return [self.code.address(workspace, start + n) for n in range(0, _CHUNK_BYTES, 4)]

    def chunk(self, matrix: Vector, chunk: Vector, row: Vector) -> Chunk:
        """In every lane. What these sums do not have is zero."""
        code, lanes = self.code, self.tiling.lanes
        has = self.problem.has_row_scales, *[self.problem.is_integer] * 2
        dtypes = F32, WORD, self.sums.dtype
        fields = zip(self._fields(matrix, chunk, row), dtypes, has, strict=True)
        return Chunk(
            *(
                code.load(address, dtype, 1).splat(lanes)
                if held
                else code.constant(0, dtype, lanes)
                for address, dtype, held in fields
            )
        )

    def copy_row(self, unit: Vector) -> None:
        matrix, row = unit // self.rows, unit % self.rows
        source = matrix * self.problem.rows + row.apply("min", self.problem.rows - 1)
        factor = self.code.constant(1, F32)
        if self.problem.shifts_rows:
            shift = self._shift(source)
            factor = _power_of_two(shift)
            self.code.store(self._undoing(matrix, row), _power_of_two(-shift))
        copy = functools.partial(self._copy_chunk, matrix, row, source, factor)
        self.code.loop(0, self.problem.chunks, 1, copy)

    def unshifted(self, total: Vector, matrix: Vector, row: Vector) -> Vector:
        """The result of a row, from the total of its copy."""
        if not self.problem.shifts_rows:
            return total
        return total * self.code.load(self._undoing(matrix, row), F32, 1).splat(total.count)

    def _undoing(self, matrix: Vector, row: Vector) -> str:
        start = (matrix * self.rows + row) * 4 + self.chunks_start
        return self.code.address(self.buffers["workspace"], start)

    def _shift(self, source: Vector) -> Vector:
        """The exponent, 0 for any ordinary row, that keeps its sums with codes in range.

        They are scaled only once they are made, and 2e36 times the code 448 is no float32.
        """
        code, problem, lanes = self.code, self.problem, self.tiling.lanes

        def larger(length: int, index: Vector, largest: Vector) -> list[Vector]:
            start = (source * problem.depth + index) * 4
            bits = code.load(code.address(self.buffers["x"], start), WORD, length)
            return [largest.apply("max", bits.resized(lanes) & 0x7FFFFFFF)]

        rest = problem.depth % lanes
        whole, found = problem.depth - rest, [code.constant(0, WORD, lanes)]
        if whole:
            found = code.loop(0, whole, lanes, functools.partial(larger, lanes), found)
        if rest:
            found = larger(rest, code.index(whole), *found)
        exponent = (found[0].halved(lambda a, b: a.apply("max", b)) >> _MANTISSA) - _BIAS
        code_bits = _CODE_BITS if problem.offset is None else _OFFSET_BITS
        highest = _BIAS - 1 - code_bits - problem.chunk.bit_length()
        return exponent.apply("max", _LOWEST).apply("min", highest) - exponent

    def _copy_chunk(
        self, matrix: Vector, row: Vector, source: Vector, scale: Vector, chunk: Vector
    ) -> None:
        code, problem, tiling = self.code, self.problem, self.tiling
        if problem.has_row_scales:
            group = source * ceil_div(problem.depth, problem.x_group)
            group += chunk * problem.chunk // problem.x_group
            scale = code.load(code.address(self.buffers["x_scale"], group * 4), F32, 1)

        def copy(length: int, word: Vector, total: Vector, excess: Vector) -> list[Vector]:
            start = (source * problem.depth + word * problem.word) * problem.x.itemsize
            x = code.load(code.address(self.buffers["x"], start), raw(problem.x), length)
            x = x.resized(problem.word)
            terms = self.terms(matrix, word // tiling.tile, row)
            place = code.address(terms, word % tiling.tile * (4 * tiling.terms))
            code.store(place, self.sums.arranged(x, scale))
            if not problem.is_integer:
                return [total, excess]
            return [total + x.astype(WORD), excess + self.sums.excess(x.astype(WORD))]

        whole, rest = divmod(problem.depth, problem.word)
        first = chunk * (problem.chunk // problem.word)
        end = (first + problem.chunk // problem.word).apply("min", whole)
        totals = [code.constant(0, np.int32, problem.word)] * 2
        each = functools.partial(copy, problem.word)
        totals = code.changed_when(
            first < end, totals, lambda: code.loop(first, end, 1, each, totals)
        )
        if rest:
            is_last = chunk.equals(problem.chunks - 1)
            totals = code.changed_when(
                is_last, totals, lambda: copy(rest, code.index(whole), *totals)
            )
        if not problem.has_row_scales:
            return
        total, excess = (x.halved(operator.add) for x in totals)
        fields = Chunk(scale, total, -excess)
        for address, field in zip(self._fields(matrix, chunk, row), fields, strict=True):
            code.store(address, field)


def _power_of_two(exponent: Vector) -> Vector:
    return ((exponent + _BIAS) << _MANTISSA).view(F32)
