"""Formulas as one pair program, with the work that puts arrays on its axes and takes them off."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array, lax

from jax_ops._kernels.frontend.pairs.indices import Variable
from jax_ops._kernels.frontend.pairs.operands import Operand, Reads
from jax_ops._kernels.frontend.pairs.reader import Formula, Reader, length_of
from jax_ops._kernels.frontend.reading import typed_like
from jax_ops._kernels.ir.pairs import PairProgram, PairResult
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.xla import replay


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
    operands: Sequence[Operand]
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
        return as_root(root, varying, x)


def as_root(root: Value, varying: Sequence[int], x: Array) -> Array:
    """An array of a root's type, from its elements along the `varying` axes."""
    x = lax.reshape(x.astype(root.dtype), [root.shape[axis] for axis in varying])
    x = typed_like(root.aval, lax.broadcast_in_dim(x, root.shape, varying))
    if missing := jax.typeof(x).manual_axis_type.varying ^ root.aval.manual_axis_type.varying:
        x = lax.pcast(x, tuple(missing), to="varying")
    is_alike = jax.typeof(x).sharding.spec == root.aval.sharding.spec
    return x if is_alike else jax.sharding.reshard(x, root.aval.sharding)


def assemble(reader: Reader, formulas: Sequence[Formula]) -> Assembly:
    """For formulas that sweep the same variable, or none. It may raise `Inexpressible`."""
    outputs = [x for formula in formulas for x in formula.outputs]
    needed = (variable for formula in formulas for variable in formula.variables)
    reads = Reads(reader, outputs, needed, reader.survey.makers[formulas[0].root])
    operands = reads.operands
    kept = [[v for v in formula.variables if v.role != "swept"] for formula in formulas]
    variables = _merged([*kept, *(x.variables for x in operands)])
    axis = {variable: i for i, variable in enumerate(variables, 1)}
    swept = tuple(axis[v] for v in variables if v.role == "swept")

    def result(formula: Formula, own: Sequence[Variable]) -> PairResult:
        dtype, parts = formula.outputs[0].dtype, {0: len(formula.outputs)}
        reducer = formula.reducer if swept else None
        return PairResult(
            dtype, False, parts, reducer, swept, tuple(sorted(map(axis.__getitem__, own)))
        )

    program = PairProgram(
        reads.inputs,
        reads.views,
        reads.along(axis),
        tuple(outputs),
        tuple(map(result, formulas, kept)),
        len(variables) + 1,
        spans=reads.spans(axis),
    )
    varying = [reader.survey.varying(formula.root) for formula in formulas]
    return Assembly(program, formulas, variables, operands, varying)
