"""The arithmetic of a matmul, in integers or in floats, as `xla/matmul.py` defines it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.cpu.llvm.dtypes import F32, WORD, Converter
from jax_ops._kernels.cpu.llvm.packing import in_lanes_of
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.matmul import instructions
from jax_ops._kernels.cpu.matmul.tiling import Problem
from jax_ops._kernels.formats import CODES, E2M1, E4M3, E5M2

_HALF = np.dtype(np.float16)
_LARGEST = float(np.finfo(F32).max)
# A scale, and perhaps an offset.
Parameters = tuple[Vector, Vector | None]


class Chunk(NamedTuple):
    """What a row of `x` has for each chunk: its scale, its codes' sum, and where its sums start."""

    scale: Vector
    total: Vector
    start: Vector


def _whole_numbers(codes: np.dtype) -> list[int]:
    """What the 16 codes of a 4-bit type stand for, doubled in E2M1."""
    values = np.arange(16, dtype=np.uint8).view(codes).astype(F32)
    return (values * (2 if codes == E2M1 else 1)).astype(int).tolist()


def _nibbles(word: Vector) -> list[Vector]:
    return [word & 0x0F0F0F0F, (word >> 4) & 0x0F0F0F0F]


def _rescale(total: Vector, first: Vector, second: Vector) -> Vector:
    ordered = abs(first) < abs(second)
    return total * ordered.select(first, second) * ordered.select(second, first)


class Sums(ABC):
    """One way to sum. A word of codes becomes `terms`, and `x` is `arranged` to match them."""

    dtype: np.dtype
    terms: int
    # What each code has gained in its term.
    bias = 0
    together = 1

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.converter = Converter(target.has_float16)

    @abstractmethod
    def arranged(self, x: Vector, scale: Vector) -> Vector:
        """The bits of a word's worth of `x`, as 32 bits for each term."""

    @abstractmethod
    def decode(self, word: Vector, parameters: Iterator[Parameters]) -> Iterator[Vector]:
        """The terms of a word, given the parameters of each of its codes."""

    @abstractmethod
    def add(self, sums: Vector, w: Sequence[Vector], x: Sequence[Vector]) -> Vector:
        """`sums` and the products of the terms that are taken `together`."""

    def excess(self, x: Vector) -> Vector:
        """What a word's worth of `x`, as int32, adds to the sums of every column."""
        return x * self.bias

    @abstractmethod
    def finish(
        self, total: Vector, sums: Vector, row: Chunk, scale: Vector, offset: Vector | None
    ) -> Vector:
        """`total` and what a chunk adds to it."""


class IntegerSums(Sums):
    dtype = WORD

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        is_arm = target.architecture == "aarch64"
        self.in_halves = problem.bits == 8 and not (target.has_dot or is_arm)
        self.terms = 2 if problem.bits == 4 or self.in_halves else 1
        if problem.bits == 4:
            self.bias = -min(_whole_numbers(problem.codes))
        else:
            self.bias = -int(jnp.iinfo(problem.codes).min) - 128 * is_arm

    def arranged(self, x: Vector, scale: Vector) -> Vector:
        if self.terms == 2:
            x = x.shuffle([*range(0, x.count, 2), *range(1, x.count, 2)])
        return x.view(np.int8).astype(np.int16) if self.in_halves else x

    def decode(self, word: Vector, parameters: Iterator[Parameters]) -> Iterator[Vector]:
        if self.problem.codes == E2M1:
            table = [n + self.bias for n in _whole_numbers(E2M1)]
            return (instructions.look_up_bytes(table, part) for part in _nibbles(word))
        if self.problem.bits == 4:
            return iter(_nibbles(word ^ 0x88888888 if self.bias else word))
        word = word ^ 0x80808080 if self.bias else word
        if self.in_halves:
            return iter([word & 0x00FF00FF, in_lanes_of(in_lanes_of(word, np.uint16) >> 8, WORD)])
        return iter([word])

    def add(self, sums: Vector, w: Sequence[Vector], x: Sequence[Vector]) -> Vector:
        dot = instructions.dot_of_halves if self.in_halves else instructions.dot_of_bytes
        return dot(sums, *w, *x)

    def finish(
        self, total: Vector, sums: Vector, row: Chunk, scale: Vector, offset: Vector | None
    ) -> Vector:
        if offset is None:
            return total + _rescale(sums.astype(F32), row.scale, scale)
        low = 0 if self.problem.codes == np.uint8 else -128
        nearest = offset.apply("roundeven").at_most(low + 255)
        nearest = (nearest > low).select(nearest, low)  # also for NaN
        exact = sums - row.total * nearest.astype(WORD)
        centred = exact.astype(F32) - row.total.astype(F32) * (offset - nearest)
        return total + _rescale(centred, row.scale, scale)


