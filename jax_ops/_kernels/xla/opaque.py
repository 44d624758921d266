"""A copy that XLA cannot see through, and that costs nothing once LLVM has."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jax_ops._kernels import compat

# A primitive, because it must count as element-wise in `fuse`, and an iota would not.
opaque_p = Primitive("jax_ops_opaque")


def opaque(x: Array) -> Array:
    """`x`, a float or a bool, which to XLA is no constant, no broadcast and no result of a cast.

    It is a select on `position == -1`. LLVM, which comes later, finds that false and drops it.
    """
    return opaque_p.bind(x)


def _of_one_element(x: Array) -> Array:
    never = jnp.any(lax.iota(np.int32, 2) == -1)  # XLA knows that an iota of one element is 0
    return lax.select(never, lax.full_like(x, np.nan), x)


def _lower(ctx: Any, x: Any) -> Any:
    """In StableHLO, because on a mesh `lax.iota` is replicated, and `x` would be gathered."""
    shape, dtype = ctx.avals_in[0].shape, ctx.avals_in[0].dtype
    plain, indices = ShapedArray(shape, dtype), ShapedArray(shape, np.dtype(np.int32))
    # A select that did not vary along some axis would be moved inside a broadcast along it.
    positions = [compat.iota(ctx, indices, dimension=i) for i, n in enumerate(shape) if n != 1]
    if not positions:
        rule = mlir.lower_fun(_of_one_element, multiple_results=False)
        return rule(ctx.replace(avals_in=[plain], avals_out=[plain]), x)
    never = stablehlo.compare(
        functools.reduce(stablehlo.or_, positions),
        compat.full_like_aval(ctx, -1, indices),
        stablehlo.ComparisonDirectionAttr.get("EQ"),
    )
    return [stablehlo.select(never, compat.full_like_aval(ctx, np.nan, plain), x)]


opaque_p.def_impl(jnp.asarray)
opaque_p.def_abstract_eval(lambda x: x)
ad.deflinear2(opaque_p, lambda cotangent, _x: [cotangent])
batching.primitive_batchers[opaque_p] = lambda operands, axes: (opaque(*operands), *axes)
mlir.register_lowering(opaque_p, _lower)
