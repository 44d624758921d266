"""`quantized_matmul` against NumPy's product of the dequantised operands."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import FLOATS, assert_same, mode_for, sample
from benchmarks.reference.oracle import exactly
from tests.support.matmul import E4M3, E5M2, UINT8, assert_matmul, coded, symmetric_matmul
from tests.support.rows import slow_unless

f32, f64 = np.float32, np.float64


@pytest.fixture
def x(rng):
    return sample(rng, (2, 4, 48), f32)


@pytest.fixture
def weights(rng):
    return sample(rng, (48, 6), f32)


@pytest.fixture
def w(weights):
    return coded(weights, 0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_symmetric_int8_matches_numpy_bit_for_bit(rng, w, dtype):
    x, bias = sample(rng, (2, 40, 48), dtype), sample(rng, 6, dtype)
    with mode_for(dtype):
        assert_same(ops.quantized_matmul(x, w, bias), symmetric_matmul(x, w, bias))


def test_transformations_change_no_bit(rng, x, w):
    bias = sample(rng, 6, f32)

    def layer(x):
        return ops.quantized_matmul(x, w, bias)

    expected = symmetric_matmul(x, w, bias)
    assert_same(jax.jit(lambda: layer(x))(), expected)
    assert_same(jax.vmap(jax.vmap(layer), 1, 1)(x), expected)
    assert_same(jax.lax.map(layer, x), expected)
    assert_same(ops.fuse(layer)(x), expected)


ASYMMETRIC = {"asymmetric": True}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("left", "right"),
    [
        (ASYMMETRIC, {}),
        ({}, ASYMMETRIC),
        (ASYMMETRIC, UINT8),
        (UINT8, ASYMMETRIC),
        ({"axis": None}, {"axis": None}),
        ({"axis": (1, 2), **UINT8}, {"axis": None, **UINT8}),
        ({}, {"group_size": 16}),
        ({"group_size": 8, **UINT8}, {}),
        ({"group_size": 24, **ASYMMETRIC}, {"group_size": 16, **UINT8}),
        ({"dtype": E4M3}, {"dtype": E4M3}),
        ({"dtype": E5M2}, {"dtype": E4M3, "group_size": 12}),
        (UINT8, {"dtype": E5M2}),
        ({"dtype": E4M3}, ASYMMETRIC),
    ],
    ids=str,
)
def test_every_scheme_on_either_side(x, weights, left, right):
    x, w = coded(x + 2, **{"axis": -1, **left}), coded(weights - 1, **{"axis": 0, **right})
    assert_matmul(ops.quantized_matmul(x, w), x, w)


def test_scales_for_tiles_and_unsigned_codes_without_an_offset(rng):
    x = ops.QuantizedArray(sample(rng, (4, 12), "uint8"), rng.random((2, 3), f32))
    w = ops.QuantizedArray(
        sample(rng, (12, 6), "int8"), rng.random((2, 3), f32), sample(rng, (2, 3), "int8")
    )
    assert_matmul(ops.quantized_matmul(x, w), x, w)


@pytest.mark.parametrize(
    ("options", "codes"), [(UINT8, "int8"), ({"dtype": E4M3}, E4M3), ({"dtype": E5M2}, E5M2)]
)
def test_float_rows_take_the_code_type_of_the_weights(x, weights, options, codes):
    w = coded(weights, 0, **options)
    assert_matmul(ops.quantized_matmul(x, w), coded(x, -1, dtype=codes), w)


@pytest.mark.parametrize("case", ["sparse", "huge offsets", "huge and sparse"])
def test_offsets_do_not_cancel(rng, case):
    x, w = sample(rng, (4, 4096), f32), sample(rng, (4096, 8), f32)
    x = np.maximum(x - 9, 0) if case == "sparse" else 1e5 + x
    w = -1e4 + w if case == "huge offsets" else np.minimum(w + 9, 0)
    x, w = coded(x, -1, **ASYMMETRIC), coded(w, 0, **UINT8)
    assert case == "sparse" or abs(x.offset).min() > 1e5
    assert_matmul(ops.quantized_matmul(x, w), x, w)


@pytest.mark.parametrize(
    ("length", "offset", "groups"),
    [(131_071, None, 1), (131_072, None, 1), (300_007, None, 1), (2 * 33_027, 127.25, 2)],
)
def test_a_long_contraction_does_not_overflow(length, offset, groups):
    def lowest(shape, scales):
        offsets = None if offset is None else np.full(scales, offset, f32)
        return ops.QuantizedArray(np.full(shape, -128, np.int8), np.ones(scales, f32), offsets)

    x, w = lowest((2, length), (2, 1)), lowest((length, 3), (groups, 3))
    assert_matmul(ops.quantized_matmul(x, w), x, w)


KINDS = {
    "int8": {},
    "int8 with offsets": ASYMMETRIC,
    "uint8": UINT8,
    "bare uint8": None,
    "fp8": {"dtype": E4M3},
}


@pytest.mark.parametrize("left", KINDS)
@pytest.mark.parametrize("right", KINDS)
@pytest.mark.parametrize(
    ("size", "groups"),
    # One past what int32 holds for each number of offsets, and pieces of unequal length.
    [slow_unless(False, size, 1) for size in (33_025, 33_026, 65_793, 65_794, 131_072)]
    + [(131_075, 1), slow_unless(False, 65_795, 3)],
)
@pytest.mark.sampled
def test_every_mix_of_operands_across_the_ends_of_chunks(rng, left, right, size, groups):
    def operand(kind, axis):
        """Sparse, so that a wrong term is not lost among the others."""
        x = np.zeros((2, groups * size), f32)
        x[:, [0, size // 4, size // 2 - 1, size // 2, size // 2 + 1, -1]] = rng.random((2, 6)) + 1
        x = np.moveaxis(x, 1, axis)
        q = coded(x, axis, group_size=size, **(KINDS[kind] or {}))
        return ops.QuantizedArray(q.values.view(np.uint8), q.scale) if KINDS[kind] is None else q

    x, w = operand(left, 1), operand(right, 0)
    assert_matmul(ops.quantized_matmul(x, w), x, w)


def test_a_one_hot_row_times_its_transpose_is_one():
    row = np.eye(1, 50257, 7, dtype=f32)
    result = ops.quantized_matmul(coded(row, 1, **UINT8), coded(row.T, 0, **UINT8))
    np.testing.assert_allclose(result, 1, rtol=1e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize("options", [{}, UINT8, {"group_size": 16}, {"dtype": E4M3}], ids=str)
def test_weights_that_are_transposed_under_jit(rng, rows, options):
    x, table = sample(rng, (*rows, 64), f32), coded(sample(rng, (16, 64), f32), 1, **options)

    def tied(x, table):
        return ops.quantized_matmul(x, jax.tree.map(jnp.transpose, table))

    assert_same(jax.jit(tied)(x, table), tied(x, table))


@pytest.mark.parametrize(("left", "right"), [(1e36, 1e-29), (1e-29, 1e36), (1e-18, 1e-18)])
def test_rescaling_stays_in_range_when_the_result_does(x, weights, left, right):
    x, w = coded(abs(x) * f32(left), -1), coded(abs(weights) * f32(right), 0)
    assert_matmul(ops.quantized_matmul(x, w), x, w)


def test_float16_sums_beyond_its_range_are_rescaled_first():
    x, w = np.ones((1, 48), np.float16), coded(np.ones((48, 6), f32), 0)
    assert_same(ops.quantized_matmul(x, w), np.full((1, 6), 48, np.float16))


@pytest.mark.parametrize("options", [{}, {"group_size": 16, **UINT8}, {"dtype": E4M3}], ids=str)
def test_a_fault_spoils_its_row_or_column_and_no_other(x, weights, options):
    x[0, 1, 5], x[1, 2, 0], x[1, 3], weights[7, 4] = np.nan, np.inf, 0, -np.inf
    result = np.asarray(ops.quantized_matmul(x, coded(weights, 0, **options)))
    expected = np.zeros(result.shape, bool)
    expected[0, 1] = expected[1, 2] = expected[..., 4] = True
    assert_same(np.isnan(result), expected)
    assert not result[1, 3, :4].any()


@pytest.mark.parametrize(("rows", "columns"), [((), 6), ((0,), 6), ((3,), 0)])
def test_a_vector_and_empty_results(rng, rows, columns):
    x = sample(rng, (*rows, 48), f32)
    w = coded(sample(rng, (48, columns), f32), 0, group_size=16, **ASYMMETRIC)
    result = ops.quantized_matmul(x, w)
    assert result.shape == (*rows, columns)
    if result.size:
        assert_matmul(result, coded(x, -1), w)


def test_vmap_over_a_stack_of_weights(rng, x):
    stack = sample(rng, (2, 48, 6), f32)
    options = {"group_size": 16, **ASYMMETRIC}
    results = jax.vmap(ops.quantized_matmul)(x, coded(stack, 1, **options))
    for result, rows, weights in zip(results, x, stack, strict=True):
        assert_matmul(result, coded(rows, -1), coded(weights, 0, **options))


def test_other_forms_of_bias_and_dtype(rng, x, w):
    for bias in (2, 0.5, sample(rng, (4, 1), np.float16), [1.0] * 6):
        expected = symmetric_matmul(x, w, np.asarray(bias)).astype(np.float16)
        assert_same(ops.quantized_matmul(np.asfortranarray(x), w, bias, dtype="Float16"), expected)


@pytest.mark.parametrize("options", [{}, {"group_size": 16, **UINT8}, {"dtype": E4M3}], ids=str)
def test_gradients_pass_straight_through(rng, x, weights, options):
    w, bias = coded(weights, 0, **options), sample(rng, 6, f32)
    cotangent = sample(rng, (2, 4, 6), f32)
    _, pull_back = jax.vjp(lambda x, bias: ops.quantized_matmul(x, w, bias), x, bias)
    x_bar, bias_bar = pull_back(cotangent)
    np.testing.assert_allclose(x_bar, cotangent @ exactly(w).T, atol=2e-5)
    np.testing.assert_allclose(bias_bar, cotangent.sum((0, 1), f64), atol=1e-5)


def test_forward_mode_and_second_derivatives(x, w):
    row = x[0, 0].astype(np.float16)
    jacobian = jax.jit(jax.jacfwd(lambda x: ops.quantized_matmul(x, w)))(row)
    assert_same(jacobian, oracle.dequantize(w.values, w.scale, dtype=np.float16).T)
    hessian = jax.jit(jax.hessian(lambda x: (ops.quantized_matmul(x, w) ** 2).sum() / 2))(x[0, 0])
    np.testing.assert_allclose(hessian, exactly(w) @ exactly(w).T, atol=5e-5)


def test_scales_and_offsets_have_their_true_gradients(x, weights):
    w = coded(weights, 0, **ASYMMETRIC)

    def total(scale, offset):
        return ops.quantized_matmul(x, ops.QuantizedArray(w.values, scale, offset)).sum()

    scale_bar, offset_bar = jax.jit(jax.grad(total, (0, 1)))(w.scale, w.offset)
    rows = exactly(coded(x, -1)).sum((0, 1))
    np.testing.assert_allclose(scale_bar, rows @ exactly(w) / w.scale, rtol=1e-5)
    np.testing.assert_allclose(offset_bar, -rows.sum() * w.scale, rtol=1e-5)


def test_strict_settings(x, weights):
    w = coded(weights, 0, group_size=16, **UINT8)
    rows, bias = coded(x, -1, **ASYMMETRIC), np.ones(6, np.float16)
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        result = ops.quantized_matmul(rows, w)
        gradient = jax.grad(lambda x: ops.quantized_matmul(x, w, bias).sum())(x)
    assert_matmul(result, rows, w)
    np.testing.assert_allclose(gradient[0, 0], exactly(w).sum(1), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (lambda x, w: (x, w), ops.DTypeError, r"dynamic_quantize\(w, axis=0\)"),
        (lambda x, w: (x, coded(w, 1)), ops.ShapeError, r"dynamic_quantize\(w, axis=0\)"),
        (lambda x, w: (x, coded(w, 1, group_size=2)), ops.ShapeError, "axis=0"),
        (lambda x, w: (coded(x, 0), coded(w, 0)), ops.ShapeError, r"\(x, axis=-1\)"),
        (lambda x, w: (x[:, :3], coded(w, 0)), ops.ShapeError, r"\(4, 3\).*\(4, 4\)"),
        (lambda x, w: (x[0, 0], coded(w, 0)), ops.ShapeError, r"\[\.\.\., K\]"),
        (lambda x, w: (x, coded(np.stack([w] * 4), 1)), ops.ShapeError, "vmap"),
        (lambda x, w: (x.astype(np.int8), coded(w, 0)), ops.DTypeError, "x is int8"),
        (lambda x, w: (x.astype(f64), coded(w, 0)), ops.DTypeError, "64-bit"),
        (lambda x, w: (x, ops.QuantizedArray(w, w[:1])), ops.DTypeError, "values is float32"),
        (lambda x, w: (x, coded(w, 0), x[0, :3]), ops.ShapeError, "bias has shape"),
        (lambda x, w: (x, coded(w, 0), x[None]), ops.ShapeError, "bias has shape"),
        (lambda x, w: (x, coded(w, 0), np.ones(4, np.int32)), ops.DTypeError, "bias is int32"),
    ],
)
def test_bad_input_is_refused(rng, arguments, error, words):
    x, w = sample(rng, (2, 4, 4), f32)
    with pytest.raises(error, match=f"quantized_matmul: .*{words}"):
        ops.quantized_matmul(*arguments(x, w))


def compiled(rows, groups=1, asymmetric=False):
    spec = jax.ShapeDtypeStruct
    x = spec((rows, 4096), f32)
    w = ops.QuantizedArray(spec((4096, 4096), jnp.int8), spec((groups, 4096), f32))

    def layer(x, w):
        return ops.quantized_matmul(
            ops.dynamic_quantize(x, **UINT8) if asymmetric else x, w, implementation="xla"
        )

    return jax.jit(layer).lower(x, w).compile()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads what XLA:CPU compiled")
@pytest.mark.parametrize("options", [{}, {"groups": 32}, {"asymmetric": True}], ids=str)
def test_xla_neither_copies_nor_widens_the_weights(options):
    if options.get("asymmetric") and jax.__version_info__ < (0, 12, 1):
        pytest.skip("XLA:CPU widens the weights for a product with one row")
    program = compiled(64, **options)
    assert program.memory_analysis().temp_size_in_bytes < 4096 * 4096 // 4
    assert re.search(r"s32\[64,4096\]\S* dot\(", program.as_text())