class NarrowSums(IntegerSums):
    """4-bit codes on x86 without a dot instruction, where widening costs as much as multiplying.

    So `add` takes sums of 16 bits, which are `widened` after at most so many `words`.
    """

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        largest = max(_whole_numbers(problem.codes)) + self.bias
        self.words = 2**15 // (4 * 128 * largest)

    def add(self, sums: Vector, w: Sequence[Vector], x: Sequence[Vector]) -> Vector:
        return sums + instructions.pairs_of_bytes(*w, *x)

    @staticmethod
    def widened(sums: Vector, narrow: Vector) -> Vector:
        return instructions.dot_of_halves(sums, narrow, narrow.like(1))


class WinogradSums(IntegerSums):
    """Many rows by 8-bit codes in halves, with half the multiplications.

    `(w0 + x1) * (w1 + x0)` is `w0 * x0 + w1 * x1`, and a product each of `w` and of `x` alone.
    Those are taken off once for each column and each row. All is exact, as the sums wrap round.
    """

    together = 2

    def add(self, sums: Vector, w: Sequence[Vector], x: Sequence[Vector]) -> Vector:
        pairs = zip(w, reversed(x), strict=True)
        factors = (in_lanes_of(a, np.int16) + in_lanes_of(b, np.int16) for a, b in pairs)
        return instructions.dot_of_halves(sums, *factors)

    def excess(self, x: Vector) -> Vector:
        partners = x.shuffle([1, 4, 3, 4], x.like(0))
        return x * (partners + self.bias)


