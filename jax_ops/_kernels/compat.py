"""Everything that differs between JAX versions, and the only imports from `jax._src`."""

from typing import Any

import jax
from jax._src.core import trace_state_clean
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax._src.interpreters.partial_eval import trace_to_jaxpr
from jax.extend.core import Primitive

HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11, 2)


def show_devices_to_lowering(primitive: Primitive) -> None:
    """Let the primitive's lowering rule call `custom_partitioning`, which needs real devices."""
    prim_requires_devices_during_lowering.add(primitive)


def runs_at_once() -> bool:
    """Whether a jitted function that is called now is compiled and run, under no transformation."""
    flags = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")  # these look at each primitive
    return trace_state_clean() and not any(getattr(jax.config, flag) for flag in flags)


def forget_traces(modules: tuple[str, ...]) -> None:
    """Drop the cached traces of the functions whose module's name starts with one of `modules`."""
    for reference, *_ in trace_to_jaxpr.cache_keys():
        function = reference()
        if str(getattr(function, "__module__", "")).startswith(modules):
            trace_to_jaxpr.evict_weakref(function)


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants, whether or not this JAX wraps them in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def load_in_layout(ref: Any, layout: Any) -> Any:
    """Load in a Mosaic GPU kernel. On jax 0.10.2, which runs none, `load` has another signature."""
    from jax.experimental.pallas import mosaic_gpu as plgpu  # importing Pallas is slow

    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def store_to_global(ref: Any, values: Any) -> None:
    """Store from a Mosaic GPU kernel. On jax 0.12.1 `ref[...] =` rejects less than full sectors."""
    from jax.experimental.pallas import mosaic_gpu as plgpu  # importing Pallas is slow

    if hasattr(plgpu, "store") and values.shape:
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values
