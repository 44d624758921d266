"""The one driver that rewrites steps: substitution, a rule, and common subexpressions."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_ops._kernels.ir.steps import Step, Value


class Code(NamedTuple):
    """Steps, and the values that they are for. These may be older than the steps, or constants."""

    steps: Sequence[Step]
    outputs: Sequence[Value]


# Gives the step that makes a value in the new list, if one does.
Maker = Callable[[Value], Step | None]
# Gives code whose outputs stand for the step's results, or None to keep the step.
Rule = Callable[[Step, Maker], Code | None]
# Steps with equal keys give the same results, so only the first is kept.
Key = Callable[[Step], Hashable]


class Rewriter:
    """Makes new `steps` of those that are added in order. A rule sees the steps that it gave, too.

    `same` has what stands for each value that is gone, and `positions` the step of each other one.
    """

    def __init__(
        self,
        rule: Rule | None = None,
        key: Key | None = None,
        same: Mapping[Value, Value] | None = None,
    ) -> None:
        self.steps: list[Step] = []
        self.positions: dict[Value, int] = {}
        self.same = dict(same or {})
        self._rule, self._key, self._first = rule, key, dict[Hashable, Step]()

    def maker(self, value: Value) -> Step | None:
        return self.steps[self.positions[value]] if value in self.positions else None

    def current(self, values: Iterable[Value]) -> list[Value]:
        return [self.same.get(x, x) for x in values]

    def add(self, step: Step) -> None:
        step = step.substitute(self.same)
        if self._rule and (code := self._rule(step, self.maker)):
            for part in code.steps:
                self.add(part)
            self.same.update(zip(step.results, self.current(code.outputs), strict=True))
        elif self._key and (earlier := self._first.setdefault(self._key(step), step)) is not step:
            self.same.update(zip(step.results, earlier.results, strict=True))
        else:
            self.positions.update(dict.fromkeys(step.results, len(self.steps)))
            self.steps.append(step)


def rewrite(
    code: Code,
    rule: Rule | None = None,
    key: Key | None = None,
    same: Mapping[Value, Value] | None = None,
) -> Code:
    """`code` through a `Rewriter`. Steps that are no longer needed stay."""
    rewriter = Rewriter(rule, key, same)
    for step in code.steps:
        rewriter.add(step)
    return Code(rewriter.steps, rewriter.current(code.outputs))


def just(value: Value) -> Code:
    """What a rule gives for a step whose result always equals this value."""
    return Code((), (value,))
