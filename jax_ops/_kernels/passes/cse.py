"""Common subexpressions of traced steps: work that is written twice is done once, as in XLA."""

from collections.abc import Hashable

from jax_ops._kernels.ir.rewrite import Code, rewrite
from jax_ops._kernels.ir.steps import Step


def cse(code: Code) -> Code:
    return rewrite(code, key=_work_of)


def _work_of(step: Step) -> Hashable:
    # A constant's type may be weak, and its mesh axes may vary.
    operands = ((x.identity, x.aval) for x in step.operands)
    return (step.operation, step.equation.ctx, *operands) if _may_merge(step) else step


def _may_merge(step: Step) -> bool:
    """A checkpoint and a barrier repeat on purpose, and `rng_uniform` has a hidden state."""
    is_repeat = step.params.get("differentiated") or step.name == "optimization_barrier"
    return not (is_repeat or step.name == "rng_uniform" or step.acts)
