"""A pair program with short coordinates as a row program: each coordinate becomes a part."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax import Array, lax

from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.pairs import PairProgram, along, volume
from jax_ops._kernels.ir.program import Result, RowProgram, Shape, View
from jax_ops._kernels.ir.steps import Step, Value, inputs_of, live_steps

LONGEST_UNROLLED, _MOST_STEPS = 16, 1000


@dataclass(frozen=True)
class Unrolling:
    """For a program on operands of these `shapes`. The row is the swept axis, if there is one."""

    pairs: PairProgram
    shapes: Sequence[Shape]

    @functools.cached_property
    def frame(self) -> Shape:
        return self.pairs.frame(self.shapes)

    @functools.cached_property
    def kept(self) -> list[int]:
        """The axes of the row program's frame."""
        shared, swept = self.pairs.shared_axes, self.pairs.swept
        longest = sorted(shared, key=self.frame.__getitem__)[-1 if swept else -2 :]
        long = [axis for axis in shared if self.frame[axis] > LONGEST_UNROLLED or axis in longest]
        return [*long, swept] if swept else long

    @functools.cached_property
    def unrolled(self) -> list[int]:
        return [axis for axis in range(1, len(self.frame)) if axis not in self.kept]

    @property
    def obstacle(self) -> str | None:
        longest = max((self.frame[axis] for axis in self.unrolled), default=1)
        varies = (self.pairs.varies[x] for step in self.pairs.steps for x in step.operands[:1])
        steps = sum(volume(self.frame, own.difference(self.kept)) for own in varies)
        if longest > LONGEST_UNROLLED:
            return f"pairs with {longest} coordinates, which are more than {LONGEST_UNROLLED}"
        if steps > _MOST_STEPS:
            return f"a formula of {steps} steps for each pair, which are more than {_MOST_STEPS}"
        return None if self.kept else "one pair alone"

    def shape(self, shape: Shape) -> Shape:
        """That of an array in the row program."""
        return volume(shape, (0, *self.unrolled)), *(shape[axis] for axis in self.kept)

    def operand(self, x: Array) -> Array:
        return lax.transpose(x, (0, *self.unrolled, *self.kept)).reshape(self.shape(x.shape))

    def result(self, number: int, x: Array) -> Array:
        order, shape = (0, *self.unrolled, *self.kept), self.pairs.results[number].shape(self.frame)
        return lax.transpose(x.reshape([shape[axis] for axis in order]), np.argsort(order).tolist())

    def _each(self, axes: Sequence[int]) -> Iterator[dict[int, int]]:
        own = [axis for axis in self.unrolled if axis in axes]
        for numbers in itertools.product(*(range(self.frame[axis]) for axis in own)):
            yield dict(zip(own, numbers, strict=True))

    @functools.cached_property
    def program(self) -> RowProgram:
        pairs, steps = self.pairs, list[Step]()
        parts: dict[tuple[object, ...], Value] = {}
        views: dict[Value, View] = {}

        def key(x: Value, at: Mapping[int, int]) -> tuple[object, ...]:
            return x, *(at[axis] for axis in self.unrolled if axis in pairs.varies[x])

        def part(x: Value, at: Mapping[int, int]) -> Value:
            return x if x.is_number else parts[key(x, at)]

        def combine(step: Step, *operands: Value) -> Value:
            own, (result,) = jaxprs.trace(step.reducer.combine.bind, operands, step.source)
            steps.extend(own)
            return result

        for x, view, span in zip(pairs.inputs, pairs.views, pairs.spans, strict=True):
            places = list(self._each(span))
            for number, at in enumerate(places, view.slices[0].start * len(places)):
                parts[key(x, at)] = own = Value(x.dtype)
                views[own] = View(view.array, {0: slice(number, number + 1)})
        for step in pairs.steps:
            for at in self._each([*pairs.varies[step.result]]):
                if step.reduces:
                    terms = (part(step.operands[0], at | own) for own in self._each([along(step)]))
                    made = functools.reduce(functools.partial(combine, step), terms)
                else:
                    operands, made = (
                        tuple(part(x, at) for x in step.operands),
                        Value(step.result.dtype),
                    )
                    steps.append(replace(step, operands=operands, results=(made,)))
                parts[key(step.result, at)] = made
        outputs = []
        for number, x in enumerate(pairs.outputs):
            result = pairs.result_of(number)
            for at in self._each(result.axes):
                output = part(x, at)
                if result.reducer:
                    term, output = output, Value(x.dtype)
                    steps.append(Step(result.reducer.primitive, {}, (term,), (output,), None))
                outputs.append(output)
        counts = (self.shape(result.shape(self.frame))[0] for result in pairs.results)
        results = (
            Result(r.dtype, not r.reducer, {0: n})
            for r, n in zip(pairs.results, counts, strict=True)
        )
        live = live_steps(steps, outputs)
        # An input that nothing uses may still give the frame its shape.
        used = set(inputs_of(live, outputs))
        arrays = {views[x].array for x in used}
        inputs = [x for x, view in views.items() if x in used or view.array not in arrays]
        fields = map(tuple, (inputs, map(views.get, inputs), live, outputs, results))
        return RowProgram(*fields, ndim=len(self.kept) + 1)  # type: ignore[arg-type,misc]
