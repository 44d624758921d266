"""The job behind `reduce_argmax` and `reduce_argmin`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jax_ops._kernels.cpu import calls as native
from jax_ops._kernels.cpu import library
from jax_ops._kernels.dispatch.job import Kernel, Place, shift_axes, traced_types, untimed
from jax_ops._kernels.dispatch.routing import run_on
from jax_ops._kernels.frontend import reading
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.jobs.matrix import TWO_PASSES, as_matrix, leaves_gpu_idle
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.xla import arg_reduce as xla
from jax_ops._kernels.xla.collapse import collapse, kept_shape
from jax_ops._kernels.xla.reduce import Kind


def _on_shard(
    search: Callable[["ArgReduction", Place, Array], Array],
    job: "ArgReduction",
    place: Place,
    x: Array,
) -> list[Array]:
    """`search` finds the extremes of one shard, and the shards then compare theirs."""
    if x.size == 0:
        return [jnp.zeros(kept_shape(x.shape, job.axes), job.dtype)]
    local = search(job, Place(place.platform), x)
    if not place.across:
        return [local]
    at = [lax.broadcasted_iota(job.dtype, local.shape, axis) for axis in range(x.ndim)]
    index = jnp.zeros_like(local)
    within = jnp.unravel_index(local, [x.shape[axis] for axis in job.axes])
    for axis, length, position in zip(job.axes, job.lengths, within, strict=True):
        at[axis], names = position, place.splitting([axis])
        start = lax.axis_index(names).astype(job.dtype) * x.shape[axis] if names else 0
        index = index * length + start + position
    return [xla.among_shards(x[tuple(at)], index, job.kind, place.across)]


def _with_xla(job: "ArgReduction", _place: Place, x: Array) -> Array:
    return job.definition(x)[0]


def _natively(job: "ArgReduction", _place: Place, x: Array) -> Array:
    lengths, shape = collapse(x.shape, job.axes), kept_shape(x.shape, job.axes)
    if len(lengths) > 3:  # a vmap has put its axis between those of a slice
        x = jnp.moveaxis(x, job.axes, range(-len(job.axes), 0))
        lengths = [math.prod(shape), -1, 1]
    return native.locate(x.reshape(lengths), job.kind, job.dtype).reshape(shape)


def _as_rows(job: "ArgReduction", x: Any) -> tuple[Value, reading.Reading] | None:
    """`x` as a matrix and the search of its rows, if they are the slices and fill the chip."""
    spec = as_matrix(x, job.axes)
    if not spec or leaves_gpu_idle(spec) or not 1 < spec.shape[1] < 2**31:
        return None
    matrix = Value(x.dtype, spec.shape)
    search = functools.partial(xla.locate, kind=job.kind, axes=(1,), dtype=np.dtype(np.int32))
    return matrix, reading.read(*jaxprs.trace(search, [matrix], None), "pallas")


def _pallas_refusal(job: "ArgReduction", _place: Place, x: Array) -> str | None:
    from jax_ops._kernels.pallas.rows import kernel  # importing Pallas is slow

    if not (rows := _as_rows(job, x)):
        return TWO_PASSES
    matrix, found = rows
    spec = jax.ShapeDtypeStruct(matrix.shape, x.dtype)
    return kernel.refusal(
        found.program, *jax.eval_shape(lambda x: found.prepare({matrix: x}), spec)
    )


def _with_pallas(job: "ArgReduction", place: Place, x: Array) -> Array:
    from jax_ops._kernels.pallas.rows import kernel

    rows = _as_rows(job, x)
    assert rows
    matrix, found = rows
    operands = found.prepare({matrix: x.reshape(matrix.shape)})
    (index,) = kernel.run(found.program, place, *operands)
    return index.reshape(kept_shape(x.shape, job.axes)).astype(job.dtype)


def _in_two_passes(job: "ArgReduction", place: Place, x: Array) -> Array:
    """Pallas finds the extremes, and XLA where they are."""
    ordered = xla.keys(x, job.kind)
    (best,) = run_on("pallas", Reduction(job.kind, job.axes), place, ordered)
    return xla.first(ordered == best, job.axes, job.dtype)


@dataclasses.dataclass(frozen=True)
class ArgReduction:
    """Where the extreme of each slice over `axes` first occurs. Unsharded, they have `lengths`."""

    kind: Kind
    axes: tuple[int, ...]
    lengths: tuple[int, ...]
    dtype: np.dtype

    composite = False
    counts_positions = True
    cut_axes = ()
    ignores_repeats = True
    kernels = (
        Kernel(
            "native",
            "native",
            functools.partial(_on_shard, _natively),
            lambda *_: library.problem(),
        ),
        Kernel(
            "pallas", "pallas", functools.partial(_on_shard, _with_pallas), _pallas_refusal, untimed
        ),
        Kernel(
            "pallas",
            "pallas reduction, then xla",
            functools.partial(_on_shard, _in_two_passes),
            drawback=untimed,
        ),
        Kernel("xla", "xla", functools.partial(_on_shard, _with_xla)),
    )

    @property
    def name(self) -> str:
        return f"reduce_arg{self.kind}"

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return self.axes

    def over_rows(self, ndim: int) -> "ArgReduction":
        return dataclasses.replace(self, axes=(ndim - 1,), lengths=(math.prod(self.lengths),))

    def definition(self, *operands: Array) -> list[Array]:
        return [xla.locate(operands[0], self.kind, self.axes, self.dtype)]

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return traced_types(
            lambda x: [x.max(self.axes, keepdims=True).astype(self.dtype)], *operands
        )

    def batched(
        self, operands: Sequence[Array], axes: Sequence[Any]
    ) -> tuple["ArgReduction", Sequence[Array], int]:
        return dataclasses.replace(self, axes=shift_axes(self.axes, axes[0])), operands, axes[0]

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Any]:
        return [ad.Zero(jax.typeof(results[0]).to_tangent_aval())]
