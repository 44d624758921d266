"""The compiled map and row kernels, run thread by thread in the emulator."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.gpu.offline import Case, spec
from benchmarks.reference import oracle
from benchmarks.reference.arrays import SCHEMES, assert_same, sample
from benchmarks.reference.chains import CHAINS, assert_close
from tests.support.gpu import compiler, emulator
from tests.support.rows import awkward_rows, in_one_kernel, specs, with_reductions

pytestmark = pytest.mark.slow

# Rows in part of a warp, in a warp, in a block's registers, in shared memory, and read again.
SHAPES = [(70, 7), (13, 1076), (3, 4096), (2, 11008), (1, 50257)]
QUANTIZED = [
    (*scheme, width, dtype)
    for scheme, dtype in zip(SCHEMES, ["bfloat16", "float16", "float32"] * 2, strict=False)
    for _, width in SHAPES
]


def quantizer(codes, asymmetric):
    return functools.partial(ops.dynamic_quantize, dtype=codes, asymmetric=asymmetric)


FUNCTIONS = {
    **{
        f"{name}{shape}": (chain.function, chain.specs(*shape))
        for name, chain in CHAINS.items()
        for shape in SHAPES
    },
    **{str(case): (quantizer(*case[:2]), [spec((9, case[2]), case[3])]) for case in QUANTIZED},
    "product": (lambda x: ops.sub(ops.mul(x, 0.1), 2.0), [spec((5001,), "float32")]),
    "huge": (with_reductions, specs(2**20 + 1, 4104, "bfloat16")),
}
CASES = {name: Case(in_one_kernel(fn), arrays) for name, (fn, arrays) in FUNCTIONS.items()}


@pytest.fixture(scope="module")
def compiled():
    compiler.require()
    return compiler.compile_cases(f"{__name__}:CASES", "sm_90a")


def result_types(name):
    function, arrays = FUNCTIONS[name]
    return jax.tree.leaves(jax.eval_shape(function, *arrays))


def emulate(code, name, *arrays):
    results = [sample(np.random.default_rng(1), x.shape, x.dtype) for x in result_types(name)]
    blocks = range(code.launches[0]["blocks"])
    emulator.run(code, blocks, *(arrays[i] for i in code.operands), *results)
    return results


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_gives_numpys_result(compiled, rng, chain, shape):
    name, arrays = f"{chain}{shape}", CHAINS[chain].sample(rng, *shape)
    assert_close(emulate(compiled[name], name, *arrays), CHAINS[chain].reference(*arrays))


@pytest.mark.parametrize("case", QUANTIZED, ids=str)
def test_dynamic_quantize_gives_the_oracles_bits(compiled, rng, case):
    codes, asymmetric, width, dtype = case
    x = awkward_rows(rng, width, dtype)
    expected = oracle.dynamic_quantize(x, asymmetric=asymmetric, dtype=codes)
    assert_same(emulate(compiled[str(case)], str(case), x), expected)


def test_a_product_is_rounded_before_the_sum(compiled, rng):
    x = sample(rng, 5001, "float32")
    assert_same(emulate(compiled["product"], "product", x), x * np.float32(0.1) - 2)


def test_the_last_block_of_a_huge_array_reads_its_last_byte(compiled):
    types = *CASES["huge"].specs, *result_types("huge")
    arrays = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in types]
    code = compiled["huge"]
    highest = emulator.run(code, [code.launches[0]["blocks"] - 1], *arrays)
    assert [highest[i] for i in range(3)] == [x.nbytes - 1 for x in arrays[:3]]


def test_each_barrier_between_two_reductions_is_needed(compiled, rng):
    name, arrays = "softmax(3, 4096)", CHAINS["softmax"].sample(rng, 3, 4096)
    ptx = compiled[name].ptx
    *needed, _last = re.finditer(r"bar\.sync %\w+, 128;", ptx)
    assert len(needed) == 3
    for barrier in needed:
        without = ptx[: barrier.start()] + ptx[barrier.end() :]
        with pytest.raises(emulator.Fault, match="no barrier"):
            emulate(dataclasses.replace(compiled[name], ptx=without), name, *arrays)
