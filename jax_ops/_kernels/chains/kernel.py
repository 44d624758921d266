"""One chain as code that holds its job, read in the way that is fastest."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
from jax import Array

from jax_ops._kernels import compat, x64
from jax_ops._kernels.chains import xla_time
from jax_ops._kernels.chains.allowance import Allowance, TooLong
from jax_ops._kernels.chains.fusions import Fusions
from jax_ops._kernels.cpu.llvm import targets
from jax_ops._kernels.cpu.rows import call as native
from jax_ops._kernels.cpu.rows import estimate
from jax_ops._kernels.cpu.rows.layout import Layout
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.frontend import reading
from jax_ops._kernels.frontend.frame import NO_SUCH_ROW, Inexpressible, Obstacle, refuse
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, instead_of, live_steps
from jax_ops._kernels.jobs.fusion import Fusion, Role
from jax_ops._kernels.passes import inexact

_SHARDED_APART = Obstacle("arrays that are sharded in different ways")
# Estimates are for one instruction set, so that it has no bearing on which chains get kernels.
_TARGET = targets.TARGETS["x86_64", "avx2"]
_MOST_STRIDED_READINGS, _LONGEST_READ_AGAIN = 2, 300
# When a chain gets strided rows. A mesh may split them, so where it cannot be ruled out they come
# last, and "within shards" they never lie along the first axis.
Strides = Literal["by cost", "if needed", "within shards", "never"]
# Between two readings, each byte of workspace counts for so many nanoseconds.
_PER_WORKSPACE_BYTE = 2.0


@dataclass(frozen=True, eq=False)
class Kernel:
    """The closed jaxpr `fast` binds this `job`, with XLA's own work before and after it."""

    fast: Any
    job: Fusion

    def applied(self, inputs: Sequence[Value]) -> tuple[Code, Step]:
        """Its code on these inputs, and the step among it that calls the job."""
        code = jaxprs.flatten(self.fast, inputs)
        (call,) = (step for step in code.steps if step.params.get("job") is self.job)
        return Code(live_steps(*code), code.outputs), call

    def makers(
        self, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[dict[Value, Step], Step]:
        """The step that makes each value if it computes these outputs, and the job's call."""
        (steps, made), call = self.applied(inputs)
        steps = instead_of(replace(call, results=tuple(outputs)), steps, made)
        return {x: step for step in steps for x in step.results}, call

    @functools.cached_property
    def alone(self) -> tuple[Code, Step]:
        return self.applied(jaxprs.inputs_for(self.fast))

    @functools.cached_property
    def refusal(self) -> str | None:
        """Why no CPU kernel can be generated for it."""
        return native.refusal(self.job.simplified)

    @functools.cached_property
    def _layout(self) -> Layout:
        geometry = native.geometry_of(self.job.simplified, self.alone[1].operands)
        return native.layout_of(geometry, _TARGET)

    @functools.cached_property
    def time(self) -> float:
        """On CPU, without that of the call."""
        if self.refusal:
            return math.inf
        code, call = self.alone
        others = [step for step in code.steps if step is not call]
        fusions = Fusions(*code)
        arrays = list(map(fusions.owner, call.operands))
        twins = {number for number, x in enumerate(arrays) if arrays.index(x) != number}
        return estimate.of(self._layout, twins) + xla_time.of(fusions, others, launch=0)

    @functools.cached_property
    def workspace(self) -> int:
        """The bytes that it needs beyond its operands and results, such as for chunks."""
        if self.refusal:
            return 0
        layout, geometry = self._layout, self._layout.geometry
        written = (array for array in geometry.buffers if array >= geometry.operands)
        partial = (array for array in written if geometry.result_at(array).reduced)
        return layout.size * layout.split + sum(nbytes(layout.type_of(array)) for array in partial)

    @functools.cached_property
    def may_overwrite(self) -> list[tuple[int, int]]:
        """Pairs of an operand of the job and a result that could take its place."""
        call = self.alone[1]
        pairs = itertools.product(range(len(call.operands)), range(len(call.results)))
        alike = ((i, n) for i, n in pairs if call.operands[i].size == call.results[n].size)
        return [] if self.refusal else [p for p in alike if self._layout.may_overwrite(*p)]

    @functools.cached_property
    def leaves_a_reduction(self) -> bool:
        """Whether XLA reduces an array beside it that is about as large as its operands."""
        code, call = self.alone
        reduced = (s.operands[0].size for s in code.steps if s.reduces and s is not call)
        return 2 * max(reduced, default=0) > max(x.size for x in call.operands)

    @functools.cached_property
    def inexact_in_xla(self) -> set[str]:
        """The names of such steps before and after the job."""
        code, call = self.alone
        return {step.name for step in code.steps if step is not call and inexact.may_differ(step)}


def build(
    steps: Sequence[Step],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    implementation: Backend | None,
    role: Role | None,
    allowance: Allowance,
    strides: Strides,
) -> Kernel:
    """The fastest kernel of live steps, or raise `Inexpressible`. Compiling it is not paid for."""
    kernels, errors = list[Kernel](), list[Inexpressible]()
    may_stride = strides != "never" and any(map(_is_strided, steps))
    for strided in (None, *range(_MOST_STRIDED_READINGS if may_stride else 0)):
        if kernels and (strides != "by cost" or len(steps) > _LONGEST_READ_AGAIN):
            break
        try:
            kernels.append(_read(steps, inputs, outputs, implementation, role, allowance, strided))
        except Inexpressible as error:
            errors.append(error)
            if isinstance(error, TooLong) or NO_SUCH_ROW in error.args:
                break
    if strides == "within shards":
        kernels = [k for k in kernels if not 0 < k.job.program.inner == k.job.program.ndim - 1]
    if not kernels:
        raise errors[0]
    return min(kernels, key=_price) if kernels[1:] else kernels[0]


def _price(kernel: Kernel) -> float:
    return kernel.time + _PER_WORKSPACE_BYTE * kernel.workspace


def _is_strided(step: Step) -> bool:
    """Whether a step reduces an axis that is followed by one that it keeps."""
    axes = step.axes if step.reduces else step.params.get("axes") if "arg" in step.name else None
    if not axes:
        return False
    later = enumerate(step.operands[0].shape[min(axes) :], min(axes))
    return any(length > 1 and axis not in axes for axis, length in later)


def _read(
    steps: Sequence[Step],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    implementation: Backend | None,
    role: Role | None,
    allowance: Allowance,
    strided: int | None,
) -> Kernel:
    given = set[Value]()
    while True:
        allowance.begin(steps, len(inputs) + len(outputs))
        with x64.mode_for(x for step in steps for x in step.values):
            found = reading.read(steps, outputs, implementation, given, allowance.has_room, strided)
        allowance.admit(found.program)
        job = Fusion(found.program, role)
        run = functools.partial(_run, found, job, implementation, inputs)
        try:
            with one_sharding(), x64.mode_for(x for step in steps for x in step.values):
                return Kernel(jax.make_jaxpr(run)(*(x.aval for x in inputs)), job)
        except reading.Mistyped as error:
            refuse([_SHARDED_APART] if len(error.args) == len(found.stored) else [])
            steps, given = found.steps, {*given, *error.args}


def _run(
    found: reading.Reading,
    job: Fusion,
    implementation: Backend | None,
    inputs: Sequence[Value],
    *operands: Array,
) -> list[Array]:
    arrays = dict(zip(inputs, operands, strict=True))
    return found.finish(arrays, primitive.bind(job, implementation, *found.prepare(arrays)))


@contextlib.contextmanager
def one_sharding() -> Iterator[None]:
    """On an explicit mesh `(x + 1, y + 1)` takes any two shardings, and one job does not."""
    try:
        yield
    except Exception as error:
        if compat.is_sharding_error(error):
            raise Inexpressible(_SHARDED_APART) from error
        raise
