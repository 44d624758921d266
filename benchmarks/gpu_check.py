"""Check every GPU kernel and the default route against NumPy, then time them beside the peers.

Needs an NVIDIA GPU and jax[cuda13] 0.11.2 or newer; nothing has to be built or installed.
The exit status is 0 only if every kernel ran and was right.

With --compiled, needs no GPU: compiles the timed cases and prints what the compilers made of them.
"""

import argparse
import faulthandler
import functools
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import gpu_cases, gpu_peers
from jax_ops._kernels.dispatch import devices, routing
from tests.support import arrays as support
from tests.support.gpu import compiler

ROUNDS, CALLS = 5, 40
SECONDS_PER_TASK = 90
ROWS_VERIFIED = 512


def seconds_per_call(call, wait, clock=time.perf_counter):
    """The median over rounds. Calls are queued back to back, which hides their dispatch."""
    wait(call())
    rounds = []
    for _ in range(ROUNDS):
        start = clock()
        for _ in range(CALLS):
            result = call()
        wait(result)
        rounds.append((clock() - start) / CALLS)
    return statistics.median(rounds)


def verify(case, results, inputs):
    """Compare with NumPy. Of many independent rows, take the first few and an even spread."""
    results = [np.asarray(x) for x in jax.tree.leaves(results)]
    count = case.shape[0]
    if case.by_row and count > ROWS_VERIFIED:
        rows = np.union1d(range(8), np.linspace(0, count - 1, ROWS_VERIFIED, dtype=int))
        results = [x[rows] for x in results]
        inputs = [x[rows] if x.ndim > 1 else x for x in inputs]
    case.verify(results, *inputs)


def verify_both(case, kernel, default, arrays, inputs):
    """Raise if the kernel or the default route is wrong, and say which."""
    wrong = []
    for name, function in {"kernel": kernel, "default": default}.items():
        try:
            verify(case, function(*arrays), inputs)
        except AssertionError as error:
            wrong.append(f"{name}: {' '.join(str(error).split())[:220]}")
    assert not wrong, "; ".join(wrong)


def check(case, implementation):
    inputs = case.inputs(np.random.default_rng(0))
    kernel, default = (jax.jit(case.ours(name)) for name in (implementation, None))
    with support.mode_for(case.dtype):
        verify_both(case, kernel, default, inputs, inputs)


def measure(case, implementation):
    """Bytes moved and seconds for each contender, once ours are known to be right."""
    inputs = case.inputs(np.random.default_rng(0))
    arrays = jax.device_put(inputs)
    kernel, default = (jax.jit(case.ours(name)) for name in (implementation, None))
    verify_both(case, kernel, default, arrays, inputs)
    results = jax.tree.leaves(jax.eval_shape(kernel, *arrays))
    moved = sum(x.size * x.dtype.itemsize for x in (*arrays, *results))

    def timed(function, *arguments):
        return seconds_per_call(lambda: function(*arguments), jax.block_until_ready)

    return {
        "kernel": (moved, timed(kernel, *arrays)),
        "default": (moved, timed(default, *arrays)),
        "jnp": (moved, timed(jax.jit(case.peer(gpu_peers.Jnp())), *arrays)),
        "copy": (2 * arrays[0].nbytes, timed(jax.jit(jnp.copy), arrays[0])),
    }


def require_torch(device):
    gpu_peers.Torch().xp.zeros(1, device=device)


def measure_torch(case, device):
    """Seconds for torch.compile."""
    library = gpu_peers.Torch()
    torch = library.xp
    tensors = [library.tensor(x, device) for x in case.inputs(np.random.default_rng(0))]
    torch.compiler.reset()  # after eight shapes of one function, torch would stop compiling it
    compiled = torch.compile(case.peer(library), dynamic=False, fullgraph=True)
    wait = torch.get_device_module(device).synchronize
    return seconds_per_call(lambda: compiled(*tensors), lambda _: wait())


@dataclass(frozen=True)
class Failure:
    reason: str


def _within(seconds, task, case):
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return task(case)
    finally:
        faulthandler.cancel_dump_traceback_later()


