"""A condition that XLA can neither fold nor move through a broadcast."""

from typing import Any

import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

# A primitive, because it must count as element-wise in `fuse`, and an iota would not.
at_most_p = Primitive("jax_ops_at_most")


def at_most(condition: Array) -> Array:
    """True nowhere but where `condition` is, and perhaps nowhere at all.

    To XLA it depends on the position. LLVM, which comes later, finds it false and drops it.
    """
    return at_most_p.bind(condition)


def _lower(ctx: Any, condition: Any) -> list[Any]:
    shape = ctx.avals_in[0].shape
    long_axes = [axis for axis, length in enumerate(shape) if length != 1]
    if not long_axes:
        return [condition]
    indices = mlir.ir.RankedTensorType.get(shape, mlir.ir.IntegerType.get_signless(32))
    position = stablehlo.iota(indices, long_axes[-1])
    minus_one = stablehlo.broadcast_in_dim(indices, mlir.ir_constant(np.int32(-1)), [])
    matches = stablehlo.compare(position, minus_one, stablehlo.ComparisonDirectionAttr.get("EQ"))
    return [stablehlo.and_(condition, matches)]


at_most_p.def_impl(lambda condition: condition)
at_most_p.def_abstract_eval(lambda condition: condition)
batching.primitive_batchers[at_most_p] = lambda operands, axes: (at_most(*operands), *axes)
mlir.register_lowering(at_most_p, _lower)
