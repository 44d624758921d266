"""The kernel's index arithmetic at real sizes, for all blocks at once, in int32."""

import math

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from jax_ops._kernels.pallas.reduce import tiling as reduce_tiling
from jax_ops._kernels.pallas.reduce.tiling import LONGEST_AXIS, THREADS, WARP

lengths = st.one_of(
    st.just(1),
    st.integers(1, 300),
    st.integers(1, 70_000),
    st.builds(lambda n, power: n << power, st.integers(1, 50), st.integers(0, 12)),
)


def assert_covers(starts, axis):
    """Aligned tiles that leave no gap and stay inside."""
    assert starts.dtype == np.int32
    starts = np.sort(starts, None)
    assert (starts[0], starts[-1] + axis.tile) == (0, axis.length)
    assert np.all(np.diff(starts) <= axis.tile)
    assert not np.any(starts % axis.vector)


@settings(max_examples=500)
@given(lengths, lengths, lengths, st.sampled_from([1, 2, 4, 8]))
@example(1, LONGEST_AXIS - 1, 1, 1)
@example(1, 2, LONGEST_AXIS - 16, 1)
def test_every_element_is_read_and_every_result_has_one_writer(outer, reduced, inner, itemsize):
    shape = (outer, reduced, inner)
    assume(reduced > 1 and not reduce_tiling.refusal(shape))
    tiling = reduce_tiling.choose(shape, itemsize)
    assert tiling.outer.threads * tiling.reduced.threads * tiling.inner.threads <= THREADS
    assert tiling.blocks <= max(1, math.prod(shape) // 128)

    for axis in (tiling.outer, tiling.inner):
        starts = np.stack(axis.own_starts(np.arange(axis.blocks, dtype=np.int32)))
        assert_covers(starts, axis)
        assert np.all(starts.max(0)[:-1] + axis.tile <= starts.min(0)[1:])
    axis = tiling.reduced
    assert_covers(np.stack(axis.starts(*np.indices((axis.blocks, axis.steps), np.int32))), axis)

    rows = np.arange(min(outer, 32), dtype=np.int32)
    head = tiling.head(rows, reduced)
    assert not np.any((rows.astype(np.int64) * reduced + head) % axis.vector)
    tail = reduced - head - axis.length
    if tiling.realigned:
        assert tiling.outer.span == 1
        assert 0 <= min(head.min(), tail.min()) <= max(head.max(), tail.max()) <= WARP
    else:
        assert (head, tail) == (0, 0)


@pytest.mark.parametrize(
    "shape", [(1, 2**26, 1), (8, 2**22, 1), (3, 10**7 + 1, 1), (1, 2**20, 64), (1, 8192, 4096)]
)
def test_few_results_still_give_every_multiprocessor_several_blocks(shape):
    assert reduce_tiling.choose(shape, 2).blocks >= 4 * 132
