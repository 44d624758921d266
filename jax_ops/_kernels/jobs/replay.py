"""A row program as ordinary JAX operations on any number of rows."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.dispatch import primitive, routing
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.rows.program import RowProgram, Step, Value
from jax_ops._kernels.xla.reduce import Kind, across_shards


def replay(program: RowProgram, place: Place, *operands: Array) -> list[Array]:
    """The results of `program`. Each kernel job inside is routed as it would be outside `fuse`."""
    arrays = dict(zip(program.inputs, operands, strict=True))

    def read(value: Value) -> Array:
        return arrays[value] if value in arrays else jnp.asarray(value.constant, value.dtype)

    for step in program.steps:
        run = _reduce if step.reduces else _map
        results = run(step, place, [read(value) for value in step.operands])
        arrays.update(zip(step.results, results, strict=True))
    shapes = program.result_shapes(*operands)
    return [jnp.broadcast_to(read(v), s) for v, s in zip(program.outputs, shapes, strict=True)]


def _map(step: Step, place: Place, operands: list[Array]) -> list[Array]:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    # These parameters describe the types of the whole arrays, not of a shard or a block.
    params = {key: None if "sharding" in key else value for key, value in step.params.items()}
    return [step.primitive.bind(*(jnp.broadcast_to(x, shape) for x in operands), **params)]


def _reduce(step: Step, place: Place, operands: list[Array]) -> list[Array]:
    (x,) = operands
    last = (x.ndim - 1,)
    if "job" in step.params:
        job = dataclasses.replace(step.params["job"], axes=last)
        implementation = step.params["implementation"]
        if place == Place(None):
            # These are whole arrays: the job's own lowering finds its platform and its shards.
            return primitive.bind(job, implementation, x)
        backend = routing.choose(job, implementation, place.platform, [x])
        return job.run(backend, place, x)
    # The user's own reduction, so it is as fast and keeps NaN as well as it does outside `fuse`.
    name = step.primitive.name
    partial = getattr(lax, name)(x, last)[..., None]
    if name == "reduce_sum":
        return [lax.psum(partial, place.across) if place.across else partial]
    kind: Kind = "min" if name in ("reduce_min", "reduce_and") else "max"
    return [across_shards(partial, kind, place.across)]
