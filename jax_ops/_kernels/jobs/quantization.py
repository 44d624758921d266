"""The job behind `dynamic_quantize`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jax_ops._errors import UnsupportedError
from jax_ops._kernels.cpu import calls as native
from jax_ops._kernels.cpu import library
from jax_ops._kernels.dispatch.job import Backend, Kernel, Place, shift_axes, traced_types, untimed
from jax_ops._kernels.dispatch.routing import Route
from jax_ops._kernels.jobs.collapse import collapse, kept_shape
from jax_ops._kernels.jobs.matrix import TWO_PASSES, as_matrix, leaves_gpu_idle
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.rows.program import RowProgram, trace_rows
from jax_ops._kernels.rows.simplify import without_disguises
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.reduce import plain


def refuse_gradient(operator: str) -> NoReturn:
    """Stop a differentiation that would silently give zeros."""
    raise UnsupportedError(
        f"{operator} cannot be differentiated: the gradient of rounding is zero almost "
        "everywhere. Use fake_quantize for a straight-through gradient, or apply "
        "jax.lax.stop_gradient to the input."
    )


def _as_matrix(job: "Quantization", place: Place, x: Array) -> jax.ShapeDtypeStruct | None:
    """A row that is split over devices needs its statistics from all of them first."""
    return None if place.across else as_matrix(x, job.axes)


def _from_matrix(job: "Quantization", x: Array, results: list[Array]) -> list[Array]:
    codes, *parameters = results
    shape = kept_shape(x.shape, job.axes)
    return [codes.reshape(x.shape), *(p.reshape(shape) for p in parameters)]


def _native_refusal(job: "Quantization", place: Place, x: Array) -> str | None:
    matrix = _as_matrix(job, place, x)
    return library.problem() or (None if matrix and native.quantizes_rows(matrix) else TWO_PASSES)


def _natively(job: "Quantization", _place: Place, x: Array) -> list[Array]:
    matrix = x.reshape(collapse(x.shape, job.axes)[:2])
    return _from_matrix(job, x, native.quantize_rows(matrix, job.asymmetric, job.dtype))


def _program(job: "Quantization", matrix: Any) -> RowProgram:
    spec = jax.ShapeDtypeStruct(matrix.shape, matrix.dtype)
    return without_disguises(trace_rows(job.over_rows(2).definition, spec))


def _pallas_refusal(job: "Quantization", place: Place, x: Array) -> str | None:
    from jax_ops._kernels.pallas.rows import kernel  # importing Pallas is slow

    matrix = _as_matrix(job, place, x)
    if not matrix or leaves_gpu_idle(matrix):
        return TWO_PASSES
    return kernel.refusal(_program(job, matrix), matrix)


def _with_pallas(job: "Quantization", place: Place, x: Array) -> list[Array]:
    from jax_ops._kernels.pallas.rows import kernel

    matrix = x.reshape(collapse(x.shape, job.axes)[:2])
    return _from_matrix(job, x, kernel.run(_program(job, matrix), place, matrix))


def _in_two_passes(backend: Backend, job: "Quantization", place: Place, x: Array) -> list[Array]:
    """`backend` finds the statistics, and XLA makes the codes."""
    reductions = (Reduction(kind, job.axes) for kind in xla.statistics(job.asymmetric))
    stats = [Route(reduction, (), (backend,), backend).run(place, x)[0] for reduction in reductions]
    return xla.dynamic_quantize(x, stats, job.dtype)


@dataclasses.dataclass(frozen=True)
class Quantization:
    """Quantise one operand with a scale for each slice over `axes`.

    The results are the codes, the scale and, if asymmetric, the offset.
    """

    axes: tuple[int, ...]
    asymmetric: bool
    dtype: np.dtype

    name = "dynamic_quantize"
    composite = False
    counts_positions = False
    cut_axes = ()
    ignores_repeats = True
    kernels = (
        # It beats XLA at every size, from a single row of 768 on.
        Kernel("native", "native", _natively, _native_refusal),
        Kernel(
            "native",
            "native reduction, then xla",
            functools.partial(_in_two_passes, "native"),
            lambda *_: library.problem(),
        ),
        Kernel("pallas", "pallas", _with_pallas, _pallas_refusal, untimed),
        Kernel(
            "pallas",
            "pallas reduction, then xla",
            functools.partial(_in_two_passes, "pallas"),
            drawback=untimed,
        ),
        Kernel("xla", "xla", functools.partial(_in_two_passes, "xla")),
    )

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return self.axes

    def over_rows(self, ndim: int) -> "Quantization":
        return dataclasses.replace(self, axes=(ndim - 1,))

    def definition(self, *operands: Array) -> list[Array]:
        (x,) = operands
        stats = [plain(x, kind, self.axes) for kind in xla.statistics(self.asymmetric)]
        return xla.dynamic_quantize(x, stats, self.dtype)

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return traced_types(self.definition, *operands)

    def batched(
        self, operands: Sequence[Array], axes: Sequence[Any]
    ) -> tuple["Quantization", Sequence[Array], int]:
        return dataclasses.replace(self, axes=shift_axes(self.axes, axes[0])), operands, axes[0]

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        refuse_gradient(self.name)
