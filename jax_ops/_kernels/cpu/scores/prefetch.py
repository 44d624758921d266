"""Fetching the matrices that a kernel will copy next, a few lines before each register block."""

import math
from collections.abc import Callable, Sequence

from jax_ops._kernels.cpu.llvm.function import Function
from jax_ops._kernels.cpu.llvm.vector import INDEX, Vector
from jax_ops._kernels.cpu.scores.matrices import Matrix

_LINE = 64


class Prefetch:
    """For matrices with their shapes, spread over matmuls of so many `terms` in all."""

    def __init__(
        self, code: Function, matrices: Sequence[tuple[Matrix, tuple[int, int]]], terms: int
    ) -> None:
        self.code, self.terms = code, terms
        ordered = (
            (x, shape) if x.strides[1] == 1 else (x.turned, shape[::-1]) for x, shape in matrices
        )
        self._matrices = [(x, shape, code.reserve(8)) for x, shape in ordered if x.strides[1] == 1]
        for *_, cursor in self._matrices:
            code.store(cursor, code.index(0))

    def each(self, terms: int) -> Callable[[int], None]:
        """For a matmul with so many for each element: it fetches the share of some elements."""

        def fetch(elements: int) -> None:
            for matrix, shape, cursor in self._matrices:
                self._advance(matrix, shape, cursor, elements * terms / self.terms)

        return fetch

    def _advance(self, matrix: Matrix, shape: tuple[int, int], cursor: str, share: float) -> None:
        code, step = self.code, _LINE // matrix.dtype.itemsize
        across = -(-shape[1] // step)
        lines, first = shape[0] * across, code.load(cursor, INDEX, 1)
        end = (first + math.ceil(lines * share)).apply("min", lines)

        def fetch(line: Vector) -> None:
            code.prefetch(matrix.at(line // across, line % across * step))

        with code.when(first < end):
            code.loop(first, end, 1, fetch)
        code.store(cursor, end)
