"""The steps that hold code which is compiled apart, such as loops."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

from jax_ops._kernels.chains.outline import Outline, draws_numbers
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.steps import Step


def is_entered(owned: Container[Step], step: Step) -> bool:
    return step in owned and bool(_holders(step)) and not draws_numbers(step)


def shared(steps: Sequence[Step], owned: Container[Step], outline: Outline) -> set[Step]:
    """The inexact steps, here or in a body, whose work a body and another place both do."""
    holders = [step for step in steps if is_entered(owned, step)]
    numbers = outline.numbered(steps) if holders else {}
    inside = {
        step: {numbers[s] for s in outline.with_bodies(step) if s in numbers} for step in steps
    }
    counts = Counter(number for found in inside.values() for number in found)
    twice = {number for step in holders for number in inside[step] if counts[number] > 1}
    return {step for step, number in numbers.items() if number in twice}


def held_by(step: Step) -> list[Any]:
    held = (step.params[key] for key in _holders(step))
    return [body for own in held for body in (own if isinstance(own, tuple) else [own])]


def with_each(step: Step, change: Callable[[Any], Any]) -> Step:
    """The step with each of its bodies changed."""
    params = dict(step.params)
    for key in _holders(step):
        held = params[key]
        params[key] = tuple(map(change, held)) if isinstance(held, tuple) else change(held)
    return replace(step, params=params, equation=step.equation.replace(params=params))


def _holders(step: Step) -> tuple[str, ...]:
    """The parameters of a step that hold code which may have kernels."""
    is_call = step.name in jaxprs.CALLS and step.name != jaxprs.FUSED_CALL
    return (jaxprs.CALLS[step.name],) if is_call else jaxprs.BODIES.get(step.name, ())
