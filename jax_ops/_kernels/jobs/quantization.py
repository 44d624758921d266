"""The job behind `dynamic_quantize`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array

from jax_ops._errors import UnsupportedError
from jax_ops._kernels.cpu import calls as native
from jax_ops._kernels.dispatch.job import Backend, Place, shift_axes
from jax_ops._kernels.jobs.collapse import collapse, kept_shape
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.rows.program import trace_rows
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.reduce import plain


def refuse_gradient(operator: str) -> NoReturn:
    """Stop a differentiation that would silently give zeros."""
    raise UnsupportedError(
        f"{operator} cannot be differentiated: the gradient of rounding is zero almost "
        "everywhere. Use fake_quantize for a straight-through gradient, or apply "
        "jax.lax.stop_gradient to the input."
    )


@dataclasses.dataclass(frozen=True)
class Quantization:
    """Quantise one operand with a scale for each slice over `axes`.

    The results are the codes, the scale and, if asymmetric, the offset.
    """

    axes: tuple[int, ...]
    asymmetric: bool
    dtype: np.dtype

    name = "dynamic_quantize"

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return self.axes

    def typed_results(self, *operands: Array) -> list[Array]:
        (x,) = operands
        stats = [plain(x, kind, self.axes) for kind in xla.statistics(self.asymmetric)]
        return xla.dynamic_quantize(x, stats, self.dtype)

    def refusal(self, backend: Backend, *operands: Any) -> str | None:
        return None

    def gains_from_native(self, *operands: Any) -> bool:
        return True  # at every size, from a single row of 768 on

    def run(self, backend: Backend, place: Place, *operands: Array) -> list[Array]:
        (x,) = operands
        rows, width, *rest = collapse(x.shape, self.axes)
        if backend != "xla" and rest == [1] and x.size and not place.across:
            results = self._in_one_pass(backend, x.reshape(rows, width))
            if results is not None:
                codes, *parameters = results
                shape = kept_shape(x.shape, self.axes)
                return [codes.reshape(x.shape), *(p.reshape(shape) for p in parameters)]
        stats = [
            Reduction(kind, self.axes).run(backend, place, x)[0]
            for kind in xla.statistics(self.asymmetric)
        ]
        return xla.dynamic_quantize(x, stats, self.dtype)

    def _in_one_pass(self, backend: Backend, x: Array) -> list[Array] | None:
        """Quantise the rows of a matrix, or None where two passes serve better."""
        if backend == "native":
            if not native.quantizes_rows(x):
                return None
            return native.quantize_rows(x, self.asymmetric, self.dtype)
        if x.shape[0] < 128 and x.shape[1] > 2**16:
            return None  # one block serves a row, where the split reduction fills the chip

        from jax_ops._kernels.pallas.rows import kernel as pallas  # importing Pallas is slow

        by_row = dataclasses.replace(self, axes=(1,))
        program = trace_rows(by_row.typed_results, jax.ShapeDtypeStruct(x.shape, x.dtype))
        return None if pallas.refusal(program, x) else pallas.run(program, x)

    def batched(
        self, operands: Sequence[Array], axes: Sequence[Any]
    ) -> tuple["Quantization", Sequence[Array], int]:
        return dataclasses.replace(self, axes=shift_axes(self.axes, axes[0])), operands, axes[0]

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        refuse_gradient(self.name)
