"""The job behind `quantized_matmul`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.cpu.matmul import call as native
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.automatic import as_typed
from jax_ops._kernels.dispatch.job import (
    Backend,
    Kernel,
    Place,
    defined_tangents,
    moving_tangents,
    traced_types,
)
from jax_ops._kernels.dispatch.sharding import mesh_axes, sharded_by_xla
from jax_ops._kernels.xla import matmul as xla
from jax_ops._kernels.xla.coded import Coded


def _on_shard(side: Coded, place: Place) -> Coded:
    """With only this shard's parameters. They come whole where a group straddles devices."""
    for axis, names in enumerate(place.layout):
        length, block = side.values.shape[axis], side.block(axis)
        groups = 1 if side.scale is None else side.scale.shape[axis]
        if names and groups > 1 and groups * block > length:
            part = math.gcd(block, length)
            starts = lax.axis_index(names) * length + np.arange(0, length, part, dtype=np.int32)
            take = functools.partial(jnp.take, indices=starts // block, axis=axis, mode="clip")
            side = side.along(axis, part, take)
    return side


def _sides(job: "Matmul", place: Place, *operands: Array) -> tuple[Coded, Coded, Any]:
    """`x` as [..., K], `w` as it lies and any picks, with blocks on the matrices' axes alone."""
    x, w, picks = job.structure.unflatten(operands)
    x = _on_shard(x, place).without_axis(job.columns).spread(range(w.values.ndim - 2))
    return x, _on_shard(w, place).stacked(), picks


def _as_k_by_n(job: "Matmul", place: Place, *operands: Array) -> tuple[Coded, Coded]:
    x, w, picks = _sides(job, place, *operands)
    return x, w.picked(picks).mT if job.transposed else w.picked(picks)


def _in_xla(job: "Matmul", place: Place, *operands: Array) -> list[Array]:
    lanes = 1 if place.platform else job.shards

    def matmul(axis: int, x: Coded, w: Coded) -> Array:
        """The first axis of `w` is this `axis` of `x`."""
        if w.values.ndim == 2:
            return xla.matmul(x, w, lanes, place.across)
        if w.values.shape[0] == 1:
            return matmul(axis + 1, x, w.without_axis(0))
        if x.values.shape[axis] == 1:
            return jax.vmap(functools.partial(matmul, axis, x.without_axis(axis)), 0, axis)(w)
        return jax.vmap(functools.partial(matmul, axis), (axis, 0), axis)(x, w)

    return [jnp.expand_dims(matmul(0, *_as_k_by_n(job, place, *operands)), job.contracted)]


def _types(job: "Matmul", place: Place, operands: Sequence[Any]) -> tuple[Coded, Coded]:
    specs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    return jax.eval_shape(functools.partial(_as_k_by_n, job, place), *specs)


def _native_refusal(job: "Matmul", place: Place, *operands: Array) -> str | None:
    x, w = _types(job, place, operands)
    if place.across and xla.is_one_integer_sum(x, w, lax.axis_size(place.across)):
        return "K is split over devices, whose sums are added before they are rounded"
    return host.obstacle(place) or native.refusal(x, w)


def _native_drawback(job: "Matmul", _place: Place, *operands: Array) -> str | None:
    w = job.structure.unflatten(operands)[1]
    return host.problem() or native.drawback(w.values.shape[job.columns])


def _natively(job: "Matmul", place: Place, *operands: Array) -> list[Array]:
    x, w, picks = _sides(job, place, *operands)
    stack = stored = w.values.shape[:-2]
    if picks is not None:
        firsts = lax.iota(np.int32, math.prod(stored[:-1])) * stored[-1]
        picks = picks[..., 0, 0] + firsts.reshape(*stored[:-1], 1)
        stack, picks = picks.shape, picks.ravel()
    leading = jnp.broadcast_shapes(stack, x.values.shape[:-1])
    stacked = [axis for axis, length in enumerate(stack) if length != 1]
    front, count = range(len(stacked)), math.prod(stack)

    def in_order(array: Array) -> Array:
        return jnp.moveaxis(jnp.broadcast_to(array, (*leading, array.shape[-1])), stacked, front)

    x = jax.tree.map(in_order, x)
    rows = jax.tree.map(lambda array: array.reshape(count, -1, array.shape[-1]), x)
    matrices = jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), w)
    result = native.run(rows, matrices, job.transposed, picks)
    result = jnp.moveaxis(result.reshape(*x.values.shape[:-1], -1), front, stacked)
    result = lax.psum(result, place.across) if place.across else result
    return [jnp.expand_dims(result, job.contracted)]


def _unless_on_a_shard(job: "Matmul", place: Place, *operands: Array) -> str | None:
    return None if place.layout else _native_refusal(job, place, *operands)


