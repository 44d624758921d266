"""Backward kernels, cut rows, groups and searches: interpreted, compiled and emulated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.gpu.offline import Case, spec
from benchmarks.reference import oracle, pieces
from benchmarks.reference.arrays import assert_same, bfloat16, sample
from benchmarks.reference.chains import assert_close
from benchmarks.reference.pieces import ON_GPU, PIECES, assert_near, in_float64, norm_in_groups
from tests.support import random_rows
from tests.support.gpu import compiler
from tests.support.gpu.launches import Launches
from tests.support.interpreter import interpreted
from tests.support.rows import in_one_kernel, on_each_architecture, slow_unless

f32 = np.float32


def drawn(name, shape):
    return PIECES[name].sample(np.random.default_rng(0), *shape)


def both_ways(name, shape):
    return PIECES[name].both_ways(in_one_kernel)(*drawn(name, shape))


def in_groups(shape):
    return in_one_kernel(norm_in_groups)(*drawn("rms_norm", shape)[:2])


def expected_in_groups(shape):
    return pieces.expected_in_groups(*drawn("rms_norm", shape)[:2])


@pytest.mark.parametrize(
    ("name", "shape"),
    [slow_unless(s[1] == 200, name, s) for name in ON_GPU for s in [(19, 200), (3, 9000)]],
    ids=str,
)
@pytest.mark.sampled
def test_results_and_gradients_in_the_interpreter(name, shape):
    with interpreted():
        results = both_ways(name, shape)
    assert_near(results, PIECES[name].reference(*drawn(name, shape)))


def test_a_norm_and_then_its_groups_in_the_interpreter():
    with interpreted():
        results = in_groups((3, 768))
    assert_close(results, expected_in_groups((3, 768)))


def test_a_strided_slice_is_refused_by_name():
    piece = PIECES["interleaved_rope"]
    with pytest.raises(ops.UnsupportedError, match="strided slice"):
        compiler.lower(in_one_kernel(piece.function), *piece.specs(8, 256)[:-1])


@pytest.mark.slow
def test_random_functions_and_their_gradients():
    kernels = 0
    for seed in range(40):
        function, arrays = random_rows.draw(seed)
        plain = functools.partial(function, jnp)
        try:
            with interpreted():
                results, gradients = random_rows.pulled_back(in_one_kernel(plain))(*arrays)
        except ops.UnsupportedError:
            continue
        kernels += 1
        assert_same(results, function(np, *arrays))
        assert_near(gradients, in_float64(random_rows.pulled_back(plain), *arrays)[1])
    assert kernels > 12


WIDTHS = [768, 4096, 14336]
LARGE = {
    f"{name}-{width}": Case(piece.both_ways(in_one_kernel), piece.specs(8192, width))
    for name, piece in ON_GPU.items()
    for width in [*WIDTHS, *[32000, 50257] * (name == "cross_entropy")]
}
for width in WIDTHS:
    x = spec((8192, width), bfloat16)
    LARGE[f"groups-{width}"] = Case(in_one_kernel(norm_in_groups), [x, spec((width,), f32)])
    search = functools.partial(ops.reduce_argmax, axis=1, implementation="pallas")
    LARGE[f"argmax-{width}"] = Case(search, [x])
QUICK = ["layer_norm-4096", "cross_entropy-32000", "rope-4096", "groups-4096", "argmax-4096"]


@on_each_architecture(LARGE, QUICK, QUICK)
def test_compiles_to_one_pass_in_each_direction_with_no_spills(architecture, names):
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:LARGE", architecture, names)
    for name in names:
        code, directions = batch[name], 1 + (name.split("-")[0] in PIECES)
        assert (code.mosaic_kernels, code.spill_bytes) == (directions, 0), name
        if not name.startswith("shifted_gate"):  # XLA pads the cotangent for it
            assert code.passes == directions, name


def maths():
    x = sample(np.random.default_rng(0), (3, 128), f32)
    return in_one_kernel(_maths)(x)


def _maths(x):
    special = jax.scipy.special
    return abs(x) ** (x / 4), special.erf(x), special.erfc(x), jnp.log1p(abs(x)), jnp.expm1(x)


def ties(shape):
    return np.random.default_rng(0).integers(-40, 40, shape).astype(bfloat16)


def argmin(shape):
    return ops.reduce_argmin(ties(shape), 1, implementation="pallas")


# Rows in part of a warp, and with spare threads, in a block's registers, and in shared memory.
SHAPES = [(72, 24), (13, 200), (10, 4096), (2, 11008)]
CALLS = {
    **{f"{n}{s}": functools.partial(both_ways, n, s) for n in ON_GPU for s in SHAPES},
    **{f"argmin{s}": functools.partial(argmin, s) for s in SHAPES},
    **{f"groups{w}": functools.partial(in_groups, (2, w)) for w in (96, 4096, 11008)},
    "maths": maths,
}
LAUNCHES = Launches(CALLS)


@pytest.fixture(scope="module")
def emulate():
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:LAUNCHES", "sm_90a")
    return functools.partial(LAUNCHES.emulate, batch)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ON_GPU)
def test_results_and_gradients_in_the_emulator(emulate, name, shape):
    assert len(LAUNCHES.cases(f"{name}{shape}")) == 2
    assert_near(emulate(f"{name}{shape}"), PIECES[name].reference(*drawn(name, shape)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_argmin_in_the_emulator(emulate, shape):
    assert_same(emulate(f"argmin{shape}"), oracle.locate("min", ties(shape), 1).astype(np.int32))


@pytest.mark.slow
@pytest.mark.parametrize("width", [96, 4096, 11008])
def test_a_norm_and_then_its_groups_in_the_emulator(emulate, width):
    assert_close(emulate(f"groups{width}"), expected_in_groups((2, width)))


@pytest.mark.slow
def test_the_shared_maths_in_the_emulator(emulate):
    exact = in_float64(_maths, sample(np.random.default_rng(0), (3, 128), f32))
    assert_close(emulate("maths"), [x.astype(f32) for x in exact])


def test_only_a_step_of_the_function_itself_is_refused_under_grad():
    @jax.custom_vjp
    def double(x):
        return x + x

    double.defvjp(lambda x: (jnp.cbrt(8 * x * x * x), None), lambda _, g: (2 * g,))

    def lower(function):
        both = jax.value_and_grad(lambda x: in_one_kernel(function)(x).sum())
        return compiler.lower(both, spec((8, 128), f32))

    assert compiler.mosaic_calls(lower(lambda x: double(x) + x * x)) == 1
    with pytest.raises(ops.UnsupportedError, match="cbrt"):
        lower(lambda x: jnp.cbrt(x).max(-1))
