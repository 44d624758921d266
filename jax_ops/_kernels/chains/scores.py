"""Kernels for the clouds that hold wide matmuls, and whether they would gain."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from jax_ops._kernels import x64
from jax_ops._kernels.chains import pair_verdicts
from jax_ops._kernels.chains.fusions import bytes_of
from jax_ops._kernels.chains.pair_verdicts import Call, PairKernel
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.chains.verdicts import MARGIN, TOO_LARGE, Judge, no_gain
from jax_ops._kernels.cpu.scores import estimate
from jax_ops._kernels.cpu.scores.layout import Layout, lay_out
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle
from jax_ops._kernels.frontend.pairs.clouds import HUGE_BYTES, Cloud
from jax_ops._kernels.frontend.pairs.formulas import sides
from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.frontend.scores.assembly import ScoreAssembly
from jax_ops._kernels.frontend.scores.sharing import Sharing
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.jobs.scores import Scores
from jax_ops._kernels.passes import costs

# Scores of so many bytes, and so many times any array beside them, need only a tie.
_LARGE_BYTES, _SAVING, _TIE = 2**24, 3, 0.95
# Nanoseconds for each term of a matmul, for each element of its small arrays, and to start it.
_XLA_MULTIPLY_ADD, _XLA_PACKING, _XLA_LAUNCH = 0.024, 0.8, 10_000
# And for each score that it transposes.
_XLA_TURNING = 2.0
# A mask is taken to leave this share of the columns.
_UNMASKED = 0.7


@dataclass(frozen=True, eq=False)
class ScoreKernel(PairKernel):
    job: Scores

    @functools.cached_property
    def layout(self) -> Layout:
        return lay_out(self.job.simplified, [x.shape for x in self.alone[1].operands])

    @functools.cached_property
    def time(self) -> float:
        return estimate.of(self.layout) * (_UNMASKED if self.layout.masks else 1)


class ScoreClouds:
    """Gives the clouds of a survey their kernels, one after another."""

    def __init__(self, survey: Survey, code: Code, judge: Judge) -> None:
        self.judge, self.sharing = judge, Sharing(survey, code.outputs)

    def calls(self, cloud: Cloud, region: Region, role: Role | None) -> list[Call]:
        """This raises `Inexpressible` if there are none, or if they would not gain."""
        judge, insists = self.judge, bool(cloud.required)

        def kernel(found: ScoreAssembly) -> PairKernel:
            return pair_verdicts.kernel_of(found, ScoreKernel, Scores, role, judge)

        pair_verdicts.check_depth(cloud)
        with x64.mode_for(x for step in cloud.steps for x in step.values):
            found, makers = self.sharing.kernels(cloud, lambda own: kernel(own).time)
            calls = [Call(kernel(x), x.inputs, [f.root for f in x.formulas]) for x in found]
        pair_verdicts.check(calls, region, judge, insists)
        if not (insists or judge.insists):
            _check_gain(calls, region, judge)
        self.sharing.makers = makers
        return calls


def _layouts(calls: Sequence[Call]) -> list[Layout]:
    return [call.kernel.layout for call in calls if isinstance(call.kernel, ScoreKernel)]


def _ranks_columns(layout: Layout) -> bool:
    """For extremes along both sides, row kernels make a further pass along each."""
    reducers = (layout.program.results[i].reducer for i in layout.program.column_outputs)
    return any(reducer and reducer.ignores_repeats for reducer in reducers)


def _turns(step: Step, judge: Judge) -> bool:
    """Whether XLA would transpose scores element by element."""
    if step.name != "transpose" or step in judge.fusions.folded:
        return False
    order = [axis for axis in step.params["permutation"] if step.operands[0].shape[axis] > 1]
    users = judge.fusions.users[step.result]
    return order[-1:] != sorted(order)[-1:] and any(user.name != "dot_general" for user in users)


def _otherwise(calls: Sequence[Call], region: Region, scores: int, judge: Judge) -> float:
    """The time with XLA's matmuls, and with the better of XLA and row kernels between them.

    Even in tiles, each matmul's scores are written, packed and read.
    """
    matmuls = [step for step in region.steps if step.name == "dot_general"]
    layouts = _layouts(calls)
    as_chains = sum(estimate.of_steps(own) * own.score_count for own in layouts)
    passes = len(matmuls) * (3 if any(map(_ranks_columns, layouts)) else 1)
    time = passes * (costs.to_write(scores) + 2 * costs.to_read(scores) + _XLA_LAUNCH)
    time += min(as_chains, judge.in_xla(region))
    time += _XLA_TURNING * sum(step.result.size for step in region.steps if _turns(step, judge))
    for step in matmuls:
        scale = max(4, *(x.dtype.itemsize for x in step.values)) / 4
        time += scale * step.result.size * sides(step)[2] * _XLA_MULTIPLY_ADD
        time += scale * sum(sorted(x.size for x in step.values)[:2]) * _XLA_PACKING
    return time


def _check_gain(calls: Sequence[Call], region: Region, judge: Judge) -> None:
    last, layouts = region.steps[-1], _layouts(calls)
    scores = max(layout.score_count * layout.itemsize for layout in layouts)
    largest = max(bytes_of(x) for call in calls for x in call.kernel.alone[1].values)
    saved = scores if scores >= _SAVING * largest else 0
    if saved < HUGE_BYTES:
        if all(step.rearranges or step.name == "dot_general" for step in region.steps):
            raise Inexpressible(Obstacle("nothing but matmuls", last))
        if max(layout.workspace[1] for layout in layouts) > scores:
            raise Inexpressible(Obstacle(TOO_LARGE, last))
        own, xla = pair_verdicts.time_of(calls, judge), _otherwise(calls, region, scores, judge)
        if xla < (_TIE if saved >= _LARGE_BYTES else MARGIN) * own:
            raise Inexpressible(no_gain(region.steps, xla, own))
    judge.allowance.admit_pairs([call.kernel.job.program for call in calls], last)