@dataclasses.dataclass(frozen=True)
class Matmul:
    """Multiply `x` by `w`. The operands are the leaves of this `structure`: two `Coded`s and picks.

    All arrays end with the axes K and N, or if `transposed` with N and K. `x` has length 1 on N,
    and the result on K. On the other axes `w` has length 1, or is a stack of matrices. Where XLA
    partitions the work, K may be split over as many as `shards` devices.

    Picks, if any, are int32 positions along the third axis from the end, on which only `w` is
    longer than 1. They say which matrix each row meets, and the kernel reads it where it lies.
    """

    structure: Any
    transposed: bool
    cut_axes: tuple[int, ...]
    shards: int
    of_derivatives: Backend | None

    name = "quantized_matmul"
    composite = False
    ignores_repeats = False
    kernels = (
        Kernel(
            "native", "native, one generated kernel", _natively, _native_refusal, _native_drawback
        ),
        # The back end is chosen before the shards are known.
        Kernel("native", "xla", _in_xla, _unless_on_a_shard, lambda *_: "it is only for shards"),
        Kernel("xla", "xla", _in_xla),
    )

    @classmethod
    def of(
        cls, x: Coded, w: Coded, picks: Any, transposed: bool, backend: Backend | None
    ) -> tuple["Matmul", list[Array]]:
        """The job and its operands, for sides that have its axes."""
        operands, structure = jax.tree.flatten((x, w, picks))
        cuts = {
            axis
            for side in (x, w)
            for axis, length in enumerate(side.values.shape)
            if side.scale is not None and side.scale.shape[axis] != 1 and length % side.block(axis)
        }
        cuts.update(() if picks is None else [picks.ndim - 3])
        mesh, k = _mesh(x, w), -1 if transposed else -2
        split = (mesh_axes(jax.typeof(side.values).sharding.spec[k]) for side in (x, w))
        shards = math.prod(mesh.shape[axis] for axis in set(mesh.auto_axes).union(*split))
        own = backend if backend == "xla" else None  # the kernel might refuse a derivative
        return cls(structure, transposed, tuple(sorted(cuts)), shards, own), operands

    @property
    def contracted(self) -> int:
        return -1 if self.transposed else -2

    @property
    def columns(self) -> int:
        return -2 if self.transposed else -1

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return (ndim + self.contracted,)

    def sharding(self, operands: Sequence[Any]) -> NamedSharding:
        """Of the result. A mesh axis that splits the rows no longer splits the columns."""
        x, w, _ = self.structure.unflatten(operands)
        left, right = (jax.typeof(side.values).sharding.spec for side in (x, w))
        spec: list[Any] = [mesh_axes(a) or mesh_axes(b) for a, b in zip(left, right, strict=True)]
        taken = {name for names in spec[:-2] for name in names}
        spec[self.columns] = tuple(name for name in spec[self.columns] if name not in taken)
        spec[self.contracted] = None
        return NamedSharding(_mesh(x, w), PartitionSpec(*(names or None for names in spec)))

    def definition(self, *operands: Array) -> list[Array]:
        whole = functools.partial(_in_xla, self, Place(None))
        return sharded_by_xla(whole, self.sharding(operands))(*operands)

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        """Tracing the definition would take longer than compiling the kernel."""

        def typed(*arrays: Array) -> list[Array]:
            x, w, picks = self.structure.unflatten(arrays)
            shape = list(jnp.broadcast_shapes(x.values.shape, w.values.shape, np.shape(picks)))
            if picks is not None:
                shape[-3] = 1
            shape[self.contracted] = 1
            sharding = self.sharding(arrays)
            explicit = sharding if sharding.mesh.explicit_axes else None
            varying = sum((array != array).sum(dtype=np.float32) for array in arrays)
            return [jnp.broadcast_to(varying, shape, out_sharding=explicit)]

        return traced_types(typed, *operands)

    def batched(
        self, operands: Sequence[Array], axes: Sequence[int | None]
    ) -> tuple["Matmul", Sequence[Array], int]:
        def in_front(array: Array, axis: int | None) -> Array:
            return array[None] if axis is None else jnp.moveaxis(array, axis, 0)

        def joined(side: Coded) -> Coded:
            length = next((a.shape[0] for a in jax.tree.leaves(side) if a.shape[0] != 1), 1)
            side = jax.tree.map(lambda a: jnp.broadcast_to(a, (length, *a.shape[1:])), side)
            return dataclasses.replace(side, blocks=(1, *side.blocks))

        x, w, picks = self.structure.unflatten(map(in_front, operands, axes))
        return *Matmul.of(joined(x), joined(w), picks, self.transposed, self.of_derivatives), 0

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Any], results: Sequence[Array]
    ) -> list[Array]:
        moving, terms = moving_tangents(tangents), []
        if 0 in moving and operands[0].dtype == np.float32:
            terms.append(self.times_weights(moving.pop(0), operands, results[0]))
        if moving:
            terms += defined_tangents(self, operands, moving)
        return [functools.reduce(jnp.add, terms)]

    def times_weights(self, x: Array, operands: Sequence[Array], result: Array) -> Array:
        """The tangent of the `result` from that of a float `x`, which is the same job on that."""
        # Inside `shard_map` this makes it vary as the result does, so that its cotangent is summed.
        x = x * jnp.ones_like(result, shape=()) if jax.typeof(x).sharding.mesh.manual_axes else x
        return primitive.bind(self, self.of_derivatives, x, *operands[1:])[0]

    def cotangent(self, result: Array, x: ShapedArray, *others: Array) -> Array:
        """That of `x`, from the same codes along their other axis. No floats of them are made."""
        rows, w, picks = self.structure.unflatten([result, *others])
        blocks = [1] * result.ndim
        blocks[self.columns] = result.shape[self.columns]
        rows = dataclasses.replace(rows, blocks=tuple(blocks))
        job, operands = Matmul.of(rows, w, picks, not self.transposed, self.of_derivatives)
        (each,) = primitive.bind(job, self.of_derivatives, *operands)
        repeated = [axis for axis, n in enumerate(x.shape) if n == 1]
        return as_typed(each.sum(repeated, keepdims=True), x)


def _mesh(x: Coded, w: Coded) -> Any:
    left, right = (jax.typeof(side.values).sharding.mesh for side in (x, w))
    return right if left.empty else left
