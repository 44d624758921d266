"""Keeping the two passes of a gradient to one rounding, where `residuals.py` cannot see both.

A custom rule or a checkpoint may save `m = s.max()`, compute `s` again, and compare the two. The
passes are compiled apart, so in both a kernel computes whatever such a comparison might meet.
Kernels agree with each other, and XLA does not even agree with itself.
"""

import enum
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params

from jax_ops._kernels import compat
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.transients import Transients
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.facts import Kind, Trait
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes import inexact

_PICKING = ("reduce_max", "reduce_min", "reduce_absmax", "top_k", "sort", "cummax", "cummin")
_OPAQUE = ("custom_lin", "remat", "checkpoint", jaxprs.HI_CALL)


class _State(enum.IntEnum):
    GIVEN = 0
    ROUNDED = 1  # by a step that a kernel might compute
    PICKED = 2  # from among such values


def _picks(step: Step) -> bool:
    return step.name in _PICKING or step.name == "gather"


def _sums(step: Step, pairs: Collection[Value]) -> bool:
    """Whether it is a sum for each pair, as over coordinates. That counts as element-wise."""
    return step.has(Trait.BLENDS) and step.results[0] in pairs


def _follow(steps: Sequence[Step], states: dict[Value, _State]) -> None:
    pairs = (
        Transients(Outline(None, lowered=True), steps).inexact if any(map(_picks, steps)) else ()
    )
    for step in steps:
        state = max((states.get(x, _State.GIVEN) for x in step.operands), default=_State.GIVEN)
        if bodies := jaxprs.bodies_of(step.name, step.params):
            state = _State.PICKED if any(_picks_inside(x, state) for x in bodies) else _State.GIVEN
        elif _picks(step):
            state = _State.PICKED if state else state
        elif (step.kind is Kind.ELEMENTWISE and inexact.may_differ(step)) or _sums(step, pairs):
            state = _State.ROUNDED
        elif step.has(Trait.BLENDS):
            state = _State.GIVEN
        states.update(
            (x, state) for x in step.results if x.dtype is not None and inexact.is_float(x)
        )


def _picks_inside(body: Any, given: _State = _State.GIVEN, last: int | None = None) -> bool:
    inputs = jaxprs.inputs_for(body)
    steps, outputs = jaxprs.flatten(body, inputs)
    states = dict.fromkeys(inputs, min(given, _State.ROUNDED))
    _follow(steps, states)
    saved = outputs if last is None else outputs[len(outputs) - last :]
    return _State.PICKED in map(states.get, saved)


def are_saved(forward: Any, residuals: int | None = None) -> bool:
    """Whether one of a jaxpr's last outputs, or of them all, is picked from rounded values."""
    return _picks_inside(forward, last=residuals)


def are_handed_on(steps: Sequence[Step]) -> bool:
    """Whether a loop, a branch or a checkpoint among the steps takes such a value."""
    states: dict[Value, _State] = {}
    _follow(steps, states)
    holders = (s for s in steps if s.name in jaxprs.BODIES or s.name in jaxprs.CALLS)
    return any(states.get(x) is _State.PICKED for step in holders for x in step.operands)


def may_recompute(linear: Any) -> bool:
    """Whether the linear part of a derivative holds a custom rule or a checkpoint."""
    return any(
        equation.primitive.name.startswith(_OPAQUE)
        or any(map(may_recompute, jaxprs_in_params(equation.params)))
        for equation in compat.open_jaxpr(linear)[0].eqns
    )


def sources(steps: Sequence[Step], pairs: Collection[Value]) -> Iterator[Step]:
    """The inexact steps that lead to a pick, or to a comparison of two arrays."""
    wanted: set[Value] = set()
    for step in reversed(steps):
        compares = step.has(Trait.COMPARES) and not any(x.is_number for x in step.operands)
        blends = step.has(Trait.BLENDS) and not _sums(step, pairs)
        leads = not wanted.isdisjoint(step.results) and not blends
        is_map = (step.kind is not Kind.FOREIGN and not step.reduces) or _sums(step, pairs)
        if leads and is_map and inexact.may_differ(step):
            yield step
        if leads or compares or _picks(step):
            wanted.update(step.operands)
