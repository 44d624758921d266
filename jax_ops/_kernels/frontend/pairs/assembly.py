"""Formulas as one pair program, with the work that puts arrays on its axes and takes them off."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.frontend.frame import Obstacle, refuse
from jax_ops._kernels.frontend.pairs.indices import Index, Indices, Variable, variables_in
from jax_ops._kernels.frontend.pairs.reader import Formula, Load, Reader, length_of
from jax_ops._kernels.frontend.reading import typed_like
from jax_ops._kernels.ir.pairs import PairProgram, PairResult
from jax_ops._kernels.ir.program import View
from jax_ops._kernels.ir.steps import Value, inputs_of, making
from jax_ops._kernels.xla import replay

# An operand may repeat the elements of its array so often, as overlapping windows do.
_MOST_REPEATS = 16


class _Operand(NamedTuple):
    """An array at some positions. Along an axis with a range, each position is a part."""

    array: Value | None
    at: tuple[Index | range, ...]

    @property
    def variables(self) -> list[Variable]:
        return variables_in(index for index in self.at if isinstance(index, Index))

    def part(self, at: Indices) -> int:
        number = 0
        for own, index in zip(self.at, at, strict=True):
            if isinstance(own, range):
                number = number * len(own) + own.index(index.offset)
        return number

    def make(self, x: Array | None, order: Sequence[Variable]) -> Array:
        """The array on the axes of the program."""
        parts = {
            i: Variable("inner", len(own), -1 - i)
            for i, own in enumerate(self.at)
            if isinstance(own, range)
        }
        at = [
            Index(own.start, ((parts[i], 1),)) if isinstance(own, range) else own
            for i, own in enumerate(self.at)
        ]
        own = variables_in(at)
        x = _positions(at[0], own) if x is None else _taken(x, at, own)
        x = lax.transpose(x, [own.index(v) for v in (*parts.values(), *order) if v in own])
        count = math.prod(part.length for part in parts.values())
        return lax.reshape(x, (count, *(v.length if v in own else 1 for v in order)))


def _positions(index: Index, variables: Sequence[Variable]) -> Array:
    shape = [variable.length for variable in variables]
    terms = (lax.broadcasted_iota(np.int32, shape, variables.index(v)) * n for v, n in index.terms)
    return sum(terms, jnp.full(shape, index.offset, np.int32))


def _taken(x: Array, at: Sequence[Index], variables: Sequence[Variable]) -> Array:
    """`x[at]`, with an axis for each variable. Nothing depends on a position outside the array."""
    terms, ends = [term for index in at for term in index.terms], [index.ends for index in at]
    is_within = all(low >= 0 and high < n for (low, high), n in zip(ends, x.shape, strict=True))
    if is_within and len(terms) == len(at) == len(variables) and all(n > 0 for _, n in terms):
        starts, stops = [low for low, _ in ends], [high + 1 for _, high in ends]
        is_all = tuple(variable.length for variable in variables) == x.shape
        return x if is_all else lax.slice(x, starts, stops, [n for _, n in terms])
    return x.at[tuple(_positions(index, variables) for index in at)].get(
        mode="clip", wrap_negative_indices=False
    )


def _operands(loads: Sequence[Load]) -> list[_Operand]:
    """The operand of each load. Those that differ only in constant positions share one."""

    def pattern(load: Load) -> tuple[object, ...]:
        return load.array, *(index if index.terms else None for index in load.at)

    alike: dict[tuple[object, ...], list[Indices]] = {}
    for load in loads:
        alike.setdefault(pattern(load), []).append(load.at)

    def spanning(same: Sequence[Index]) -> Index | range:
        return same[0] if same[0].terms else range(min(same).offset, max(same).offset + 1)

    return [
        _Operand(load.array, tuple(map(spanning, zip(*alike[pattern(load)], strict=True))))
        for load in loads
    ]


def _merged(orders: Sequence[Sequence[Variable]]) -> list[Variable]:
    """An order of all variables in which the largest arrays need no transposing."""
    found: list[Variable] = []
    for own in sorted(orders, key=lambda own: -math.prod(v.length for v in own)):
        for i, variable in enumerate(own):
            if variable not in found:
                later = (found.index(v) for v in own[i:] if v in found)
                found.insert(min(later, default=len(found)), variable)
    return found


@dataclass(frozen=True)
class Assembly:
    """A `program` for some `formulas`. Its axes after the first are those of the `variables`."""

    program: PairProgram
    formulas: Sequence[Formula]
    variables: Sequence[Variable]
    operands: Sequence[_Operand]
    varying: Sequence[Sequence[int]]

    @property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(x.array for x in self.operands if x.array))

    @property
    def form(self) -> Hashable:
        """What assemblies share if they do the same with other inputs, as unrolled rounds do."""
        program, inputs = self.program, self.inputs
        names = {x: i for i, x in enumerate(program.values) if not x.is_number}

        def named(values: Iterable[Value]) -> tuple[Hashable, ...]:
            return tuple(names.get(x, x.identity) for x in values)

        steps = ((step.operation, step.result.dtype, named(step.values)) for step in program.steps)
        operands = (
            (x.array and (inputs.index(x.array), x.array.aval), x.at) for x in self.operands
        )
        views = ((view.array, view.slices[0].start) for view in program.views)
        roots = (
            (f.root.aval, *f.digits, f.kept, f.reducer, named(f.outputs)) for f in self.formulas
        )
        return tuple(map(tuple, (steps, operands, views, roots, map(tuple, self.varying))))

    def prepare(self, arrays: dict[Value, Array]) -> list[Array]:
        """The program's operands, from the `inputs`."""
        return [x.make(arrays[x.array] if x.array else None, self.variables) for x in self.operands]

    def finish(self, results: Sequence[Array]) -> list[Array]:
        """The roots, from the program's results."""
        return list(map(self._root, self.formulas, self.varying, results))

    def _root(self, formula: Formula, varying: Sequence[int], x: Array) -> Array:
        root, digits = formula.root, dict(enumerate(formula.digits))
        places = {digit: i for i, digit in digits.items() if isinstance(digit, Variable)}
        held = [i for i, digit in digits.items() if isinstance(digit, int)]
        held += (places[v] for v in self.variables if v in places and v.role != "swept")
        x = lax.reshape(x, [length_of(digits[i]) for i in held])
        x = lax.transpose(x, np.argsort(held).tolist())
        if formula.reducer and x.ndim > formula.kept:
            x = replay.over(formula.reducer, x, tuple(range(formula.kept, x.ndim)), True)
        x = lax.reshape(x.astype(root.dtype), [root.shape[axis] for axis in varying])
        x = typed_like(root.aval, lax.broadcast_in_dim(x, root.shape, varying))
        if missing := jax.typeof(x).manual_axis_type.varying ^ root.aval.manual_axis_type.varying:
            x = lax.pcast(x, tuple(missing), to="varying")
        is_alike = jax.typeof(x).sharding.spec == root.aval.sharding.spec
        return x if is_alike else jax.sharding.reshard(x, root.aval.sharding)


