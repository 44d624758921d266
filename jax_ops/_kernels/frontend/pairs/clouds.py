"""The roots of a function, in sets whose formulas share inexact steps."""

from collections import defaultdict
from typing import NamedTuple

from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, live_steps, making
from jax_ops._kernels.passes import inexact

# Fewer elements stay in the cache, and gain nothing from kernels of their own.
FEWEST_ELEMENTS = 2**15
# Rather than store an array of so many bytes, it is computed again at any cost.
HUGE_BYTES = 2**28


class Cloud(NamedTuple):
    """`roots`, and the `steps` of their formulas. XLA makes the `given` values in those.

    Another place has a kernel's bits of the `required` values.
    """

    roots: list[Value]
    steps: list[Step]
    given: set[Value]
    required: set[Value]
    depth: int
    # The steps that a pair kernel must do too, for roots that this cloud has left out.
    lent: frozenset[Step] = frozenset()


def clouds(
    survey: Survey, code: Code, fewest: int, required: set[Value], barred: set[Value]
) -> list[Cloud]:
    """Those that reduce something and have a value of at least the `fewest` elements, and those
    that have a `required` value. None computes a `barred` one.
    """
    roots = survey.roots
    positions = {x: i for i, step in enumerate(survey.steps) for x in step.results}
    inside = {x: i for x, i in positions.items() if survey.is_inside(x) and x not in barred}
    depths: dict[Value, int] = defaultdict(int)
    for step in survey.steps:
        depth = (
            1 + 2 * step.reduces + max((depths[x] for x in step.operands if x in inside), default=0)
        )
        depths.update(dict.fromkeys(step.results, depth))
    numbers = inexact.numbered(survey.steps)
    sets: list[tuple[set[int], list[Value], set[Step]]] = []
    for root in (root for root in roots if root not in barred or root not in survey.pairs):
        last = survey.makers[root]
        steps = {*making(survey.steps, inside, last.operands), last}
        work = {numbers[s] for s in steps if s in numbers and s.results[0] in survey.pairs}
        joined = [own for own in sets if not work.isdisjoint(own[0])]
        sets = [own for own in sets if work.isdisjoint(own[0])]
        all_roots = [*(x for own in joined for x in own[1]), root]
        sets.append(
            (work.union(*(x[0] for x in joined)), all_roots, steps.union(*(x[2] for x in joined)))
        )

    # An inexact value is computed in one place, so a broadcast one that XLA needs comes from there.
    needed = [
        *code.outputs,
        *(x for *_, steps in sets for s in steps for x in s.operands if x not in inside),
    ]
    in_xla = live_steps(survey.steps, needed, set(roots))
    given = {x for s in in_xla if s in numbers for x in s.results if x not in survey.pairs}
    given, found = given | barred, []
    for _, own, steps in sets:
        peaks = [survey.pairs[x].peak for x in map(survey.reduced_pair, steps) if x]
        peaks += (survey.pairs[x].peak for x in own if peaks and x in survey.pairs)
        held = required.intersection(x for step in steps for x in step.results)
        if held or (peaks and max(peaks) >= fewest):
            ordered = sorted(steps, key=lambda step: positions[step.results[0]])
            own.sort(key=positions.__getitem__)
            found.append(Cloud(own, ordered, given, held, max(depths[x] for x in own)))
    return found


def of_scores(survey: Survey, cloud: Cloud, large: set[Value]) -> Cloud:
    """A cloud without its roots that hold no score, such as a sum of smoothed labels.

    Pair kernels give the same bits for the `large` maps that those share with the scores. Any other
    shared value comes from outside.
    """
    made = {x: survey.makers[x] for x in cloud.roots}
    roots = [x for x, step in made.items() if (survey.reduced_pair(step) or x) in survey.scores]
    others, numbers = set(cloud.roots).difference(roots), inexact.numbered(cloud.steps)
    theirs = {numbers.get(step) for step in live_steps(cloud.steps, others, set(roots))} - {None}
    steps = live_steps(cloud.steps, roots, others)
    shared = {step for step in steps if numbers.get(step) in theirs}
    lent = frozenset(step for step in shared if not step.reduces and step.results[0] in large)
    given = cloud.given.union(x for step in shared - lent for x in step.results)
    required = cloud.required.intersection(x for step in steps for x in step.results)
    return Cloud(roots, steps, given, required, cloud.depth, lent)
