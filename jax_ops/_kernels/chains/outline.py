"""A function as steps that can be cut apart and run again."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jax_ops._kernels import compat
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend import reading
from jax_ops._kernels.ir import jaxprs, source
from jax_ops._kernels.ir.jaxprs import FUSED_CALL
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes import inexact

_PLAIN_CALLS = "jit", "closed_call", "eval_jaxpr", FUSED_CALL


class Outline:
    """Reads jaxprs for one `implementation`. A call that means more than its steps stays one.

    Once they are `lowered`, no derivative is left to take, and custom rules mean nothing.
    """

    def __init__(self, implementation: Backend | None, lowered: bool = False) -> None:
        self.implementation, self._agrees = implementation, reading.joins(implementation)
        self.is_lowered = lowered
        self._inside: dict[Step, list[Step]] = {}
        self._with_bodies: dict[Step, list[Step]] = {}
        self._fits: dict[Step, bool] = {}

    def opens(self, step: Step) -> bool:
        """Whether a call is replaced by its steps."""
        is_plain = step.name in _PLAIN_CALLS or (self.is_lowered and not is_barrier(step))
        return is_plain and not _is_for_xla(step) and self._joins(step)

    def _joins(self, step: Step) -> bool:
        """A fused function with a `max_temporary` of its own is compiled apart."""
        compiler = step.params["compiler"] if step.name == FUSED_CALL else None
        has_limit = compiler and compiler.max_temporary and not compiler.is_body
        return self._agrees(step) and not (has_limit and not self.implementation)

    def of(self, jaxpr: Any, arguments: Sequence[Value]) -> Code:
        """The steps and outputs of a jaxpr. The last output is the token of its side effects."""
        return jaxprs.in_order(jaxprs.flatten(jaxpr, arguments, None, self.opens))

    def inside(self, step: Step) -> list[Step]:
        """The steps that one of an outline stands for, which end in its own results."""
        if step not in self._inside:
            self._inside[step] = [step] if self.is_lowered else jaxprs.opened(step, self._joins)
        return self._inside[step]

    def with_bodies(self, step: Step) -> list[Step]:
        """The steps `inside`, and those that a loop or a call among them does on its operands."""
        if step not in self._with_bodies:
            self._with_bodies[step] = list(_with_bodies(self.inside(step)))
        return self._with_bodies[step]

    def fits_chain(self, step: Step) -> bool:
        """Whether a step could be part of some chain."""
        if step not in self._fits:
            known = (reading.is_known(part, self.implementation) for part in self.inside(step))
            self._fits[step] = not _is_for_xla(step) and all(known)
        return self._fits[step]

    def fits_pairs(self, step: Step) -> bool:
        """Whether a step that is not a call could be part of a formula for all pairs."""
        return step.name == "dot_general" or reading.is_known(step, self.implementation)

    def numbered(self, steps: Sequence[Step]) -> dict[Step, int]:
        """The value numbers of the inexact steps inside. A checkpoint repeats on purpose."""
        once = (step for step in steps if not step.params.get("differentiated"))
        return inexact.numbered([part for step in once for part in self.with_bodies(step)])


def is_barrier(step: Step) -> bool:
    """Whether a call is the backward pass of a checkpoint, which XLA is kept from merging."""
    return bool(step.params.get("differentiated") and step.params.get("prevent_cse"))


def _with_bodies(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        called = [jaxprs.body_of(step.equation)] if step.name in jaxprs.CALLS else []
        for body in called or jaxprs.bodies_of(step.name, step.params):
            operands = step.operands[step.acts :]
            if step.name == "while" and body is step.params["cond_jaxpr"]:
                own = step.params["cond_nconsts"]
                operands = operands[:own] + operands[own + step.params["body_nconsts"] :]
            operands = operands[len(operands) - len(compat.open_jaxpr(body)[0].invars) :]
            yield from _with_bodies(jaxprs.flatten(body, operands, step.source)[0])


def draws_numbers(step: Step) -> bool:
    """Whether a call is one of `jax.random`.

    XLA makes a dropout mask in one loop, and would otherwise hand a kernel 32 bits for each one.
    """
    if step.name != "jit":
        return False
    file = compat.open_jaxpr(step.params["jaxpr"])[0].debug_info.func_filename
    has_key = any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in step.operands)
    return has_key and not source.is_users(file)


def _is_for_xla(step: Step) -> bool:
    """Whether a call sets shardings, or draws random numbers."""
    if step.name != "jit":
        return False
    shardings = (*step.params["in_shardings"], *step.params["out_shardings"])
    return any(isinstance(s, jax.sharding.Sharding) for s in shardings) or draws_numbers(step)
