"""One operator call, as the product tables see it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax_ops._kernels.dispatch.job import shift_axes
from jax_ops._kernels.formats import type_name


class Operand(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """An operator, the types of its operands, and its static options.

    A `literal` call is in the vendor's terms. Any other is a JAX call that a port would adapt:
    bool stands for int8, and a scalar beside an array for a constant of the dtype that is needed.
    One that stands for a `jnp` primitive has its line as its `source`.
    """

    operator: str
    operands: tuple[Operand, ...]
    options: tuple[tuple[str, Any], ...] = ()
    literal: bool = False
    source: str | None = None

    def with_axis(self, place: int, axis: int, length: int) -> "Call":
        """With a new axis in one operand, as vmap makes."""
        operands, options = list(self.operands), dict(self.options)
        dtype, shape = operands[place]
        operands[place] = Operand(dtype, (*shape[:axis], length, *shape[axis:]))
        if place == 0 and "axes" in options:
            options["axes"] = shift_axes(options["axes"], axis)
        return replace(self, operands=tuple(operands), options=tuple(options.items()))

    def option(self, name: str, default: Any = None) -> Any:
        return dict(self.options).get(name, default)

    @property
    def tensors(self) -> tuple[Operand, ...]:
        """The operands that the tables constrain."""
        if self.literal:
            return self.operands
        return tuple(x for x in self.operands if x.shape) or self.operands

    def __str__(self) -> str:
        # A result dtype that repeats an operand's, and an option that is off, tell nothing.
        dtypes = {x.dtype for x in self.operands}
        shown = [
            f"{name}={value}"
            for name, value in self.options
            if value is not None and value is not False and value not in dtypes
        ]
        text = f"{self.operator}({', '.join([describe(self.operands), *shown])})"
        return f"{text}, at {self.source}" if self.source else text


def describe(arrays: Iterable[Any]) -> str:
    """The types of several arrays: `float16[4,32], int8[32]`."""
    return ", ".join(map(type_name, arrays))
