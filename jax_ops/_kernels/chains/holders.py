"""A loop, a branch or a checkpoint as steps that can be changed, and then as one step again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun, unmapped_aval
from jax.interpreters import ad

from jax_ops._kernels import compat, x64
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, inputs_of, instead_of, live_steps, value_of

_CHECKPOINTS = "remat2", "checkpoint"


def is_holder(step: Step) -> bool:
    if not all(isinstance(x.aval, jax.core.ShapedArray | None) for x in step.values):
        return False
    if step.name in _CHECKPOINTS:
        return isinstance(step.params["prevent_cse"], bool)
    is_plain = step.params.get("branches_platforms") is None
    return step.name in ("scan", "while", "cond") and is_plain


@dataclass(eq=False)
class Body:
    """`steps`, which use the values outside that are the same in every round as they are.

    Each value in `carried` starts as one outside, and each in `sliced` is a slice of one. Of the
    results outside, those in `last` are a value of the last round, and those in `stacked` of all.
    """

    steps: list[Step]
    token: Value
    carried: dict[Value, Value] = field(default_factory=dict)
    sliced: dict[Value, Value] = field(default_factory=dict)
    last: dict[Value, Value] = field(default_factory=dict)
    stacked: dict[Value, Value] = field(default_factory=dict)

    @property
    def code(self) -> Code:
        outputs = [*self.last.values(), *self.stacked.values(), self.token]
        return Code(live_steps(self.steps, outputs), outputs)

    @property
    def carry(self) -> list[tuple[tuple[Value, Value], tuple[Value, Value]]]:
        """Of a loop: each item of `carried`, with that of `last` which the next round gets."""
        return list(zip(self.carried.items(), self.last.items(), strict=True))

    @property
    def fixed(self) -> list[Value]:
        used = (x for x in inputs_of(*self.code) if x.constant is None)
        return [x for x in used if x not in self.carried and x not in self.sliced]

    def varying(self, formula: Sequence[Step]) -> list[Value]:
        """The inputs of some of its steps that exist only inside."""
        own = {*self.carried, *self.sliced, *(x for step in self.steps for x in step.results)}
        return [x for x in inputs_of(formula) if x in own]

    def prepend(self, steps: Sequence[Step]) -> None:
        self.steps = list(dict.fromkeys([*steps, *self.steps]))

    def drop_copies(self) -> None:
        """Let a loop among its steps take the very value that another one makes."""
        steps, same = [], dict[Value, Value]()
        for step in (step.substitute(same) for step in self.steps):
            if step.name == "copy" and step.operands[0].aval == step.result.aval:
                same[step.result] = step.operands[0]
            else:
                steps.append(step)
        self.steps = steps
        for made in (self.last, self.stacked):
            made.update({whole: same.get(x, x) for whole, x in made.items()})

    def stack_of(self, value: Value, length: int) -> Value:
        """The array outside that has a value for each round."""
        known = {x: whole for whole, x in self.stacked.items()} | self.sliced
        if value not in known:
            known[value] = value_of(unmapped_aval(length, 0, value.aval))
            self.stacked[known[value]] = value
        return known[value]


def bodies_of(step: Step, outline: Outline) -> list[Body]:
    params, operands = step.params, step.operands[step.acts + len(_tested(step)) :]
    results = step.results[: len(step.results) - step.acts]
    fixed, count = params.get("body_nconsts", len(operands)), len(results)
    if step.name == "scan":
        fixed, count = compat.constants_and_carry(params)

    def body(jaxpr: Any) -> Body:
        own = jaxprs.inputs_for(jaxpr)[fixed:]
        steps, (*outputs, token) = outline.of(jaxpr, [*operands[:fixed], *own])
        inputs = list(zip(own, operands[fixed:], strict=True))
        made = list(zip(results, outputs, strict=True))
        groups = inputs[:count], inputs[count:], made[:count], made[count:]
        return Body(list(steps), token, *map(dict, groups))

    held = params.get("branches") or [params["body_jaxpr" if step.name == "while" else "jaxpr"]]
    return list(map(body, held))


def _tested(step: Step) -> tuple[Value, ...]:
    """The operands that only decide whether a body runs."""
    count = 1 if step.name == "cond" else step.params.get("cond_nconsts", 0)
    return step.operands[step.acts :][:count]


def rebuilt(step: Step, bodies: Sequence[Body]) -> list[Step]:
    """A step like this one with other bodies. A branch gives zeros for a result that it lacks."""
    first, fixed = bodies[0], list(dict.fromkeys(x for body in bodies for x in body.fixed))
    used = set(inputs_of(*first.code))
    sliced = {x: whole for x, whole in first.sliced.items() if x in used}
    results = list(dict.fromkeys(x for body in bodies for x in (*body.last, *body.stacked)))

    def closed(body: Body) -> Any:
        own, steps = body.last | body.stacked, list(body.steps)
        for result in (x for x in results if x not in own):
            made, (own[result],) = traced(lambda x=result: _zeros(x.aval), [])
            steps += made
        outputs = [*map(own.__getitem__, results), body.token]
        return jaxprs.as_jaxpr(steps, [*fixed, *body.carried, *sliced], outputs)

    held, tested = list(map(closed, bodies)), _tested(step)
    counts = len(fixed), len(first.carried)
    operands = [*tested, *fixed, *first.carried.values(), *sliced.values()]
    with x64.mode_for(x for body in bodies for part in body.steps for x in part.values):
        code = traced(lambda *arrays: _bind(step, held, counts, list(arrays)), operands)
    steps, (*outputs, token) = jaxprs.in_order(code)
    if step.acts:
        steps = [s.substitute({s.operands[0]: step.operands[0]}) if s.acts else s for s in steps]
        outputs, results = [*outputs, token], [*results, step.results[-1]]
    steps = [replace(part, source=step.source) for part in steps]
    return instead_of(replace(step, results=tuple(results)), steps, outputs)


def traced(function: Any, operands: Sequence[Value]) -> Code:
    """The steps of a function on values with their own types. Its calls stay closed."""
    with x64.mode_for(operands):
        jaxpr = jax.make_jaxpr(function)(*(x.aval for x in operands))
    return jaxprs.flatten(jaxpr, operands, None, lambda _: False)


def _zeros(aval: Any) -> Array:
    return ad.instantiate_zeros(ad.Zero(aval))


def _bind(step: Step, held: Sequence[Any], counts: Sequence[int], arrays: list[Array]) -> Any:
    params, (fixed, carried) = step.params, counts
    if step.name == "cond":
        return step.primitive.bind(*arrays, **{**params, "branches": tuple(held)})
    if step.name == "while":
        return step.primitive.bind(
            *arrays, **{**params, "body_jaxpr": held[0], "body_nconsts": fixed}
        )
    if step.name != "scan":
        jaxpr, constants = compat.without_constants(held[0])
        return step.primitive.bind(*constants, *arrays, **{**params, "jaxpr": jaxpr})

    def once(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        found = jaxpr_as_fun(held[0])(*arrays[:fixed], *carry, *slices)
        return found[:carried], found[carried:]

    options = (params[key] for key in ("length", "reverse", "unroll"))
    return lax.scan(once, arrays[fixed:][:carried], arrays[fixed + carried :], *options)
