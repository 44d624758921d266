"""Reductions over all pairs as GPU kernels: interpreted, compiled and emulated."""

import functools

import jax
import pytest

import jax_ops as ops
from benchmarks.gpu.offline import Case
from benchmarks.reference.pieces import assert_near, in_float64
from tests.support import pairs
from tests.support.gpu import compiler
from tests.support.gpu.launches import Launches
from tests.support.interpreter import interpreted
from tests.support.pairs import FORMULAS, INDICES, WAYS, clouds
from tests.support.rows import in_one_kernel, on_each_architecture, slow_unless

# One has a matmul beside its pairs, and one too many steps for each.
REFUSED = "mahalanobis", "network"
FUNCTIONS = {name: f for name, f in (FORMULAS | INDICES).items() if name not in REFUSED}
QUICK = ["logsumexp", "gravity", "argmin"]
SIZES = 22, 38


def way_of(name):
    return "forward" if name in INDICES else "grad of fuse"


def on_gpu(name, way=None):
    return WAYS[way or way_of(name)](in_one_kernel, FUNCTIONS[name])


def expected(name, arrays, way=None):
    return in_float64(WAYS[way or way_of(name)](jax.jit, FUNCTIONS[name]), *arrays)


@pytest.mark.parametrize("name", [slow_unless(name in QUICK, name) for name in FUNCTIONS])
@pytest.mark.sampled
def test_results_and_gradients_in_the_interpreter(name):
    for way in {"forward", way_of(name)}:
        with interpreted():
            results = on_gpu(name, way)(*clouds(*SIZES))
        assert_near(results, expected(name, clouds(*SIZES), way))


def test_long_coordinates_are_refused_with_the_limit():
    with pytest.raises(ops.UnsupportedError, match="64 coordinates, which are more than 16"):
        compiler.lower(on_gpu("product", "forward"), *pairs.types(500, 400, 64))


# A kernel with a sine or a cosine has a small stack frame, which counts as a spill.
WITH_SINES = "one dimension", "listed components"
LARGE = {name: Case(on_gpu(name), pairs.types(100_000, 90_000)) for name in FUNCTIONS}


@on_each_architecture(LARGE, QUICK[:1], QUICK)
def test_compiles_to_linear_memory_with_no_spills(architecture, names):
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:LARGE", architecture, names)
    for name in names:
        assert batch[name].mosaic_kernels, name
        assert batch[name].spill_bytes == 0 or name in WITH_SINES, name
        assert batch[name].temporary_bytes < 2**25, name


def _run(name, sizes):
    return on_gpu(name)(*clouds(*sizes))


# Rows in part of a warp, in a warp, and in a block.
EMULATED = [(name, sizes) for name in (*QUICK, "chamfer") for sizes in [SIZES, (5, 300)]]
EMULATED += [("logsumexp", (4, 2300))]
LAUNCHES = Launches({str(case): functools.partial(_run, *case) for case in EMULATED})


@pytest.mark.slow
def test_results_and_gradients_in_the_emulator():
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:LAUNCHES", "sm_90a")
    for name, sizes in EMULATED:
        assert LAUNCHES.cases(str((name, sizes)))
        assert_near(LAUNCHES.emulate(batch, str((name, sizes))), expected(name, clouds(*sizes)))
