"""The arrays that formulas read, as operands with an axis for each loop."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.frontend.frame import Obstacle, refuse
from jax_ops._kernels.frontend.pairs.indices import (
    Index,
    Indices,
    Variable,
    digits_of,
    variables_in,
)
from jax_ops._kernels.frontend.pairs.reader import Load, Reader
from jax_ops._kernels.ir.program import View
from jax_ops._kernels.ir.steps import Step, Value, inputs_of, making

# An operand may repeat the elements of its array so often, as overlapping windows do.
_MOST_REPEATS = 16


class Operand(NamedTuple):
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
    strides = [min((n for _, n in index.terms), default=1) for index in at]
    if is_within and len(terms) == len(variables) and min(strides, default=1) > 0:
        runs = [
            None
            if any(n % stride for _, n in index.terms)
            else digits_of(Index(0, tuple((v, n // stride) for v, n in index.terms)))
            for index, stride in zip(at, strides, strict=True)
        ]
        if None not in runs:
            order = [variable for run in runs for variable in run or ()]
            if math.prod(variable.length for variable in order) != x.size:
                x = lax.slice(x, [low for low, _ in ends], [high + 1 for _, high in ends], strides)
            x = lax.reshape(x, [variable.length for variable in order])
            return lax.transpose(x, [order.index(variable) for variable in variables])
    return x.at[tuple(_positions(index, variables) for index in at)].get(
        mode="clip", wrap_negative_indices=False
    )


def _operands(loads: Sequence[Load]) -> list[Operand]:
    """The operand of each load. Those that differ only in constant positions share one."""

    def pattern(load: Load) -> tuple[object, ...]:
        return load.array, *(index if index.terms else None for index in load.at)

    alike: dict[tuple[object, ...], list[Indices]] = {}
    for load in loads:
        alike.setdefault(pattern(load), []).append(load.at)

    def spanning(same: Sequence[Index]) -> Index | range:
        return same[0] if same[0].terms else range(min(same).offset, max(same).offset + 1)

    return [
        Operand(load.array, tuple(map(spanning, zip(*alike[pattern(load)], strict=True))))
        for load in loads
    ]


class Reads:
    """The `steps` that make some outputs, their `inputs`, and the operand `taken` for each one.

    The operands alone give the axes their lengths, and a sum may run along a broadcast. So each of
    the `needed` variables is in one. This may raise `Inexpressible`, which names the `last` step.
    """

    def __init__(
        self, reader: Reader, outputs: Sequence[Value], needed: Iterable[Variable], last: Step
    ) -> None:
        self.steps = making(reader.rewriter.steps, reader.rewriter.positions, outputs)
        by_value = {x: load for load, x in reader.loads.items()}
        loads = {x: by_value[x] for x in inputs_of(self.steps, outputs)}
        needed = {*needed, *(step.params["along"] for step in self.steps if step.reduces)}
        present = variables_in(index for load in loads.values() for index in load.at)
        for variable in sorted(set(needed).difference(present)):
            loads[Value(np.dtype(np.int32))] = Load(None, (Index(0, ((variable, 1),)),))
        self.inputs, self.taken = tuple(loads), _operands(list(loads.values()))
        self.operands = list(dict.fromkeys(self.taken))
        parts = map(Operand.part, self.taken, (load.at for load in loads.values()))
        self.views = tuple(
            View(self.operands.index(x), {0: slice(part, part + 1)})
            for x, part in zip(self.taken, parts, strict=True)
        )
        sizes = ((x.array, math.prod(v.length for v in x.variables)) for x in self.operands)
        refuse(
            Obstacle("an array that is read at a position for each pair", last)
            for array, size in sizes
            if array and size > _MOST_REPEATS * array.size
        )

    def along(self, axes: Mapping[Variable, int]) -> tuple[Step, ...]:
        """The steps, in which each reduction has the axis of its variable."""
        return tuple(
            replace(s, params={"along": axes[s.params["along"]]}) if s.reduces else s
            for s in self.steps
        )

    def spans(self, axes: Mapping[Variable, int]) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(sorted({axes[v] for v in x.variables})) for x in self.taken)
