"""Running one step on a block of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_ops._kernels import compat
from jax_ops._kernels.formats import working_dtype
from jax_ops._kernels.ir.steps import Step, Value


class Span(NamedTuple):
    """A block has `size` of a loop's `rows`, from `start` on. A row may be several positions."""

    start: Array
    size: int
    rows: int

    def along(self, length: int) -> tuple[Array, int]:
        """Its first position on an axis of this length, and how many it has."""
        factor = length // self.rows
        return self.start * factor if factor > 1 else self.start, self.size * factor


class Fold(NamedTuple):
    """How the blocks make one result.

    `start` takes the step, and what gives a whole operand. `add` takes the step, the link, the
    span, the total so far and the operands.
    """

    start: Callable[[Step, Callable[[Value], Any]], Array]
    add: Callable[..., Array]


class Link(NamedTuple):
    """An axis of each operand and result along which a step can be cut. With None it is whole.

    A step with a `fold` reduces that axis. `run` stands in for `on_block`.
    """

    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]
    fold: Fold | None = None
    run: Callable[..., list[Array]] | None = None

    def rows(self, step: Step) -> int:
        """The most blocks into which all those axes can be cut."""
        axes = zip(step.values, (*self.operands, *self.results), strict=True)
        return math.gcd(*(x.shape[axis] for x, axis in axes if axis is not None))


def bind(step: Step, operands: Sequence[Any], **changes: Any) -> list[Array]:
    """The step on other operands, with some other parameters."""
    if step.equation is None:
        return list(operands)
    equation = step.equation.replace(params={**step.equation.params, **changes})
    return compat.bind_again(equation, operands, step.source)


# The parameter that holds the shape of the result, or at least its length on each axis that is cut.
_SHAPES = {
    **dict.fromkeys(("broadcast_in_dim", "iota"), "shape"),
    "reshape": "new_sizes",
    "slice": "limit_indices",
    "dynamic_slice": "slice_sizes",
}


def on_block(step: Step, link: Link, span: Span, operands: Sequence[Any]) -> list[Array]:
    """The blocks of the results."""
    if link.run:
        return link.run(step, link, span, operands)
    if (key := _SHAPES.get(step.name)) is None:
        return bind(step, operands)
    return bind(step, operands, **{key: resized(step.params[key], link.results[0], span)})


def resized(lengths: Sequence[int], axis: int | None, span: Span) -> tuple[int, ...]:
    return tuple(n // span.rows * span.size if i == axis else n for i, n in enumerate(lengths))


def counting(step: Step, link: Link, span: Span, _: Sequence[Any]) -> list[Array]:
    """An iota along the axis that is cut."""
    axis, result = step.params["dimension"], step.result
    first, _size = span.along(result.shape[axis])
    positions = lax.broadcasted_iota(first.dtype, resized(result.shape, axis, span), axis)
    return [lax.convert_element_type(positions + first, result.dtype)]


def zeros(x: Value, dtype: np.dtype | None = None) -> Array:
    """Inside a `shard_map` they vary over the mesh as the value does."""
    return ad.instantiate_zeros(ad.Zero(x.aval.update(dtype=dtype or x.dtype, weak_type=False)))


def widened(x: Any) -> Array:
    return lax.convert_element_type(x, working_dtype(x.dtype))


def _identity(step: Step, _: Any) -> Array:
    total = zeros(step.result, working_dtype(step.result.dtype))
    if step.name == "dot_general":
        return total
    identity, dtype = step.reducer.identity, total.dtype
    if dtype == np.bool_:
        identity = identity > 0
    elif math.isinf(identity) and jnp.issubdtype(dtype, jnp.integer):
        identity = jnp.iinfo(dtype).max if identity > 0 else jnp.iinfo(dtype).min
    return lax.full_like(total, np.asarray(identity).astype(dtype))


def _reduce(step: Step, link: Link, span: Span, total: Array, operands: Sequence[Any]) -> Array:
    return step.reducer.combine.bind(total, *bind(step, [widened(operands[0])]))


def _contract(step: Step, link: Link, span: Span, total: Array, operands: Sequence[Any]) -> Array:
    wider = {"preferred_element_type": total.dtype} if total.dtype != step.result.dtype else {}
    return total + bind(step, operands, **wider)[0]


REDUCE, CONTRACT = Fold(_identity, _reduce), Fold(_identity, _contract)
