"""Finding out how a jaxpr uses each weight, with nothing computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from jax_ops._kernels import compat
from jax_ops._kernels.ir import source
from jax_ops._ops.weights.contraction import Axes
from jax_ops._ops.weights.view import View
from jax_ops._ops.weights.walk import Walk
from jax_ops._record import unobserved


@dataclass
class Uses:
    """Of one leaf, in terms of its own axes.

    Each product has `contracted` axes, and each lookup axes along which its `rows` run. `inner`
    axes lie within a matrix of some product, so the others count the matrices of a stack.
    """

    contracted: list[tuple[int, ...]] = field(default_factory=list)
    rows: list[tuple[int, ...]] = field(default_factory=list)
    inner: set[int] = field(default_factory=set)
    dequantized: list[str] = field(default_factory=list)


def origins(view: View, axes: Sequence[int]) -> tuple[int, ...]:
    """The axes of the leaf that these axes of its view run along."""
    return tuple(sorted({d.origin for i in axes for d in view.axes[i] if d.origin is not None}))


@dataclass(frozen=True, eq=False)
class _Survey(Walk):
    uses: list[Uses]
    watches = True

    def floats(self, x: Any, reason: str | None, equation: Any = None) -> Any:
        if not isinstance(x, View):
            return x
        own = self.uses[x.leaf or 0]
        if x.is_looked_up and (rows := origins(x, range(len(x.shape)))):
            own.rows.append(rows)
        if reason and not (x.picked and x.is_rows):
            place = equation and source.in_application(equation.source_info.traceback)
            own.dequantized.append(f"{reason}, at {place}" if place else reason)
        return compat.zeros_like_aval(x.aval)

    def multiply(self, view: View, x: Array, axes: Axes, aval: Any) -> Array:
        own = self.uses[view.leaf or 0]
        if contracted := origins(view, axes.contracted):
            own.contracted.append(contracted)
        own.inner.update(contracted, origins(view, axes.free(view)))
        return compat.zeros_like_aval(aval)


def survey(jaxpr: Any, operands: Callable[[], list[Any]], count: int) -> list[Uses]:
    """The uses of so many leaves. `operands` makes the arguments, with views that number them."""
    uses = [Uses() for _ in range(count)]

    def run() -> None:
        walk = _Survey("float", uses)
        for x in walk.run(jaxpr, operands()):
            if isinstance(x, View) and not x.is_as_given:
                walk.floats(x, "it is a result")

    with unobserved():
        jax.make_jaxpr(run)()
    return uses
