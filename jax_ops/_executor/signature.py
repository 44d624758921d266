"""Checking the arguments of a plan call, before anything runs or is given up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_ops._errors import ArgumentError, DTypeError, ShapeError
from jax_ops._executor import arrays
from jax_ops._executor.executable import Updated


@dataclass(frozen=True)
class Slot:
    """One array of a call. `sharding` is None where the executable does not read it."""

    subject: str
    spec: ShapeDtypeStruct
    sharding: jax.sharding.Sharding | None

    def check(self, x: Any) -> None:
        if isinstance(x, jax.core.Tracer):
            raise ArgumentError(
                f"{self.subject} is a tracer, but a plan is compiled code. Under jit, vmap or "
                "grad, call the function itself."
            )
        if x.dtype != self.spec.dtype:
            raise DTypeError(f"{self.subject} is {x.dtype}, but the plan has {self.spec.dtype}.")
        if x.shape != self.spec.shape:
            raise ShapeError(
                f"{self.subject} has shape {x.shape}, but the plan has {self.spec.shape}."
            )
        if isinstance(x, np.ndarray):
            return
        if x.is_deleted():
            raise ArgumentError(
                f"{self.subject} has been deleted. An array that was passed as out= lives on only "
                "as the result of that call."
            )
        if x.committed:
            self.check_sharding(x)

    def check_sharding(self, x: jax.Array) -> None:
        wanted = self.sharding
        if wanted and x.sharding != wanted and not x.sharding.is_equivalent_to(wanted, x.ndim):
            raise ArgumentError(
                f"{self.subject} has sharding {x.sharding}, but the plan has {wanted}. Move it "
                "with jax.device_put."
            )

    def take(self, x: Any) -> Any:
        """An argument in the form that the executable takes."""
        if not isinstance(x, jax.Array):
            x = self._number(x) if arrays.is_number(x) else arrays.as_array(self.subject, x)
        self.check(x)
        if isinstance(x, np.ndarray) or not x.committed:
            # On an explicit mesh the sharding is part of the type, so JAX would not move it.
            x = arrays.private(x)
            return x if self.spec.sharding is None else jax.device_put(x, self.spec.sharding)
        return x

    def _number(self, value: Any) -> np.ndarray:
        dtype = self.spec.dtype
        if jnp.issubdtype(dtype, jnp.integer):
            fits = isinstance(value, int) and jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max
        elif jnp.issubdtype(dtype, jnp.inexact):
            fits = dtype.kind == "c" or not isinstance(value, complex)
        else:
            fits = dtype == jnp.bool_ and isinstance(value, bool)
        if not fits:
            raise DTypeError(f"{self.subject} is {value!r}, which the plan's {dtype} cannot hold.")
        return np.asarray(value, dtype)


class Signature:
    """The pytree of arrays that a plan takes as its arguments, or as `out`."""

    def __init__(self, subject: str, specs: Any, subjects: Sequence[str], shardings: Any) -> None:
        self._subject = subject
        self._tree = cast(Any, jax.tree.structure(specs))
        placements = self._tree.flatten_up_to(shardings)
        self._slots = list(map(Slot, subjects, jax.tree.leaves(specs), placements))

    def _pair(self, values: Any) -> list[tuple[Slot, Any]]:
        return list(zip(self._slots, self.leaves(values), strict=True))

    def take(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments in the form that the executable takes."""
        return self._tree.unflatten([slot.take(x) for slot, x in self._pair(args)])

    def leaves(self, values: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(values)
        if self._tree != tree:
            raise ArgumentError(
                f"{self._subject} must have the structure {self._tree}, but got {tree}."
            )
        return leaves

    def check_out(self, out: Any, arguments: Sequence[Any]) -> Updated:
        """Raise unless the buffers of `out` can take the results. Say which are `arguments` too."""
        places: dict[int, int] = {}
        for slot, x in self._pair(out):
            if not isinstance(x, jax.Array):
                raise ArgumentError(
                    f"{slot.subject} must be a jax.Array, such as an earlier result, but got "
                    f"{type(x).__name__}. XLA cannot write into memory that it does not own."
                )
            slot.check(x)
            slot.check_sharding(x)
            if id(x) in places:
                raise ArgumentError(
                    f"{slot.subject} is also another part of out, but each result needs a buffer "
                    "of its own."
                )
            places[id(x)] = len(places)
        return tuple((i, places[id(x)]) for i, x in enumerate(arguments) if id(x) in places)
