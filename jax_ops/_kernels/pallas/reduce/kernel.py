"""Max, min and absmax of [outer, reduced, inner] as a Mosaic GPU kernel.

Where the result has too few elements to occupy the GPU, the reduced axis is split among blocks and
a second launch reduces their results. There are no atomics, so every run gives the same bits.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import fragmented_array as layouts
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ops._errors import UnsupportedError
from jax_ops._kernels import compat
from jax_ops._kernels.pallas.buffers import on_own_buffers
from jax_ops._kernels.pallas.reduce import tiling as reduce_tiling
from jax_ops._kernels.pallas.reduce.tiling import THREADS, WARP, Axis, Tiling
from jax_ops._kernels.xla.reduce import Kind

_PARAMETERS = plgpu.CompilerParams(
    # Every layout is given, and Warpgroup semantics cannot infer the reduced ones.
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    # The kernel reads nothing that it writes.
    unsafe_no_auto_barriers=True,
)


def reduce(x: Array, kind: Kind) -> Array:
    """[outer, reduced, inner] to [outer, inner]."""
    # Routing has seen the whole array, and this may be a shard with other factors.
    if reason := reduce_tiling.refusal(x.shape):
        raise UnsupportedError(f"reduce_{kind}: implementation 'pallas' cannot run: {reason}.")
    outer, reduced, inner = x.shape
    if reduced == 1:
        return (abs(x) if kind == "absmax" else x).reshape(outer, inner)
    if x.dtype == jnp.bool_:
        # Mosaic reads bools as packed bits, and XLA cannot bitcast its bytes.
        return reduce(x.astype(jnp.uint8), kind) != 0
    if (pieces := reduce_tiling.pieces(reduced)) > 1:
        partial = reduce(x.reshape(outer * pieces, reduced // pieces, inner), kind)
        return reduce(partial.reshape(outer, pieces, inner), kind)
    partial = launch(x, kind)
    if len(partial) > 1:
        partial = reduce(partial.reshape(1, len(partial), outer * inner), kind)
    return partial.reshape(outer, inner)


def launch(x: Array, kind: Kind) -> Array:
    """One kernel: the results of each split of the reduced axis, stacked."""
    tiling = reduce_tiling.choose(x.shape, x.dtype.itemsize)
    if x.shape[2] == 1:
        x = x.reshape(x.shape[:2])  # vectors lie along the last axis
    kernel = plgpu.kernel(
        functools.partial(_body, tiling, kind),
        out_type=jax.ShapeDtypeStruct((tiling.reduced.blocks, len(x), *x.shape[2:]), x.dtype),
        # Only one grid axis may pass 65535 blocks, so there is only one.
        grid=(tiling.blocks,),
        grid_names=("block",),
        kernel_name=f"reduce_{kind}",
        compiler_params=_PARAMETERS,
    )
    return on_own_buffers(kernel, x)


def _body(tiling: Tiling, kind: Kind, x_ref: Any, out_ref: Any) -> None:
    outer, reduced, inner = tiling.outer, tiling.reduced, tiling.inner
    rest, inner_block = _divmod(lax.axis_index("block"), inner.blocks)
    outer_block, split = _divmod(rest, reduced.blocks)
    kept = [_own_tiles(outer, outer_block), _own_tiles(inner, inner_block)][: x_ref.ndim - 1]
    targets = list(itertools.product(*kept))
    # The kept axes that a tile has on either side of the reduced one.
    before, after = ([axis] if axis.tile > 1 else [] for axis in (outer, inner))
    combine = jnp.minimum if kind == "min" else jnp.maximum

    def load(target: Sequence[Any], start: Any, along: Axis) -> Array:
        tile = x_ref.at[(target[0], pl.ds(start, along.tile), *target[1:])]
        values = compat.load_in_layout(tile, _layout([*before, along, *after]))
        values = values.astype(_register_dtype(values.dtype))
        return lax.abs(values) if kind == "absmax" else values

    def finish(values: Array) -> Array:
        across_threads = jnp.min if kind == "min" else jnp.max
        return across_threads(values.astype(out_ref.dtype), len(before))

    head = tiling.head(outer_block, x_ref.shape[1])

    def step(number: Any) -> list[Array]:
        starts = [head + start for start in reduced.starts(split, number)]
        tiles = [[load(target, start, reduced) for start in starts] for target in targets]
        return [functools.reduce(combine, loaded) for loaded in tiles]

    def accumulate(number: Array, best: list[Array]) -> list[Array]:
        return list(map(combine, best, step(number)))

    best = step(0)
    if reduced.steps > 1:
        best = lax.fori_loop(np.int32(1), np.int32(reduced.steps), accumulate, best)
    for target, values in zip(targets, best, strict=True):
        if tiling.realigned:
            # Less than two vectors were trimmed from either end of the row.
            ends = [load(target, start, Axis(WARP, WARP)) for start in (0, x_ref.shape[1] - WARP)]
            values = functools.reduce(combine, ends, finish(values).astype(values.dtype))
        compat.store_to_global(out_ref.at[(split, *target)], finish(values))


def _divmod(index: Array, divisor: int) -> tuple[Array, Array]:
    return lax.div(index, np.int32(divisor)), lax.rem(index, np.int32(divisor))


def _own_tiles(axis: Axis, block: Array) -> list[Any]:
    return [pl.ds(start, axis.tile) if axis.tile > 1 else start for start in axis.own_starts(block)]


def _register_dtype(dtype: np.dtype) -> np.dtype:
    """Mosaic has no 8-bit max, and its packed 16-bit integer max does not assemble for sm_80."""
    narrow_integer = jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4
    return np.dtype(np.int32) if narrow_integer else dtype


def _layout(axes: Sequence[Axis]) -> Any:
    """One vector of a tile per thread. The lanes of a warp go to the last axes first."""
    lanes: list[int] = []
    for axis in reversed(axes):
        lanes.insert(0, min(axis.threads, WARP // math.prod(lanes)))
    warps = math.prod(axis.threads for axis in axes) // math.prod(lanes)
    per_warp = tuple(n * axis.vector for n, axis in zip(lanes, axes, strict=True))

    def dims(stop: int, spare: int) -> tuple[Any, ...]:
        return (*[layouts.Replicated(spare)] * (spare > 1), *range(stop - len(axes), stop))

    # The tile becomes [warps on each axis..., lanes on each axis..., vector].
    layout = layouts.TiledLayout(
        layouts.Tiling((tuple(axis.tile for axis in axes), per_warp, (axes[-1].vector,))),
        warp_dims=dims(-1 - len(axes), THREADS // WARP // warps),
        lane_dims=dims(-1, WARP // math.prod(lanes)),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)
