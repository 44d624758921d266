"""Writing a loop over blocks."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_ops._kernels import x64
from jax_ops._kernels.blocks import running
from jax_ops._kernels.blocks.running import Span
from jax_ops._kernels.blocks.schedule import Cut, Loop, Member, given, taken
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.steps import Step, Value

_Arrays = dict[Cut, Any]


def steps_of(
    loop: Loop, wanted: Collection[Value], transient: Collection[Value], fenced: Collection[Value]
) -> list[Step]:
    """The steps that make those stored results of a loop which are `wanted`."""
    ends = [m for m in loop.members if m[1] and any(x in wanted for x in m[0].results)]
    members = loop.making(set(ends))
    outputs = {x: (member, axis) for member in ends for x, axis in given(member) if x in wanted}
    inputs = list(dict.fromkeys(x for x, _ in _leaves(members) if x.constant is None))
    values = [x for step, _ in members for x in step.values]
    is_long = any(length >= 2**31 for x in values for length in x.shape)
    writer = _Writer(replace(loop, members=members), outputs, transient, fenced, is_long)
    last = loop.roots[0][0]
    context = last.equation.ctx.manager if last.equation else contextlib.nullcontext()
    with x64.mode(is_long or x64.needed_for(values)), context:
        function = functools.partial(writer.run, inputs)
        jaxpr = jax.make_jaxpr(function)(*(x.aval for x in inputs))
    steps, results = jaxprs.flatten(jaxpr, inputs, None, lambda _: False)
    copies = (Step(lax.copy_p, {}, (x,), (y,), None) for x, y in zip(results, outputs, strict=True))
    return [replace(step, source=last.source) for step in (*steps, *copies)]


def _leaves(members: Sequence[Member]) -> list[Cut]:
    made = {cut for member in members for cut in given(member)}
    return list(dict.fromkeys(cut for own in members for cut in taken(own) if cut not in made))


class _Writer:
    """Each of the `outputs` has the member that makes it, and its axis unless that folds."""

    def __init__(
        self,
        loop: Loop,
        outputs: dict[Value, tuple[Member, int | None]],
        transient: Collection[Value],
        fenced: Collection[Value],
        is_long: bool,
    ) -> None:
        self.loop, self.outputs, self.transient, self.fenced = loop, outputs, transient, fenced
        self.index = np.int64 if is_long else np.int32

    def run(self, inputs: Sequence[Value], *arrays: Array) -> list[Array]:
        loop, stored = self.loop, dict(zip(inputs, arrays, strict=True))
        count, rest = divmod(loop.rows, loop.size)

        def once(size: int, state: tuple[Array, list[Array]], _: None) -> tuple[Any, None]:
            start, totals = state
            return (start + size, self._block(stored, Span(start, size, loop.rows), totals)), None

        state: Any = self.index(0), [self._start(x, stored) for x in self.outputs]
        for size, length in [(loop.size, count), (rest, 1)][: 1 + bool(rest)]:
            state, _ = lax.scan(functools.partial(once, size), state, length=length)
        found = zip(state[1], self.outputs, strict=True)
        return [lax.convert_element_type(total, x.dtype) for total, x in found]

    def _start(self, x: Value, stored: dict[Value, Array]) -> Array:
        (step, link), _ = self.outputs[x]
        if not (link and link.fold):
            return running.zeros(x)
        return link.fold.start(step, functools.partial(self._whole, stored))

    def _whole(self, stored: dict[Value, Array], x: Value) -> Any:
        """A value that is stored, or a view of such."""
        step = next((s for s, link in self.loop.members if x in s.results and not link), None)
        if step is None:
            return stored.get(x, x.constant)
        return running.bind(step, [self._whole(stored, y) for y in step.operands])[0]

    def _block(self, stored: dict[Value, Array], span: Span, totals: list[Array]) -> list[Array]:
        arrays: _Arrays = {}
        for x, axis in _leaves(self.loop.members):
            arrays[x, axis] = whole = stored.get(x, x.constant)
            if axis is not None:
                arrays[x, axis] = _sliced(whole, axis, span)
        self._evaluate(self.loop.members, arrays, span)
        found = []
        for (x, (member, axis)), total in zip(self.outputs.items(), totals, strict=True):
            step, link = member
            if link and link.fold:
                operands = [arrays[cut] for cut in taken(member)]
                found.append(link.fold.add(step, link, span, total, operands))
            else:
                assert axis is not None
                found.append(_written(total, arrays[x, axis], axis, span))
        return found

    def _evaluate(
        self, members: Sequence[Member], arrays: _Arrays, span: Span, inside: Member | None = None
    ) -> None:
        for member in members:
            step, link = member
            operands = [arrays[cut] for cut in taken(member)]
            if link is None:
                results = running.bind(step, operands)
            elif link.fold:
                continue
            else:
                results = running.on_block(step, link, span, operands)
                if member != inside and any(x in self.fenced for x in step.results):
                    results = self._fence(member, arrays, span, results)
            arrays.update(zip(given(member), results, strict=True))

    def _fence(self, last: Member, arrays: _Arrays, span: Span, like: list[Array]) -> list[Array]:
        """The blocks of a step, from a loop of one round that XLA cannot see through.

        So XLA merges none of the code with its neighbours, which differ from loop to loop. The
        barrier keeps it from finding the code invariant, or the number of rounds.
        """
        needed, members = set(taken(last)), [last]
        for member in reversed(self.loop.members[: self.loop.members.index(last)]):
            if any(cut in needed and cut[0] in self.transient for cut in given(member)):
                needed.update(taken(member))
                members.insert(0, member)
        leaves = _leaves(members)
        varying = {i: arrays[cut] for i, cut in enumerate(leaves) if not cut[0].is_number}

        def once(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            start, inputs = lax.optimization_barrier((state[0], varying))
            own = {cut: inputs.get(i, arrays[cut]) for i, cut in enumerate(leaves)}
            self._evaluate(members, own, span._replace(start=start), last)
            return state[0] + 1, [own[cut] for cut in given(last)]

        end = lax.optimization_barrier(span.start) + 1
        empty = [lax.full_like(x, 0) for x in like]
        return lax.while_loop(lambda state: state[0] < end, once, (span.start, empty))[1]


def _sliced(whole: Any, axis: int, span: Span) -> Array:
    first, size = span.along(whole.shape[axis])
    return lax.dynamic_slice_in_dim(whole, first, size, axis, allow_negative_indices=False)


def _written(whole: Array, block: Array, axis: int, span: Span) -> Array:
    """Without the barrier, XLA for GPUs merges the update with the call of `top_k(x @ y.T, 8)[0]`,
    and then fails with "Slice not assigned".
    """
    first, _ = span.along(whole.shape[axis])
    block = lax.optimization_barrier(block)
    return lax.dynamic_update_slice_in_dim(whole, block, first, axis, allow_negative_indices=False)
