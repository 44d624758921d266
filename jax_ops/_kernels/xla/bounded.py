"""A promise about a value's range, which spares a kernel the tests that a cast would need."""

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

bounded_p = Primitive("jax_ops_bounded")


def bounded(x: Array, low: float, high: float) -> Array:
    """`x`, which is no NaN, and lies between these two or beyond by no more than a few ULP."""
    return bounded_p.bind(x, low=low, high=high)


bounded_p.def_impl(lambda x, **_: jnp.asarray(x))
bounded_p.def_abstract_eval(lambda x, **_: x)
ad.defjvp(bounded_p, lambda tangent, _x, **_: tangent)
batching.primitive_batchers[bounded_p] = lambda xs, axes, **ends: (bounded(*xs, **ends), *axes)
mlir.register_lowering(bounded_p, lambda _ctx, x, **_: [x])
