"""The job behind `reduce_max`, `reduce_min` and `reduce_absmax`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_ops._kernels.cpu import calls as native
from jax_ops._kernels.cpu import library
from jax_ops._kernels.dispatch.job import Kernel, Place, shift_axes, traced_types, untimed
from jax_ops._kernels.pallas.reduce import tiling
from jax_ops._kernels.xla import reduce as xla
from jax_ops._kernels.xla.collapse import reduce_in_steps

_IEEE = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
_FEWEST_FOR_KEYS = 4096


def _with_xla(job: "Reduction", place: Place, x: Array) -> list[Array]:
    define = xla.plain if place.max_keeps_nan else xla.keeping_nan
    is_known = not any(map(jax.export.is_symbolic_dim, x.shape))
    if place.platform == "cpu" and x.dtype in _IEEE and is_known and x.size >= _FEWEST_FOR_KEYS:
        define = xla.in_one_pass
    return [xla.across_shards(define(x, job.kind, job.axes), job.kind, place.across)]


def _in_steps(job: "Reduction", place: Place, x: Array, kernel: Any, runs: int) -> list[Array]:
    if x.size == 0:
        return _with_xla(job, place, x)
    partial = reduce_in_steps(x, job.axes, functools.partial(kernel, kind=job.kind), runs)
    return [xla.across_shards(partial, job.kind, place.across)]


def _natively(job: "Reduction", place: Place, x: Array) -> list[Array]:
    return _in_steps(job, place, x, native.reduce, runs=2)


def _with_pallas(job: "Reduction", place: Place, x: Array) -> list[Array]:
    from jax_ops._kernels.pallas.reduce import kernel  # importing Pallas is slow

    return _in_steps(job, place, x, kernel.reduce, runs=1)


def _pallas_refusal(job: "Reduction", _place: Place, x: Array) -> str | None:
    if x.size == 0:
        return None
    reasons = []

    def step(x: Array) -> Array:
        reasons.append(tiling.refusal(x.shape))
        return x.max(1)

    steps = functools.partial(reduce_in_steps, axes=job.axes, step=step)
    jax.eval_shape(steps, jax.ShapeDtypeStruct(x.shape, bool))
    return next(filter(None, reasons), None)


@dataclasses.dataclass(frozen=True)
class Reduction:
    """Reduce one operand over `axes`, which the result keeps at length 1."""

    kind: xla.Kind
    axes: tuple[int, ...]

    composite = False
    counts_positions = False
    cut_axes = ()
    ignores_repeats = True
    kernels = (
        # It beats XLA at every size, from a single row of 768 on.
        Kernel("native", "native", _natively, lambda *_: library.problem()),
        Kernel("pallas", "pallas", _with_pallas, _pallas_refusal, untimed),
        Kernel("xla", "xla", _with_xla),
    )

    @property
    def name(self) -> str:
        return f"reduce_{self.kind}"

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return self.axes

    def over_rows(self, ndim: int) -> "Reduction":
        return Reduction(self.kind, (ndim - 1,))

    def definition(self, *operands: Array) -> list[Array]:
        return [xla.plain(operands[0], self.kind, self.axes)]

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return traced_types(self.definition, *operands)

    def batched(
        self, operands: Sequence[Array], axes: Sequence[Any]
    ) -> tuple["Reduction", Sequence[Array], int]:
        return Reduction(self.kind, shift_axes(self.axes, axes[0])), operands, axes[0]

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        return [xla.tangent(operands[0], tangents[0], results[0], self.kind, self.axes)]
