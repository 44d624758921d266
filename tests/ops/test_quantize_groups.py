"""`quantize` and `dequantize` with given scales for groups."""

import functools

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from tests.support.errors import for_each_element
from tests.support.meshes import explicit

f32 = np.float32


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "axis", "size", "given"),
    [
        ((5, 77), 1, 32, 32),
        ((192, 64), 0, 128, (128, 1)),
        ((2, 64, 3), 1, 32, (None, 32, 1)),
        ((20, 40), (0, 1), 16, 16),
        ((12, 12), (0, 1), (8, 6), (8, 6)),
        ((4, 20), 1, 32, 32),
        ((0, 64), 1, 32, 32),
    ],
)
def test_they_agree_with_the_array_and_with_fake_quantize(rng, shape, axis, size, given):
    x = sample(rng, shape, f32)
    q = ops.dynamic_quantize(x, axis, dtype="int4", group_size=size, integer_offset=True)
    codes = ops.quantize(x, q.scale, q.offset, dtype="int4", group_size=given)
    each = (for_each_element(p, q).astype(f32) for p in (q.scale, q.offset))
    assert_same(codes, oracle.quantize(x, *each, dtype="int4"))
    assert_same(ops.dequantize(q.values, q.scale, q.offset, group_size=given), q.dequantize())
    fake = ops.fake_quantize(x, axis, dtype="int4", group_size=size, scale=q.scale, offset=q.offset)
    assert_same(ops.dequantize(codes, q.scale, q.offset, group_size=given), fake)


def test_parameters_broadcast_against_the_groups_and_get_gradients():
    codes, scale = np.full((2, 5), 3, np.int8), f32([1, 2])
    for size in (3, (1, 3)):
        assert ops.dequantize(codes, scale, 1, group_size=size).tolist() == [[2, 2, 2, 4, 4]] * 2
    total = jax.grad(lambda s: ops.dequantize(codes, s, group_size=3).sum())
    assert total(scale).tolist() == [18, 12]


def test_powers_of_two_down_to_the_smallest(rng):
    x = sample(rng, (3, 40), f32)
    x[1], x[2] = 0, 448 * 2.0**-127
    q = ops.dynamic_quantize(x, dtype="mxfp8")
    assert_same(ops.quantize(x, q.scale, dtype=q.dtype, group_size=32), q.values)
    assert_same(ops.dequantize(q.values, q.scale, group_size=32), q.dequantize())


@pytest.mark.slow
def test_under_vmap_and_on_a_mesh(rng):
    x = sample(rng, (8, 72), f32)
    q = ops.dynamic_quantize(x, group_size=32, scale_dtype="float16")
    coded = functools.partial(ops.quantize, group_size=32)
    assert_same(jax.vmap(coded)(x, q.scale), q.values)
    assert_same(coded(explicit.by_rows(x), explicit.by_rows(q.scale)), q.values)
    with pytest.raises(ops.ShapeError, match="each device holds"):
        coded(explicit.by_columns(x), q.scale)


@pytest.mark.parametrize(
    ("counts", "size", "error", "words"),
    [
        ((4, 2), None, ops.ShapeError, "pass group_size"),
        ((4, 2), 16, ops.ShapeError, "^quantize: 64 values in groups of 16 need 4 scales"),
        ((4, 64), (1, 32), ops.ShapeError, "need 2 scales"),
        ((4, 2), (32,), ops.ShapeError, "one length for each axis"),
        ((1, 4, 2), 32, ops.ShapeError, "one length for each axis"),
        ((4, 1), (1, 0), ops.ArgumentError, "positive"),
        ((4, 2), 32.0, ops.ArgumentError, "integer"),
    ],
)
def test_scales_that_do_not_fit(counts, size, error, words):
    with pytest.raises(error, match=words):
        ops.quantize(np.ones((4, 64), f32), np.ones(counts, f32), group_size=size)


def test_a_target_has_no_groups():
    with ops.target("A2"), pytest.raises(ops.JaxOpsError, match="not groups"):
        ops.dequantize(np.ones((4, 64), np.int8), np.ones((4, 2), np.float16), group_size=32)
