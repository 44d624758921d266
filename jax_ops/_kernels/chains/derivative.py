"""A chain's derivative as two chains, between which only inputs and per-row values are saved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_ops._kernels import compat, x64
from jax_ops._kernels.chains import residuals as saving
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.steps import live_steps, value_of
from jax_ops._kernels.passes import inexact
from jax_ops._kernels.passes.cse import cse


class Split(NamedTuple):
    """`forward` takes the operands, and `linear` those that are `saved` and then the tangents.

    `saved` numbers the operands followed by the results of `forward`. Of the function's results and
    the tangents of those that `moved`, each is the next of one of the two, as `is_linear` says.
    `forward` is `by_rule` if a custom derivative gives it arithmetic that the function lacks.
    """

    forward: Any
    linear: Any
    saved: list[int]
    moved: list[bool]
    is_linear: list[bool]
    by_rule: bool


def split(plain: Any, moving: Sequence[bool], implementation: Backend | None) -> Split:
    """JAX's own split of the derivative, with its residuals computed again where that is cheap."""
    jvp, moved = compat.jvp_jaxpr(plain, moving, False)
    unknowns = [False] * len(moving) + [True] * sum(moving)
    is_tangent = [False] * len(moved) + [True] * sum(moved)
    known, unknown, is_linear, _ = compat.partial_eval_jaxpr_nounits(jvp, unknowns, is_tangent)

    operands, outline = list(map(value_of, plain.in_avals)), Outline(implementation)
    steps, outputs = cse(outline.of(known, operands))
    count = len(is_linear) - sum(is_linear)
    results, residuals = list(outputs[:count]), outputs[count:]
    tangents = list(map(value_of, unknown.in_avals[len(residuals) :]))
    later, linear = outline.of(unknown, [*residuals, *tangents])

    stored = saving.saved(outline, live_steps(steps, residuals), later, linear)
    backward = live_steps([*steps, *later], linear, stored)
    needed = {*linear, *(x for step in backward for x in step.operands)}
    extra = (stored & needed) - {*results}
    results += (x for step in steps for x in step.results if x in extra)
    given = {x: i for i, x in enumerate([*operands, *results]) if x in stored or i < len(operands)}
    saved = {x: i for x, i in given.items() if x in needed}
    with x64.mode_for(x for step in backward for x in step.values):
        forward = jaxprs.as_jaxpr(steps, operands, results)
        return Split(
            forward,
            jaxprs.as_jaxpr(backward, [*saved, *tangents], linear),
            list(saved.values()),
            list(moved),
            list(is_linear),
            bool(_arithmetic(forward) - _arithmetic(plain)),
        )


def _arithmetic(jaxpr: Any) -> set[str]:
    """The kinds of step in a jaxpr, but for those with which a derivative counts ties."""
    steps, _ = jaxprs.flatten(jaxpr, list(map(value_of, jaxpr.in_avals)))
    return {step.name for step in steps if not (step.reduces or inexact.is_exact(step))}
