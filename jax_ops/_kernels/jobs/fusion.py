"""The job behind `fuse`."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_ops._kernels import x64
from jax_ops._kernels.cpu import library
from jax_ops._kernels.cpu import rows as native
from jax_ops._kernels.dispatch.job import Kernel, Place, traced_types, untimed
from jax_ops._kernels.rows.program import JobStep, RowProgram, elementary
from jax_ops._kernels.rows.replay import replay
from jax_ops._kernels.rows.simplify import without_disguises, without_guards

STEPWISE = "xla, step by step"
_SPLIT_ROW = "each row is split over devices, which must exchange values between its steps"


def _step_by_step(job: "Fusion", place: Place, *operands: Array) -> list[Array]:
    return replay(job.program, place, *operands)


def _native_refusal(job: "Fusion", place: Place, *_: Array) -> str | None:
    if place.exported:
        return "an exported function holds no machine code"
    return _SPLIT_ROW if place.across else native.refusal(job.simplified)


def _native_drawback(job: "Fusion", _place: Place, *operands: Array) -> str | None:
    first, *others = job.program.steps
    if isinstance(first, JobStep) and not others:
        return f"nothing but a {first.name}, which has a faster kernel of its own"
    return native.drawback(job.simplified, *operands)


def _natively(job: "Fusion", _place: Place, *operands: Array) -> list[Array]:
    return native.run(job.simplified, *operands)


def _pallas_refusal(job: "Fusion", place: Place, *operands: Array) -> str | None:
    from jax_ops._kernels.pallas.rows import kernel  # importing Pallas is slow

    with x64.mode_for(job.program.values):
        return _SPLIT_ROW if place.across else kernel.refusal(job.elementary, *operands)


def _with_pallas(job: "Fusion", _place: Place, *operands: Array) -> list[Array]:
    from jax_ops._kernels.pallas.rows import kernel

    with x64.mode_for(job.program.values):
        return kernel.run(job.elementary, *operands)


def _whole_rows(_job: "Fusion", place: Place, *_: Array) -> str | None:
    return None if place.across else "the rows are whole"


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Run a row program."""

    program: RowProgram

    name = "fuse"
    composite = True
    ignores_repeats = False
    kernels = (
        Kernel(
            "native", "native, one generated kernel", _natively, _native_refusal, _native_drawback
        ),
        Kernel("pallas", "pallas, one kernel", _with_pallas, _pallas_refusal, untimed),
        # What a back end that was asked for by name does with the chains that its kernel refuses.
        Kernel(
            "native", STEPWISE, _step_by_step, lambda *_: library.problem(), lambda *_: STEPWISE
        ),
        Kernel("pallas", STEPWISE, _step_by_step, _whole_rows, lambda *_: STEPWISE),
        Kernel("xla", STEPWISE, _step_by_step),
    )

    @functools.cached_property
    def elementary(self) -> RowProgram:
        return without_disguises(elementary(self.program))

    @functools.cached_property
    def simplified(self) -> RowProgram:
        return without_guards(self.elementary)

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return (ndim - 1,) if self.program.reduces else ()

    def over_rows(self, ndim: int) -> "Fusion":
        return self

    def definition(self, *operands: Array) -> list[Array]:
        return replay(self.program, Place(None), *operands)

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        """One kernel computes all results, so each is sharded as all the operands together."""

        def of_all(*operands: Array) -> list[Array]:
            whole = functools.reduce(jnp.logical_or, (x != x for x in operands))
            per_row = whole.any(-1, keepdims=True)
            return [
                (whole if value in self.program.wide else per_row).astype(value.dtype)
                for value in self.program.outputs
            ]

        return traced_types(of_all, *operands)

    def batched(
        self, operands: Sequence[Array], axes: Sequence[int | None]
    ) -> tuple["Fusion", Sequence[Array], int]:
        # The leading axes of a row program are interchangeable, so a batch axis among them stays.
        pairs = list(zip(operands, axes, strict=True))
        largest, at = max(((x, a) for x, a in pairs if a is not None), key=lambda p: p[0].size)
        at = min(at, largest.ndim - 2)
        moved = [jnp.expand_dims(x, at) if a is None else jnp.moveaxis(x, a, at) for x, a in pairs]
        return self, moved, at