class FloatSums(Sums):
    dtype = F32

    def __init__(self, problem: Problem, target: Target) -> None:
        super().__init__(problem, target)
        self.terms = problem.word
        self.through_halves = problem.codes in (E4M3, E5M2) and target.has_float16
        self.shrinks = 256.0 if self.through_halves and problem.codes == E4M3 else 1.0

    def arranged(self, x: Vector, scale: Vector) -> Vector:
        factor = scale * self.shrinks if self.problem.shifts_rows else scale.like(self.shrinks)
        return self._floats(x) * factor.splat(x.count)

    def _floats(self, x: Vector) -> Vector:
        return self.converter.convert(self.converter.from_bits(x, self.problem.x), F32)

    def decode(self, word: Vector, parameters: Iterator[Parameters]) -> Iterator[Vector]:
        for x, (scale, offset) in zip(self._codes(word), parameters, strict=False):
            yield self._term(x if offset is None else x - offset, scale)

    def _term(self, centred: Vector, scale: Vector) -> Vector:
        return centred

    def _codes(self, word: Vector) -> Iterator[Vector]:
        codes, bits = self.problem.codes, self.problem.bits
        if self.through_halves:
            yield from self._fp8(word)
        elif bits == 4 and self.target.register_bytes == 64:
            table = _whole_numbers(codes)
            yield from (instructions.look_up_floats(table, word >> n) for n in range(0, 32, 4))
        elif codes == E2M1:
            parts = [instructions.look_up_bytes(_whole_numbers(codes), x) for x in _nibbles(word)]
            yield from (_field(x, i, 8, True).astype(F32) for i in range(4) for x in parts)
        elif codes == np.int8 and self.target.has_dot:  # one instruction, where shifts take two
            zero = word.like(0)
            picks = (word.like(1 << shift) for shift in range(0, 32, 8))
            yield from (instructions.dot_of_bytes(zero, x, word).astype(F32) for x in picks)
        elif jnp.issubdtype(codes, jnp.integer):
            signed = jnp.issubdtype(codes, jnp.signedinteger)
            yield from (_field(word, i, bits, signed).astype(F32) for i in range(self.terms))
        else:
            yield from (
                self.converter.from_bits(_field(word, i, 8, False), codes) for i in range(4)
            )

    def _fp8(self, word: Vector) -> Iterator[Vector]:
        """E5M2 is the top of a float16. E4M3, a bit lower, is one of 1/256 its value."""
        lanes = word.count
        pairs = in_lanes_of(word, np.int16)
        pairs = pairs.shuffle([*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)])
        if self.problem.codes == E4M3:
            # The exponent's top bit is a copy of the sign. Only the code of NaN carries into it.
            lowered = instructions.bytes_times_128(pairs)
            halves: Sequence[Vector] = [x ^ ((x + 0x80) & 0x4000) for x in lowered]
        else:
            halves = pairs << 8, pairs & 0xFF00
        for first in (0, lanes):
            for x in halves:
                yield x.shuffle(range(first, first + lanes)).view(_HALF).astype(F32)

    def add(self, sums: Vector, w: Sequence[Vector], x: Sequence[Vector]) -> Vector:
        return w[0].multiply_add(x[0], sums)

    def finish(
        self, total: Vector, sums: Vector, row: Chunk, scale: Vector, offset: Vector | None
    ) -> Vector:
        if self.problem.has_row_scales:
            return total + _rescale(sums, row.scale, scale)
        return sums.multiply_add(scale, total)


class DequantizedSums(FloatSums):
    def arranged(self, x: Vector, scale: Vector) -> Vector:
        if not self.problem.has_row_scales:
            return self._floats(x)
        return _saturated(self._floats(x), scale.splat(x.count))

    def _term(self, centred: Vector, scale: Vector) -> Vector:
        return centred * self.shrinks * scale

    def finish(
        self, total: Vector, sums: Vector, row: Chunk, scale: Vector, offset: Vector | None
    ) -> Vector:
        return total + sums


class SaturatingSums(DequantizedSums):
    """For the rare tile in which a code times its scale may be no float32."""

    def may_overflow(self, scale: Vector, offset: Vector | None) -> Vector:
        reach = scale.like(CODES[self.problem.codes].reach * (1 + (self.problem.codes == E2M1)))
        return abs(scale) * (reach if offset is None else reach + abs(offset)) > _LARGEST

    def _term(self, centred: Vector, scale: Vector) -> Vector:
        return _saturated(centred * self.shrinks, scale)


def _saturated(x: Vector, scale: Vector) -> Vector:
    """Their product, which is finite if they are, as in `dequantize`."""
    product, finite = x * scale, (abs(x) < math.inf) & (abs(scale) < math.inf)
    return finite.select(product.at_most(_LARGEST).at_least(-_LARGEST), product)


def _field(word: Vector, index: int, bits: int, signed: bool) -> Vector:
    if signed:
        return (word << (32 - bits * (index + 1))) >> (32 - bits)
    return (word >> (bits * index)) & ((1 << bits) - 1)


def for_problem(problem: Problem, target: Target) -> Sums:
    if not problem.is_integer:
        return (DequantizedSums if problem.scales_first else FloatSums)(problem, target)
    if target.has_dot or target.architecture == "aarch64":
        return IntegerSums(problem, target)
    if problem.bits == 4:
        return NarrowSums(problem, target)
    return (WinogradSums if problem.has_many_rows else IntegerSums)(problem, target)
