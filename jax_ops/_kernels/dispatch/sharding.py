"""Lowering a job so that each device runs it on its own shard and nothing is gathered."""

import contextlib
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ops._kernels import compat, x64
from jax_ops._kernels.dispatch import routing
from jax_ops._kernels.dispatch.automatic import with_automatic_axes
from jax_ops._kernels.dispatch.job import Backend, Job, Place

# For each array axis, the mesh axes that split it.
_Layout = list[tuple[Hashable, ...]]
# Takes the layout, then one shard of each operand.
_PerShard = Callable[..., list[Array]]


def lower(
    platform: str | None, ctx: Any, *values: Any, job: Job, implementation: Backend | None
) -> Any:
    """The lowering rule of the kernel primitive for one platform (None for any other)."""
    platform = platform or " or ".join(ctx.platforms or ctx.module_context.platforms)
    operands, results = ctx.avals_in, ctx.avals_out
    context = ctx.module_context.axis_context
    mesh = max((x.sharding.mesh for x in (*operands, *results)), key=lambda m: len(m.axis_names))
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
    exported = ctx.module_context.lowering_parameters.for_export
    route = routing.choose(job, implementation, Place(platform, (), exported), operands)
    if automatic and route.backend == "xla":
        platform = None

    def per_shard(layout: _Layout, *shards: Array) -> list[Array]:
        across = _across(layout, job) if layout else ()
        with x64.mode_for([*operands, *results]):
            return route.run(Place(platform, across, exported, tuple(layout)), *shards)

    if mesh.explicit_axes:
        function = _on_explicit_mesh(per_shard, job, mesh, operands, results)
    else:
        # The kernels know nothing of varying mesh axes, so they get plain types.
        ctx = ctx.replace(avals_in=_plain(operands), avals_out=_plain(results))
        function = functools.partial(per_shard, [])
        if automatic and platform:
            function = _on_automatic_mesh(per_shard, job, operands, results)
    with x64.mode_for([*operands, *results]):
        return mlir.lower_fun(lambda *args: function(*args), multiple_results=True)(ctx, *values)


def is_partly_automatic(mesh: Any) -> bool:
    """On such a mesh no kernel can address its shard."""
    is_split = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return is_split and bool(mesh.explicit_axes or mesh.manual_axes)


def _plain(avals: Sequence[Any]) -> list[ShapedArray]:
    return [ShapedArray(aval.shape, aval.dtype) for aval in avals]


