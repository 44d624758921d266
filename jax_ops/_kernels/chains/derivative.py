"""A call as two: what is known and the rest. For a derivative little is saved between the two.

A chain saves its inputs and the results of its reductions. A larger function also saves what one
chain hands to another, and the results of matmuls other than scores.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jax_ops._kernels import compat
from jax_ops._kernels.chains import blocking, partition, thresholds
from jax_ops._kernels.chains import residuals as saving
from jax_ops._kernels.chains.crossings import Crossings
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.transients import Transients
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, inputs_of, live_steps, value_of
from jax_ops._kernels.passes import inexact
from jax_ops._kernels.passes.cse import cse


class Split(NamedTuple):
    """`known` takes the known operands, and `later` those that are `saved` and then the others.

    `saved` numbers the known operands followed by the results of `known`. Each result of the call
    is the next of one of the two, as `is_later` says. `later` may compare with saved `thresholds`,
    and if it `is_compared` it does compare two arrays.
    """

    known: Any
    later: Any
    saved: list[int]
    is_later: list[bool]
    thresholds: bool
    is_compared: bool


@compat.weakref_lru_cache
def split(
    jaxpr: Any,
    unknowns: tuple[bool, ...],
    implementation: Backend | None,
    is_derivative: bool,
    limit: int | None,
) -> Split:
    """JAX's own split. A derivative computes its residuals again where that is cheap, or where
    they would take more bytes than the `limit`.
    """
    known, unknown, is_later, _ = compat.partial_eval_jaxpr_nounits(jaxpr, unknowns, False)
    operands, outline = jaxprs.inputs_for(known), Outline(implementation)
    steps, (*outputs, token) = cse(outline.of(known, operands))
    count = len(is_later) - sum(is_later)
    results, residuals = outputs[:count], outputs[count:]
    others = list(map(value_of, unknown.in_avals[len(residuals) :]))
    later, linear = outline.of(unknown, [*residuals, *others])

    whole = Code([*steps, *later], [*results, token, *linear])
    looped = Crossings(whole, outline, lambda _: True)
    steps, later = looped.of(steps), looped.of(later)
    if looped.steps:
        residuals = inputs_of(later, linear)

    stored = {x for step in steps for x in step.results}
    transients = Transients(outline, steps, compares=looped.thresholds)
    blocked: Sequence[set[Value]] = set(), set()
    if limit:
        blocked = blocking.not_to_save(steps, outline, limit)
    if is_derivative or transients.pairs or any(blocked):
        kept = _between_chains(outline, steps, [*results, token]) if is_derivative else stored
        stored = saving.saved(
            outline, live_steps(steps, residuals), later, linear, kept, transients, blocked
        )
    backward = live_steps([*steps, *later], linear, stored)
    needed = {*linear, *(x for step in backward for x in step.operands)}
    extra = (stored & needed) - {*results}
    results += (x for step in steps for x in step.results if x in extra)
    given = {x: i for i, x in enumerate([*operands, *results]) if x in stored or i < len(operands)}
    saved = {x: i for x, i in given.items() if x in needed}
    by_rule = thresholds.may_recompute(unknown)
    compares = looped.thresholds or (by_rule and thresholds.are_saved(known, len(outputs) - count))
    return Split(
        jaxprs.as_jaxpr(steps, operands, [*results, token]),
        jaxprs.as_jaxpr(backward, [*saved, *others], linear),
        list(saved.values()),
        list(is_later),
        compares,
        compares and blocking.compares_arrays(backward, outline),
    )


def _between_chains(outline: Outline, steps: Sequence[Step], outputs: list[Value]) -> set[Value]:
    """The values that one chain hands to another, such as a model's residual stream.

    To compute one again would take all the earlier chains, and keep all their inputs alive.
    """
    live = live_steps(steps, outputs)
    foreign = {step for step in live if not outline.fits_chain(step)}
    chains = [own for own in partition.regions(live, outputs, foreign, ()) if own.is_chain]
    return {x for own in chains for x in own.outputs} & {x for own in chains for x in own.inputs}


@compat.weakref_lru_cache
def transposed(
    jaxpr: Any, is_linear: tuple[bool, ...], live: tuple[tuple[int, Any], ...]
) -> tuple[Any, list[bool]]:
    """From the other operands, and cotangents of the `live` types, to those of the linear ones.

    Also says which of those are nothing but zeros. JAX must leave them out, as 0 * inf is NaN.
    """
    avals = dict(enumerate(jaxpr.in_avals))
    linear = {i: aval for i, aval in avals.items() if is_linear[i]}

    def function(known: dict[int, Array], cotangents: dict[int, Array]) -> dict[int, Array]:
        def of_linear(values: dict[int, Array]) -> dict[int, Array]:
            results = jaxpr_as_fun(jaxpr)(*(x for _, x in sorted((known | values).items())))
            return {i: results[i] for i in cotangents}

        return jax.linear_transpose(of_linear, linear)(cotangents)[0]

    known = {i: aval for i, aval in avals.items() if i not in linear}
    backward = jax.make_jaxpr(function)(known, dict(live))
    steps, outputs = jaxprs.flatten(backward, jaxprs.inputs_for(backward))
    zeros = {x for step in steps for x in step.operands if _is_zero(x)}
    for step in steps:
        zeros.update(step.results if step.rearranges and step.operands[0] in zeros else ())
    return backward, [x in zeros or _is_zero(x) for x in outputs]


def _is_zero(x: Value) -> bool:
    return x.is_number and x.dtype != jax.dtypes.float0 and bool(x.number == 0)


@compat.weakref_lru_cache
def arithmetic(jaxpr: Any) -> frozenset[str]:
    """The kinds of step in a jaxpr, but for those with which a derivative counts ties."""
    steps, _ = jaxprs.flatten(jaxpr, jaxprs.inputs_for(jaxpr))
    return frozenset(step.name for step in steps if not (step.reduces or inexact.is_exact(step)))
