"""A function as steps that can be cut apart and run again, with its custom derivatives intact."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_ops._kernels import compat
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.rows import reading, source, traced
from jax_ops._kernels.rows.traced import CALLS, FUSED_CALL, Step, Value


def of(
    jaxpr: Any, arguments: Sequence[Value], implementation: Backend | None
) -> tuple[list[Step], list[Value]]:
    """The steps and outputs of a jaxpr. A call that means more than its steps stays one step."""

    def opens(step: Step) -> bool:
        is_plain = step.name in ("jit", "closed_call", FUSED_CALL) and not _is_for_xla(step)
        return is_plain and reading.joins(implementation)(step)

    return traced.flatten(jaxpr, arguments, None, opens)


def _is_for_xla(step: Step) -> bool:
    """Whether a call sets shardings, or draws random numbers.

    XLA makes a dropout mask in one loop, and would otherwise hand a kernel 32 bits for each one.
    """
    if step.name != "jit":
        return False
    shardings = (*step.params["in_shardings"], *step.params["out_shardings"])
    file = compat.open_jaxpr(step.params["jaxpr"])[0].debug_info.func_filename
    has_key = any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in step.operands)
    return any(isinstance(s, jax.sharding.Sharding) for s in shardings) or (
        has_key and not source.is_users(file)
    )


def inside(step: Step, implementation: Backend | None) -> list[Step]:
    """The steps that one of an outline stands for, which end in its own results."""
    return traced.opened(step, reading.joins(implementation))


def fits_chain(step: Step, implementation: Backend | None) -> bool:
    """Whether a step of an outline could be part of some chain."""
    if step.name in CALLS and _is_for_xla(step):
        return False
    return all(reading.is_known(part, implementation) for part in inside(step, implementation))
