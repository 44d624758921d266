"""4-bit codes, the block formats, integer offsets, blocks of a matrix and short groups."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import NEWER_FORMATS, assert_same, mode_for, named, sample
from tests.support.matmul import assert_matmul
from tests.support.programs import generated_kernels
from tests.support.rows import awkward_rows, slow_unless

f32 = np.float32
every_format = pytest.mark.parametrize("options", NEWER_FORMATS, ids=named)
BLOCKS = list(oracle.BLOCK_FORMATS)


def check(x, implementation=None, wrap=lambda f: f, **options):
    def both(x):
        q = ops.dynamic_quantize(x, implementation=implementation, **options)
        return q, ops.fake_quantize(x, implementation=implementation, **options)

    with mode_for(x.dtype):
        q, restored = wrap(both)(x)
        assert_same(q, oracle.dynamic_quantize(x, **options))
        assert_same([restored, q.dequantize(x.dtype)], [oracle.round_trip(x, **options)] * 2)
    return q


def grouped(options, size):
    return options if options["dtype"] in BLOCKS else {**options, "group_size": size}


@every_format
@pytest.mark.parametrize(
    "dtype", [slow_unless(d == "bfloat16", d) for d in ("bfloat16", "float16", "float32")]
)
@pytest.mark.sampled
def test_zero_tiny_huge_and_broken_groups(rng, options, dtype, implementation):
    x = awkward_rows(rng, 64, dtype)
    restored = np.asarray(check(x, implementation, **grouped(options, 32)).dequantize())
    assert not restored[1].any() and np.isfinite(restored[[5, 8], 32:]).all()
    assert np.isnan(restored[[5, 8], :16]).all() and np.isnan(restored[6:8, -16:]).all()


@pytest.mark.sampled
@every_format
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        slow_unless(True, (77, 10), 0, "float32"),
        slow_unless(False, (5, 77), -1, "float16"),
        slow_unless(False, (2, 64, 3), 1, "float64"),
        slow_unless(False, (7,), 0, "bfloat16"),
        slow_unless(False, (0, 64), 1, "float32"),
    ],
)
def test_any_axis_and_a_short_last_group(rng, options, shape, axis, dtype):
    check(sample(rng, shape, dtype), None, jax.jit, axis=axis, **grouped(options, 32))


@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn"])
@pytest.mark.parametrize(("shape", "axis"), [((5, 7), 1), ((3, 9001), 1), ((4, 6), None)])
def test_rows_that_start_within_a_byte(rng, dtype, shape, axis):
    check(sample(rng, shape, f32), axis=axis, dtype=dtype)


@pytest.mark.parametrize(
    ("axis", "size"), [((0, 1), (8, 16)), (None, 8), ([1, 0], np.array([8, 16])), ((0, 1), (1, 99))]
)
@pytest.mark.sampled
def test_blocks_of_a_matrix(rng, axis, size, implementation):
    x = sample(rng, (20, 40), f32)
    check(x, implementation, axis=axis, group_size=size, dtype="float8_e4m3fn")


def test_a_short_group_has_its_own_scale():
    column = np.repeat(f32([127, 254, 508]), [32, 32, 16])[:, None]
    q = ops.dynamic_quantize(column, 0, group_size=32)
    assert q.scale.tolist() == [[1], [2], [4]]
    assert_same(q.dequantize(), column)


def test_an_integer_offset_keeps_zero():
    q = ops.dynamic_quantize(f32([[-1, 0, 0, 2.5]]), dtype="uint8", integer_offset=True)
    assert (q.offset.tolist(), q.values.tolist()) == ([[73]], [[0, 73, 73, 255]])
    assert q.dequantize()[0, 1:3].tolist() == [0, 0]
    positive = ops.dynamic_quantize(f32([1, 2, 3]), dtype="uint4", integer_offset=True)
    assert (positive.offset.tolist(), positive.values.tolist()) == ([0], [5, 10, 15])


def test_symmetric_int4_uses_every_code():
    q = ops.dynamic_quantize(f32([-7.5, -6.5, 0.5, 1.5, 7.5]), dtype="int4")
    assert (q.scale.tolist(), q.values.tolist()) == ([1], [-8, -6, 0, 2, 7])


def test_a_power_of_two_is_rounded_up_so_that_nothing_clips(implementation):
    above = np.nextafter(f32(448 * 2**10), f32(np.inf))
    for name, largest, expected in [
        ("mxfp4", [6, 6.5, 7, 0, np.inf], [127, 128, 128, 0, 255]),
        ("mxfp8", [448 * 2**10, above, 448 * 2.0**-127], [137, 138, 0]),
    ]:
        x = np.pad(f32(largest)[:, None], [(0, 0), (0, 31)])
        q = check(x, implementation, dtype=name)
        assert np.asarray(q.scale).view(np.uint8).ravel().tolist() == expected
    assert q.dequantize()[2, 0] == f32(448 * 2.0**-127)


def test_nvfp4_follows_its_rule_and_a_zero_array_stays_zero():
    x = np.repeat(f32([6 * 448 * 4, 6 * 4, 1e-3]), 16)
    q = ops.dynamic_quantize(x, dtype="NVFP4")
    assert (q.scale.tolist(), q.divisor.tolist()) == ([448, 1, 0], [0.25])
    assert q.dequantize()[::16].tolist() == [6 * 448 * 4, 24, 0]
    assert not ops.dynamic_quantize(0 * x, dtype="nvfp4").dequantize().any()


def test_static_4_bit_codes_saturate_and_take_nan_for_zero():
    x = f32([np.nan, np.inf, -100, 2.5, 5])
    expected = {
        "int4": [0, 7, -8, 2, 5],
        "uint4": [0, 15, 0, 2, 5],
        "float4_e2m1fn": [0, 6, -6, 2, 4],
    }
    for dtype, codes in expected.items():
        assert_same(ops.quantize(x, 1, dtype=dtype), f32(codes).astype(dtype))


@pytest.mark.sampled
@every_format
def test_under_vmap_each_slice_is_an_array_of_its_own(rng, options):
    x, options = sample(rng, (4, 3, 40), f32), grouped(options, 32)
    mapped = jax.vmap(functools.partial(ops.dynamic_quantize, **options), 1, 2)
    restored = jax.jit(lambda x: mapped(x).dequantize())(x)
    slices = [oracle.round_trip(x[:, i], **options) for i in range(3)]
    assert_same(restored, np.stack(slices, 2))


@every_format
@pytest.mark.sampled
def test_in_a_chain(rng, options, implementation):
    """NVFP4 needs a pass over the whole array first, so only the default takes it, in parts."""
    x, options = sample(rng, (40, 128), "bfloat16"), grouped(options, 32)
    backend = None if options["dtype"] == "nvfp4" else implementation

    def chain(x):
        q = ops.dynamic_quantize(ops.add(x, x), **options)
        return q, q.dequantize(x.dtype)

    def back(q):
        return ops.neg(q.dequantize(x.dtype))

    q, restored = ops.fuse(chain, implementation=backend)(x)
    assert_same(q, oracle.dynamic_quantize(x + x, **options))
    assert_same(restored, oracle.round_trip(x + x, **options))
    assert_same(ops.fuse(back, implementation=backend)(q), -np.asarray(restored))


@every_format
@pytest.mark.sampled
def test_in_the_product(rng, options):
    x, w = sample(rng, (3, 80), f32), sample(rng, (80, 6), f32)
    w = ops.dynamic_quantize(w, 0, **grouped(options, 32))
    rows = ops.dynamic_quantize(x, dtype=w.dtype if "float8" in w.dtype.name else "int8")
    assert_matmul(ops.quantized_matmul(x, w), rows, w)
    rows = ops.dynamic_quantize(x, **grouped(options, 24))
    assert_matmul(ops.quantized_matmul(rows, w), rows, w)


def test_a_product_of_blocks_that_are_short_both_ways(rng):
    x = ops.dynamic_quantize(sample(rng, (5, 20), f32), None, group_size=(2, 16), asymmetric=True)
    w = ops.dynamic_quantize(
        sample(rng, (12, 20), f32), None, group_size=8, dtype="float8_e4m3fn"
    ).T
    assert_matmul(ops.quantized_matmul(x, w), x, w)
    shifted = dataclasses.replace(w, offset=w.scale)
    assert_matmul(ops.quantized_matmul(x, shifted), x, shifted)


@pytest.mark.sampled
@every_format
@pytest.mark.parametrize("operator", [ops.dynamic_quantize, ops.fake_quantize])
def test_rows_take_one_kernel_and_next_to_no_workspace(native, operator, options):
    spec = jax.ShapeDtypeStruct((256, 4096), jnp.bfloat16)
    compiled = jax.jit(functools.partial(operator, **grouped(options, 32))).lower(spec).compile()
    assert generated_kernels(compiled) == 1 + (options["dtype"] == "nvfp4")
    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * 2 * spec.size


@every_format
def test_the_gradient_passes_straight_through(rng, options):
    x, cotangent = sample(rng, (2, 3, 40), f32)
    fake = functools.partial(ops.fake_quantize, **options)
    assert_same(jax.jit(lambda x: jax.vjp(fake, x)[1](cotangent))(x), cotangent)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": "mxfp6"}, ops.DTypeError, "float4_e2m1fn.*'mxfp8', 'mxfp4', 'nvfp4'"),
        ({"dtype": "uint4"}, ops.ArgumentError, "no negative codes"),
        ({"dtype": "mxfp4", "asymmetric": True}, ops.ArgumentError, "mxfp4 is symmetric only"),
        ({"dtype": "float8_e5m2", "integer_offset": True}, ops.ArgumentError, "integer_offset"),
        ({"dtype": "mxfp4", "group_size": 16}, ops.ArgumentError, "groups of 32"),
        ({"dtype": "nvfp4", "axis": None}, ops.ArgumentError, "single axis"),
        ({"group_size": (2, 2)}, ops.ArgumentError, r"one length for each.*axis=\(0, 1\)"),
        ({"group_size": (2, 0), "axis": None}, ops.ArgumentError, "positive"),
        ({"integer_offset": "yes"}, ops.ArgumentError, "True or False"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        ops.dynamic_quantize(np.ones((4, 32), f32), **options)


def test_a_block_format_takes_no_given_scale():
    with pytest.raises(ops.ArgumentError, match="makes its own scales"):
        ops.quantize(np.ones(32, f32), 1.0, dtype="mxfp4")
