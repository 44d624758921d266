"""Generated code lives as long as its executable, in any process, and is never required."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, sample
from jax_ops._kernels.cpu.llvm import image
from tests.support.processes import python

pytestmark = pytest.mark.usefixtures("native")


def shifted(x, number):
    """A program of its own for each number. It takes NumPy arrays too."""
    return (x - x.max(-1, keepdims=True)) * np.float32(number)


def fused(number):
    return ops.fuse(lambda x: shifted(x, number), implementation="native")


def test_an_executable_outlives_every_cache(rng):
    x = sample(rng, (5, 70), np.float32)
    compiled = jax.jit(fused(3)).lower(x).compile()
    jax.clear_caches()
    image._machine_code.cache_clear()
    gc.collect()
    assert_same(fused(4)(x), shifted(x, 4))
    assert_same(compiled(x), shifted(x, 3))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_unmapped_with_its_executable():
    def mapped_code():
        jax.clear_caches()
        gc.collect()
        maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        ranges = [fields[0].split("-") for fields in maps if fields[1] == "r-xp" and not fields[5:]]
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)

    before = mapped_code()
    compiled = jax.jit(fused(5)).lower(np.ones((5, 70), np.float32)).compile()
    assert mapped_code() > before
    del compiled
    assert mapped_code() == before


@pytest.mark.thorough
def test_threads_compile_at_once(rng):
    x, start = sample(rng, (300, 1000), np.float32), threading.Barrier(8)

    def work(thread):
        start.wait()
        for number in (100, 101, *range(4 * thread, 4 * thread + 4)):
            assert_same(fused(number)(x), shifted(x, number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


CACHED = """
import sys, jax, numpy as np, jax_ops as ops
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
x = np.arange(800, dtype=np.float32).reshape(8, 100)
mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
for number in map(int, sys.argv[2:]):
    def function(x):
        return (x - x.max(-1, keepdims=True)) * number
    for placed in (x, sharded):
        result = ops.fuse(function, implementation="native")(placed)
        assert np.array_equal(result, function(x))
print(sum(hits))
"""


@pytest.mark.thorough
def test_the_persistent_cache_serves_a_new_process_the_right_kernel(tmp_path):
    """The second process meets the programs in another order, after one that is nearly alike."""
    first = python("-c", CACHED, tmp_path, "2", "3")
    assert (first.returncode, first.stdout) == (0, "0\n"), first.stderr
    second = python("-c", CACHED, tmp_path, "5", "3", "2")
    assert (second.returncode, second.stdout) == (0, "4\n"), second.stderr


WITHOUT = """
import importlib.resources, pathlib, sys
import jax, numpy as np
{removal}
import jax_ops as ops
from jax_ops._cli import info
def function(x):
    return x - x.max(-1, keepdims=True)
x = np.arange(2**18, dtype=np.float32).reshape(256, -1)
plan = ops.plan(ops.fuse(function), x)
assert (plan(x) == function(x)).all() and (ops.neg(x) == -x).all()
print(plan)
info.main()
"""
REMOVALS = {
    "llvmlite does not load": "sys.modules['llvmlite'] = None",
    "older than 0.45": "import llvmlite; llvmlite.__version__ = '0.44.0'",
    "C++ kernels were not built": "importlib.resources.files = lambda _: pathlib.Path(sys.argv[1])",
}


@pytest.mark.thorough
@pytest.mark.parametrize("reason", REMOVALS)
def test_without_the_compiler_xla_serves_and_says_why(tmp_path, reason):
    result = python("-c", WITHOUT.format(removal=REMOVALS[reason]), tmp_path)
    assert result.returncode == 0, result.stderr
    lines = [line.strip() for line in result.stdout.splitlines()]
    assert any("of function" in line and "xla" in line for line in lines)
    assert any(line.startswith("obstacle:") and reason in line for line in lines)
    assert any(line.startswith("fuse     XLA serves:") and reason in line for line in lines)
