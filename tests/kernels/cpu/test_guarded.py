"""Generated kernels give NumPy's bits on every target, and touch nothing beside their buffers."""

import contextlib
import functools
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import NEWER_FORMATS, assert_same, bfloat16, named, sample
from benchmarks.reference.chains import CHAINS, assert_close
from benchmarks.reference.pieces import PIECES, assert_near
from jax_ops._kernels.cpu.rows import call
from jax_ops._kernels.frontend.frame import Inexpressible
from jax_ops._kernels.passes.elementary import trace_rows
from jax_ops._kernels.passes.shapes import Geometry
from tests.support import guarded, random_rows
from tests.support.random_chains import documented_sum, random_chain
from tests.support.rows import awkward_rows, slow_unless
from tests.support.strided import STRIDED

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the GNU linker's --wrap")
f32 = np.float32


@pytest.mark.parametrize("seed", [slow_unless(seed < 40, seed) for seed in range(300)])
@pytest.mark.sampled
def test_random_chains(x64, target, seed):
    chain = random_chain(seed)
    assert_same(guarded.run(chain.function, chain.operands, target), chain.expected)


@pytest.mark.parametrize("shape", [(37, 24), (3, 4099), (2, 2**17 + 9), (9, 2**17 + 9)], ids=str)
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.sampled
def test_the_chains_of_models(rng, target, name, shape):
    chain = CHAINS[name]
    operands = chain.sample(rng, *shape)
    assert_close(guarded.run(chain.function, operands, target), chain.reference(*operands))


@pytest.mark.parametrize("seeds", [slow_unless(i == 0, range(i, i + 12)) for i in (0, 12, 24, 36)])
def test_random_cuts_picks_and_column_reductions(target, seeds):
    kernels = 0
    for function, arrays in map(random_rows.draw, seeds):
        with contextlib.suppress(Inexpressible):
            results = guarded.run(functools.partial(function, jnp), arrays, target)
            assert_same(results, function(np, *arrays))
            kernels += 1
    assert kernels > 3


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["layer_norm", "interleaved_rope", "shifted_gate"])
def test_gradients(rng, target, name):
    piece = PIECES[name]
    arrays = piece.sample(rng, 70, 200)
    gradients = guarded.run(lambda *xs: piece.both_ways()(*xs)[1:], arrays, target)
    assert_near(gradients, piece.reference(*arrays)[1:])


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(2, 37, 3, 45), (1, 2500, 2, 31), (3, 9, 130, 5)], ids=str)
@pytest.mark.parametrize("name", STRIDED)
def test_strided_rows(rng, target, name, shape):
    x = rng.integers(-9, 10, shape).astype(f32)
    results = guarded.run(functools.partial(STRIDED[name], jnp), [x], target, strided=0)
    assert_same(results, STRIDED[name](np, x))


def test_strided_rows_are_summed_in_one_order_on_every_target(rng, target):
    x = sample(rng, (2100, 70), f32)
    tiles = [functools.reduce(np.add, x[i : i + 32]).astype(float) for i in range(0, len(x), 32)]
    segments = (functools.reduce(np.add, tiles[i : i + 32]) for i in range(0, len(tiles), 32))
    total = functools.reduce(np.add, segments).astype(f32)
    assert_same(guarded.run(lambda x: x.sum(0), [x], target, strided=0), total)


@pytest.mark.parametrize("shape", [(100, 70), (9000, 8), (70, 2**15 + 1)], ids=str)
def test_columns_are_summed_in_one_order_on_every_target(rng, target, shape):
    x = sample(rng, shape, f32)
    chunk = 256 if len(x) > 8192 else 32
    chunks = np.stack([functools.reduce(np.add, x[i : i + chunk]) for i in range(0, len(x), chunk)])
    assert_same(guarded.run(lambda x: x.sum(0), [x], target), jnp.sum(chunks, 0))


