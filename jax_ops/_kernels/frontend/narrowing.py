"""Moving element-wise steps in front of the broadcasts that feed them.

A kernel computes `broadcast(g) / n` once for each element of `g` in any case. If XLA needs that
value too, it must pass between the two as an array, and this keeps the array small.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._kernels import x64
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.steps import Step, Value, instead_of
from jax_ops._kernels.xla import replay


def narrowed(steps: Sequence[Step]) -> list[Step] | None:
    """Steps with the same results, or None if none can move."""
    found: list[Step] = []
    narrow: dict[Value, Value] = {}  # of the same rank, with length 1 where it only repeats
    has_moved = False

    def add(step: Step, function: Callable[..., Array], *operands: Value) -> Value:
        with x64.mode_for(step.values):
            jaxpr = jax.make_jaxpr(lambda *xs: function(*xs))(*(x.aval for x in operands))
        parts, (result,) = jaxprs.flatten(jaxpr, operands)
        found.extend(replace(part, source=step.source) for part in parts)
        return result

    for step in steps:
        operands = [narrow.get(x, x) for x in step.operands]
        if step.name == "broadcast_in_dim":
            axes = step.params["broadcast_dimensions"]
            lengths = dict(zip(axes, operands[0].shape, strict=True))
            shape = tuple(lengths.get(axis, 1) for axis in range(len(step.result.shape)))
            if shape != step.result.shape:
                place = partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=axes)
                narrow[step.result] = add(step, place, *operands)
        elif step.kind is Kind.ELEMENTWISE and _joint_shape(operands) != _joint_shape(
            step.operands
        ):
            narrow[step.result] = add(step, partial(_apply, step), *operands)
            whole = add(step, partial(_spread, step.result), narrow[step.result])
            found += instead_of(step, [], [whole])
            has_moved = True
            continue
        found.append(step)
    return found if has_moved else None


def _joint_shape(values: Sequence[Value]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(x.shape for x in values))


def _apply(step: Step, *operands: Array) -> Array:
    return replay.mapped(step, operands)[0]


def _spread(like: Value, x: Array) -> Array:
    sharding = like.aval.sharding
    return jnp.broadcast_to(x, like.shape, out_sharding=sharding if any(sharding.spec) else None)
