"""The map and row kernels in the interpreter, which also detects races and stray accesses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import SCHEMES, assert_same, bfloat16, sample
from benchmarks.reference.chains import CHAINS, assert_close
from tests.support.interpreter import interpreted
from tests.support.random_shapes import draw
from tests.support.rows import WIDTHS, awkward_rows, slow_unless

f32 = np.float32


def run(function, *args):
    with interpreted():
        return ops.fuse(function, implementation="pallas")(*args)


@pytest.mark.parametrize(
    ("name", "width"),
    [slow_unless(width in (1076, 14336), name, width) for name in CHAINS for width in WIDTHS],
)
@pytest.mark.sampled
def test_chain(rng, name, width):
    chain = CHAINS[name]
    args = chain.sample(rng, 5 if width < 4096 else 2, width)
    assert_close(run(chain.function, *args), chain.reference(*args))


@pytest.mark.parametrize("name", ["add_norm_quantize", "softmax"])
def test_chain_on_awkward_rows(rng, name):
    chain = CHAINS[name]
    args = chain.sample(rng, 9, 200)
    args[0] = awkward_rows(rng, 200, bfloat16)
    assert_close(run(chain.function, *args), chain.reference(*args))


def assert_quantized(actual, expected):
    """Bit for bit in the interpreter. A GPU divides approximately."""
    (assert_close if jax.default_backend() == "gpu" else assert_same)(actual, expected)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("codes", "asymmetric", "width", "dtype"),
    [
        *((*scheme, 1076, "bfloat16") for scheme in SCHEMES),
        *(slow_unless(width == 50257, "int8", False, width, "float32") for width in WIDTHS),
        ("uint8", True, 11008, "float16"),
        ("int8", True, 1, "float32"),
    ],
)
def test_dynamic_quantize(rng, codes, asymmetric, width, dtype):
    x = awkward_rows(rng, width, dtype)
    options = {"asymmetric": asymmetric, "dtype": codes}
    with interpreted():
        result = ops.dynamic_quantize(x, implementation="pallas", **options)
    assert_quantized(result, oracle.dynamic_quantize(x, **options))


@pytest.mark.parametrize(("codes", "asymmetric", "size"), [(*SCHEMES[3], 128), (*SCHEMES[2], 32)])
def test_groups_alone_and_in_a_chain(rng, codes, asymmetric, size):
    x, gain = awkward_rows(rng, 384, f32), sample(rng, (384,), f32)
    options = {"asymmetric": asymmetric, "dtype": codes, "group_size": size}
    with interpreted():
        alone = ops.dynamic_quantize(x, implementation="pallas", **options)
    assert_quantized(alone, oracle.dynamic_quantize(x, **options))
    chained = run(lambda x, gain: ops.dynamic_quantize(ops.mul(x, gain), **options), x, gain)
    scaled = oracle.elementwise("mul", x, gain)
    assert_quantized(chained, oracle.dynamic_quantize(scaled, **options))


@pytest.mark.sampled
@pytest.mark.parametrize("parameters", [(), (136,), (9, 1)], ids=["static", "columns", "rows"])
def test_quantize_and_dequantize(rng, parameters):
    def round_trips(quantize, dequantize, x, scale, offset):
        codes = [quantize(x, scale, offset, dtype=dtype) for dtype in oracle.CODE_RANGES]
        return codes, [dequantize(values, scale, offset, dtype=bfloat16) for values in codes]

    x = awkward_rows(rng, 136, f32)
    scale = np.asarray(rng.uniform(0.01, 0.1, parameters), f32)
    offset = np.asarray(rng.integers(-9, 9, parameters), np.int8)
    results = run(functools.partial(round_trips, ops.quantize, ops.dequantize), x, scale, offset)
    assert_quantized(results, round_trips(oracle.quantize, oracle.dequantize, x, scale, offset))


def three_sweeps(x, gain, shift):
    """Exact on small whole numbers, so one element counted twice or missed shows."""
    y = x * gain + shift
    centred = y - y.max(-1, keepdims=True)
    return y, centred.sum(-1), centred + centred.sum(-1, keepdims=True), shift * 2


def one_map(x, gain, shift):
    return x * gain + shift, shift * 2


@pytest.mark.sampled
@pytest.mark.parametrize("function", [three_sweeps, one_map])
@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1), (1, 4099), (131, 3), (37, 24), (5, 257), (2, 9001)],
        *(slow_unless(False, s) for s in [(300, 2), (3, 33), (19, 136), (6, 2056), (1, 30004)]),
    ],
    ids=str,
)
def test_ragged_rows_and_columns(rng, function, shape):
    args = [rng.integers(-9, 10, s).astype(f32) for s in (shape, shape[1:], (shape[0], 1))]
    assert_same(run(function, *args), function(*args))


@pytest.mark.parametrize(
    "shapes", [[(3, 1, 40), (5, 40), (3, 5, 1)], [(2, 3, 2, 9), (3, 1, 9), (2, 1, 2, 1)]], ids=str
)
def test_broadcasting_over_several_axes(rng, shapes):
    args = [rng.integers(-9, 10, shape).astype(f32) for shape in shapes]
    assert_same(run(three_sweeps, *args), three_sweeps(*args))


def test_many_inputs(rng):
    def total(*terms):
        return sum(terms).sum(-1)

    terms = list(rng.integers(-9, 10, (40, 2, 70)).astype(f32))
    assert_same(run(total, *terms), total(*terms))


def test_vmap_and_gradient(rng):
    x, gains = (rng.integers(-9, 10, shape).astype(f32) for shape in [(3, 2, 40), (40, 2)])
    rows = ops.fuse(lambda x, gain: (x * x * gain).sum(-1), implementation="pallas")
    with interpreted():
        total, gradient = jax.value_and_grad(lambda x: jax.vmap(rows, 1)(x, gains).sum())(x)
    assert_same((total, gradient), ((x * x * gains.T).sum(), 2 * x * gains.T))


def test_an_empty_batch():
    fused = ops.fuse(lambda x: x.sum(-1), implementation="pallas")
    with interpreted():
        assert jax.vmap(fused)(np.ones((0, 3, 8), f32)).shape == (0, 3)


def test_a_captured_array_is_no_constant_bound(rng):
    x, floor = sample(rng, (2, 8), f32), jnp.asarray([-300.0, 300.0] * 4)
    codes = run(jax.jit(lambda x: jnp.maximum(x, floor).astype(np.int8)), x)
    assert_same(codes, oracle.cast(np.maximum(x, np.asarray(floor)), np.int8))


@pytest.mark.slow
def test_random_functions():
    kernels = 0
    for seed in range(24):
        function, arrays = draw(seed)
        try:
            results = run(functools.partial(function, jnp), *arrays)
        except ops.UnsupportedError:
            continue
        kernels += 1
        assert_same(results, function(np, *arrays))
    assert kernels > 8
