"""The job behind `fuse`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._kernels.cpu import blocks
from jax_ops._kernels.dispatch.job import Backend, Place
from jax_ops._kernels.jobs.replay import replay
from jax_ops._kernels.rows.program import RowProgram, elementary


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Run a row program: as one kernel on GPU, and natively as a loop over blocks of rows."""

    program: RowProgram

    name = "fuse"

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return (ndim - 1,) if self.program.reduces else ()

    def typed_results(self, *operands: Array) -> list[Array]:
        whole = functools.reduce(jnp.logical_or, (x != x for x in operands))
        per_row = whole.any(-1, keepdims=True)
        return [
            (whole if value in self.program.wide else per_row).astype(value.dtype)
            for value in self.program.outputs
        ]

    def unfused(self, *operands: Array) -> list[Array]:
        """The results step by step, for an enclosing `fuse` to read."""
        return replay(self.program, Place(None), *operands)

    def refusal(self, backend: Backend, *operands: Any) -> str | None:
        if backend != "pallas":
            return None
        from jax_ops._kernels.pallas.rows import kernel as pallas  # importing Pallas is slow

        with self._in_traced_mode():
            return pallas.refusal(elementary(self.program), *operands)

    def gains_from_native(self, *operands: Any) -> bool:
        return blocks.pays(self.program, *operands)

    def run(self, backend: Backend, place: Place, *operands: Array) -> list[Array]:
        with self._in_traced_mode():
            # A row that is split over devices needs collectives between its steps.
            if backend == "xla" or place.across:
                return replay(self.program, place, *operands)
            if backend == "native":
                return blocks.map_blocks(functools.partial(replay, self.program, place), *operands)
            from jax_ops._kernels.pallas.rows import kernel as pallas

            return pallas.run(elementary(self.program), *operands)

    def _in_traced_mode(self) -> Any:
        """A program with 64-bit steps between 32-bit ends may be lowered outside 64-bit mode."""
        values = (value for step in self.program.steps for value in step.results)
        wide = any(value.dtype.name.endswith(("int64", "float64")) for value in values)
        return jax.enable_x64(wide or jax.enable_x64.value)

    def batched(
        self, operands: Sequence[Array], axes: Sequence[int | None]
    ) -> tuple["Fusion", Sequence[Array], int]:
        # The leading axes of a row program are interchangeable, so a batch axis among them stays.
        pairs = list(zip(operands, axes, strict=True))
        largest, at = max(((x, a) for x, a in pairs if a is not None), key=lambda p: p[0].size)
        at = min(at, largest.ndim - 2)
        moved = [jnp.expand_dims(x, at) if a is None else jnp.moveaxis(x, a, at) for x, a in pairs]
        return self, moved, at

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        raise AssertionError("fuse differentiates the user's function, never its row program")