def assemble(reader: Reader, formulas: Sequence[Formula]) -> Assembly:
    """For formulas that sweep the same variable, or none. It may raise `Inexpressible`."""
    outputs = [x for formula in formulas for x in formula.outputs]
    steps = making(reader.rewriter.steps, reader.rewriter.positions, outputs)
    by_value = {x: load for load, x in reader.loads.items()}
    loads = {x: by_value[x] for x in inputs_of(steps, outputs)}
    # The operands alone give the axes their lengths, and a sum may run along a broadcast.
    needed = [
        *(v for f in formulas for v in f.variables),
        *(s.params["along"] for s in steps if s.reduces),
    ]
    present = variables_in(index for load in loads.values() for index in load.at)
    for variable in sorted(set(needed).difference(present)):
        loads[Value(np.dtype(np.int32))] = Load(None, (Index(0, ((variable, 1),)),))
    taken = _operands(list(loads.values()))
    operands = list(dict.fromkeys(taken))
    sizes = ((x.array, math.prod(v.length for v in x.variables)) for x in operands)
    refuse(
        Obstacle(
            "an array that is read at a position for each pair",
            reader.survey.makers[formulas[0].root],
        )
        for array, size in sizes
        if array and size > _MOST_REPEATS * array.size
    )
    kept = [[v for v in formula.variables if v.role != "swept"] for formula in formulas]
    variables = _merged([*kept, *(x.variables for x in operands)])
    axis = {variable: i for i, variable in enumerate(variables, 1)}
    swept = tuple(axis[v] for v in variables if v.role == "swept")

    def view(operand: _Operand, load: Load) -> View:
        part = operand.part(load.at)
        return View(operands.index(operand), {0: slice(part, part + 1)})

    def result(formula: Formula, own: Sequence[Variable]) -> PairResult:
        dtype, parts = formula.outputs[0].dtype, {0: len(formula.outputs)}
        reducer = formula.reducer if swept else None
        return PairResult(
            dtype, False, parts, reducer, swept, tuple(sorted(map(axis.__getitem__, own)))
        )

    program = PairProgram(
        tuple(loads),
        tuple(map(view, taken, loads.values())),
        tuple(
            replace(s, params={"along": axis[s.params["along"]]}) if s.reduces else s for s in steps
        ),
        tuple(outputs),
        tuple(map(result, formulas, kept)),
        len(variables) + 1,
        spans=tuple(tuple(sorted(axis[v] for v in x.variables)) for x in taken),
    )
    varying = [reader.survey.varying(formula.root) for formula in formulas]
    return Assembly(program, formulas, variables, operands, varying)