def mesh_axes(entry: Any) -> tuple[Hashable, ...]:
    """The names in one entry of a `PartitionSpec`."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def sharded_by_xla(function: Callable[..., Any], sharding: NamedSharding) -> Callable[..., Any]:
    """`function`, free of the rules of an explicit mesh, and with results of this `sharding`.

    JAX's own dot asks how to shard its result when K is split, and has no rule for groups.
    """
    axes = sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=sharding) if axes else function


def _full_shape(operands: Sequence[Any]) -> tuple[int, ...]:
    lengths = zip(*(x.shape for x in operands), strict=True)
    return tuple(max(own, key=lambda n: (n != 1, n)) for own in lengths)


def _common_layout(operands: Sequence[Any], results: Sequence[Any]) -> _Layout:
    """All shardings as one. Where they disagree the results decide, then the largest operand."""
    layout: _Layout = [()] * len(operands[0].shape)
    for x in (*results, *sorted(operands, key=lambda x: math.prod(x.shape), reverse=True)):
        for axis, entry in enumerate(x.sharding.spec):
            names = mesh_axes(entry)
            unused = not any(name in taken for taken in layout for name in names)
            if unused and not layout[axis] and x.shape[axis] != 1:
                layout[axis] = names
    return layout


def _whole_along(axes: Sequence[int], layout: _Layout) -> _Layout:
    return [() if axis in axes else names for axis, names in enumerate(layout)]


def _specs(
    mesh: Any, layout: _Layout, shape: tuple[int, ...], arrays: Sequence[Any]
) -> tuple[PartitionSpec, ...]:
    def entry(names: tuple[Hashable, ...], full: int, length: int) -> Any:
        fits = length == full or length % math.prod(mesh.shape[name] for name in names) == 0
        return names if names and length != 1 and fits else None

    return tuple(PartitionSpec(*map(entry, layout, shape, x.shape)) for x in arrays)


def _across(layout: _Layout, job: Job) -> tuple[Hashable, ...]:
    return tuple(name for axis in job.reduced_axes(len(layout)) for name in layout[axis])


def _on_explicit_mesh(
    per_shard: _PerShard, job: Job, mesh: Any, operands: Sequence[Any], results: Sequence[Any]
) -> Callable[..., Any]:
    layout = _whole_along(job.cut_axes, _common_layout(operands, results))
    shape = _full_shape([*operands, *results])
    in_specs = _specs(mesh, layout, shape, operands)
    single = {axis for axis in mesh.auto_axes if mesh.shape[axis] == 1}
    mapped = jax.shard_map(
        lambda *shards: tuple(per_shard(layout, *shards)),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=_specs(mesh, layout, shape, results),
        axis_names={*mesh.explicit_axes, *single},
        check_vma=False,
    )
    shardings = tuple(NamedSharding(mesh, spec) for spec in in_specs)
    return lambda *arrays: mapped(*jax.sharding.reshard(arrays, shardings))


def _on_automatic_mesh(
    per_shard: _PerShard, job: Job, operands: Sequence[Any], results: Sequence[Any]
) -> Callable[..., Any]:
    shape = _full_shape(operands)
    reduced = job.reduced_axes(len(shape))

    def partition(_mesh: Any, sharded: Sequence[Any], _results: Any) -> tuple[Any, ...]:
        # One operand may be split along a cut axis by the mesh axis that splits another elsewhere.
        uncut = tuple(-1 if axis in job.cut_axes else n for axis, n in enumerate(shape))
        mesh, layout = _fitting_mesh(sharded, uncut)
        uneven = [a for a in reduced if shape[a] % math.prod(mesh.shape[n] for n in layout[a])]
        if uneven and not job.ignores_repeats:
            # A sum would count the padding.
            layout, uneven = _whole_along(uneven, layout), []

        def shardings(arrays: Sequence[Any]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, spec) for spec in _specs(mesh, layout, shape, arrays))

        def run(*shards: Array) -> tuple[Array, ...]:
            if uneven:
                with x64.mode_for(operands):
                    shards = tuple(_fill_padding(x, shape, layout, job) for x in shards)
            return tuple(per_shard(layout, *shards))

        # Inside `auto_axes`, jax 0.12.2 traces this on the explicit mesh around the whole program.
        own = functools.partial(with_automatic_axes, jax.sharding.get_abstract_mesh(), run)
        return mesh, own, shardings(results), shardings(operands)

    def factor(axis: int, length: int) -> str:
        if axis in job.cut_axes and length != 1:
            return f"cut{axis}_{length}"
        is_full = length == shape[axis] and axis not in job.cut_axes
        return f"n{axis}" if is_full else f"part{axis}_{length}"

    def factors(arrays: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(tuple(itertools.starmap(factor, enumerate(x.shape))) for x in arrays)

    of_operands, of_results = factors(operands), factors(results)
    in_results = set(itertools.chain(*of_results))
    used = dict.fromkeys(itertools.chain(*of_operands, *of_results))
    rule = SdyShardingRule(
        of_operands,
        of_results,
        reduction_factors=tuple(
            name for name in used if name not in in_results and name in {f"n{a}" for a in reduced}
        ),
        need_replication_factors=tuple(name for name in used if name.startswith("cut")),
    )

    def call(*arrays: Array) -> Any:
        traced = jax.make_jaxpr(functools.partial(per_shard, []))(*arrays)
        whole = functools.partial(jax.core.eval_jaxpr, *compat.open_jaxpr(traced))
        partitioned = custom_partitioning(lambda *arrays: tuple(whole(*arrays)))
        partitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule)
        with _told_apart_by(traced):
            return partitioned(*arrays)

    return call


def _told_apart_by(jaxpr: Any) -> contextlib.AbstractContextManager[Any]:
    """Put a digest of `jaxpr` into the program, and so into the key of the persistent cache.

    `custom_partitioning` leaves only an address there. With the option
    `jax_remove_custom_partitioning_ptr_from_cache_key`, `reduce_min` would load `reduce_max`.
    """
    return set_xla_metadata(jax_ops_job=hashlib.sha256(str(jaxpr).encode()).hexdigest())


def _fitting_mesh(operands: Sequence[Any], shape: tuple[int, ...]) -> tuple[Mesh, _Layout]:
    """A mesh and a layout that put each tile on the device where the compiler has it.

    The user's mesh may be too coarse: [64] on a mesh axis of 4, reshaped to [2, 32], has half of
    that mesh axis on each array axis, and `custom_partitioning` fails to write this as a spec.
    """
    count = operands[0].sharding.num_devices
    # For each device, the number of its tile along each array axis.
    tiles = np.zeros((count, len(shape)), int)
    for operand in sorted(operands, key=lambda x: math.prod(x.shape)):
        indices = operand.sharding.devices_indices_map((count,) * len(shape))
        for axis in np.flatnonzero(np.equal(operand.shape, shape)):
            starts = [index[axis].start or 0 for index in indices.values()]
            tiles[:, axis] = np.unique(starts, return_inverse=True)[1]

    def evenly_spaced(size: int) -> Any:
        runs, rest = divmod(len(tiles), size)
        return not rest and np.all(np.diff(np.split(tiles, runs), axis=1) == tiles[1])

    # Take mesh axes off the end of the device list. A step along one moves by `tiles[1]`.
    sizes: dict[str, int] = {}
    steps = {}
    while len(tiles) > 1:
        size = next(filter(evenly_spaced, range(2, len(tiles))), len(tiles))
        name = f"axis{len(sizes)}"
        sizes[name], steps[name], tiles = size, tiles[1], tiles[::size]
    layout: _Layout = [()] * len(shape)
    for name in sorted(steps, key=lambda name: -steps[name].sum()):
        if steps[name].any():
            layout[steps[name].argmax()] += (name,)
    devices = np.reshape(list(indices), list(sizes.values())[::-1])
    return Mesh(devices, list(sizes)[::-1]), layout


def _fill_padding(shard: Array, shape: tuple[int, ...], layout: _Layout, job: Job) -> Array:
    """Overwrite what XLA appends to uneven shards with the first element of the reduced slice.

    A repeated element changes no maximum or minimum. It comes from the first device, as a shard
    may be all padding: 5 elements over 4 devices are 2, 2, 1 and 0.
    """
    inside, first = jnp.ones(shard.shape, bool), shard
    for axis in job.reduced_axes(len(shape)):
        first = lax.slice_in_dim(first, 0, 1, axis=axis)
        if layout[axis]:
            start = lax.axis_index(layout[axis]) * shard.shape[axis]
            inside &= start + lax.broadcasted_iota(jnp.int32, shard.shape, axis) < shape[axis]
    across = _across(layout, job)
    first = lax.psum(jnp.where(lax.axis_index(across) == 0, first, jnp.zeros_like(first)), across)
    return jnp.where(inside, shard, first.astype(shard.dtype))
