"""Compiling a trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_ops._executor.trace import Trace
from jax_ops._kernels import x64
from jax_ops._kernels.dispatch import routing

# The leaves of the arguments that are also in `out`, in order, each with its place there.
Updated = tuple[tuple[int, int], ...]


def without(updated: Updated, leaves: Sequence[Any]) -> list[Any]:
    given = {argument for argument, _ in updated}
    return [x for i, x in enumerate(leaves) if i not in given]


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
    trace: Trace,
    steering: routing.Steering | None = None,
    shardings: Any = None,
    updated: Updated = (),
) -> Executable:
    """`compiled(out, *args)` takes the buffers of `out` and returns the results in them.

    `shardings` are those of the results, in their pytree, unless all is on the default device.
    `args` are the leaves of the arguments, without the `updated` ones, which are read from `out`.
    """
    out = trace.outputs
    if shardings is not None:
        out = jax.tree.map(lambda spec, sharding: spec.update(sharding=sharding), out, shardings)

    def function(out: Any, *args: Any) -> Any:
        leaves, buffers = list(args), jax.tree.leaves(out)
        for argument, result in updated:
            leaves.insert(argument, buffers[result])
        return jax.tree.map(_mentioning, trace.evaluate(*leaves), out)

    specs = (out, *without(updated, jax.tree.leaves(trace.inputs)))
    return _compile(trace, steering, function, specs, donate_argnums=0, out_shardings=shardings)


def _mentioning(result: jax.Array, buffer: jax.Array) -> jax.Array:
    """`result`, such that JAX does not drop `buffer` as an unused argument. XLA sees nothing.

    With `jit(keep_unused=True)` instead, a weak cache in jax 0.12.1 (`pxla._dce_jaxpr`) holds its
    own key, and so keeps the executable of every dropped plan.
    """
    return _mention_p.bind(result, buffer)


_mention_p = Primitive("jax_ops_mention")
_mention_p.def_abstract_eval(lambda result, _buffer: result)
mlir.register_lowering(_mention_p, lambda _ctx, result, _buffer: [result])


def _compile(
    trace: Trace,
    steering: routing.Steering | None,
    function: Any,
    specs: tuple[Any, ...],
    **options: Any,
) -> Executable:
    # `function` is new, so no cache hides its routes or keeps its executable once that is dropped.
    function.__name__ = trace.name
    with x64.mode(trace.wide), routing.watch(steering) as routes:
        compiled = jax.jit(function, **options).lower(*specs).compile()
    return Executable(compiled, tuple(routes))
