"""The job behind `reduce_max`, `reduce_min` and `reduce_absmax`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jax_ops._kernels.cpu import calls as native
from jax_ops._kernels.dispatch.job import Backend, Place, shift_axes
from jax_ops._kernels.jobs.collapse import reduce_in_steps
from jax_ops._kernels.pallas.reduce import tiling as reduce_tiling
from jax_ops._kernels.xla import reduce as xla


@dataclasses.dataclass(frozen=True)
class Reduction:
    """Reduce one operand over `axes`, which the result keeps at length 1."""

    kind: xla.Kind
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"reduce_{self.kind}"

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return self.axes

    def typed_results(self, *operands: Array) -> list[Array]:
        return [xla.plain(operands[0], self.kind, self.axes)]

    def refusal(self, backend: Backend, *operands: Any) -> str | None:
        (x,) = operands
        if backend != "pallas" or x.size == 0:
            return None
        reasons = []

        def step(x: Array) -> Array:
            reasons.append(reduce_tiling.refusal(x.shape))
            return x.max(1)

        steps = functools.partial(reduce_in_steps, axes=self.axes, step=step)
        jax.eval_shape(steps, jax.ShapeDtypeStruct(x.shape, bool))
        return next(filter(None, reasons), None)

    def gains_from_native(self, *operands: Any) -> bool:
        return True  # at every size, from a single row of 768 on

    def run(self, backend: Backend, place: Place, *operands: Array) -> list[Array]:
        (x,) = operands
        if backend == "xla" or x.size == 0:
            # XLA:GPU's own max keeps NaN within one device.
            define = xla.plain if place.platform == "cuda" else xla.keeping_nan
            partial = define(x, self.kind, self.axes)
        elif backend == "native":
            step = functools.partial(native.reduce, kind=self.kind)
            partial = reduce_in_steps(x, self.axes, step, runs=2)
        else:
            from jax_ops._kernels.pallas.reduce import kernel as pallas  # importing Pallas is slow

            step = functools.partial(pallas.reduce, kind=self.kind)
            partial = reduce_in_steps(x, self.axes, step)
        return [xla.across_shards(partial, self.kind, place.across)]

    def batched(
        self, operands: Sequence[Array], axes: Sequence[Any]
    ) -> tuple["Reduction", Sequence[Array], int]:
        return Reduction(self.kind, shift_axes(self.axes, axes[0])), operands, axes[0]

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        return [xla.tangent(operands[0], tangents[0], results[0], self.kind, self.axes)]