def isolated(task, cases, deadline):
    """Each case with the result of `task`, or a `Failure`.

    A compiler can abort, a kernel can hang, and after a fault CUDA refuses all further work. So
    tasks run in a child process, which is replaced after anything worse than a wrong result.
    """
    start = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    child = start()
    for case in cases:
        seconds = min(deadline - time.monotonic(), SECONDS_PER_TASK)
        if seconds <= 0:
            yield case, Failure("not run: out of time")
            continue
        future = child.submit(_within, seconds, task, case)
        if (error := future.exception()) is None:
            yield case, future.result()
            continue
        if isinstance(error, BrokenExecutor):
            yield case, Failure(f"the process crashed, or was ended after {seconds:.0f} s")
        else:
            yield case, Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")
        if not isinstance(error, AssertionError):
            child.shutdown()
            child = start()
    child.shutdown()


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def run(checked, timed, seconds, implementation="pallas", torch_device=None):
    """Print every result as it arrives. Gives the number of our cases that failed."""
    deadline = time.monotonic() + seconds
    failures, measured = 0, {}

    print_head("Case", "Against NumPy")
    task = functools.partial(check, implementation=implementation)
    for case, result in isolated(task, checked, deadline):
        failures += isinstance(result, Failure)
        print_row(case, f"FAILED {result.reason}" if isinstance(result, Failure) else "ok")

    print_head("Case", "Kernel µs", "GB/s", "Copy GB/s", "Default µs", "jnp µs", "jnp / kernel")
    task = functools.partial(measure, implementation=implementation)
    for case, result in isolated(task, timed, deadline):
        if isinstance(result, Failure):
            failures += 1
            print_row(case, f"FAILED {result.reason}")
            continue
        micro = {name: 1e6 * taken for name, (_, taken) in result.items()}
        rates = [result[name][0] / micro[name] / 1e3 for name in ("kernel", "copy")]
        figures = [micro["kernel"], *rates, micro["default"], micro["jnp"]]
        print_row(case, *(f"{x:.0f}" for x in figures), f"{micro['jnp'] / micro['kernel']:.2f}")
        measured[case] = micro["kernel"]

    if torch_device:
        report_torch(measured, torch_device, deadline)
    total = len(checked) + len(timed)
    print(f"\n{total - failures} of {total} cases passed.")
    return failures


def report_torch(measured, device, deadline):
    """Print torch.compile's time beside the kernel's `measured` microseconds."""
    [(_, problem)] = isolated(require_torch, [device], deadline)
    if problem:
        print(f"\ntorch.compile is left out: {problem.reason}")
        return
    print_head("Case", "torch.compile µs", "torch / kernel")
    task = functools.partial(measure_torch, device=device)
    for case, result in isolated(task, measured, deadline):
        if isinstance(result, Failure):
            print_row(case, result.reason)
        else:
            print_row(case, f"{1e6 * result:.0f}", f"{1e6 * result / measured[case]:.2f}")


def report_compiled(cases, architecture):
    """Print the figures of the kernel beside those of plain jnp. Gives the number of failures."""
    names = [f"{label} {case}" for case in cases for label in ("pallas", "jnp")]
    batch = compiler.compile_cases("benchmarks.gpu_cases:COMPILED", architecture, names)
    print(f"Compiled for {architecture} by jax {jax.__version__}. Each cell is pallas / jnp.")
    print_head("Case", "Kernels", "Passes", "Registers", "Spilled bytes", "Temporary KiB")
    failures = 0
    for case in cases:
        try:
            pair = [batch[f"{label} {case}"] for label in ("pallas", "jnp")]
        except compiler.CompileError as error:
            failures += 1
            print_row(case, f"FAILED {' '.join(str(error).split())[-300:]}")
            continue
        figures = [
            (c.kernels, c.passes, c.registers, c.spill_bytes, -(-c.temporary_bytes // 1024))
            for c in pair
        ]
        print_row(case, *(f"{ours} / {plain}" for ours, plain in zip(*figures, strict=True)))
    return failures


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--compiled", nargs="?", const="sm_90a", choices=compiler.ARCHITECTURES)
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose name holds TEXT")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop after this long")
    options = parser.parse_args(arguments)
    checked, timed = (
        [case for case in cases if options.only.lower() in str(case).lower()]
        for cases in ([] if options.compiled else gpu_cases.CHECKED, gpu_cases.TIMED)
    )
    if not checked and not timed:
        parser.error(f"no case has {options.only!r} in its name")

    # This process, its child and torch share the GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if not options.compiled and (platform := devices.default_platform()) != "cuda":
        sys.exit(
            f"No NVIDIA GPU: JAX runs on {platform}, so nothing was checked or timed. "
            "--compiled reports on the kernels without one."
        )
    if reason := routing.unavailable("pallas", "cuda"):
        sys.exit(f"The Pallas back end is unavailable: {reason}.")
    if options.compiled:
        sys.exit(compiler.missing() or bool(report_compiled(timed, options.compiled)))

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    sys.exit(bool(run(checked, timed, 60 * options.minutes, torch_device="cuda")))


if __name__ == "__main__":
    main()
