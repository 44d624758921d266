"""What plans cost: calls, phase 1, writing into `out`, and memory. Keep the machine otherwise idle.

Run `python -m benchmarks.plans`. It exits with 1 if a figure misses its target.
"""

import argparse
import gc
import os
import statistics
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks import timing
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from benchmarks.reference.compilations import compilations
from jax_ops.ascend import Tensor, aclnn, atb


def ratio(name, ours, baseline, rounds, repeats, target):
    mine, theirs = timing.samples({0: ours, 1: baseline}, rounds, repeats=repeats).values()
    value = statistics.median(a / b for a, b in zip(mine, theirs, strict=True))
    times = " against ".join(f"{statistics.median(t) * 1e6:,.1f} us" for t in (mine, theirs))
    return name, value, target, "x", times


def tiny_calls(rounds):
    x = jnp.ones((4, 8), jnp.float32)
    for name, fn, args in [
        ("add", ops.add, (x, x)),
        ("dynamic_quantize", ops.dynamic_quantize, (x,)),
        ("add of a dict", lambda p: ops.add(p["x"], p["y"]), ({"x": x, "y": x},)),
    ]:
        plan, jitted = ops.plan(fn, *args), jax.jit(fn)
        assert_same(plan(*args), jitted(*args))
        calls = [lambda f=f, args=args: f(*args) for f in (plan, jitted)]
        yield ratio(f"plan call / warm jit call, {name} [4, 8]", *calls, rounds, 500, 1.3)


def phase_1(rounds):
    x, out = Tensor(np.ones((4, 8), "float16")), Tensor.empty((4,), "float16")
    add = atb.create_operation(atb.ElewiseParam(atb.ElewiseType.ELEWISE_ADD))
    pack = atb.VariantPack([x, x], [Tensor.empty(x.shape, x.dtype)])
    calls = {
        "aclnn": lambda: aclnn.max_v2_get_workspace_size(x, [1], False, False, out)[0],
        "ATB": lambda: add.setup(pack),
    }
    for call in calls.values():
        call()
    with compilations() as compiled:
        medians = timing.race(calls, rounds, repeats=200)
    for name, seconds in medians.items():
        yield f"repeated phase 1, {name}", seconds * 1e6, 100, " us", ""
    yield "compilations in repeated phase 1", len(compiled), 0, "", ""


def into_out(fn, *args):
    """A call that writes over its last result, and waits."""
    plan = ops.plan(fn, *args)
    held = [plan(*args)]

    def call():
        held[0] = jax.block_until_ready(plan(*args, out=held[0]))
        return held[0]

    return call


def large_calls(rounds, shape):
    """Each floor reads and writes the same bytes as the operator, with one integer instruction."""
    rng = np.random.default_rng(0)
    hosts = [sample(rng, shape, "bfloat16") for _ in range(2)]
    x, y = (jnp.array(host) for host in hosts)
    x_bits, y_bits = (jnp.array(host.view(np.uint16)) for host in hosts)
    cases = {
        "dynamic_quantize": (
            into_out(ops.dynamic_quantize, x),
            into_out(lambda bits: bits.astype(jnp.uint8), x_bits),
            oracle.dynamic_quantize(hosts[0]),
        ),
        "add": (
            into_out(ops.add, x, y),
            into_out(jnp.bitwise_xor, x_bits, y_bits),
            oracle.elementwise("add", *hosts),
        ),
    }
    for name, (ours, floor, expected) in cases.items():
        if jax.default_backend() == "cpu":  # On GPU a code next to a tie may differ.
            assert_same(ours(), expected)
        title = f"{name} with out= / copy, bfloat16 {list(shape)}"
        yield ratio(title, ours, floor, rounds, 3, 1.25)


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def memory(count, keep_traces):
    """JAX keeps a trace of each library function for each shape. The target leaves those out."""

    def fn(x):
        return ops.dynamic_quantize(ops.add(x, x)), ops.reduce_max(x, 0)

    def make_and_drop(rows):
        x = np.ones((rows, 32), "float16")
        plan = ops.plan(fn, x)
        jax.block_until_ready(plan(x, out=plan(x)))

    make_and_drop(count + 2)  # The first compilation loads the compiler.
    before = resident_megabytes()
    for rows in range(2, count + 2):
        make_and_drop(rows)
        if rows % 64 == 0 and not keep_traces:
            jax.clear_caches()
    growth = resident_megabytes() - before
    detail = "JAX's traces kept" if keep_traces else "jax.clear_caches() after every 64"
    yield f"growth over {count:,} dropped plans", growth, 200, " MB", detail


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__)
    parser.add_argument("parts", nargs="*", help="memory, calls, phase1 or out; by default all")
    parser.add_argument("--quick", action="store_true", help="check that it runs; judge nothing")
    parser.add_argument("--keep-traces", action="store_true", help="never clear JAX's caches")
    options = parser.parse_args(arguments)
    rounds = 1 if options.quick else 31
    # Memory comes first, so that it cannot fill what the large arrays have freed.
    parts = {
        "memory": memory(2 if options.quick else 2000, options.keep_traces),
        "calls": tiny_calls(rounds),
        "phase1": phase_1(rounds),
        "out": large_calls(rounds, (16, 64) if options.quick else (8192, 4096)),
    }
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; use {', '.join(parts)}")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores")
    missed = False
    for part in (figures for name, figures in parts.items() if name in (options.parts or parts)):
        for name, value, target, unit, detail in part:
            verdict = "not judged" if options.quick else "met" if value <= target else "MISSED"
            missed |= verdict == "MISSED"
            print(f"{name:58} {value:7.2f}{unit:3}  at most {target}{unit}: {verdict}  {detail}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
