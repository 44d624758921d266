"""The product's sums stay in range where those of the dequantised operands do, in any setting."""

import functools
import re

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.gpu.offline import Case, spec
from benchmarks.reference.arrays import assert_same, named, sample
from benchmarks.reference.oracle import exactly
from tests.support.gpu import compiler
from tests.support.matmul import E4M3, E5M2, UINT8, WEIGHTS, assert_matmul, coded
from tests.support.rows import slow_unless

f32 = np.float32
TOP = np.finfo(f32).max
weight_only = functools.partial(ops.quantized_matmul, activations="float")
natively = functools.partial(weight_only, implementation="native")


def test_a_huge_value_times_a_zero_weight_is_zero(native):
    w = ops.dynamic_quantize(np.repeat(f32([[0], [1]]), 64, 1), 0, dtype=E4M3)
    np.testing.assert_allclose(natively(f32([[2e36, 1]]), w), 1, 2**-22)


@pytest.mark.parametrize("rows", [6, slow_unless(False, 30)])
@pytest.mark.parametrize(
    "options", [slow_unless(i in (0, 2, 6), o) for i, o in enumerate(WEIGHTS)], ids=named
)
def test_rows_of_any_magnitude(native, rng, options, rows):
    """The codes are far larger than the first weights, and far smaller than the second."""

    def check(x, w):
        w = ops.dynamic_quantize(w, 0, **options)
        left, right = x.astype(float), exactly(w)
        error = abs(np.asarray(natively(x, w)) - left @ right)
        assert (error <= (99 + 3) * 2.0**-24 * (abs(left) @ abs(right))).all()

    x = abs(sample(rng, (rows, 99), f32)) / 4 + 1
    near_one = 1 + sample(rng, (99, 64), f32) * 1e-6  # whose offsets are huge
    huge = x * np.resize(f32([3e37, 1e33, 1, 1e-20, 0]), (rows, 1))
    huge[2, -1] = TOP
    check(huge, near_one * f32(1e-4))
    is_small = np.arange(99) % 8 > 0
    check(x * is_small * f32(2e-38), near_one * np.where(is_small, f32(1e25), f32(1e30))[:, None])


@pytest.mark.parametrize("backend", ["xla", "native"])
def test_weights_that_saturate_leave_the_others_alone(native, backend):
    """Many rows have their weights dequantised, and 4 times 2^126 is no float32."""
    w = np.ones((64, 64), f32)
    w[0], w[:32, 5] = TOP, np.inf
    w, x = ops.dynamic_quantize(w, 0, dtype="mxfp4"), np.zeros((26, 64), f32)
    x[:, 40], x[1, 0] = 3, 0.5
    expected = np.full((26, 64), 3, f32)
    expected[1], expected[:, 5] = TOP / 2, np.nan
    assert_same(weight_only(x, w, implementation=backend), expected)


def test_rows_that_saturate_leave_the_others_alone(native):
    x, w = np.ones((26, 64), f32), np.ones((64, 64), f32)
    x[:, 0], w[:32] = TOP, 0
    x, w = (ops.dynamic_quantize(*each, dtype="mxfp8") for each in [(x, 1), (w, 0)])
    assert_same(ops.quantized_matmul(x, w, implementation="native"), np.full((26, 64), 32, f32))


def everything(x, w, offset, fp8):
    """Each kind of dot that the product makes, and those of its derivatives."""

    def results(x, scale):
        plain = ops.QuantizedArray(w, scale)
        rows = ops.dynamic_quantize(jax.lax.stop_gradient(x), **UINT8)
        product = functools.partial(ops.quantized_matmul, implementation="xla")
        return [
            product(x, plain),
            product(x, plain, activations="per_group"),
            product(x, plain, activations="float"),
            product(rows, ops.QuantizedArray(w, scale, offset)),
            product(x, ops.QuantizedArray(fp8, scale)),
        ]

    found, pull_back = jax.vjp(results, x, offset)
    return found, pull_back(found), jax.jvp(results, (x, offset), (x, offset))[1]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "precision", ["F16_F16_F16", *(slow_unless(False, p) for p in ("bfloat16", "highest"))]
)
def test_the_default_precision_changes_no_dot(precision):
    def dots():
        types = spec((3, 64), f32), spec((64, 8), "int8"), spec((1, 8), f32), spec((64, 8), E5M2)
        text = jax.jit(lambda *a: everything(*a)).lower(*types).as_text()
        return re.findall(r"dot_general .*?(contracting_dims.*)", text)

    plain = dots()
    with jax.default_matmul_precision(precision):
        assert dots() == plain != []


def test_a_long_integer_sum_is_exact_at_a_low_default_precision(rng):
    x, w = coded(rng.uniform(0.5, 1, (2, 8192)), 1), coded(rng.uniform(0.5, 1, (8192, 4)), 0)
    with jax.default_matmul_precision("F16_F16_F16"):
        assert_matmul(ops.quantized_matmul(x, w, implementation="xla"), x, w)


def at_low_precision(x, values, scale):
    with jax.default_matmul_precision("F16_F16_F16"):
        return ops.quantized_matmul(x, ops.QuantizedArray(values, scale))


CASES = {
    "product": Case(
        at_low_precision, [spec((64, 256), f32), spec((256, 128), "int8"), spec((1, 128), f32)]
    )
}


@pytest.mark.thorough
def test_a_gpu_sums_in_integers_at_a_low_default_precision():
    compiler.require()
    hlo = compiler.compile_cases(f"{__name__}:CASES", "sm_90a")["product"].hlo
    # XLA may split K, whose parts are then a first axis.
    assert re.search(r"s32\[(\d+,)?64,128\].* (dot|custom-call)\(", hlo)
    assert "f16[" not in hlo
