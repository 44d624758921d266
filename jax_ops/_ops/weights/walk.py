"""Running a jaxpr whose float arguments are views of quantised weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jax_ops._kernels import compat
from jax_ops._ops.arguments import FLOATS
from jax_ops._ops.weights import calls, contraction, moves
from jax_ops._ops.weights.contraction import Axes
from jax_ops._ops.weights.meshes import automatically
from jax_ops._ops.weights.view import View, dequantized


@dataclass(frozen=True)
class Walk:
    """A step that has a rule uses the codes, and any other gets the floats.

    A subclass that `watches` sees every use of each weight, as no call is then shared.
    """

    activations: str
    watches = False

    def floats(self, x: Any, reason: str | None, equation: Any = None) -> Any:
        """`x` as an array. With no `reason`, only rows that were looked up are dequantised."""
        return dequantized(x) if isinstance(x, View) else x

    def multiply(self, view: View, x: Array, axes: Axes, aval: Any) -> Array:
        return contraction.contract(view, x, axes, aval, self.activations)

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        """The results, which may be views too."""
        jaxpr, constants = compat.open_jaxpr(jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))
        last = {x: e for e in jaxpr.eqns for x in (*e.outvars, *e.invars) if _is_variable(x)}
        last.update((x, None) for x in jaxpr.outvars if _is_variable(x))

        def read(atom: Any) -> Any:
            return values[atom] if _is_variable(atom) else atom.val

        for equation in jaxpr.eqns:
            results = self._step(equation, list(map(read, equation.invars)))
            for var, x in zip(equation.outvars, results, strict=True):
                values[var] = replace(x, aval=var.aval) if isinstance(x, View) else x
            for var in filter(_is_variable, (*equation.invars, *equation.outvars)):
                if last[var] is equation:  # outside jit, these are arrays
                    values.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def _step(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        stack, name = equation.source_info.traceback, equation.primitive.name
        if any(isinstance(x, View) for x in operands):
            is_empty = any(0 in getattr(var.aval, "shape", ()) for var in equation.outvars)
            rule = calls.RULES.get(name) or (None if is_empty else _RULES.get(name))
            with compat.in_place_of(equation, stack):
                results = rule(self, equation, *operands) if rule else None
                if not isinstance(results, str | None):
                    return results
                reason = results or f"{name} takes floats"
                operands = [self.floats(x, reason, equation) for x in operands]
        return compat.bind_again(equation, operands, stack)


def _is_variable(atom: Any) -> bool:
    return not isinstance(atom, Literal)


def _move(walk: Walk, equation: Any, view: View, *others: Any) -> list[Any] | None:
    move, aval = moves.MOVES[equation.primitive.name], equation.outvars[0].aval
    moved = automatically(aval, lambda *xs: move(equation, *xs), view, *others)
    if not isinstance(moved, View):
        return moved
    moved = replace(moved, aval=aval)
    sizes = equation.params.get("slice_sizes", ())
    takes_rows = sizes and all(n in (1, own) for n, own in zip(sizes, view.shape, strict=True))
    return [walk.floats(moved, None) if takes_rows and moved.is_rows else moved]


def _dot(walk: Walk, equation: Any, *operands: Any) -> list[Array] | str:
    views = {side: operands[side] for side in (1, 0) if isinstance(operands[side], View)}
    side = max(views, key=lambda i: (not views[i].is_looked_up, math.prod(views[i].array.shape)))
    view, x = operands[side], operands[1 - side]
    axes, aval = Axes.of(equation.params["dimension_numbers"], side), equation.outvars[0].aval
    if (dtype := equation.invars[1 - side].aval.dtype) not in FLOATS or aval.dtype not in FLOATS:
        return f"a product with {dtype} that gives {aval.dtype}"
    if reason := contraction.obstacle(view, axes):
        return reason
    x = walk.floats(x, "a product with another weight", equation)
    return [walk.multiply(view, x, axes, aval)]


def _ragged_dot(walk: Walk, equation: Any, x: Any, view: Any, sizes: Array) -> list[Array] | None:
    """Each expert that has rows multiplies them all, as it does in XLA's own loop."""
    numbers, aval = equation.params["ragged_dot_dimension_numbers"], equation.outvars[0].aval
    (left, right), (batch, _) = numbers.dot_dimension_numbers
    is_usual = (*numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions, *left) == (0, 0, 1)
    if not is_usual or batch or not isinstance(view, View) or isinstance(x, View):
        return None
    if (
        x.dtype not in FLOATS
        or 1 in view.shape[1:]
        or view.fill
        or aval.sharding.mesh.explicit_axes
    ):
        return None
    axes, rows = Axes((right[0] - 1,), (), (1,), (), False), lax.iota(sizes.dtype, len(x))[:, None]
    of_one = view.aval.update(shape=view.shape[1:], sharding=_without_first(view.aval.sharding))

    def add(total: Array, group: tuple[Array, Array, Array]) -> tuple[Array, None]:
        number, start, end = group

        def with_expert() -> Array:
            inside = (start <= rows) & (rows < end)
            expert = replace(moves.element(view, number), aval=of_one)
            return jnp.where(
                inside, walk.multiply(expert, jnp.where(inside, x, 0), axes, aval), total
            )

        return lax.cond(start < end, with_expert, lambda: total), None

    ends = jnp.cumsum(sizes, dtype=sizes.dtype)
    groups = lax.iota(np.int32, len(sizes)), ends - sizes, ends
    return [lax.scan(add, compat.zeros_like_aval(aval), groups)[0]]


def _without_first(sharding: Any) -> Any:
    return sharding.update(spec=jax.P(*sharding.spec[1:]))


# A rule gives the results, or else None or the reason why the step needs floats.
_RULES: dict[str, Any] = {
    **dict.fromkeys(moves.MOVES, _move),
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "optimization_barrier": lambda _, __, *operands: lax.optimization_barrier(operands),
}
