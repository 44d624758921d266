"""Copying a tile of the weights to scratch memory, as words and scales with a column in a lane."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jax_ops._kernels.cpu.llvm.dtypes import F32, WORD, Converter, raw
from jax_ops._kernels.cpu.llvm.function import Function
from jax_ops._kernels.cpu.llvm.packing import (
    in_lanes_of,
    interleave,
    joined,
    parts_by_turns,
    unpacked,
    zipped_quads,
)
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.matmul.prefetch import Prefetcher
from jax_ops._kernels.cpu.matmul.sums import Parameters
from jax_ops._kernels.cpu.matmul.tiling import LINE, VECTORS, Tiling, ceil_div
from jax_ops._kernels.formats import E2M1

_BYTE = np.dtype(np.uint8)
# Takes the number of a line of scratch memory, which of its vectors this is, and that vector.
_Put = Callable[[Vector, Vector | int, Vector], None]


class Tile(NamedTuple):
    """Which matmul, its `stored` matrix, the first column, the first word and how many words."""

    matrix: Vector
    stored: Vector
    column: Vector
    first: Vector
    words: Vector


class Weights:
    def __init__(self, code: Function, tiling: Tiling, buffers: dict[str, str]) -> None:
        self.code, self.tiling, self.problem, self.buffers = code, tiling, tiling.problem, buffers
        self.converter = Converter(code.target.has_float16)
        problem = self.problem
        self.stride = (problem.depth if problem.transposed else problem.columns) * problem.bits // 8
        self.size = problem.depth * problem.columns * problem.bits // 8
        streams = tiling.caches.streams if problem.transposed else 1
        stride = None if problem.transposed else self.stride
        gap = tiling.strip * tiling.panel * self.stride // streams
        self.ahead = Prefetcher(code, buffers["codes"], stride, streams, gap)

    def address(self, part: str, line: Vector | int, vector: Vector | int) -> str:
        """Of a vector in a part of the scratch memory."""
        tiling, index = self.tiling, self.code.index
        start = index(line) * tiling.line + index(vector) * (4 * tiling.lanes)
        return self.code.address("%scratch", start + tiling.scratch[part])

    def _put(self, part: str, line: Vector, vector: Vector | int, x: Vector) -> None:
        self.code.store(self.address(part, line, vector), x)

    def picked(self, matrix: Vector) -> Vector:
        """The stored matrix of one matmul of the stack."""
        if not self.problem.stored:
            return matrix
        address = self.code.address(self.buffers["picks"], matrix * 4)
        return self.code.load(address, WORD, 1).astype(matrix.dtype)

    def _codes(self, tile: Tile, offset: Vector) -> str:
        return self.code.address(self.buffers["codes"], tile.stored * self.size + offset)

    def copy_words(self, tile: Tile) -> None:
        if not self.problem.transposed:
            self.code.loop(0, tile.words, 1, functools.partial(self._interleave, tile))
            return
        code, put = self.code, functools.partial(self._put, "words")
        rows = self._codes(tile, tile.column * self.stride)
        whole, rest = divmod(self.stride, 4)
        if whole:
            self._transpose(rows, self.stride, WORD, whole, tile.first, tile.words, put)

        def last_word(vector: Vector) -> None:
            starts = self._starts(code.address(rows, 4 * whole), self.stride, vector)
            words = joined([code.load(start, _BYTE, rest).resized(4) for start in starts])
            put(whole - tile.first, vector, in_lanes_of(words, WORD))

        if rest:
            with code.when(tile.first + tile.words > whole):
                code.loop(0, VECTORS, 1, last_word)

    def _interleave(self, tile: Tile, word: Vector) -> None:
        """One word of each column, from 4 or 8 rows of [K, N]."""
        problem, panel = self.problem, self.tiling.panel

        def row(k: Vector) -> Vector:
            at = k.apply("min", problem.depth - 1) if problem.depth % problem.word else k
            address = self._codes(tile, at * self.stride + tile.column * problem.bits // 8)
            x = self.code.load(address, _BYTE, panel * problem.bits // 8)
            return x if at is k else at.equals(k).select(x, 0)

        self.ahead.advance(self.tiling.prefetched_early)
        rows = [row((tile.first + word) * problem.word + k) for k in range(problem.word)]
        if problem.bits == 4:
            spread = [in_lanes_of(unpacked(x), WORD) for x in rows]
            rows = [low | (high << 4) for low, high in zip(spread[::2], spread[1::2], strict=True)]
        # The zips stay within 16 bytes, so each such part first gets the columns that it will need.
        parts = panel // 16
        order = [vector * parts + part for part in range(parts) for vector in range(VECTORS)]
        rows = [in_lanes_of(in_lanes_of(x, WORD).shuffle(order), _BYTE) for x in rows]
        for vector, x in enumerate(zipped_quads(rows)):
            self._put("words", word, vector, x)

    def _starts(self, rows: str, stride: int, vector: Vector) -> list[str]:
        lanes = self.tiling.lanes
        first = self.code.address(rows, vector * (lanes * stride))
        return [self.code.address(first, lane * stride) for lane in range(lanes)]

    def _transpose(
        self,
        rows: str,
        stride: int,
        dtype: np.dtype,
        length: int,
        first: Vector,
        count: Vector,
        put: _Put,
        widen: Callable[[Vector], Vector] | None = None,
    ) -> None:
        """`count` elements from `first` on, of a panel's rows that each have `length`.

        They go several at a time, and the last of a row move back to end with it.
        """
        code = self.code
        # Rows a power of two apart share a set of the cache, so a line of codes is read at once.
        are_codes = widen is None
        step = max(n for n in (1, 4, LINE // 4 * are_codes) if n <= length)
        widen = widen or (lambda x: x)

        def copy(vector: Vector, done: Vector) -> None:
            at = (first + done).apply("min", length - step)
            starts = self._starts(code.address(rows, at * dtype.itemsize), stride, vector)
            if are_codes:
                self.ahead.advance(step * self.tiling.prefetched_early // VECTORS)
            if step == 1:
                put(at - first, vector, widen(interleave([code.load(x, dtype, 1) for x in starts])))
                return
            fourths = [
                map(widen, parts_by_turns([code.load(x, dtype, step) for x in starts[i::4]]))
                for i in range(4)
            ]
            columns = (x for quad in zip(*fourths, strict=True) for x in zipped_quads(quad))
            for i, x in enumerate(columns):
                put(at - first + i, vector, x)

        code.loop(0, VECTORS, 1, lambda v: code.loop(0, count, step, functools.partial(copy, v)))

    def _group(self, word: Vector, term: int = 0) -> Vector:
        """The terms that fill up the last word count as the last group's."""
        problem = self.problem
        position = word * problem.word + term
        if term and problem.depth % problem.word:
            position = position.apply("min", problem.depth - 1)
        return position // problem.w_group

    def groups_in(self, tile: Tile) -> Vector:
        last = self._group(tile.first + tile.words - 1, self.problem.word - 1)
        return last + 1 - self._group(tile.first)

    def of_terms(self, tile: Tile, word: Vector, vector: int) -> Iterator[Parameters]:
        """The parameters of each term of a word in turn."""
        if not self.problem.splits_words:
            return itertools.repeat(self.parameters(tile, word, vector))
        return (self.parameters(tile, word, vector, term) for term in range(self.problem.word))

    def parameters(self, tile: Tile, word: Vector, vector: int, term: int = 0) -> Parameters:
        return self.of_group(self._group(tile.first + word, term) - self._group(tile.first), vector)

    def of_group(self, line: Vector, vector: int) -> Parameters:
        """The scale and the offset of one of the tile's groups, once they are copied."""
        scale, offset = (
            self.code.load(self.address(part, line, vector), F32, self.tiling.lanes)
            for part in ("scales", "offsets")
        )
        return scale, None if self.problem.offset is None else offset

    def copy_parameters(self, tile: Tile, part: str) -> None:
        """The "scales" or "offsets" of the groups that a tile touches, as float32."""
        code, problem, lanes = self.code, self.problem, self.tiling.lanes
        first, count = self._group(tile.first), self.groups_in(tile)
        dtype = problem.scale if part == "scales" else problem.offset
        assert dtype is not None
        groups = ceil_div(problem.depth, problem.w_group)
        blocks = ceil_div(problem.columns, problem.w_block)
        size, put = dtype.itemsize, functools.partial(self._put, part)
        base = code.address(self.buffers[part], tile.stored * (groups * blocks * size))

        def widen(bits: Vector) -> Vector:
            x = self.converter.convert(self.converter.from_bits(bits, dtype), F32)
            if part == "scales" and problem.has_divisor:
                divisor = code.load(code.address(self.buffers["divisor"], tile.stored * 4), F32, 1)
                x /= divisor.splat(x.count)
            return x * 0.5 if problem.codes == E2M1 else x

        def copy(line: Vector) -> None:
            for vector in range(VECTORS):
                block, group = (tile.column + vector * lanes) // problem.w_block, first + line
                index = block * groups + group if problem.transposed else group * blocks + block
                address = code.address(base, index * size)
                if problem.w_block == 1:
                    put(line, vector, widen(code.load(address, raw(dtype), lanes)))
                else:
                    put(line, vector, widen(code.load(address, raw(dtype), 1).splat(lanes)))

        if problem.transposed and problem.w_block == 1 and groups > 1:
            rows = code.address(base, tile.column * (groups * size))
            self._transpose(rows, groups * size, raw(dtype), groups, first, count, put, widen)
        else:
            code.loop(0, count, 1, copy)

    def look_ahead(self, tile: Tile, panels: Vector) -> None:
        """Aim the prefetcher at what follows these tiles, one from each of so many panels."""
        problem, tiling = self.problem, self.tiling
        columns = panels * tiling.panel
        if problem.transposed:
            start, at = (tile.column + columns) * self.stride, tile.first * columns * 4
        else:
            row = (tile.first + tiling.tile) * problem.word
            start, at = row * self.stride + tile.column * problem.bits // 8, row.like(0)
        self.ahead.start(tile.stored * self.size + start, at, columns * problem.bits // 8)
