"""A matmul as one FFI call of a generated kernel."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._kernels.cpu import calls, library
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.cpu.matmul import loops
from jax_ops._kernels.cpu.matmul.tiling import VECTORS, Problem, ceil_div, lanes_of
from jax_ops._kernels.formats import CODES, FLOAT32
from jax_ops._kernels.xla import matmul as xla
from jax_ops._kernels.xla.coded import Coded


def refusal(x: Coded, w: Coded) -> str | None:
    """Why there is no kernel for [..., K] by [..., K, N], or None."""
    codes, depth = w.values.dtype, x.values.shape[-1]
    word = 32 // jax.dtypes.itemsize_bits(codes)
    chunk = xla.chunk_length(x, w)
    if not (x.values.size and w.values.size):
        return "an array is empty"
    if x.offset is not None or x.values.dtype in (np.uint8, jnp.int4, jnp.uint4, jnp.float4_e2m1fn):
        return "the kernel takes rows of floats, or of 8-bit codes without an offset"
    if w.offset is not None and not CODES[codes].is_integer:
        return f"the kernel takes no offset beside {codes}"
    if chunk < depth and chunk % word and x.scale is not None:
        return f"the kernel needs groups of a multiple of {word} terms, and these have {chunk}"
    if chunk > xla.longest_sum(x, w):
        return f"a sum of {chunk} terms could overflow int32"
    return None


def drawback(columns: int) -> str | None:
    is_narrow = columns <= lanes_of(host.target())
    return f"{columns} columns leave the kernel's vectors mostly empty" if is_narrow else None


def _filled(x: Array, axis: int, length: int, value: int = 0) -> Array:
    padding = [(0, length - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return x if x.shape[axis] >= length else jnp.pad(x, padding, constant_values=value)


def _scaling_rows(x: Coded, w: Coded, k: int, picks: Array | None) -> tuple[Coded, Coded]:
    """A scale for each term and all columns, as a cache of V has, is cheaper to apply to `x`."""
    if x.scale is not None or w.offset is not None or w.block(k) > 1 or w.scale.shape[3 - k] > 1:
        return x, w
    scales = w.with_whole_scale().scale.reshape(len(w.scale), 1, -1)
    rows = x.values * (scales if picks is None else scales[picks])
    ones = jnp.ones((len(w.scale), 1, 1), FLOAT32)
    whole = Coded(w.values, ones, None, None, (1, *w.values.shape[1:]))
    return dataclasses.replace(x, values=rows), whole


def run(x: Coded, w: Coded, transposed: bool, picks: Array | None = None) -> Array:
    """[S, M, K] by [S, K, N], or by [S, N, K]. `x` has parameters for each row.

    With `picks` of [S], which must be in range, `w` has any number of matrices to pick from.
    The weights are copied only if they are narrower than a panel, or a row ends within a byte.
    """
    target = host.target()
    target = target.with_dot() if library.has_dot(target.instruction_set) else target
    lanes, (k, n) = lanes_of(target), (2, 1) if transposed else (1, 2)
    x, w = _scaling_rows(x, w, k, picks)
    stack, count, depth = x.values.shape
    columns, shape = w.values.shape[n], list(w.values.shape)
    shape[n] = max(columns, VECTORS * lanes)
    shape[2] += shape[2] * jax.dtypes.itemsize_bits(w.values.dtype) // 4 % 2

    x = x if x.scale is None else x.with_whole_scale()
    if w.divisor is not None and w.divisor.shape[1:] != (1, 1):
        w = w.with_whole_scale()
    block = shape[n] if w.scale.shape[n] == 1 else w.block(n)
    if block not in (1, shape[n]) and math.gcd(block, shape[n]) % lanes:  # a vector has two scales
        w, block = w.spread([n]), 1
    group = w.block(k) if w.block(k) < depth else shape[k]

    def whole(parameter: Array) -> Array:
        """Filled with 1, as E8M0 has no 0."""
        parameter = _filled(parameter, n, ceil_div(shape[n], block), 1)
        return _loadable(_filled(parameter, k, ceil_div(shape[k], group), 1))

    scale, offset = jax.tree.map(whole, (w.scale, w.offset))
    problem = Problem(
        stack,
        count,
        shape[k],
        shape[n],
        transposed,
        x.values.dtype,
        x.block(2) if x.block(2) < depth else shape[k],
        w.values.dtype,
        group,
        block,
        scale.dtype,
        None if offset is None else offset.dtype,
        w.divisor is not None,
        None if picks is None else len(w.values),
    )
    arrays = (
        _filled(x.values, 2, shape[k]),
        x.scale,
        _filled(_filled(w.values, 1, shape[1]), 2, shape[2]),
        scale,
        offset,
        None if w.divisor is None else w.divisor.astype(FLOAT32),
        picks,
    )
    kernel = loops.build(problem, target)
    types = [(spec.shape, spec.dtype) for spec in kernel.results]
    result, _ = calls.call("jax_ops_rows", jax.tree.leaves(arrays), types, kernel=kernel.content)
    return result[..., :columns]


def _loadable(parameter: Array) -> Array:
    """The kernel reads parameters of whole bytes, up to four."""
    if jax.dtypes.itemsize_bits(parameter.dtype) in (8, 16, 32):
        return parameter
    return parameter.astype(FLOAT32)
