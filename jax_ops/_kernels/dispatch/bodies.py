"""Keeping kernels out of the body of a scatter or a reduction, as in `x.at[i].apply(fused)`.

XLA compiles such a body into its own loop, and aborts the process if it holds a custom call. A
lowering rule cannot tell where it is, and JAX reuses what it makes. So JAX's rules for these
primitives are wrapped, and differ only for a body that holds one of our jobs.
"""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.extend.core import Primitive, jaxprs_in_params

from jax_ops._kernels import compat


def _holds(primitive: Primitive, params: Any) -> bool:
    equations = (equation for jaxpr in jaxprs_in_params(params) for equation in jaxpr.eqns)
    return any(e.primitive is primitive or _holds(primitive, e.params) for e in equations)


def lower_inside_as(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Have `primitive` lowered by this `rule` in every such body."""

    def lower(usual: Callable[..., Any], ctx: Any, *values: Any, **params: Any) -> Any:
        own = compat.with_lowering(ctx, primitive, rule) if _holds(primitive, params) else ctx
        return usual(own, *values, **params)

    for outer in (lax.scatter_p, lax.reduce_p, lax.reduce_window_p, lax.select_and_scatter_p):
        compat.wrap_lowering(outer, lower)
