"""The job behind `fuse`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_ops._kernels import compat, x64
from jax_ops._kernels.cpu import library
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.cpu.rows import call as native
from jax_ops._kernels.dispatch.job import Kernel, Place, traced_types, untimed
from jax_ops._kernels.ir.program import Result, RowProgram, in_memory, row_last
from jax_ops._kernels.passes.elementary import elementary
from jax_ops._kernels.passes.simplify import as_choice, without_guards, without_opaque
from jax_ops._kernels.xla.replay import joined, replay, viewed

# What a transformation has made of a fused function.
Role = Literal["forward", "forward rule", "tangents", "backward"]
STEPWISE = "xla, step by step"


@compat.weakref_lru_cache
def _elementary(program: RowProgram) -> RowProgram:
    return without_opaque(elementary(program).rewritten(as_choice))


def _row_last(job: "Fusion", place: Place) -> Place:
    layout = row_last(place.layout, job.program.inner) if place.layout else ()
    return dataclasses.replace(place, layout=layout)


def _as_if_contiguous(
    program: RowProgram, function: Callable[..., list[Array]], *operands: Array
) -> list[Array]:
    """A function of arrays with the row last, applied to operands as they lie in memory."""
    row = -1 - program.inner
    results = function(*(jnp.moveaxis(x, row, -1) for x in operands))
    return [jnp.moveaxis(x, -1, row) for x in results]


def _step_by_step(job: "Fusion", place: Place, *operands: Array) -> list[Array]:
    run = functools.partial(replay, job.program, _row_last(job, place))
    return _as_if_contiguous(job.program, run, *operands)


def _split_row(job: "Fusion", place: Place) -> str | None:
    program, place = job.program, _row_last(job, place)
    if (program.reduces or program.column) and place.splitting([*program.groups, -1]):
        return "each row is split over devices, and a step needs to see the whole of it"
    return None


def _native_refusal(job: "Fusion", place: Place, *_: Array) -> str | None:
    return _split_row(job, place) or native.refusal(job.simplified) or host.obstacle(place)


def _natively(job: "Fusion", place: Place, *operands: Array) -> list[Array]:
    return native.run(job.simplified, _row_last(job, place), *operands, reuse=job.reuse)


def _pallas_refusal(job: "Fusion", place: Place, *operands: Array) -> str | None:
    from jax_ops._kernels.pallas.rows import kernel  # importing Pallas is slow

    if job.program.inner:
        return "rows that are strided in memory"
    with x64.mode_for(job.program.values):
        return _split_row(job, place) or kernel.refusal(job.elementary, *operands)


def _with_pallas(job: "Fusion", place: Place, *operands: Array) -> list[Array]:
    from jax_ops._kernels.pallas.rows import kernel

    with x64.mode_for(job.program.values):
        return kernel.run(job.elementary, place, *operands)


def _as_written(job: "Fusion", place: Place, *_: Array) -> str | None:
    """Users can take a step out of their function, but not out of its derivative."""
    return None if job.is_derivative or _split_row(job, place) else "the rows are whole"


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Run a row program. The operands and results lie as in memory."""

    program: RowProgram
    role: Role | None = None
    reuse: tuple[native.Reuse, ...] = ()

    name = "fuse"
    composite = True
    counts_positions = False
    ignores_repeats = False
    kernels: ClassVar[tuple[Kernel, ...]] = (
        Kernel("native", "native, one generated kernel", _natively, _native_refusal),
        Kernel("pallas", "pallas, one kernel", _with_pallas, _pallas_refusal, untimed),
        # What a back end that was asked for by name does with the chains that its kernel refuses.
        Kernel(
            "native", STEPWISE, _step_by_step, lambda *_: library.problem(), lambda *_: STEPWISE
        ),
        Kernel("pallas", STEPWISE, _step_by_step, _as_written, lambda *_: STEPWISE),
        Kernel("xla", STEPWISE, _step_by_step),
    )

    @property
    def elementary(self) -> RowProgram:
        return _elementary(self.program)

    @property
    def simplified(self) -> RowProgram:
        return without_guards(self.elementary)

    @property
    def is_derivative(self) -> bool:
        return self.role not in (None, "forward")

    @property
    def cut_axes(self) -> tuple[int, ...]:
        return self.program.cut_axes

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        row = (*self.program.groups, ndim - 1) if self.program.reduces else ()
        axes = {*row, *(axis for result in self.program.results for axis in result.reduced)}
        return tuple(
            i for i, a in enumerate(in_memory(range(ndim), self.program.inner)) if a in axes
        )

    def over_rows(self, ndim: int) -> "Fusion":
        return self

    def definition(self, *operands: Array) -> list[Array]:
        return _step_by_step(self, Place(None), *operands)

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        """One kernel computes all results, so each is sharded as all the operands together."""

        def of_all(*operands: Array) -> list[Array]:
            inputs = (viewed(view, operands) for view in self.program.views)
            whole = functools.reduce(jnp.logical_or, (x != x for x in inputs))

            def of_one(result: Result) -> Array:
                part = whole.any((*result.reduced, *(() if result.wide else (-1,))), keepdims=True)
                return joined(result, [part] * result.count).astype(result.dtype)

            return list(map(of_one, self.program.results))

        return traced_types(functools.partial(_as_if_contiguous, self.program, of_all), *operands)
