"""What a score kernel does for one tile of a block: matmuls, a sweep, and more matmuls."""

import functools
from collections.abc import Callable, Collection, Sequence

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.vector import INDEX, Vector
from jax_ops._kernels.cpu.rows.accumulators import Accumulator
from jax_ops._kernels.cpu.scores.matrices import ROW_MULTIPLE, Count, Matrix, copy, multiply
from jax_ops._kernels.cpu.scores.places import At, Block, Places, accumulator
from jax_ops._kernels.cpu.scores.prefetch import Prefetch
from jax_ops._kernels.ir.steps import Value, inputs_of, making
from jax_ops._kernels.passes.rounds import Round


class Tile:
    """The numbered one, of a block or of a unit's position alone."""

    def __init__(self, places: Places, block: Block, number: Vector) -> None:
        self.places, self.block, self.number = places, block, number
        self.code, self.program, self.layout = places.code, places.program, places.layout
        self.at = {**block.at, self.program.column_axis: number * self.layout.tile}
        self.length = places.tile_length(number)

    def pack(self, x: Value) -> None:
        """A factor of the columns."""
        places = self.places
        places.pack(
            places.packed(x, self.number), x, self.at, self.program.column_axis, self.length
        )

    def _combiner(self, output: int) -> Accumulator:
        result = self.program.results[output]
        assert result.reducer
        return Accumulator(result.reducer, result.dtype)

    def clear(self, output: int) -> None:
        count = self.layout.tile * self.layout.padded_width(output)
        sums = self.places.column_sums(output, self.number)
        self.places.fill(sums, count, self._combiner(output).identity)

    def _target(self, output: int) -> Matrix:
        program = self.program
        axes = program.column_axis, self.places.depth(program.outputs[output])
        return self.places.result(output, {**self.at, program.row_axis: self.block.chunk}, *axes)

    def flush(self, output: int, is_first: Vector | None = None) -> None:
        """Write a column output, or unless a block `is_first` combine it with what is there."""
        code, sums = self.code, self._combiner(output)
        matrices = self._target(output), self.places.column_sums(output, self.number)
        write = functools.partial(copy, *matrices, (self.length, self.layout.width(output)))

        def add(address: str, x: Vector) -> None:
            code.store(address, sums.combine(code.load(address, x.dtype, x.count), x))

        if is_first is None:
            write(code.store)
        else:
            code.either(~is_first, lambda: write(add), lambda: write(code.store))

    def _group_at(self, row: Vector) -> At:
        return {**self.at, self.program.row_axis: row + self.at[self.program.row_axis]}

    def _reader(
        self, row: Vector, row_values: Sequence[Value], inputs: Collection[Value], own: Round
    ) -> Callable[[Vector], Callable[[Value], Vector]]:
        """Pack the inputs for all pairs of a group. It gives the values in each column."""
        places, program, lanes = self.places, self.program, self.layout.lanes
        fixed = {x: places.recall(places.of_rows(x).at(0, row), x, lanes) for x in row_values}
        tables = {x: places.table(x, self.number, row) for x in own.reads}
        sources: dict[Value, Matrix] = {}
        for x in inputs:
            sources[x] = places.operand(
                x, self._group_at(row), program.column_axis, program.row_axis
            )
            if sources[x].strides[1] > 1:
                copy(places.of_tile(x), sources[x], (self.length, lanes), self.code.store)
                sources[x] = places.of_tile(x)

        def leaf(column: Vector, x: Value) -> Vector | None:
            if x in tables:
                return places.recall(tables[x].at(column, 0), x, lanes)
            if x in program.scores:
                return places.of_tile(x).load(column, 0, lanes)
            if x not in sources:
                return fixed.get(x)
            count = lanes if sources[x].strides[1] else 1
            own = places.converter.from_bits(sources[x].load(column, 0, count), x.dtype)
            return own if count == lanes else own.splat(lanes)

        return lambda column: places.values(lanes, functools.partial(leaf, column))

    def live_length(self) -> Vector:
        """The number of columns up to the last one that no mask rules out for all the rows."""
        code, masks = self.code, self.layout.masks
        row_values, inputs = mask_inputs(self.places)

        def of_group(row: Vector, length: Vector) -> list[Vector]:
            reader = self._reader(row, row_values, inputs, Round())

            def of_column(column: Vector, length: Vector) -> list[Vector]:
                get = reader(column)
                lives = (~get(x) if dead else get(x) for x, dead in masks)
                is_live = functools.reduce(Vector.__and__, lives).any()
                return [is_live.select(column + 1, length)]

            (own,) = code.loop(0, self.length, 1, of_column, [code.index(0)])
            return [length.apply("max", own)]

        (length,) = code.loop(0, self.layout.block, self.layout.lanes, of_group, [code.index(0)])
        whole = (length + (ROW_MULTIPLE - 1)) // ROW_MULTIPLE * ROW_MULTIPLE
        return whole.apply("min", code.index(self.length))

    def _prefetch(self, factors: Sequence[Value], outputs: Sequence[int], terms: int) -> Prefetch:
        """Of the next tile's factors, and of where this one's column outputs go."""
        places, layout, column = self.places, self.layout, self.program.column_axis
        following, found = {**self.at, column: (self.number + 1) * layout.tile}, []
        for x in factors:
            source = places.operand(self.program.source(x), following, column, places.depth(x))
            found.append((source, (layout.tile, layout.column_factors[x])))
        found += ((self._target(i), (layout.tile, layout.width(i))) for i in outputs)
        return Prefetch(
            self.code, [] if layout.whole else found, terms * layout.tile * layout.block
        )

    def run(self, own: Round, length: Count) -> None:
        """A round's work for so many of the columns."""
        places, program, layout = self.places, self.program, self.layout
        is_last = own is layout.rounds.all[-1]
        of_rows, of_columns = (program.row_matmuls, program.column_matmuls) if is_last else ({}, {})
        matmuls = [
            *(program.scores[x] for x in own.makes if x in program.scores),
            *of_rows.values(),
        ]
        factors = list(dict.fromkeys(matmul.factor for matmul in matmuls))
        for x in () if layout.whole else factors:
            self.pack(x)
        terms = sum(layout.frame[matmul.depth] for matmul in (*matmuls, *of_columns.values()))
        ahead = self._prefetch(factors, list(of_columns), terms)
        group = functools.partial(self._group, own, length, ahead)
        self.code.loop(0, layout.block, layout.lanes, group)
        for x, matmul in of_rows.items():
            a, b = places.packed(matmul.factor, self.number).turned, places.factor(matmul.first)
            c, depth = places.row_product(x, self.block.segment), layout.frame[matmul.depth]
            multiply(c, a, b, depth, layout.block, (0, length), True, ahead.each(layout.tile))
        for i, matmul in of_columns.items():
            a, b = places.factor(matmul.first), places.straight(i)
            c, rows = places.column_sums(i, self.number), (self.block.repeated, layout.block)
            shape = self.code.index(length), layout.padded_width(i)
            multiply(c, a, b, *shape, rows, True, ahead.each(layout.block))

    def _group(self, own: Round, length: Count, ahead: Prefetch, row: Vector) -> None:
        places, program, layout, code = self.places, self.program, self.layout, self.code
        for x in (x for x in own.makes if x in program.scores):
            matmul, c = program.scores[x], places.of_tile(x)
            a, b = places.packed(matmul.factor, self.number), places.turned(matmul.first, row)
            depth = layout.frame[matmul.depth]
            multiply(
                c, a, b, code.index(length), layout.lanes, (0, depth), False, ahead.each(depth)
            )
        reader = self._reader(
            row, own.row_values, [x for x in own.makes if not program.maker(x)], own
        )
        tables = {
            x: places.table(x, self.number, row) for x in own.makes if x in layout.rounds.tables
        }
        sums = list(map(accumulator, own.reductions))

        def of_column(column: Vector, *partials: Vector) -> list[Vector]:
            get = reader(column)
            terms = [get(step.operands[0]) for step in own.reductions]
            kept = {x: get(x) for x in tables}
            if own is layout.rounds.all[-1]:
                self._hand_on(get, row, column)
            # A table may take the place of one that this column has read.
            for x, table in tables.items():
                places.keep(table.at(column, 0), x, kept[x])
            return [
                total.combine(partial, total.element(x, places.converter))
                for total, partial, x in zip(sums, partials, terms, strict=True)
            ]

        empty = [code.constant(total.identity, total.dtype, layout.lanes) for total in sums]
        partials = code.loop(0, length, 1, of_column, empty)
        for step, total, partial in zip(own.reductions, sums, partials, strict=True):
            address = places.total(step, self.block.segment).at(0, row)
            before = code.load(address, total.total_dtype, layout.lanes)
            code.store(address, total.combine(before, partial.astype(total.total_dtype)))
        for i in program.stored_outputs if own is layout.rounds.all[-1] else ():
            target = places.result(i, self._group_at(row), program.column_axis, program.row_axis)
            copy(target, self._stored(i), (self.length, layout.lanes), code.store)

    def _stored(self, output: int) -> Matrix:
        dtype = dtypes.raw(self.program.outputs[output].dtype)
        return self.places.slot(("stored", output), dtype, (self.layout.tile, self.layout.lanes))

    def _hand_on(self, get: Callable[[Value], Vector], row: Vector, column: Vector) -> None:
        """Put a column's scores where the matmuls and the results take them."""
        places, program, code, lanes = self.places, self.program, self.code, self.layout.lanes
        for x in self.layout.rounds.factors:
            code.store(places.factor(x).at(column, row), get(x))
        for i in program.stored_outputs:
            x = program.outputs[i]
            code.store(self._stored(i).at(column, 0), places.converter.to_bits(get(x), x.dtype))
        for i in (i for i in program.column_outputs if i not in program.column_matmuls):
            sums, address = self._combiner(i), places.column_sums(i, self.number).at(column, 0)
            terms = sums.element(get(program.outputs[i]), places.converter)
            if isinstance(self.block.repeated, Vector):
                first = self.block.repeated.astype("int32").splat(lanes)
                terms = (row.astype("int32").counting(lanes) >= first).select(terms, sums.identity)
            code.store(
                address, sums.combine(code.load(address, terms.dtype, 1), sums.finish([terms]))
            )


def mask_inputs(places: Places) -> tuple[list[Value], list[Value]]:
    """The row values that the masks come from, and the inputs along the columns."""
    program, values = places.program, [mask.value for mask in places.layout.masks]
    wide = {x: i for x, i in program.positions.items() if program.is_wide(x)}
    used = inputs_of(making(program.steps, wide, values), values)
    return [x for x in used if not program.is_wide(x)], list(filter(program.is_wide, used))


def stored_length(places: Places, tile: Vector) -> Matrix:
    return places.slot("lengths", INDEX, (1, 1), tile)
