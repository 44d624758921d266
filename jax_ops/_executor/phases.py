"""Two-phase calls: compile for a signature once, then write results into given buffers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import ShapeDtypeStruct

from jax_ops._chips.target import target
from jax_ops._executor import arrays, executable
from jax_ops._executor.lone_operator import fused_if_alone
from jax_ops._executor.trace import trace
from jax_ops._kernels import x64

# The shape, dtype and placement of each array. It hashes much faster than specs are made.
Key = tuple[tuple[tuple[int, ...], Any, Any], ...]

# Each executable holds memory, and several of the 65,530 memory maps that Linux allows a process.
_CACHE_SIZE = 256


def key_of(inputs: Sequence[Any]) -> Key:
    return tuple((x.shape, x.dtype, arrays.placement(x)) for x in inputs)


@dataclass(frozen=True)
class Prepared:
    """The result of phase 1. `reuses` is false where results span devices and are allocated."""

    compiled: jax.stages.Compiled
    workspace_size: int
    out_specs: tuple[ShapeDtypeStruct, ...]
    reuses: bool
    wide: bool

    def run(self, inputs: Sequence[Any], out: Sequence[Any]) -> tuple[jax.Array, ...]:
        """Phase 2, for inputs with the key of phase 1. It takes what buffers `out` has."""
        with x64.mode(self.wide):
            given = [arrays.private(x) for x in inputs]
            if not self.reuses:
                return self.compiled(*given)
            in_use = set(map(id, inputs))
            buffers = []
            for x, spec in zip(out, self.out_specs, strict=True):
                # An operation in place still reads its input, which so cannot be given up.
                if x is None or id(x) in in_use or x.is_deleted() or x.sharding != spec.sharding:
                    x = arrays.zeros(spec.shape, spec.dtype)
                in_use.add(id(x))
                buffers.append(x)
            return self.compiled(tuple(buffers), *given)


def prepare(function: Callable[..., tuple[jax.Array, ...]], key: Key, wide: bool) -> Prepared:
    """Phase 1. `function` is compared by value; `wide` says that it needs 64-bit mode inside."""
    return _compiled(function, key, wide, jax.sharding.get_mesh(), jax.default_device.value)


# The ambient mesh and device are arguments because they decide where the code runs.
@functools.lru_cache(_CACHE_SIZE)
def _compiled(function: Any, key: Key, wide: bool, mesh: Any, _device: Any) -> Prepared:
    specs = tuple(ShapeDtypeStruct(shape, dtype, sharding=where) for shape, dtype, where in key)
    with x64.mode(wide), target(None):
        traced = fused_if_alone(trace("phase 1", function, specs))
    reuses = mesh.empty and all(len(x.sharding.device_set) == 1 for x in specs if x.sharding)
    built = executable.reusing(traced) if reuses else executable.allocating(traced)
    shardings = built.compiled.output_shardings
    out_specs = tuple(x.update(sharding=s) for x, s in zip(traced.outputs, shardings, strict=True))
    return Prepared(built.compiled, built.workspace_size, out_specs, reuses, traced.wide)
