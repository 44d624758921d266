"""Bounding what JAX remembers of plans that are gone."""

import itertools

from jax._src.interpreters.partial_eval import trace_to_jaxpr

_PERIOD = 64
_traces = itertools.count(1)


def forget_library_traces() -> None:
    """On every 64th call, drop JAX's cached traces of its own functions and of ours.

    JAX keeps a trace of each inner jit, `jnp.where` included, for each shape and without bound: 31
    of them, about 0.2 MB, for each plan of add, dynamic_quantize and reduce_max. The user's
    functions keep theirs, and warm calls keep their executables, which another cache holds.
    """
    if next(_traces) % _PERIOD:
        return
    for reference, *_ in trace_to_jaxpr.cache_keys():
        function = reference()
        if str(getattr(function, "__module__", "")).startswith(("jax.", "jax_ops.")):
            trace_to_jaxpr.evict_weakref(function)
