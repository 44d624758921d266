"""Choosing the values that are not stored, and how their copies are kept from meeting."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax_ops._kernels.blocks import sizes, ties
from jax_ops._kernels.blocks.survey import Survey
from jax_ops._kernels.blocks.ties import Tie
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, live_steps


class Choice(NamedTuple):
    """A `survey` in which some values are `fenced` or `stuck`."""

    survey: Survey
    fenced: set[Value]
    stuck: dict[Value, Step]


def choose(
    code: Code, limit: int, foreign: Collection[Step] = (), unstored: Collection[Value] = ()
) -> Choice:
    """The `foreign` steps stay as they are, and kernels would not store the `unstored` values."""
    wanted = sizes.too_large(code.steps, limit) - {*code.outputs}
    wanted -= {x for step in foreign for x in step.results}
    stuck: dict[Value, Step] = {}
    while True:
        plain = Survey(code.steps, wanted, limit, {}, foreign)
        stuck |= {x: step for x, step in plain.stuck.items() if x not in unstored}
        if lost := {*plain.stuck, *plain.harmless(unstored)}:
            wanted -= lost
        elif isinstance(found := _with_ties(code, plain, foreign), Choice):
            return found._replace(stuck=stuck)
        else:
            wanted.remove(found[0])
            stuck[found[0]] = found[1]


def _with_ties(code: Code, plain: Survey, foreign: Collection[Step]) -> Choice | tuple[Value, Step]:
    """A choice that stores no more than the `plain` survey, or a value and where it is compared.

    What stands in the way is given up in turn: ties that do not compare, those that do, and each
    axis of a fenced value.
    """
    chosen = dict.fromkeys(ties.ties(plain))
    axes, compared = dict[Value, list[int]](), dict[Value, Step]()
    while True:
        steps, copies = ties.tied(code.steps, chosen)
        steps = live_steps(steps, code.outputs)
        pinned = {x: own[0] for x, own in axes.items()}
        survey = Survey(steps, {*plain.transient, *copies}, plain.limit, pinned, foreign)
        if not survey.stuck:
            return Choice(survey, set(pinned), {})
        before = _before(survey, next(iter(survey.stuck.values())), {*plain.transient, *copies})
        culprits = list(dict.fromkeys(copies[x] for x in before if x in copies))
        for tie in _weakest(culprits):
            del chosen[tie]
            for x in tie.sources:
                compared[x] = tie.step
                axes.setdefault(x, sorted(plain.ways[x], key=lambda i: -plain.ways[x][i].rows))
        if not culprits:
            x = next(x for x in before if x in pinned)
            axes[x].pop(0)
            if not axes[x]:
                return x, compared[x]


def _weakest(culprits: Sequence[Tie]) -> Sequence[Tie]:
    return [tie for tie in culprits if not tie.sources] or culprits


def _before(survey: Survey, step: Step, among: Collection[Value]) -> list[Value]:
    """The values of a step that are `among` some, and those of them from which it is made."""
    found, pending = dict[Value, None](), list(step.values)
    while pending:
        if (x := pending.pop()) in among and x not in found:
            found[x] = None
            pending += survey.makers[x].operands
    return list(found)
