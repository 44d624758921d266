"""Bounding what JAX remembers of plans that are gone."""

import itertools

from jax_ops._kernels import compat

_PERIOD = 64
_traces = itertools.count(1)


def forget_library_traces() -> None:
    """On every 64th call, drop JAX's cached traces of its own functions and of ours.

    JAX keeps a trace of each inner jit, `jnp.where` included, for each shape and without bound: 31
    of them, about 0.2 MB, for each plan of add, dynamic_quantize and reduce_max. The user's
    functions keep theirs, and warm calls keep their executables, which another cache holds.
    """
    if next(_traces) % _PERIOD == 0:
        compat.forget_traces(modules=("jax.", "jax_ops."))
