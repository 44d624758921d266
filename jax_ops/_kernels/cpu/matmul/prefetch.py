"""Asking memory for the weights that come next, at an even pace and in the order of their bytes.

The loops read a tile across many rows, which the processor's own prefetchers follow badly.
"""

from jax_ops._kernels.cpu.llvm.function import Function
from jax_ops._kernels.cpu.llvm.vector import INDEX, Vector
from jax_ops._kernels.cpu.matmul.tiling import LINE


class Prefetcher:
    """A cursor that runs through the same stretch of rows that lie `stride` bytes apart.

    Its lines may be those of several `streams` in turn, which begin `gap` bytes apart.
    """

    def __init__(
        self, code: Function, base: str, stride: int | None, streams: int = 1, gap: int = 0
    ) -> None:
        self.code, self.base, self.stride = code, base, stride
        self.streams, self.gap = streams, gap
        self._row, self._at, self._width = (code.reserve(8) for _ in range(3))

    def start(self, offset: Vector, at: Vector, width: Vector) -> None:
        """Without a stride, the one row has no end."""
        for slot, x in ((self._row, offset), (self._at, at), (self._width, width)):
            self.code.store(slot, x)

    def advance(self, size: int) -> None:
        code = self.code
        row, at = (code.load(slot, INDEX, 1) for slot in (self._row, self._at))
        for line in range(0, size, LINE):
            place = at + line
            if self.streams > 1:
                number = place // LINE
                place = number % self.streams * self.gap + number // self.streams * LINE
            # Into its first cache, Ice Lake reads one stream 5% faster, and many 8% slower.
            code.prefetch(code.address(self.base, row + place), 2 if self.stride else 1)
        at += size
        if self.stride:
            goes_on = at < code.load(self._width, INDEX, 1)
            code.store(self._row, goes_on.select(row, row + self.stride))
            at = goes_on.select(at, 0)
        code.store(self._at, at)
