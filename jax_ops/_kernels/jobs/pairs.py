"""The job behind reductions over all pairs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
from jax import Array
from jax.core import ShapedArray

from jax_ops._kernels import x64
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.cpu.pairs import call as native
from jax_ops._kernels.dispatch.job import Kernel, Place, untimed
from jax_ops._kernels.dispatch.sharding import mesh_axes
from jax_ops._kernels.ir.pairs import PairProgram, PairResult
from jax_ops._kernels.jobs.fusion import STEPWISE, Fusion
from jax_ops._kernels.passes.simplify import without_guards, without_opaque
from jax_ops._kernels.passes.unrolling import Unrolling
from jax_ops._kernels.xla import pairs
from jax_ops._kernels.xla.replay import over_columns


def _step_by_step(job: "AllPairs", place: Place, *operands: Array) -> list[Array]:
    return pairs.replay(job.program, place, *operands)


def _native_refusal(job: "AllPairs", place: Place, *_: Array) -> str | None:
    return native.refusal(job.simplified) or host.obstacle(place)


def _natively(job: "AllPairs", place: Place, *operands: Array) -> list[Array]:
    return native.run(job.simplified, place, *operands)


def _pallas_refusal(job: "AllPairs", _: Place, *operands: Array) -> str | None:
    return job.gpu_refusal(*operands)


def _with_pallas(job: "AllPairs", place: Place, *operands: Array) -> list[Array]:
    from jax_ops._kernels.pallas.rows import kernel

    rows = Unrolling(job.elementary, [x.shape for x in operands])
    with x64.mode_for(job.program.values):
        found = kernel.run(rows.program, Place(place.platform), *map(rows.operand, operands))
        results = enumerate(zip(job.program.results, found, strict=True))
        return [over_columns(own, place, rows.result(i, x), ()) for i, (own, x) in results]


@dataclasses.dataclass(frozen=True)
class AllPairs(Fusion):
    """Run a pair program."""

    program: PairProgram

    kernels: ClassVar[tuple[Kernel, ...]] = (
        Kernel("native", "native, a generated kernel over all pairs", _natively, _native_refusal),
        Kernel("pallas", "pallas, a kernel over all pairs", _with_pallas, _pallas_refusal, untimed),
        Kernel("xla", STEPWISE, _step_by_step),
    )

    @property
    def elementary(self) -> Any:
        return without_opaque(self.program)

    @property
    def simplified(self) -> Any:
        return without_guards(self.elementary)

    def gpu_refusal(self, *operands: Any) -> str | None:
        """Why there is no Pallas kernel for operands of these shapes and dtypes."""
        from jax_ops._kernels.pallas.rows import kernel  # importing Pallas is slow

        rows = Unrolling(self.elementary, [x.shape for x in operands])
        if rows.obstacle:
            return f"the GPU kernel cannot express {rows.obstacle}"
        with x64.mode_for(self.program.values):
            types = (jax.ShapeDtypeStruct(rows.shape(x.shape), x.dtype) for x in operands)
            return kernel.refusal(rows.program, *types)

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return self.program.results[0].reduced

    def definition(self, *operands: Array) -> list[Array]:
        return _step_by_step(self, Place(None), *operands)

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        frame = self.program.frame([x.shape for x in operands])
        layout = _layout(self.program, operands)
        first = max(operands, key=lambda x: len(x.sharding.mesh.axis_names))
        varying = frozenset().union(*(x.manual_axis_type.varying for x in operands))

        def of_one(result: PairResult) -> ShapedArray:
            spec = jax.P(*(layout.get(i) if i in result.axes else None for i in range(len(frame))))
            return ShapedArray(
                result.shape(frame),
                result.dtype,
                sharding=first.sharding.update(spec=spec),
                manual_axis_type=first.manual_axis_type.update(varying=varying),
            )

        return list(map(of_one, self.program.results))


def _layout(program: PairProgram, operands: Sequence[ShapedArray]) -> dict[int, Any]:
    """How an explicit mesh splits the shared axes. Each of its own axes splits only one."""
    found: dict[int, Any] = {}
    for x in operands:
        for axis in program.shared_axes:
            taken = {name for entry in found.values() for name in mesh_axes(entry)}
            entry = x.sharding.spec[axis]
            if entry and axis not in found and taken.isdisjoint(mesh_axes(entry)):
                found[axis] = entry
    return found
