"""What a kernel costs to compile, in about milliseconds of tracing and of LLVM on one core."""

from collections.abc import Iterable

from jax_ops._kernels.ir.facts import Facts
from jax_ops._kernels.ir.primitives import BUFFER_COST
from jax_ops._kernels.ir.steps import JobStep, Step

KERNEL, STEP = 15.0, Facts.cost
_JOB = 25.0


def to_compile(steps: Iterable[Step], buffers: int) -> float:
    """The cost of a kernel of these steps, with so many inputs and outputs."""
    own = (_JOB if isinstance(step, JobStep) else step.facts.cost for step in steps)
    return KERNEL + BUFFER_COST * buffers + sum(own)
