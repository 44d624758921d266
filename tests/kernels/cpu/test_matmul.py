"""The product's kernel for each processor, outside JAX and between unreadable pages."""

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, named, sample
from jax_ops._kernels.cpu import library
from jax_ops._kernels.cpu.llvm import targets
from jax_ops._kernels.cpu.matmul import call, loops
from jax_ops._kernels.cpu.matmul.tiling import Problem
from jax_ops._kernels.xla.coded import Coded
from jax_ops._ops.quantized_array import blocks, parts
from tests.support import guarded
from tests.support.matmul import ACTIVATIONS, E4M3, E5M2, WEIGHTS, as_multiplied, assert_matmul
from tests.support.rows import slow_unless

f32 = np.float32
# Rows, K and N: one band and several, tiles and panels that end short, and words that do.
SHAPES = [(1, 1090, 130), (7, 96, 257), (29, 577, 64), (3, 7, 5), (2, 320, 70)]


@pytest.fixture(params=["plain", "dot"])
def multiply(request, target, monkeypatch):
    """`call.run` on one matrix, with the kernel for `target` run in another process."""
    has_dot = request.param == "dot"
    is_emulated = target.architecture != targets.architecture()
    if has_dot and not is_emulated and not library.has_dot(target.instruction_set):
        pytest.skip(f"this processor has no integer dot for {target.instruction_set}")
    kernels, build = [], loops.build

    def run(_name, arrays, _types, kernel):
        alone, shared = guarded.run_image(kernels[-1], arrays, target)
        assert alone[0].tobytes() == shared[0].tobytes(), "threads changed a result"
        return alone

    def multiply(x, w, transposed):
        def side(q):
            has_scale = q.dtype != f32
            fields = parts(q) if has_scale else (q.values, None, None, None)
            return Coded(*fields, blocks(q)).with_axis(0)

        rows, weights = side(x), side(w.T if transposed else w)
        with monkeypatch.context() as patch:
            patch.setattr(call.host, "target", lambda: target)
            patch.setattr(call.library, "has_dot", lambda _: has_dot)
            patch.setattr(loops, "build", lambda *a: kernels.append(build(*a)) or kernels[-1])
            patch.setattr(call.calls, "call", run)
            return call.run(rows, weights, transposed)[0]

    return multiply


def cases():
    for i, options in enumerate(WEIGHTS):
        for j, activations in enumerate(ACTIVATIONS):
            for k, shape in enumerate(SHAPES[:3] if j else SHAPES):
                is_quick = j != 1 and k == (i + j) % 3
                if is_quick or (i + j + k) % 2:
                    name = f"{named(options)}-{activations}-{shape}"
                    marks = [] if is_quick else [pytest.mark.slow]
                    yield pytest.param(options, activations, shape, id=name, marks=marks)


@pytest.mark.parametrize(("options", "activations", "shape"), list(cases()))
@pytest.mark.sampled
def test_every_format_in_both_layouts(rng, multiply, options, activations, shape):
    rows, depth, columns = shape
    w = ops.dynamic_quantize(sample(rng, (depth, columns), f32), 0, **options)
    x = as_multiplied(sample(rng, (rows, depth), f32), w, activations)
    result = multiply(x, w, False)
    assert_matmul(result, x, w)
    assert_same(multiply(x, w, True), result)
    if x.dtype == np.int8:
        assert_same(result, ops.quantized_matmul(x, w, implementation="xla"))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        slow_unless((i + j) % 9 == 0, options, shape)
        for i, options in enumerate([*WEIGHTS, {"axis": 0, "group_size": 6}])
        for j, shape in enumerate([(1, 1091, 64), (7, 37, 257), (29, 577, 96)])
    ],
    ids=str,
)
def test_scales_that_change_within_a_word(rng, multiply, options, shape):
    rows, depth, columns = shape
    w = ops.dynamic_quantize(sample(rng, (depth, columns), f32), **options)
    x = as_multiplied(sample(rng, (rows, depth), f32), w, "float")
    for transposed in (False, True):
        assert_matmul(multiply(x, w, transposed), x, w)


@pytest.mark.sampled
@pytest.mark.parametrize("codes", ["int8", "uint8", "int4", "uint4", "float4_e2m1fn", E4M3, E5M2])
def test_every_code_has_its_value(multiply, codes):
    """NaN, infinity and the subnormal codes too."""
    values = np.uint8(np.arange(256) % 2 ** jax.dtypes.itemsize_bits(codes))
    w = ops.QuantizedArray(values.view(codes)[None], np.ones((1, 1), f32))
    expected = w.values.astype(f32) + 0
    for dtype in (f32, np.int8):
        x = ops.QuantizedArray(np.ones((1, 1), dtype), np.ones((1, 1), f32))
        np.testing.assert_array_equal(multiply(x, w, False), expected)


@pytest.mark.parametrize(
    ("codes", "extreme", "rows"),
    [
        ("int8", -128, 1),
        ("int8", 127, 25),
        ("uint8", 255, 1),
        ("int4", 7, 1),
        ("float4_e2m1fn", 6, 1),
    ],
)
def test_extreme_codes_do_not_saturate(multiply, codes, extreme, rows):
    x = ops.QuantizedArray(np.full((rows, 512), -128, np.int8), np.ones((rows, 1), f32))
    w = ops.QuantizedArray(np.full((512, 64), extreme, codes), np.ones((1, 1), f32))
    assert_same(multiply(x, w, True), np.full((rows, 64), -128 * 512 * extreme, f32))


@pytest.mark.parametrize("size", [(128, 128), slow_unless(False, (1000, 24))], ids=str)
@pytest.mark.parametrize("rows", [1, slow_unless(False, 300)])
def test_blocks_and_groups_longer_than_a_tile(rng, multiply, size, rows):
    w = ops.dynamic_quantize(sample(rng, (2100, 320), f32), (0, 1), group_size=size)
    x = as_multiplied(sample(rng, (rows, 2100), f32), w, "per_row")
    expected = ops.quantized_matmul(x, w, implementation="xla")
    assert_same([multiply(x, w, False), multiply(x, w, True)], [expected, expected])


def test_avx_vnni_compiles_to_its_own_encoding(native):
    """No processor here may run it. Its EVEX form, which starts with 0x62, would need AVX-512."""
    int8, float32 = np.dtype(np.int8), np.dtype(f32)
    problem = Problem(1, 1, 64, 64, True, int8, 64, int8, 64, 1, float32, None, False)
    code = loops.build(problem, targets.TARGETS["x86_64", "avx2"].with_dot()).content
    assert any(code[i] == 0xC4 and code[i + 3] == 0x50 for i in range(len(code) - 3))
