"""The one primitive behind every operator that has kernels. Its `job` parameter says which."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._kernels import compat
from jax_ops._kernels.dispatch import bodies, sharding
from jax_ops._kernels.dispatch.job import PLATFORMS, Backend, Job, Transformable

kernel_p = Primitive("jax_ops_kernel")
kernel_p.multiple_results = True
compat.show_devices_to_lowering(kernel_p)


def bind(job: Job, implementation: Backend | None, *operands: Array) -> list[Array]:
    """The results of `job`, under whatever transformations are active."""
    return kernel_p.bind(*operands, job=job, implementation=implementation)


_jitted_bind = jax.jit(bind, static_argnums=(0, 1))


@kernel_p.def_impl
def _run_eagerly(*operands: Array, job: Job, implementation: Backend | None) -> list[Array]:
    # On finding a NaN, JAX runs a jitted function again eagerly, which would lead back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _jitted_bind(job, implementation, *operands)


@kernel_p.def_abstract_eval
def _result_types(*avals: Any, job: Job, implementation: Backend | None) -> list[Any]:
    return job.result_types(*avals)


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    job: Transformable,
    implementation: Backend | None,
) -> tuple[list[Array], list[int]]:
    batched, operands, axis = job.batched(operands, axes)
    results = bind(batched, implementation, *operands)
    return results, [axis] * len(results)


def _jvp(
    operands: Sequence[Array],
    tangents: Sequence[Array],
    job: Transformable,
    implementation: Backend | None,
) -> tuple[list[Array], list[Array]]:
    results = bind(job, implementation, *operands)
    return results, job.tangents(operands, tangents, results)


def _transpose(
    cotangents: Sequence[Any], x: Any, *others: Array, job: Any, implementation: Backend | None
) -> list[Array | None]:
    """Only the matmul's tangent is a job again. It is linear in its first operand."""
    is_zero = isinstance(cotangents[0], ad.Zero)
    return [None if is_zero else job.cotangent(*cotangents, x.aval, *others), *[None] * len(others)]


def _lower_to_xla(ctx: Any, *values: Any, job: Job, implementation: Backend | None) -> Any:
    return sharding.lower(None, ctx, *values, job=job, implementation="xla")


bodies.lower_inside_as(kernel_p, _lower_to_xla)
batching.primitive_batchers[kernel_p] = _batch
ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
mlir.register_lowering(kernel_p, functools.partial(sharding.lower, None))
for _platform in set(PLATFORMS.values()):
    mlir.register_lowering(kernel_p, functools.partial(sharding.lower, _platform), _platform)
