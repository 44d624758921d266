"""The numbers of `maths/` as arrays in a Mosaic GPU kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jax import Array, lax

from jax_ops._kernels.maths.lanes import Lanes


@dataclass(eq=False)
class Registers(Lanes):
    """`rules` has, by name, those primitives for which Mosaic's own will not do."""

    array: Array
    rules: Mapping[str, Callable[..., Array]]

    def __post_init__(self) -> None:
        self.dtype = self.array.dtype

    def like(self, number: Any, dtype: Any = None) -> Self:
        dtype = self.dtype if dtype is None else dtype
        return replace(self, array=lax.full(self.array.shape, np.array(number).astype(dtype)))

    def _beside(self, other: Any) -> Array:
        return (other if isinstance(other, Registers) else self.like(other)).array

    def apply(self, name: str, *others: Any) -> Self:
        formula = None if name.startswith("shift") else self.rules.get(name)
        formula = formula or getattr(lax, f"bitwise_{name}", None) or getattr(lax, name)
        return replace(self, array=formula(self.array, *map(self._beside, others)))

    def multiply_add(self, factor: Any, term: Any) -> Self:
        return self * factor + term

    def select(self, yes: Any, no: Any) -> "Registers":
        model = yes if isinstance(yes, Registers) else no
        return replace(self, array=lax.select(self.array, model._beside(yes), model._beside(no)))

    def astype(self, dtype: Any) -> Self:
        return replace(self, array=lax.convert_element_type(self.array, dtype))

    def view(self, dtype: Any) -> Self:
        return replace(self, array=lax.bitcast_convert_type(self.array, dtype))
