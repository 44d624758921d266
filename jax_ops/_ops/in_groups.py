"""An element-wise formula with parameters for each group."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.jobs.short_groups import ShortFormula
from jax_ops._kernels.xla.groups import Grouping
from jax_ops._ops.arguments import with_rank


def in_groups(
    operator: str,
    formula: Callable[..., Array],
    options: tuple[Any, ...],
    x: Array,
    parameters: tuple[Any, ...],
    sizes: Sequence[int],
    wants_kernel: bool,
) -> Array:
    """`formula(*options, x, *parameters)`. A parameter may be None, or broadcast to the groups.

    A chain has no kernel for short groups, so where the caller `wants_kernel` they get a job.
    Otherwise they are left to XLA, which can fuse a slice or a lookup of the result.
    """
    whole, short = Grouping.of(x.shape, sizes).in_two()

    def beside(parameter: Array) -> Array:
        return whole.beside(with_rank(parameter, x.ndim)) if parameter.ndim else parameter

    split, (leaves, tree) = whole.split(x), jax.tree.flatten(jax.tree.map(beside, parameters))
    if not (wants_kernel and any(short)):
        leaves = list(map(Grouping(split.shape, short).spread, leaves))
        return whole.join(formula(*options, split, *jax.tree.unflatten(tree, leaves)))
    ranked = (jax.lax.expand_dims(leaf, range(split.ndim - leaf.ndim)) for leaf in leaves)
    job = ShortFormula(short, operator, formula, options, tree)
    return whole.join(*primitive.bind(job, None, split, *ranked))
