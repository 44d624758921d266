"""Huge arrays, many threads, many calls and few cores. These need about 12 GB of memory."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("native")]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and CPU affinity")

ROWS, WIDTH = 2**19 + 3, 4096  # 12,288 elements more than 2^31


def huge(head, tail):
    """`head` in every row but the last few, which lie past element 2^31 and are `tail`."""

    def build(head, tail):
        rows = jnp.broadcast_to(head, (ROWS, WIDTH))
        return jax.lax.dynamic_update_slice(rows, tail, (ROWS - len(tail), 0))

    return jax.jit(build)(head, tail)


def assert_rows(actual, head, tail):
    """`actual` is `huge(head, tail)`, at every 1009th row and at the end."""
    actual = np.asarray(actual)
    sampled = actual[: -len(tail) : 1009]
    assert_same(sampled, np.broadcast_to(head, sampled.shape))
    assert_same(actual[-len(tail) :], tail)


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_reductions_past_2_to_the_31_elements(rng, implementation):
    head, tail = rng.integers(-50, 50, WIDTH, np.int8), sample(rng, (3, WIDTH), np.int8)
    x, distinct = huge(head, tail), np.vstack([head, tail])
    assert_rows(ops.reduce_max(x, 1, implementation=implementation), head.max(), tail.max(1))
    assert_same(ops.reduce_min(x, 0, implementation=implementation), distinct.min(0))
    assert_same(ops.reduce_max(x, implementation=implementation), distinct.max())


def test_a_cast_and_quantisation_past_2_to_the_31_elements(rng):
    head, tail = sample(rng, WIDTH, "bfloat16"), sample(rng, (3, WIDTH), "bfloat16")
    x = huge(head, tail)
    assert_rows(ops.cast(x, "int8"), oracle.cast(head, "int8"), oracle.cast(tail, "int8"))
    assert_same(ops.reduce_absmax(x, 0), oracle.reduce("absmax", np.vstack([head, tail]), 0))
    coded = ops.dynamic_quantize(x, asymmetric=True)
    expected = (oracle.dynamic_quantize(rows, asymmetric=True) for rows in (head, tail))
    for actual, *parts in zip(jax.tree.leaves(coded), *expected, strict=True):
        assert_rows(actual, *parts)


def test_generated_kernels_past_2_to_the_31_elements(rng):
    head, tail = rng.integers(-50, 50, WIDTH, np.int8), sample(rng, (3, WIDTH), np.int8)
    x, top = huge(head, tail), max(head.max(), tail.max())

    def below(x):
        return x - x.max(-1, keepdims=True)

    assert_rows(ops.fuse(below, implementation="native")(x), below(head), below(tail))
    as_one_row = ops.fuse(below, implementation="native")(x.ravel())
    assert_rows(np.asarray(as_one_row).reshape(x.shape), head - top, tail - top)
    del as_one_row
    assert_rows(ops.neg(x), -head, -tail)


def test_eight_threads_call_and_plan_at_once():
    shared = ops.plan(ops.dynamic_quantize, jax.ShapeDtypeStruct((512, 1024), np.float32))

    def work(seed):
        rng = np.random.default_rng(seed)
        for rows in range(500, 510):
            x = sample(rng, (512, 1024), np.float32)
            assert_same(shared(x), oracle.dynamic_quantize(x))
            assert_same(ops.reduce_max(x[:rows], 0), x[:rows].max(0))
            own = ops.plan(lambda x: ops.reduce_min(x, 1), x[: rows - seed])
            assert_same(own(x[: rows - seed]), x[: rows - seed].min(1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@on_linux
def test_memory_is_flat_over_100000_calls():
    small, threaded = jnp.ones((4, 64)), jnp.ones((256, 1024))
    plan = ops.plan(ops.dynamic_quantize, small)

    def calls(count):
        out = plan(small)
        for _ in range(count // 4):
            out = plan(small, out=out)
            results = ops.reduce_max(threaded, 0), ops.dynamic_quantize(small), ops.add(small, 1)
            jax.block_until_ready(results)

    calls(4000)
    before = resident_bytes()
    calls(100_000)
    assert resident_bytes() - before < 2 * 2**20  # 21 bytes a call


@on_linux
def test_memory_is_flat_over_2000_distinct_programs():
    x = jnp.ones((4, 64))

    def programs(numbers):
        for n in numbers:
            result = ops.fuse(lambda x, n=n: x * n, implementation="native")(x)
            assert np.asarray(result)[0, 0] == n
        jax.clear_caches()
        return resident_bytes(), len(Path("/proc/self/maps").read_text().splitlines())

    before = programs(range(500))
    after = [programs(range(start, start + 500)) for start in range(500, 2500, 500)][-1]
    assert after[0] - before[0] < 4 * 2**20  # half a page for each program
    assert after[1] - before[1] < 100


DIGEST = """
import hashlib, os, sys
if sys.argv[1] == "one":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import jax, numpy as np, jax_ops as ops
from benchmarks.reference.chains import CHAINS
chain = CHAINS["add_norm_quantize"]
x, *rest = chain.sample(np.random.default_rng(0), 2051, 4100, np.float32)
x[::3] *= 0
x[5, 7], x[2000, 7] = np.nan, -np.nan
results = [ops.reduce_max(array, axis) for array in (x, x[::3]) for axis in (0, 1, None)]
results += [ops.dynamic_quantize(x, axis, asymmetric=True) for axis in (0, 1)]
results += [ops.fuse(chain.function)(x, *rest)]
results += [ops.quantized_matmul(x[:256], ops.dynamic_quantize(x[6:512].T, 0))]
print([hashlib.sha256(np.asarray(leaf).tobytes()).hexdigest() for leaf in jax.tree.leaves(results)])
"""


@on_linux
def test_one_core_and_many_give_the_same_bits():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is only one core")
    one, many = (
        subprocess.check_output([sys.executable, "-c", DIGEST, n], cwd=Path(__file__).parents[1])
        for n in ("one", "many")
    )
    assert one == many
