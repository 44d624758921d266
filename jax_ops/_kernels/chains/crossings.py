"""Keeping pair values from crossing the edge of a loop, a branch or a checkpoint.

There they would be stored. JAX's derivatives of those make most of such crossings.

| What crosses | It becomes |
|---|---|
| An operand, such as a cost matrix that every round reads | Its formula, inside the body |
| A result of a branch or a checkpoint | Its formula, after it |
| A residual, stacked for the backward loop | Its formula there, on stacks of what that needs |
| A cotangent that the rounds add up | A sum over the rounds after the loop, on such stacks |
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import jax
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jax_ops._kernels.chains import holders
from jax_ops._kernels.chains.fusions import bytes_of
from jax_ops._kernels.chains.holders import Body, is_holder
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.transients import Transients, is_large
from jax_ops._kernels.frontend.pairs.clouds import HUGE_BYTES
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, inputs_of, instead_of, live_steps, value_of

# A formula that takes so many nanoseconds for each element is about as fast as reading the array.
_CHEAP = 0.25


class Crossings:
    """The `steps` that stand for some holders of the code, among those that `may_change`.

    With `thresholds`, one body may compare a value that it computes with an extreme that another
    found. The code of a `nested` body leaves its own pair outputs as formulas. The results of the
    loops in `maps` are nothing but pair values.
    """

    def __init__(
        self,
        code: Code,
        outline: Outline,
        may_change: Callable[[Step], bool],
        nested: bool = False,
        thresholds: bool = False,
    ) -> None:
        self.steps: dict[Step, list[Step]] = {}
        self.maps: set[Value] = set()
        self.thresholds = thresholds
        self._code, self._outline, self._nested = code, outline, nested
        found = (s for s in code.steps if is_holder(s) and may_change(s))
        self._bodies = {
            s: holders.bodies_of(s, outline) for s in found if any(map(is_large, s.values))
        }
        self._users: dict[Value, set[Step | None]] = defaultdict(set)
        for user in (*code.steps, None) if self._bodies else ():
            for x in user.operands if user else code.outputs:
                self._users[x].add(user)
        self._changed, self._lifted, self._inner_maps = set[Step](), set[Value](), set[Value]()
        self._outer: Transients | None = None
        self._foreign = {step for step in code.steps if self._bodies and not may_change(step)}
        for step, bodies in self._bodies.items():
            after = list(self._uncarried(step, bodies[0])) if step.name == "scan" else []
            inner = [self._entered(step, body) for body in bodies]
            has_pairs = any(own.pairs or own.maps or (nested and own.values) for own in inner)
            if has_pairs and step.name == "scan":
                after += (totals := list(_sums_after(step, bodies[0], outline)))
                self.thresholds |= bool(totals) and inner[0].has_extremes
                own = self._transients(bodies[0].code.steps, inner[0].maps)
                after += self._unstacked(step, bodies[0], own)
            elif has_pairs and step.name != "while":
                after += self._after(step, bodies, inner)
            if after or step in self._changed:
                self.steps[step] = [*holders.rebuilt(step, bodies), *after]
                self._outer = None if after else self._outer

    def of(self, steps: Sequence[Step]) -> list[Step]:
        return [part for step in steps for part in self.steps.get(step, [step])]

    def _transients(self, steps: Sequence[Step], maps: Collection[Value] = ()) -> Transients:
        return Transients(self._outline, steps, maps, self.thresholds)

    def _outside(self) -> Transients:
        self._outer = self._outer or self._transients(self.of(self._code.steps))
        return self._outer

    def _uncarried(self, step: Step, body: Body) -> Iterator[Step]:
        """Make an operand of each pair value that the rounds hand on unchanged."""
        for (carried, start), (result, last) in body.carry:
            if last is carried and start in self._outside().pairs:
                del body.carried[carried], body.last[result]
                body.prepend([Step(lax.copy_p, {}, (start,), (carried,), step.source)])
                yield Step(lax.copy_p, {}, (start,), (result,), step.source)

    def _entered(self, step: Step, body: Body) -> Transients:
        """Move the formulas of its operands into a body, and likewise for the holders there."""
        outer = self._outside()
        sunk = [
            x
            for x in body.fixed
            if x in outer.values
            and self._foreign.isdisjoint(outer.formula([x]))
            and (x in self._lifted or bytes_of(x) >= HUGE_BYTES or outer.time(x) <= _CHEAP)
        ]
        body.prepend(outer.formula(sunk))
        body.drop_copies()
        deeper = Crossings(body.code, self._outline, lambda _: True, True, self.thresholds)
        body.steps = deeper.of(body.steps)
        self._inner_maps |= deeper.maps
        maps = self._inner_maps.intersection(x for part in body.steps for x in part.results)
        self.thresholds |= deeper.thresholds
        inner = self._transients(body.code.steps, maps)
        if not outer.pairs.isdisjoint(sunk) and (inner.sums or deeper.steps):
            self._changed.add(step)
        return inner

    def _after(self, step: Step, bodies: list[Body], inner: list[Transients]) -> Iterator[Step]:
        """The formulas for the pair results of a checkpoint, or of all branches."""
        for result in list(bodies[0].last):
            made = [body.last[result] for body in bodies]
            movable = all(own.may_move(x) for own, x in zip(inner, made, strict=True))
            is_handed_on = all(
                u in self._bodies if u else self._nested for u in self._users[result]
            )
            # After the branches, the formulas of all of them would run.
            gains = is_handed_on or step.name != "cond" or bytes_of(result) >= HUGE_BYTES
            if not (movable and gains):
                continue
            found = list[Value]()
            for body, own, x in zip(bodies, inner, made, strict=True):
                formula, outside = own.formula([x]), {y: whole for whole, y in body.last.items()}
                for leaf in body.varying(formula):
                    body.last[outside.setdefault(leaf, value_of(leaf.aval))] = leaf
                del body.last[result]
                steps, outputs = _copied(
                    formula, [x], {y: outside[y] for y in body.varying(formula)}
                )
                yield from steps
                found += outputs
                self.thresholds |= own.has_extremes
            index = step.operands[step.acts :][: step.name == "cond"]
            chosen = holders.traced(lax.select_n, [*index, *found]) if index else Code([], found)
            self._lifted.add(result)
            yield from instead_of(replace(step, results=(result,)), *chosen)

    def _unstacked(self, step: Step, body: Body, own: Transients) -> Iterator[Step]:
        """Let the loops that slice a stack of pair values compute each slice.

        For an output of a nested body, a map makes the stack, and can be moved as a formula can.
        """
        length = step.params["length"]

        def only_slices(user: Step | None, whole: Value) -> bool:
            if user not in self._bodies:
                return user is None and self._nested
            return user.operands.count(whole) == [*self._bodies[user][0].sliced.values()].count(
                whole
            )

        stacks = {
            whole: x
            for whole, x in body.stacked.items()
            if own.may_move(x) and all(only_slices(user, whole) for user in self._users[whole])
        }
        fresh = set(body.varying(own.formula(stacks.values())))
        fresh -= {*body.sliced, *body.stacked.values()}
        if sum(map(bytes_of, fresh)) >= sum(map(bytes_of, stacks.values())):
            return
        self._changed.add(step)
        self.thresholds |= own.has_extremes
        for whole, x in stacks.items():
            formula = own.formula([x])
            sliced = {leaf: body.stack_of(leaf, length) for leaf in body.varying(formula)}
            for user in filter(None, self._users[whole]):
                (other,) = self._bodies[user]
                for alias in [alias for alias, source in other.sliced.items() if source is whole]:
                    del other.sliced[alias]
                    other.prepend([*formula, Step(lax.copy_p, {}, (x,), (alias,), step.source)])
                other.sliced.update(sliced)
                self._changed.add(user)
            if None in self._users[whole]:
                alone = Body(
                    formula, Value(body.token.dtype, (), False), {}, sliced, {}, {whole: x}
                )
                parts = holders.rebuilt(replace(step, equation=None), [alone])
                self.maps.update(y for part in parts for y in part.results)
                yield from parts
        for whole in stacks:
            del body.stacked[whole]


def _copied(steps: Sequence[Step], outputs: Sequence[Value], same: dict[Value, Value]) -> Code:
    """The steps with new results, and with other values for some inputs."""
    copies, same = [], dict(same)
    for step in steps:
        results = tuple(value_of(x.aval) for x in step.results)
        copies.append(replace(step.substitute(same), results=results))
        same.update(zip(step.results, results, strict=True))
    return Code(copies, [same[x] for x in outputs])


def _terms(body: Body, carried: Value, total: Value) -> list[Value]:
    """What a round adds to a carried value that nothing else uses, if that is all it does."""
    steps, outputs = body.code
    uses = Counter([*(x for step in steps for x in step.operands), *outputs])
    sums = {step.result: step for step in steps if step.name in ("add", "add_any", "copy")}
    terms, pending = [], [total]
    while pending:
        if (x := pending.pop()) in sums and uses[x] == 1:
            pending += sums[x].operands
        else:
            terms.append(x)
    is_sum = uses[carried] == 1 and carried in terms
    return [x for x in terms if x is not carried] if is_sum else []


def _total(each: Callable[..., list[Array]], start: Array, *arrays: Array) -> Array:
    first, *others = each(*arrays)
    return start + sum(others, first).sum(
        0, dtype=start.dtype if start.dtype.kind in "iu" else None
    )


def _sums_after(step: Step, body: Body, outline: Outline) -> Iterator[Step]:
    """Take the sums of pair values out of a scan's carry."""
    length = step.params["length"]
    for (carried, start), (result, total) in body.carry:
        terms = _terms(body, carried, total) if is_large(carried) else []
        if not terms:
            continue
        others = [x for x in body.code.outputs if x is not total]
        inner = Transients(outline, live_steps(body.steps, [*others, *terms]))
        if not all(inner.may_move(x) and x.aval == carried.aval for x in terms):
            continue
        formula = inner.formula(terms)
        varying = body.varying(formula)
        if length * sum(bytes_of(x) for x in varying if x not in body.sliced) >= bytes_of(carried):
            continue
        inputs = [x for x in inputs_of(formula) if x.constant is None]
        axes = tuple(0 if x in varying else None for x in inputs)
        each = jax.vmap(
            jaxpr_as_fun(jaxprs.as_jaxpr(formula, inputs, terms)), axes, axis_size=length
        )
        operands = [start, *(body.stack_of(x, length) if x in varying else x for x in inputs)]
        del body.carried[carried], body.last[result]
        code = holders.traced(functools.partial(_total, each), operands)
        yield from instead_of(replace(step, results=(result,)), *code)
