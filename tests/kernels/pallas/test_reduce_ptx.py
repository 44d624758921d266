"""The compiled reduction kernels, run thread by thread in the emulator."""

import dataclasses
import functools
import math

import numpy as np
import pytest

from benchmarks.gpu import offline
from benchmarks.reference import arrays as support
from benchmarks.reference import oracle
from jax_ops._kernels.pallas.reduce import tiling as reduce_tiling
from jax_ops._kernels.pallas.reduce.tiling import LONGEST_AXIS
from tests.support.gpu import compiler, emulator

pytestmark = pytest.mark.slow

# ([outer, reduced, inner], dtype, kind): every way to spread threads, and every dtype.
SMALL = [
    ((1, 2, 1), "float32", "max"),
    ((300, 7, 1), "bfloat16", "min"),
    ((70, 64, 1), "int8", "max"),
    ((2, 100, 1), "uint16", "min"),
    ((9, 768, 1), "float16", "absmax"),
    ((13, 1076, 1), "bfloat16", "max"),
    ((5, 1001, 1), "uint32", "max"),
    ((3, 11008, 1), "int32", "min"),
    ((9, 50257, 1), "bfloat16", "absmax"),
    ((17, 8231, 1), "uint8", "min"),
    ((2, 70001, 1), "float64", "max"),
    ((1, 5000, 3), "int16", "max"),
    ((1, 300, 1076), "float32", "absmax"),
    ((1, 40, 4096), "int8", "min"),
    ((1, 9, 257), "float16", "max"),
    ((3, 12, 128), "int64", "min"),
    ((37, 3, 6), "uint64", "max"),
    ((2, 17, 24), "float64", "absmax"),
]
# More than 2**32 bytes, and each axis at the longest that the kernel takes.
HUGE = [
    ((2**20, 4104, 1), "bfloat16", "max"),
    ((2**17 + 1, 50257, 1), "int8", "max"),
    ((LONGEST_AXIS, 12, 1), "float32", "max"),
    ((9, LONGEST_AXIS - 1, 1), "float32", "max"),
    ((2, 17, LONGEST_AXIS - 1), "float64", "max"),
]
TOO_WIDE = ((1, 17, 2 * LONGEST_AXIS + 1), "float32", "max")


def launch(x, kind):
    from jax_ops._kernels.pallas.reduce import kernel as reduce

    return reduce.launch(x, kind)


CASES = {
    str((shape, dtype, kind)): offline.Case(
        functools.partial(launch, kind=kind), [offline.spec(shape, dtype)]
    )
    for shape, dtype, kind in [*SMALL, *HUGE, TOO_WIDE]
}


@pytest.fixture(scope="module")
def compiled():
    compiler.require()
    return compiler.compile_cases(f"{__name__}:CASES", "sm_90a")


def tiling_and_output(shape, dtype):
    tiling = reduce_tiling.choose(shape, np.dtype(dtype).itemsize)
    return tiling, (tiling.reduced.blocks, shape[0], shape[2])


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_the_ptx_gives_the_oracles_result(compiled, rng, case):
    shape, dtype, kind = case
    tiling, output = tiling_and_output(shape, dtype)
    plain = support.sample(rng, shape, dtype)
    inputs = [plain]
    if dtype in support.FLOATS:
        for nan in (np.nan, -np.nan):
            inputs.append(plain.copy())
            inputs[-1].flat[rng.integers(plain.size, size=1 + math.prod(output) // 8)] = nan
    else:
        # Among many small integers, every slice would hold the type's extreme.
        inputs.append(plain // 4)
        limits = np.iinfo(dtype)
        spikes = rng.integers(plain.size, size=math.prod(output))
        inputs[-1] += np.array(limits.max // 4, dtype)
        inputs[-1].flat[spikes] = limits.max if kind == "max" else limits.min
    for x in inputs:
        partial = support.sample(rng, output, dtype)
        emulator.run(compiled[str(case)], range(tiling.blocks), x, partial)
        support.assert_same(oracle.reduce(kind, partial, 0), oracle.reduce(kind, x, 1))


def bytes_after_the_last_one_read(compiled, case):
    shape, dtype, _ = case
    tiling, output = tiling_and_output(shape, dtype)
    x, partial = (np.broadcast_to(np.zeros((), dtype), s) for s in (shape, output))
    highest = emulator.run(compiled[str(case)], [tiling.blocks - 1], x, partial)[0]
    return x.nbytes - 1 - highest


@pytest.mark.parametrize("case", HUGE, ids=str)
def test_the_last_block_of_a_huge_array_reads_its_last_byte(compiled, case):
    assert bytes_after_the_last_one_read(compiled, case) == 0


def test_addresses_wrap_in_a_shape_that_is_refused(compiled):
    assert reduce_tiling.refusal(TOO_WIDE[0])
    with pytest.raises(emulator.Fault):
        bytes_after_the_last_one_read(compiled, TOO_WIDE)


def test_the_emulator_faults_as_a_gpu_would(compiled):
    case = ((9, 768, 1), "float16", "absmax")
    code, x, result = compiled[str(case)], np.ones((9, 768), "float16"), np.ones(9, "float16")
    with pytest.raises(emulator.Fault, match="of 12288"):
        emulator.run(code, [0, 1], x[:8], result)
    skewed = dataclasses.replace(code, ptx=code.ptx.replace("+512]", "+514]"))
    with pytest.raises(emulator.Fault, match="misaligned"):
        emulator.run(skewed, [0], x, result)
