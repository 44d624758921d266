"""Compiling a trace."""

from dataclasses import dataclass
from typing import Any

import jax

from jax_ops._executor import arrays
from jax_ops._executor.trace import Trace
from jax_ops._kernels import routing


@dataclass(frozen=True)
class Executable:
    """Compiled code, and the back end that each job in it got."""

    compiled: jax.stages.Compiled
    routes: tuple[routing.Route, ...]

    @property
    def workspace_size(self) -> int:
        analysis: Any = self.compiled.memory_analysis()
        return analysis.temp_size_in_bytes


def allocating(trace: Trace, steering: routing.Steering | None = None) -> Executable:
    """`compiled(*args)` returns the results in new buffers."""
    return _compile(trace, steering, lambda *args: trace.evaluate(*args), trace.inputs)


def reusing(
    trace: Trace, steering: routing.Steering | None = None, shardings: Any = None
) -> Executable:
    """`compiled(out, *args)` takes the buffers of `out` and returns the results in them.

    `shardings` are those of the results, in their pytree, unless all is on the default device.
    """
    out = trace.outputs
    if shardings is not None:
        out = jax.tree.map(lambda spec, sharding: spec.update(sharding=sharding), out, shardings)
    # An unused argument would be dropped, and its buffers with it.
    options = {"donate_argnums": 0, "keep_unused": True, "out_shardings": shardings}
    specs = (out, *trace.inputs)
    return _compile(trace, steering, lambda _, *args: trace.evaluate(*args), specs, **options)


def _compile(
    trace: Trace,
    steering: routing.Steering | None,
    function: Any,
    specs: tuple[Any, ...],
    **options: Any,
) -> Executable:
    # `function` is new, so no cache hides its routes or keeps its executable once that is dropped.
    function.__name__ = trace.name
    with arrays.mode(trace.wide), routing.watch(steering) as routes:
        compiled = jax.jit(function, **options).lower(*specs).compile()
    return Executable(compiled, tuple(routes))
