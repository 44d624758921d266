"""A row program as ordinary JAX operations on any number of rows."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jax_ops._kernels import compat, x64
from jax_ops._kernels.dispatch import notes, primitive, routing
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.ir.printing import sized
from jax_ops._kernels.ir.program import Result, RowProgram, View, positions
from jax_ops._kernels.ir.reducers import MAX, MIN, SUM, Reducer
from jax_ops._kernels.ir.steps import JobStep, Step, Value
from jax_ops._kernels.passes import inexact
from jax_ops._kernels.passes.shapes import Geometry
from jax_ops._kernels.xla.reduce import Kind, across_shards, keeping_nan
from jax_ops._kernels.xla.rounding import rounded

# XLA may lose NaN in these.
_EXTREMES: dict[Reducer, Kind] = {MAX: "max", MIN: "min"}


def viewed(view: View, operands: Sequence[Array]) -> Array:
    x = operands[view.array]
    # The shortest slice comes first, which leaves the least to pad.
    for axis in sorted(view.slices, key=view.shape(x.shape).__getitem__):
        cut = view.slices[axis]
        own = positions(cut, x.shape[axis])
        widths = [(0, 0)] * x.ndim
        widths[axis] = before, _ = max(-own.start, 0), max(own.stop - x.shape[axis], 0)
        x = jnp.pad(x, widths) if any(widths[axis]) else x
        x = lax.slice_in_dim(x, before + own.start, before + own.stop, own.step, axis)
    return x


def replay(program: RowProgram, place: Place, *operands: Array) -> list[Array]:
    """The results of `program`. Each kernel job inside is routed as it would be outside `fuse`."""
    frame = program.frame([x.shape for x in operands])
    arrays = {x: viewed(v, operands) for x, v in zip(program.inputs, program.views, strict=True)}

    beside_kernels = place.may_hold_default_kernels

    def read(value: Value, along: Sequence[int] = ()) -> Array:
        """A value, repeated if need be so that it has the frame's length `along` some axes."""
        x = arrays[value] if value in arrays else jnp.asarray(value.constant, value.dtype)
        shape = x.shape or (1,) * len(frame)
        return jnp.broadcast_to(x, [frame[i] if i in along else n for i, n in enumerate(shape)])

    # A program with 64-bit steps between 32-bit ends may be lowered outside 64-bit mode.
    with x64.mode_for(program.values):
        for step in program.steps:
            if step.reduces:
                axes = program.groups if step.over_groups else (len(frame) - 1,)
                results = _reduce(step, place, read(step.operands[0], axes), axes)
            else:
                run = _as_in_a_kernel if beside_kernels else mapped
                results = run(step, [read(value) for value in step.operands])
            arrays.update(zip(step.results, results, strict=True))
        parts: list[list[Array]] = [[] for _ in program.results]
        for value, (number, _) in zip(program.outputs, program.places, strict=True):
            result = program.results[number]
            x = read(value, range(len(frame) - (not result.wide)))
            parts[number].append(over_columns(result, place, x, result.reduced))
    return list(map(joined, program.results, parts))


def joined(result: Result, parts: list[Array]) -> Array:
    """A result from its outputs."""
    for axis, count in reversed(list(result.parts.items())):
        runs = [parts[i : i + count] for i in range(0, len(parts), count)]
        if axis == parts[0].ndim - 1:
            parts = [lax.collapse(jnp.stack(run, -1), axis) for run in runs]
        else:
            parts = [lax.concatenate(run, axis) for run in runs]
    return parts[0]


def mapped(step: Step, operands: Sequence[Array]) -> list[Array]:
    """An element-wise step on operands of any shapes that broadcast."""
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    # These parameters describe the types of the whole arrays, not of a shard or a block.
    params = {key: None if "sharding" in key else value for key, value in step.params.items()}
    return [step.primitive.bind(*(jnp.broadcast_to(x, shape) for x in operands), **params)]


def _as_in_a_kernel(step: Step, operands: Sequence[Array]) -> list[Array]:
    """Another part of the function may repeat an addition or a widening, in a kernel."""
    if inexact.adds(step):
        return mapped(step, list(map(rounded, operands)))
    (result,) = mapped(step, operands)
    is_brain_float = inexact.widens(step) and step.operands[0].dtype == jnp.bfloat16
    return [lax.reduce_precision(result, 8, 7) if is_brain_float else result]


def _reduce(step: Step, place: Place, x: Array, axes: tuple[int, ...]) -> list[Array]:
    across = place.splitting(axes)
    if isinstance(step, JobStep):
        job = step.job.over_rows(x.ndim)
        if place.platform is None and not across:
            # These are whole arrays: the job's own lowering finds its platform and its shards.
            return primitive.bind(job, step.implementation, x)
        place = replace(place, across=across)
        return routing.choose(job, step.implementation, place, [x]).run(place, x)
    # The user's own reduction is as fast, and keeps NaN as well, as it does outside `fuse`.
    partial = over(step.reducer, x, axes, step.keeps_nan and not place.max_keeps_nan)
    return [_collective(step.reducer, partial, across) if across else partial]


def over(reducer: Reducer, x: Array, axes: tuple[int, ...], seek_nan: bool) -> Array:
    if seek_nan and reducer in _EXTREMES:
        return keeping_nan(x, _EXTREMES[reducer], axes)
    is_float_sum = reducer is SUM and jnp.issubdtype(x.dtype, jnp.floating)
    if is_float_sum and x.ndim >= compat.RANK_OF_CRASHING_SUMS:
        x = rounded(x)  # so XLA sees no product
    return lax.expand_dims(reducer.finish(x, axes), axes)


def _collective(reducer: Reducer, x: Array, across: tuple[Hashable, ...]) -> Array:
    if reducer in _EXTREMES:
        return across_shards(x, _EXTREMES[reducer], across)
    if reducer is SUM:
        return lax.psum(x, across)
    return reducer.finish(lax.all_gather(x, across), (0,))


def over_columns(result: Result, place: Place, x: Array, axes: tuple[int, ...]) -> Array:
    if result.reducer:
        x = over(result.reducer, x, axes, not place.max_keeps_nan)
        if across := place.splitting(result.reduced):
            x = _collective(result.reducer, x, across)
    return x.astype(result.dtype)


def from_kernel(geometry: Geometry, place: Place, result: Result, x: Array) -> Array:
    """A result, from what a kernel wrote on the merged axes. This combines any chunks."""
    shape = result.shape(geometry.full)
    lengths = zip(x.shape, geometry.merged(shape), strict=True)
    axes = tuple(axis for axis, (own, final) in enumerate(lengths) if own != final)
    if axes or x.dtype != result.dtype:
        work = result.reducer.primitive.name if axes and result.reducer else "a conversion"
        notes.current().after.append(f"{work} of {sized(x)}")
    if result.reducer and place.splitting(result.reduced):
        notes.current().after.append(f"{result.reducer.primitive.name} across the devices")
    return over_columns(result, place, x, axes).reshape(shape)