@pytest.mark.parametrize("width", [5, 33, 4096, 12_345, 2**18 + 1])
def test_a_sum_has_one_order_on_every_target_and_for_any_number_of_rows(rng, target, width):
    x = sample(rng, (20, width), f32)
    for rows in (x, x[:1]):
        total = guarded.run(lambda x: x.sum(-1, keepdims=True), [rows], target)
        assert_same(total, documented_sum(rows))


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(1, 2**22 + 3), (1031, 4096), (1031, 4100)], ids=str)
def test_results_that_are_written_past_the_cache(rng, target, shape):
    """The second run's buffers end at a page, so unless they fill it they are not aligned."""
    x = np.resize(sample(rng, 100_003, f32), shape)

    def function(x):
        return x - x.max(-1, keepdims=True), x.astype(bfloat16), x > 0

    assert_same(guarded.run(function, [x], target), function(x))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
@pytest.mark.parametrize("shape", [(3, 2), (131, 6), (5, 7), (2, 8194), (1, 2**17 + 2)], ids=str)
def test_4_bit_codes_are_read_and_written_two_to_a_byte(rng, target, shape, dtype):
    codes = rng.integers(16, size=shape, dtype=np.uint8).view(dtype)

    def function(codes):
        x = codes.astype(f32)
        return jnp.minimum(x, x.max(-1, keepdims=True) - 2).astype(dtype)

    def shifted(codes):
        return (codes[:, 1:].astype(f32) / 2).round().astype(dtype)

    for each in (function, shifted):
        assert_same(guarded.run(each, [codes], target), each(codes))


@pytest.mark.parametrize(("rows", "parts"), [(5, 2), (7, 3), (5, 6), (3, 8)])
def test_bytes_that_take_turns_in_part_of_a_vector(rng, target, rows, parts):
    x = 40 * sample(rng, (rows, parts + 1), f32)
    actual = guarded.run(lambda x: x[:, 1:].astype(np.int8), [x], target)
    assert_same(actual, oracle.cast(x[:, 1:], np.int8))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("width", [1, 2, 5, 16, 48, 300, 9000])
def test_extremes_of_16_bit_floats_keep_every_nan(rng, target, width, dtype):
    """Each pattern of bits lies in some row of the wider arrays."""
    x = np.resize(rng.permutation(2**16).astype(np.uint16), (min(2**16 // width + 1, 4000), width))
    x = x.view(dtype)
    x[1::2] = np.where(np.isnan(x[1::2].astype(f32)), np.array(-np.inf, dtype), x[1::2])
    x[3] = np.inf
    results = guarded.run(
        lambda x: (x.max(-1), x.min(-1), abs(x).max(-1), abs(x).min(-1)), [x], target
    )
    expected = [oracle.reduce(kind, y, -1) for y in (x, abs(x)) for kind in ("max", "min")]
    assert_same(results, expected)


@pytest.mark.sampled
@pytest.mark.parametrize("options", [o for o in NEWER_FORMATS if o["dtype"] != "nvfp4"], ids=named)
def test_each_format_that_is_one_kernel(rng, target, options):
    x = np.resize(awkward_rows(rng, 64, "bfloat16"), (150, 64))
    options = options | {"group_size": 32}

    def both(x):
        return ops.dynamic_quantize(x, **options), ops.fake_quantize(x, **options)

    expected = oracle.dynamic_quantize(x, **options), oracle.round_trip(x, **options)
    assert_same(guarded.run(both, [x], target), expected)


def test_functions_from_the_c_library(rng, target):
    x = sample(rng, (3, 37), f32) * f32([[1], [1e6], [1e30]])
    results = guarded.run(lambda x: (jnp.sin(x), jnp.arctan2(x, 2)), [x], target)
    wide = x.astype(float)
    assert_close(results, [oracle.cast(y, f32) for y in (np.sin(wide), np.arctan2(wide, 2))])


@pytest.mark.parametrize("beyond", [0, 1], ids=["input", "result"])
def test_the_pages_catch_one_element_too_many(target, beyond):
    """The kernel is made for 100 elements, and its header then gives one buffer 99."""
    program = trace_rows(jnp.negative, jax.ShapeDtypeStruct((1, 100), f32))
    kernel = call.build(Geometry(program, [(1, 100)]), target)
    header = np.frombuffer(kernel.content[:128], np.int64).copy()
    assert header[10 + 3 * beyond] == 400
    header[10 + 3 * beyond] = 396
    short = kernel._replace(content=header.tobytes() + kernel.content[128:])
    with pytest.raises(subprocess.CalledProcessError) as crash:
        guarded.run_image(short, [np.ones(99 + beyond, f32)], target)
    assert crash.value.returncode == -signal.SIGSEGV
