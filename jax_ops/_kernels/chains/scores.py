"""Kernels for the clouds that hold wide matmuls, and whether they would gain."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from jax_ops._kernels import x64
from jax_ops._kernels.chains import pair_verdicts
from jax_ops._kernels.chains.fusions import bytes_of
from jax_ops._kernels.chains.pair_verdicts import Call, PairKernel
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.chains.verdicts import MARGIN, Judge, no_gain
from jax_ops._kernels.cpu.scores.layout import Layout, lay_out
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle
from jax_ops._kernels.frontend.pairs.clouds import HUGE_BYTES, Cloud
from jax_ops._kernels.frontend.pairs.formulas import sides
from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.frontend.scores.assembly import ScoreAssembly
from jax_ops._kernels.frontend.scores.sharing import Sharing
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.jobs.scores import Scores
from jax_ops._kernels.passes import costs

# XLA's matmul is taken to be as fast as ours, so one that is only a matmul never gains.
_XLA_MULTIPLY_ADD = MARGIN * costs.MULTIPLY_ADD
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
        return self.layout.time * (_UNMASKED if self.layout.masks else 1)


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


def _in_xla(region: Region, scores: int, judge: Judge) -> float:
    """Even where it runs the steps in tiles, XLA fills and reads an array of these bytes."""
    time = max(judge.in_xla(region), costs.to_write(scores) + costs.to_read(scores))
    for step in (step for step in region.steps if step.name == "dot_general"):
        size = max(4, *(x.dtype.itemsize for x in step.values))
        time += step.result.size * sides(step)[2] * _XLA_MULTIPLY_ADD * size / 4
    return time


def _check_gain(calls: Sequence[Call], region: Region, judge: Judge) -> None:
    last, scores = region.steps[-1], max(bytes_of(x) for s in region.steps for x in s.results)
    largest = max(map(bytes_of, pair_verdicts.edge_of(calls, judge.fusions)))
    if scores < max(HUGE_BYTES, 4 * largest):
        if all(step.rearranges or step.name == "dot_general" for step in region.steps):
            raise Inexpressible(Obstacle("nothing but matmuls", last))
        own, xla = pair_verdicts.time_of(calls, judge), _in_xla(region, scores, judge)
        if xla < MARGIN * own:
            raise Inexpressible(no_gain(region.steps, xla, own))
    judge.allowance.admit_pairs([call.kernel.job.program for call in calls], last)
