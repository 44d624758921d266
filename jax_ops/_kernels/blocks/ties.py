"""Keeping a value that is made again from meeting what an earlier loop found in it.

Two loops may round `s` differently, and then no element need equal the `s.max()` of the other. So
the maximum is *tied* to the step where they meet: each loop that runs that step finds it anew.
Where no axis allows that, a compared value is *fenced*: every loop makes it with the same code.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax_ops._kernels.blocks.survey import Survey
from jax_ops._kernels.ir.facts import Trait
from jax_ops._kernels.ir.steps import Step, Value, value_of
from jax_ops._kernels.passes import inexact

_EXTREMES = "reduce_max", "reduce_min"


class Tie(NamedTuple):
    """The `step` takes the last result of a `path`, which starts with reductions or other picks.

    If it compares that, both come from the inexact `sources`. Else there are none.
    """

    step: Step
    operand: Value
    path: tuple[Step, ...]
    sources: tuple[Value, ...]


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def ties(survey: Survey) -> list[Tie]:
    """Those of a survey's steps. A set of inexact transient values is a number's bits.

    A value is made from `fresh` ones, and has `held` something of others since a root. Any step can
    tell that of `extremes`, as `exp(s - s.max())` does, or of the count of the elements that equal
    one. Only a comparison can tell the rest.
    """
    bits: dict[Value, int] = {}
    fresh, held = defaultdict[Value, int](int), defaultdict[Value, int](int)
    extremes, found, masks = defaultdict[Value, int](int), list[Tie](), 0
    for step in survey.steps:
        own = _union(fresh[x] for x in step.operands)
        compares = step.has(Trait.COMPARES)
        met = {x for x in step.operands if own & (held if compares else extremes)[x]}
        for x in filter(met.__contains__, dict.fromkeys(step.operands)):
            marks = held if compares else extremes
            sources = _sources(survey, step, bits, own & held[x]) if compares else ()
            found.append(Tie(step, x, _path(survey, x, marks, own), tuple(sources)))
        others = [x for x in step.operands if x not in met and held[x]]
        for x in step.results:
            if x in survey.transient:
                if (compares and met) or not inexact.is_exact(step):
                    bits[x] = 1 << len(bits)
                    masks |= bits[x] * compares
                fresh[x] = own | bits.get(x, 0)
            if not ((own or others) and _keeps_values(step, x)):
                continue
            if own and x not in survey.transient:
                last = 1 << own.bit_length() - 1
                held[x], extremes[x] = own, last * bool(step.name in _EXTREMES or last & masks)
            elif others and survey.links(step) and not step.has(Trait.BLENDS):
                held[x], extremes[x] = (_union(of[y] for y in others) for of in (held, extremes))
    return found


def _keeps_values(step: Step, x: Value) -> bool:
    """Whether a result is neither a position, a mask nor a product."""
    is_like = bool(step.operands) and x.dtype == step.operands[0].dtype and x.dtype != bool
    is_float = x.dtype is not None and inexact.is_float(x)
    return (is_like or is_float) and step.name != "dot_general"


def _path(survey: Survey, last: Value, marks: dict[Value, int], work: int) -> tuple[Step, ...]:
    """The steps from the roots that took something from the `work` to a value that holds it."""
    found, pending = set[Step](), [last]
    while pending:
        x = pending.pop()
        if marks[x] & work and (step := survey.makers[x]) not in found:
            found.add(step)
            pending += step.operands
    return tuple(filter(found.__contains__, survey.steps))


def _sources(survey: Survey, step: Step, bits: dict[Value, int], work: int) -> Iterator[Value]:
    """The last values of the `work` on each way to a step."""
    seen, pending = set[Value](), list(step.operands)
    while pending:
        if (x := pending.pop()) in survey.transient and x not in seen:
            seen.add(x)
            if bits.get(x, 0) & work:
                yield x
            else:
                pending += survey.makers[x].operands


class Tied(NamedTuple):
    """Steps with `copies` of the paths."""

    steps: list[Step]
    copies: dict[Value, Tie]


def tied(steps: Sequence[Step], chosen: Collection[Tie]) -> Tied:
    """The steps, where those of the ties each have a copy of their path."""
    of_step = defaultdict(list)
    for tie in chosen:
        of_step[tie.step].append(tie)
    found, current = Tied([], {}), dict[Step, Step]()
    for step in steps:
        new = step
        for tie in of_step.get(step, ()):
            same: dict[Value, Value] = {}
            for part in tie.path:
                results = tuple(value_of(x.aval) for x in part.results)
                copy = replace(current[part].substitute(same), results=results)
                same.update(zip(part.results, results, strict=True))
                found.steps.append(copy)
            found.copies.update(dict.fromkeys(same.values(), tie))
            new = new.substitute({tie.operand: same[tie.operand]})
        current[step] = new
        found.steps.append(new)
    return found
