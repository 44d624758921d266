"""Lowering a job so that each device runs it on its own shard and nothing is gathered."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._kernels import routing
from jax_ops._kernels.job import Backend, Job, Place

# For each array axis, the mesh axes that split it.
_Layout = list[tuple[Hashable, ...]]
# Takes the mesh axes that split the reduced axes, then one shard of each operand.
_PerShard = Callable[..., list[Array]]


def lower(
    platform: str | None, ctx: Any, *values: Any, job: Job, implementation: Backend | None
) -> Any:
    """The lowering rule of the kernel primitive for one platform (None for any other)."""
    operands, results = ctx.avals_in, ctx.avals_out
    context = ctx.module_context.axis_context
    mesh = max((aval.sharding.mesh for aval in operands), key=lambda m: len(m.axis_names))
    inside_shard_map = hasattr(context, "manual_axes")
    if mesh.explicit_axes:
        automatic = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    elif inside_shard_map:
        automatic = any(
            size > 1 for axis, size in context.mesh.shape.items() if axis not in context.manual_axes
        )
    else:
        automatic = context.num_devices > 1
    # custom_partitioning finds the shards of an automatic mesh, if the whole mesh is automatic.
    if automatic and (mesh.explicit_axes or inside_shard_map or not context.device_assignment):
        platform = None
    backend = routing.choose(job, implementation, platform, operands)
    if automatic and backend == "xla":
        platform = None
    wide = any(aval.dtype.itemsize == 8 for aval in (*operands, *results))

    def per_shard(across: tuple[Hashable, ...], *shards: Array) -> list[Array]:
        with _64_bit_mode(wide):
            return job.run(backend, Place(platform, across), *shards)

    if mesh.explicit_axes:
        function = _on_explicit_mesh(per_shard, job, mesh, operands, results)
    else:
        # The kernels know nothing of varying mesh axes, so they get plain types.
        ctx = ctx.replace(avals_in=_plain(operands), avals_out=_plain(results))
        function = functools.partial(per_shard, ())
        if automatic and platform:
            function = _on_automatic_mesh(per_shard, job, operands, results)
    with _64_bit_mode(wide):
        return mlir.lower_fun(lambda *args: function(*args), multiple_results=True)(ctx, *values)


def _64_bit_mode(needed: bool) -> contextlib.AbstractContextManager[Any]:
    """A function traced in 64-bit mode may be lowered after the mode was left."""
    return jax.enable_x64(True) if needed else contextlib.nullcontext()


def _plain(avals: Sequence[Any]) -> list[ShapedArray]:
    return [ShapedArray(aval.shape, aval.dtype) for aval in avals]


def _common_layout(operands: Sequence[Any]) -> _Layout:
    """The shardings of the operands as one. Where they disagree, the largest operand decides."""
    layout: _Layout = [()] * len(operands[0].shape)
    for operand in sorted(operands, key=lambda x: -np.prod(x.shape)):
        for axis, entry in enumerate(getattr(operand.sharding, "spec", ())):
            names = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
            unused = not any(name in taken for taken in layout for name in names)
            if unused and not layout[axis] and operand.shape[axis] > 1:
                layout[axis] = names
    return layout


def _specs(layout: _Layout, arrays: Sequence[Any]) -> tuple[PartitionSpec, ...]:
    return tuple(
        PartitionSpec(*(s if s and n > 1 else None for s, n in zip(layout, x.shape, strict=True)))
        for x in arrays
    )


def _across(layout: _Layout, job: Job) -> tuple[Hashable, ...]:
    return tuple(name for axis in job.reduced_axes(len(layout)) for name in layout[axis])


def _on_explicit_mesh(
    per_shard: _PerShard, job: Job, mesh: Any, operands: Sequence[Any], results: Sequence[Any]
) -> Callable[..., Any]:
    layout = _common_layout(operands)
    in_specs = _specs(layout, operands)
    single = {axis for axis in mesh.auto_axes if mesh.shape[axis] == 1}
    mapped = jax.shard_map(
        lambda *shards: tuple(per_shard(_across(layout, job), *shards)),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=_specs(layout, results),
        axis_names={*mesh.explicit_axes, *single},
        check_vma=False,
    )
    shardings = tuple(NamedSharding(mesh, spec) for spec in in_specs)
    return lambda *arrays: mapped(*jax.sharding.reshard(arrays, shardings))


def _on_automatic_mesh(
    per_shard: _PerShard, job: Job, operands: Sequence[Any], results: Sequence[Any]
) -> Callable[..., Any]:
    def partition(mesh: Any, sharded: Sequence[Any], _results: Any) -> tuple[Any, ...]:
        layout = _common_layout(sharded)
        for axis, names in enumerate(layout):
            # Uneven shards are padded with arbitrary values, which must not enter a result.
            if axis in reduced and shape[axis] % np.prod([mesh.shape[name] for name in names]):
                layout[axis] = ()

        def shardings(arrays: Sequence[Any]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, spec) for spec in _specs(layout, arrays))

        def run(*shards: Array) -> tuple[Array, ...]:
            return tuple(per_shard(_across(layout, job), *shards))

        return mesh, run, shardings(results), shardings(operands)

    shape = np.broadcast_shapes(*(x.shape for x in operands))
    reduced = job.reduced_axes(len(shape))

    def factors(arrays: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            tuple(f"{'n' if n == shape[axis] else 'one'}{axis}" for axis, n in enumerate(x.shape))
            for x in arrays
        )

    in_results = {factor for result in factors(results) for factor in result}
    rule = SdyShardingRule(
        factors(operands),
        factors(results),
        reduction_factors=tuple(f"n{axis}" for axis in reduced if f"n{axis}" not in in_results),
    )
    partitioned = custom_partitioning(lambda *arrays: tuple(per_shard((), *arrays)))
    partitioned.def_partition(partition, sharding_rule=rule)
    return partitioned
