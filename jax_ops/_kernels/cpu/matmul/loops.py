"""The loops of a matmul: over strips, tiles, panels, bands, pieces and words, in that order."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_ops._kernels.cpu.llvm import image
from jax_ops._kernels.cpu.llvm.dtypes import F32, WORD
from jax_ops._kernels.cpu.llvm.function import Function, Stage
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.matmul import sums
from jax_ops._kernels.cpu.matmul.activations import Activations
from jax_ops._kernels.cpu.matmul.tiling import VECTORS, Problem, Tiling, ceil_div
from jax_ops._kernels.cpu.matmul.weights import Tile, Weights

# In a model the threads are still awake from the last matmul, so 128 Ki codes are worth sharing.
_BYTES_PER_CODE = 8
# For each step, the terms that are taken together in each vector across a panel.
_Terms = Iterable[Iterable[Sequence[Vector]]]


def operands(problem: Problem) -> dict[str, jax.ShapeDtypeStruct]:
    """The inputs of the kernel, in order."""
    stack, rows, depth, columns = problem.stack, problem.rows, problem.depth, problem.columns
    groups, blocks = ceil_div(depth, problem.w_group), ceil_div(columns, problem.w_block)
    codes, parameters = (depth, columns), (groups, blocks)
    if problem.transposed:
        codes, parameters = codes[::-1], parameters[::-1]
    row_scale = F32 if problem.has_row_scales else None
    types: dict[str, tuple[tuple[int, ...], np.dtype | None]] = {
        "x": ((rows, depth), problem.x),
        "x_scale": ((rows, ceil_div(depth, problem.x_group)), row_scale),
        "codes": (codes, problem.codes),
        "scales": (parameters, problem.scale),
        "offsets": (parameters, problem.offset),
        "divisor": ((1, 1), F32 if problem.has_divisor else None),
        "picks": ((), WORD if problem.stored else None),
    }
    counts = dict.fromkeys(("codes", "scales", "offsets", "divisor"), problem.stored or stack)
    return {
        name: jax.ShapeDtypeStruct((counts.get(name, stack), *shape), dtype)
        for name, (shape, dtype) in types.items()
        if dtype is not None
    }


def build(problem: Problem, target: Target) -> image.Image:
    """The kernel, whose results are the matmul's and a workspace. It needs a panel of columns."""
    writer = _Writer(problem, target)
    stages = writer.write()
    shape = problem.stack, problem.rows, problem.columns
    results = [
        jax.ShapeDtypeStruct(shape, F32),
        jax.ShapeDtypeStruct((writer.x.size,), np.uint8),
    ]
    inputs = dict(enumerate(operands(problem).values()))
    return image.assemble(writer.code, stages, inputs, results, writer.tiling.scratch["end"])


def _pairs(rows: Iterable[Any], columns: Iterable[Any], band: int) -> Iterator[Any]:
    """Each numbered row with each column. The fewer are loaded first, and the others one by one.

    Three rows' sums and all four columns would need 17 of AVX2's 16 registers, at half the speed.
    """
    if band < VECTORS:
        xs = list(enumerate(rows))
        return ((x, w) for w in enumerate(columns) for x in xs)
    ws = list(enumerate(columns))
    return ((x, w) for x in enumerate(rows) for w in ws)


