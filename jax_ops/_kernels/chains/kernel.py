"""One chain as a jaxpr that holds its job."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jax_ops._kernels import x64
from jax_ops._kernels.chains.allowance import Allowance
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend import reading
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle, refuse
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.steps import JobStep, Step, Value
from jax_ops._kernels.jobs.fusion import Fusion, Role

_SHARDED_APART = Obstacle("arrays that are sharded in different ways")


class Kernel(NamedTuple):
    """The jaxpr `fast` binds this `job`."""

    fast: Any
    job: Fusion


def build(
    steps: Sequence[Step],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    implementation: Backend | None,
    role: Role | None,
    allowance: Allowance,
) -> Kernel:
    """The kernel of live steps, or raise `Inexpressible`."""
    given = set[Value]()
    while True:
        allowance.begin(steps, len(inputs) + len(outputs))
        found = reading.read(steps, outputs, implementation, given, allowance.has_room)
        refuse(no_gain(steps, implementation))
        allowance.compile(found.program)
        job = Fusion(found.program, role)
        run = functools.partial(_run, found, job, implementation, inputs)
        try:
            with _one_sharding(), x64.mode_for(job.program.values):
                fast = jax.make_jaxpr(run)(*(x.aval for x in inputs))
            return Kernel(fast, job)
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


def no_gain(steps: Sequence[Step], implementation: Backend | None) -> list[Obstacle]:
    """Why XLA, or an operator's own kernel, is the default for these steps, if it is."""
    if implementation:
        return []
    work = [s for s in steps if not s.rearranges and s.kind not in (Kind.MOVE, Kind.IOTA)]
    if len(work) == 1 and isinstance(work[0], JobStep):
        return [
            Obstacle(f"nothing but a {work[0].name}, which has a faster kernel of its own", work[0])
        ]
    largest = max(x.size for step in steps for x in step.values)
    if all(s.kind is Kind.PICK or max(x.size for x in s.values) * 8 <= largest for s in work):
        return [Obstacle("results that only copy, pick or repeat values", steps[-1])]
    return []


@contextlib.contextmanager
def _one_sharding() -> Iterator[None]:
    """On an explicit mesh `(x + 1, y + 1)` takes any two shardings, and one job over both does not.

    JAX does not export the classes of the errors that say so.
    """
    try:
        yield
    except Exception as error:
        if type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError"):
            raise Inexpressible(_SHARDED_APART) from error
        raise
