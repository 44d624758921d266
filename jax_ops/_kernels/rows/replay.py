"""A row program as ordinary JAX operations on any number of rows."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ops._kernels import x64
from jax_ops._kernels.dispatch import primitive, routing
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.rows.program import JobStep, RowProgram, Step, Value


def replay(program: RowProgram, place: Place, *operands: Array) -> list[Array]:
    """The results of `program`. Each kernel job inside is routed as it would be outside `fuse`."""
    arrays = dict(zip(program.inputs, operands, strict=True))

    def read(value: Value) -> Array:
        return arrays[value] if value in arrays else jnp.asarray(value.constant, value.dtype)

    # A program with 64-bit steps between 32-bit ends may be lowered outside 64-bit mode.
    with x64.mode_for(program.values):
        for step in program.steps:
            run = _reduce if step.reduces else _map
            results = run(step, place, [read(value) for value in step.operands])
            arrays.update(zip(step.results, results, strict=True))
    shapes = program.result_shapes(*operands)
    return [jnp.broadcast_to(read(v), s) for v, s in zip(program.outputs, shapes, strict=True)]


def _map(step: Step, place: Place, operands: list[Array]) -> list[Array]:
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    # These parameters describe the types of the whole arrays, not of a shard or a block.
    params = {key: None if "sharding" in key else value for key, value in step.params.items()}
    return [step.primitive.bind(*(jnp.broadcast_to(x, shape) for x in operands), **params)]


def _reduce(step: Step, place: Place, operands: list[Array]) -> list[Array]:
    (x,) = operands
    if isinstance(step, JobStep):
        job = step.job.over_rows(x.ndim)
        if place.platform is None and not place.across:
            # These are whole arrays: the job's own lowering finds its platform and its shards.
            return primitive.bind(job, step.implementation, x)
        return routing.choose(job, step.implementation, place, [x]).run(place, x)
    # The user's own reduction, so it is as fast and keeps NaN as well as it does outside `fuse`.
    partial = getattr(lax, step.name)(x, (x.ndim - 1,))[..., None]
    return [step.reducer.collective(partial, place.across) if place.across else partial]