class _Writer:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.code = problem, Function(target)
        self.sums = sums.for_problem(problem, target)
        self.tiling = Tiling(problem, target, self.sums.terms)
        names = *operands(problem), "result", "workspace"
        self.buffers = {name: self.code.buffer(i) for i, name in enumerate(names)}
        self.x = Activations(self.code, self.tiling, self.sums, self.buffers)
        self.w = Weights(self.code, self.tiling, self.buffers)

    def write(self) -> list[Stage]:
        code, problem, tiling = self.code, self.problem, self.tiling
        stage, begin, end = map(code.argument, ("stage", "begin", "end"))
        with code.when(stage.equals(0)):
            code.loop(begin, end, 1, self.x.copy_row)
        with code.when(stage.equals(1)):
            blocks = functools.partial(self._block, begin, end)
            code.loop(begin // tiling.panels, (end - 1) // tiling.panels + 1, 1, blocks)
        work = _BYTES_PER_CODE * problem.stack * problem.depth * problem.columns * tiling.bands
        return [
            Stage(problem.stack * self.x.rows, 2 * self.x.size),
            Stage(problem.stack * tiling.blocks * tiling.panels, work, tiling.run),
        ]

    def _block(self, begin: Vector, end: Vector, number: Vector) -> None:
        """Those panels of a block that are among the units from `begin` to `end`."""
        tiling = self.tiling
        matrix, first_band = number // tiling.blocks, number % tiling.blocks * tiling.block
        bands = (tiling.bands - first_band).apply("min", tiling.block)
        base = number * tiling.panels
        stop = (end - base).apply("min", tiling.panels)

        def strip(first: Vector) -> None:
            panels = (stop - first).apply("min", tiling.strip)
            self._strip(matrix, first_band * tiling.band, bands, first, panels)

        self.code.loop(begin.apply("max", base) - base, stop, tiling.strip, strip)

    def _strip(
        self, matrix: Vector, row: Vector, bands: Vector, first: Vector, panels: Vector
    ) -> None:
        code, problem, tiling = self.code, self.problem, self.tiling
        height = tiling.block * tiling.band
        rows = (problem.rows - row).apply("min", height)
        stored = self.w.picked(matrix)

        def column(panel: Vector) -> Vector:
            """The last panel moves back to end with the matrix. Its overlap gets the same bits."""
            return ((first + panel) * tiling.panel).apply("min", problem.columns - tiling.panel)

        def clear(line: Vector) -> None:
            zero = code.constant(0.0 if problem.chunks > 1 else -0.0, F32, tiling.panel)
            code.store(self.w.address("totals", line, 0), zero)

        def multiply(word: Vector, panel: Vector) -> None:
            words = (problem.words - word).apply("min", tiling.tile)
            tile = Tile(matrix, stored, column(panel), word, words)
            with code.when(panel.equals(0)):
                self.w.look_ahead(tile, panels)
            self._tile(tile, row, bands, panel * height)

        def write(index: Vector, panel: Vector) -> None:
            start = (matrix * problem.rows + row + index) * problem.columns + column(panel)
            total = code.load(
                self.w.address("totals", panel * height + index, 0), F32, tiling.panel
            )
            total = self.x.unshifted(total, matrix, row + index)
            code.store(code.address(self.buffers["result"], start * 4), total)

        def each_panel(work: Callable[[Vector, Vector], None]) -> Callable[[Vector], list[Vector]]:
            return lambda outer: code.loop(0, panels, 1, functools.partial(work, outer))

        code.loop(0, panels * height, 1, clear)
        code.loop(0, problem.words, tiling.tile, each_panel(multiply))
        code.loop(0, rows, 1, each_panel(write))

    def _ends_chunk(self, end: Vector) -> Vector:
        problem = self.problem
        return (end % (problem.chunk // problem.word)).equals(0) | (end >= problem.words)

    def _tile(self, tile: Tile, row: Vector, bands: Vector, line: Vector) -> None:
        """Add a tile's products with some bands from `row` on to the totals from `line` on."""
        code, problem, tiling = self.code, self.problem, self.tiling
        self.w.copy_words(tile)
        if problem.offset is not None:
            self.w.copy_parameters(tile, "offsets")
        with code.when(self._ends_chunk(tile.first + tile.words) | (not tiling.spans)):
            self.w.copy_parameters(tile, "scales")

        def decoded(word: Vector, way: sums.Sums = self.sums) -> _Terms:
            self.w.ahead.advance(tiling.line - tiling.prefetched_early)
            terms = []
            for vector in range(VECTORS):
                codes = code.load(self.w.address("words", word, vector), WORD, tiling.lanes)
                terms.append(zip(way.decode(codes, self.w.of_terms(tile, word, vector))))
            return zip(*terms, strict=True)

        def keep(way: sums.Sums, word: Vector) -> None:
            for i, vectors in enumerate(decoded(word, way)):
                for vector, (x,) in enumerate(vectors):
                    code.store(self.w.address("terms", word * tiling.terms + i, vector), x)

        def kept(step: Vector) -> _Terms:
            return [(self._kept(step, vector) for vector in range(VECTORS))]

        def keep_all(way: sums.Sums) -> Callable[[], list[Vector]]:
            return lambda: code.loop(0, tile.words, 1, functools.partial(keep, way))

        if problem.scales_first:
            careful = sums.SaturatingSums(problem, code.target)
            code.either(~self._may_overflow(tile, careful), keep_all(self.sums), keep_all(careful))
        elif tiling.is_decoded_once:
            keep_all(self.sums)()
        if isinstance(self.sums, sums.WinogradSums):
            code.loop(0, tile.words, tiling.piece, functools.partial(self._keep_excess, tile))
        source = kept if tiling.is_decoded_once else decoded

        def band(number: Vector) -> None:
            at = number * tiling.band
            piece = functools.partial(self._piece, tile, row + at, line + at, source)
            code.loop(0, tile.words, tiling.piece, piece)

        code.loop(0, bands, 1, band)

    def _kept(self, step: Vector, vector: int) -> list[Vector]:
        together = self.sums.together
        places = (self.w.address("terms", step * together + i, vector) for i in range(together))
        return [self.code.load(x, self.sums.dtype, self.tiling.lanes) for x in places]

    def _keep_excess(self, tile: Tile, first: Vector) -> None:
        """What the columns of a piece add to their sums, as a row of zeros shows."""
        code, tiling = self.code, self.tiling
        zero = code.constant(0, WORD, tiling.lanes)
        end = (first + tiling.piece).apply("min", tile.words)

        def step(word: Vector, *held: Vector) -> list[Vector]:
            return [self.sums.add(x, self._kept(word, i), [zero] * 2) for i, x in enumerate(held)]

        for vector, x in enumerate(code.loop(first, end, 1, step, [zero] * VECTORS)):
            code.store(self.w.address("excess", first // tiling.piece, vector), x)

    def _may_overflow(self, tile: Tile, way: sums.SaturatingSums) -> Vector:
        def in_group(line: Vector, found: Vector) -> list[Vector]:
            each = (way.may_overflow(*self.w.of_group(line, vector)) for vector in range(VECTORS))
            return [found | functools.reduce(operator.or_, each).any()]

        none = self.code.constant(0, bool)
        return self.code.loop(0, self.w.groups_in(tile), 1, in_group, [none])[0]

    def _piece(
        self,
        tile: Tile,
        row: Vector,
        line: Vector,
        source: Callable[[Vector], _Terms],
        first: Vector,
    ) -> None:
        code, problem, tiling = self.code, self.problem, self.tiling
        places = list(itertools.product(range(tiling.band), range(VECTORS)))
        in_chunk = problem.chunk // problem.word
        chunk = (tile.first + first) // in_chunk
        end = (first + tiling.piece).apply("min", tile.words)
        terms = self.x.terms(tile.matrix, tile.first // tiling.tile, row)
        together = self.sums.together
        terms_in_step = together if tiling.is_decoded_once else tiling.terms
        steps_in_word = tiling.terms // terms_in_step

        def each(part: str) -> list[str]:
            return [self.w.address(part, line + r, vector) for r, vector in places]

        def step(index: Vector, *carried: Vector) -> list[Vector]:
            held = list(carried)
            for i, w in enumerate(source(index)):
                taken = [index * terms_in_step + (i + n) for n in range(together)]
                xs = ([self.x.term(terms, r, n) for n in taken] for r in range(tiling.band))
                for (r, x), (vector, own) in _pairs(xs, w, tiling.band):
                    at = r * VECTORS + vector
                    held[at] = self.sums.add(held[at], own, x)
            return held

        def steps(first: Vector, end: Vector, held: Sequence[Vector]) -> list[Vector]:
            return code.loop(first * steps_in_word, end * steps_in_word, 1, step, held)

        def narrowly(words: int, first: Vector, *held: Vector) -> list[Vector]:
            zeros = [code.constant(0, np.int16, 2 * tiling.lanes)] * len(held)
            narrow = steps(first, (first + words).apply("min", end), zeros)
            return list(map(sums.NarrowSums.widened, held, narrow))

        def finish(held: Sequence[Vector]) -> None:
            for (r, vector), x, address in zip(places, held, each("totals"), strict=True):
                total = code.load(address, F32, tiling.lanes)
                own = self.x.chunk(tile.matrix, chunk, row + r)
                parameters = self.w.parameters(tile, first, vector)
                code.store(address, self.sums.finish(total, x, own, *parameters))

        def carried() -> list[Vector]:
            return [code.load(x, self.sums.dtype, tiling.lanes) for x in each("partials")]

        starts = [self.x.chunk(tile.matrix, chunk, row + r).start for r in range(tiling.band)]
        held = [starts[r] for r, _ in places]
        if tiling.spans:
            held = code.changed_when(tile.first % in_chunk > 0, held, carried)
        if isinstance(self.sums, sums.WinogradSums):
            excess = (self.w.address("excess", first // tiling.piece, i) for _, i in places)
            held = [x - code.load(e, WORD, tiling.lanes) for x, e in zip(held, excess, strict=True)]
        if not isinstance(self.sums, sums.NarrowSums):
            held = steps(first, end, held)
        elif (words := self.sums.words) < tiling.piece:
            held = code.loop(first, end, words, functools.partial(narrowly, words), held)
        else:
            held = narrowly(words, first, *held)
        if not tiling.spans:
            return finish(held)
        for address, x in zip(each("partials"), held, strict=True):
            code.store(address, x)
        with code.when(self._ends_chunk(tile.first + end)):
            finish(carried())
