"""GPTQ: rounding a matrix term by term, while later terms make up for the errors of earlier ones.

The scales are fixed first, by least squares weighted with each input's energy. So the terms can be
taken from the largest input down, and the groups stay where they are.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.formats import FLOAT32
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.coded import Coded
from jax_ops._ops import dynamic
from jax_ops._ops.quantized_array import QuantizedArray, blocks, parts
from jax_ops._ops.scheme import Scheme
from jax_ops._ops.weights.calibration import Moments

_BLOCK = 32  # terms between two products with all the earlier errors
# What is added to each input's energy, as fractions of its own and of the median one. A mean would
# be that of the few huge activations that language models have.
_OWN, _MEDIAN = 0.02, 0.1


def quantized(
    x: Array, scheme: Scheme, backend: Backend | None, moments: Moments, done: Callable[[int], Any]
) -> QuantizedArray:
    """A matrix that has no moments keeps its nearest codes. `done` counts the weights."""
    varying = (*moments.stack, *moments.contracted)
    energies = np.ones([n if axis in varying else 1 for axis, n in enumerate(x.shape)], FLOAT32)
    matrices = []
    for place, sums in moments.sums.items():
        at = {axis: slice(i, i + 1) for axis, i in zip(moments.stack, place, strict=True)}
        index = tuple(at.get(axis, slice(None)) for axis in range(x.ndim))
        if (energy := _damped(np.diagonal(sums))).any():
            np.fill_diagonal(sums, energy)
            energies[index] = energy.reshape(energies[index].shape)
            matrices.append((index, sums))
    nearest = dynamic.quantized(x, scheme, backend, jnp.asarray(energies))
    whole = Coded(*parts(jax.device_get(nearest)), blocks(nearest))
    floats, codes, left = np.asarray(x), np.array(whole.values), x.size
    for index, sums in matrices:
        codes[index] = _rounded(floats[index], _matrix(whole, index), sums, moments.contracted)
        done(codes[index].size)
        left -= codes[index].size
    done(left)
    values = jax.device_put(codes, nearest.values.sharding if nearest.values.committed else None)
    return dataclasses.replace(nearest, values=values)


def _matrix(stack: Coded, index: tuple[slice, ...]) -> Coded:
    """One matrix of a stack on the host. Slicing in JAX would compile for each position."""

    def part(array: np.ndarray) -> np.ndarray:
        for axis, at in enumerate(index):
            if at.start is not None and array.shape[axis] > 1:
                array = array.take([at.start // stack.block(axis)], axis)
        return array

    scale, offset, divisor = jax.tree.map(part, (stack.scale, stack.offset, stack.divisor))
    return Coded(stack.values[index], scale, offset, divisor, stack.blocks)


def _damped(energy: np.ndarray) -> np.ndarray:
    typical = np.median(energy[energy > 0]) if energy.any() else 0
    return (energy * (1 + _OWN) + _MEDIAN * typical).astype(FLOAT32)


@jax.jit(static_argnums=3)
def _rounded(x: Array, nearest: Coded, sums: Array, contracted: tuple[int, ...]) -> Array:
    """The codes of one matrix, whose axes lie as the leaf's do."""
    front, depth = range(len(contracted)), len(sums)
    order = jnp.argsort(-jnp.diagonal(sums))
    spare = -depth % _BLOCK

    def as_terms(array: Array) -> Array:
        array = jnp.moveaxis(jnp.broadcast_to(array, x.shape), contracted, front)
        return jnp.pad(array.astype(FLOAT32).reshape(depth, -1)[order], ((0, spare), (0, 0)))

    whole = nearest.with_whole_scale().spread(range(x.ndim))
    terms = jax.tree.map(as_terms, (x, whole.values, whole.scale, whole.offset))
    feedback = jnp.pad(_feedback(sums[order][:, order]), (0, spare))
    codes = _in_turn(feedback, terms, nearest.values.dtype)[jnp.argsort(order)]
    shape = jnp.moveaxis(x, contracted, front).shape
    return jnp.moveaxis(codes.reshape(shape), front, contracted).astype(nearest.values.dtype)


def _feedback(sums: Array) -> Array:
    """How much of the error of each earlier term is added to a term.

    With `sums = R @ R.T` and R upper triangular, that is a column of R over its diagonal element.
    """
    size = jnp.sqrt(jnp.diagonal(sums))
    root = jnp.linalg.cholesky((sums / size[:, None] / size[None])[::-1, ::-1])[::-1, ::-1]
    root *= size[:, None]
    return jnp.tril((root / jnp.diagonal(root)[None]).T, -1)


def _in_turn(feedback: Array, terms: Any, dtype: np.dtype) -> Array:
    """The codes as float32. A term has weights, and their nearest codes, steps and offsets."""

    def add_up(row: Array, errors: Array) -> Array:
        return jnp.matmul(row, errors, precision=lax.Precision.HIGHEST)

    def one(errors: Array, own: Any) -> tuple[Array, Array]:
        position, row, earlier, (weights, nearest, step, offset) = own
        wanted = weights + earlier + add_up(row, errors)
        codes = xla.code(xla.position(wanted, step, offset), dtype).astype(FLOAT32)
        codes = jnp.where((abs(step) > 0) & jnp.isfinite(wanted), codes, nearest)
        error = weights - (codes if offset is None else codes - offset) * step
        return errors.at[position].set(jnp.where(jnp.isfinite(error), error, 0.0)), codes

    def block(errors: Array, own: Any) -> tuple[Array, Array]:
        start, rows, terms = own
        within = lax.dynamic_slice_in_dim(rows, start, _BLOCK, 1)
        each = lax.iota(np.int32, _BLOCK), within, add_up(rows, errors), terms
        new, codes = lax.scan(one, jnp.zeros_like(terms[0]), each)
        return lax.dynamic_update_slice_in_dim(errors, new, start, 0), codes

    in_blocks = jax.tree.map(lambda a: a.reshape(-1, _BLOCK, a.shape[1]), (feedback, terms))
    starts = np.arange(0, len(feedback), _BLOCK, dtype=np.int32)
    return lax.collapse(lax.scan(block, jnp.zeros_like(terms[0]), (starts, *in_blocks))[1], 0, 2)
