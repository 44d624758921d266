"""The job behind `dynamic_quantize` and `fake_quantize`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jax_ops._errors import UnsupportedError
from jax_ops._kernels.cpu import library
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.cpu.rows import call as generated
from jax_ops._kernels.dispatch.job import Backend, Kernel, Place, shift_axes, traced_types, untimed
from jax_ops._kernels.dispatch.routing import run_on
from jax_ops._kernels.formats import FLOAT32, Format
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.jobs.matrix import TWO_PASSES, as_matrix, leaves_gpu_idle
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.passes.elementary import trace_rows
from jax_ops._kernels.passes.simplify import without_guards, without_opaque
from jax_ops._kernels.xla import narrow
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.collapse import collapse, kept_shape
from jax_ops._kernels.xla.reduce import plain

_NARROWEST = 8  # a shorter row leaves a vector mostly empty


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


def _in_rows(job: "Quantization", operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """The types of operands whose slices are rows, with each row on one last axis."""
    shape = operands[0].shape
    first = min((axis for axis in job.axes if shape[axis] != 1), default=len(shape))
    shapes = ((*x.shape[:first], math.prod(x.shape[first:])) for x in operands)
    return [jax.ShapeDtypeStruct(own, x.dtype) for own, x in zip(shapes, operands, strict=True)]


def _from_rows(job: "Quantization", x: Array, results: list[Array]) -> list[Array]:
    codes, *parameters = results
    shape = kept_shape(x.shape, job.axes)
    return [codes.reshape(x.shape), *(p.reshape(shape) for p in parameters)]


def _program(job: "Quantization", operands: Sequence[Any]) -> RowProgram:
    types = _in_rows(job, operands)
    return without_opaque(trace_rows(job.over_rows(types[0].ndim).definition, *types))


def _as_program(
    run: Callable[..., list[Array]], job: "Quantization", program: RowProgram, *operands: Array
) -> list[Array]:
    rows = (x.reshape(own.shape) for x, own in zip(operands, _in_rows(job, operands), strict=True))
    return _from_rows(job, operands[0], run(program, Place(None), *rows))


def _generated_refusal(job: "Quantization", place: Place, x: Array, *_: Array) -> str | None:
    return host.obstacle(place) or (None if _as_matrix(job, place, x) else TWO_PASSES)


def _with_generated(job: "Quantization", _place: Place, *operands: Array) -> list[Array]:
    return _as_program(generated.run, job, without_guards(_program(job, operands)), *operands)


def _pallas_refusal(job: "Quantization", place: Place, *operands: Array) -> str | None:
    from jax_ops._kernels.pallas.rows import kernel  # importing Pallas is slow

    matrix = _as_matrix(job, place, operands[0])
    if not matrix or leaves_gpu_idle(matrix):
        return TWO_PASSES
    return kernel.refusal(_program(job, operands), *_in_rows(job, operands))


def _with_pallas(job: "Quantization", _place: Place, *operands: Array) -> list[Array]:
    from jax_ops._kernels.pallas.rows import kernel

    return _as_program(kernel.run, job, _program(job, operands), *operands)


def _statistics(backend: Backend, job: "Quantization", place: Place, x: Array) -> list[Array]:
    reductions = (Reduction(kind, job.axes) for kind in xla.statistics(job.offset))
    return [run_on(backend, each, place, x)[0] for each in reductions]


def _in_two_passes(
    backend: Backend, job: "Quantization", place: Place, x: Array, *outer: Array
) -> list[Array]:
    """`backend` finds the statistics, and XLA makes the codes."""
    return job.from_statistics(x, _statistics(backend, job, place, x), outer)


def second_pass_refusal(job: "Quantization", place: Place, x: Any, *_: Array) -> str | None:
    is_narrow = not x.size or collapse(x.shape, job.axes)[-1] in range(2, _NARROWEST)
    return "too few columns for a vector" if is_narrow else host.obstacle(place)


def _in_two_kernels(job: "Quantization", place: Place, x: Array, *outer: Array) -> list[Array]:
    """XLA is left with the scales. It takes twenty times as long to write 4-bit codes."""
    stats = _statistics("native", job, place, x)

    def codes(x: Array, *others: Array) -> Array:
        return job.from_statistics(x, others[: len(stats)], others[len(stats) :])[0]

    operands = x, *stats, *outer
    program = without_guards(without_opaque(trace_rows(codes, *operands)))
    parameters = job.from_statistics(x, stats, outer)[1:]
    return [*generated.run(program, Place(None), *operands), *parameters]


@dataclasses.dataclass(frozen=True)
class Quantization:
    """Quantise an operand with a scale for each slice over `axes`.

    A format with two levels of scales also takes both forms of the outer scale. The
    results are the codes, the scale and any offset. Of a `round_trip` they are dequantised.
    A `scale_dtype` of 16 bits takes the place of the format's float32, in the offset too.
    """

    axes: tuple[int, ...]
    form: Format
    offset: xla.Offset = None
    round_trip: bool = False
    scale_dtype: np.dtype = FLOAT32

    name = "dynamic_quantize"
    composite = False
    counts_positions = False
    cut_axes = ()
    ignores_repeats = True
    kernels = (
        Kernel("native", "native, one generated kernel", _with_generated, _generated_refusal),
        Kernel(
            "native",
            "native reduction, then a generated kernel",
            _in_two_kernels,
            second_pass_refusal,
        ),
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
        x, *outer = operands
        stats = [plain(x, kind, self.axes) for kind in xla.statistics(self.offset)]
        return self.from_statistics(x, stats, outer)

    def from_statistics(
        self, x: Array, stats: Sequence[Array], outer: Sequence[Array]
    ) -> list[Array]:
        given = x, [*stats, *outer[:1]], self.form, self.offset
        if self.scale_dtype == FLOAT32:
            codes, scale, *offset = xla.dynamic_quantize(*given)
        else:
            codes, scale, *offset = narrow.dynamic_quantize(*given, self.scale_dtype)
        if not self.round_trip:
            return [codes, scale, *offset]
        divisor = outer[1] if outer else None
        zero = offset[0] if offset else None
        return [xla.dequantize(codes, scale, zero, x.dtype, divisor, may_be_infinite=False)]

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return traced_types(self.definition, *operands)

    def batched(
        self, operands: Sequence[Array], axes: Sequence[Any]
    ) -> tuple["Quantization", Sequence[Array], int]:
        # The outer scale comes from `x`, so all have a batch axis.
        moved = [jnp.moveaxis(x, axis, axes[0]) for x, axis in zip(operands, axes, strict=True)]
        return dataclasses.replace(self, axes=shift_axes(self.axes, axes[0])), moved, axes[0]

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        refuse_gradient(self.name)
