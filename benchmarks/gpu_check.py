"""Check every GPU kernel and the default route against NumPy, then time them beside the peers.

Needs an NVIDIA GPU and jax[cuda13] 0.11.2 or newer; nothing has to be built or installed.
The exit status is 0 only if every kernel ran and was right. GB/s counts each input and result once.
With both `time` and `torch` among the parts, torch's time is also given as a ratio to the kernel's.

With --compiled, needs no GPU: compiles the timed cases and prints what the compilers made of them,
and then the memory of some programs that need blocks of rows. "Passes" counts the kernels that read
an array as large as the input, and "Registers" is per thread, in the kernel that takes most.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax_ops as ops
from benchmarks import timing
from benchmarks.gpu import offline
from benchmarks.gpu.cases import CHECKED, IN_BLOCKS, TIMED
from benchmarks.gpu.workers import Failure, isolated
from benchmarks.reference import arrays as support

PARTS = ("check", "time", "torch")
# Calls are queued back to back, which hides their dispatch.
ROUNDS, CALLS = 5, 40
ROWS_VERIFIED = 512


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

    functions = {"kernel": kernel, "default": default, "jnp": jax.jit(case.peer(jnp))}
    calls = {name: functools.partial(function, *arrays) for name, function in functions.items()}
    calls["copy"] = functools.partial(jax.jit(jnp.copy), arrays[0])
    seconds = timing.race(calls, ROUNDS, repeats=CALLS)
    return {
        name: (2 * arrays[0].nbytes if name == "copy" else moved, seconds[name]) for name in calls
    }


def as_tensor(x, device):
    """torch takes no bfloat16 from NumPy, so the bytes travel."""
    import torch  # optional

    return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name)).to(device)


def require_torch(device):
    as_tensor(np.zeros(1), device)


def measure_torch(case, device):
    """Seconds for torch.compile."""
    import torch

    tensors = [as_tensor(x, device) for x in case.inputs(np.random.default_rng(0))]
    torch.compiler.reset()  # after eight shapes of one function, torch would stop compiling it
    compiled = torch.compile(case.peer(torch), dynamic=False, fullgraph=True)
    wait = torch.get_device_module(device).synchronize
    calls = {"torch": lambda: compiled(*tensors)}
    return timing.race(calls, ROUNDS, repeats=CALLS, wait=lambda _: wait())["torch"]


def compile_both(case, architecture):
    """The figures of `report_compiled` for the kernel, and for plain jnp."""
    figures = []
    for function in (case.ours("pallas"), case.peer(jnp)):
        with tempfile.TemporaryDirectory() as dump:
            c = offline.compile_here(offline.Case(function, case.specs()), architecture, Path(dump))
        kib = -(-c.temporary_bytes // 1024)
        figures.append((c.kernels, c.passes, c.registers, c.spill_bytes, kib))
    return figures


def temporaries(case, architecture):
    """The bytes that the default route needs, and plain jnp."""
    functions = case.ours(None), case.peer(jnp)
    return [offline.temporary_bytes(offline.Case(f, case.specs()), architecture) for f in functions]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table(titles, results, cells):
    """Print `cells(case, result)` for each result as it arrives. Gives those that did not fail."""
    print()
    print_row("Case", *titles)
    print_row("---", *["---"] * len(titles))
    passed = {}
    for case, result in results:
        if isinstance(result, Failure):
            print_row(case, f"FAILED {result.reason}")
        else:
            passed[case] = result
            print_row(case, *cells(case, result))
    return passed


def report_checks(cases, deadline, implementation, jobs):
    task = functools.partial(check, implementation=implementation)
    return print_table(["Against NumPy"], isolated(task, cases, deadline, jobs), lambda *_: ["ok"])


def report_times(cases, deadline, implementation):
    def cells(_, result):
        micro = {name: 1e6 * taken for name, (_, taken) in result.items()}
        rates = [result[name][0] / micro[name] / 1e3 for name in ("kernel", "copy")]
        figures = [micro["kernel"], *rates, micro["default"], micro["jnp"]]
        return *(f"{x:.0f}" for x in figures), f"{micro['jnp'] / micro['kernel']:.2f}"

    titles = "Kernel µs", "GB/s", "Copy GB/s", "Default µs", "jnp µs", "jnp / kernel"
    task = functools.partial(measure, implementation=implementation)
    return print_table(titles, isolated(task, cases, deadline), cells)


def report_torch(cases, deadline, device, measured):
    """torch.compile's time, and its ratio to the kernel's for the cases that were `measured`."""
    [(_, problem)] = isolated(require_torch, [device], deadline)
    if problem:
        print(f"\ntorch.compile is left out: {problem.reason}", flush=True)
        return {}

    def cells(case, seconds):
        ratio = f"{seconds / measured[case]['kernel'][1]:.2f}" if case in measured else "-"
        return f"{1e6 * seconds:.0f}", ratio

    results = isolated(functools.partial(measure_torch, device=device), cases, deadline)
    return print_table(["torch.compile µs", "torch / kernel"], results, cells)


def report_compiled(cases, deadline, architecture, jobs):
    def cells(_, pair):
        return [f"{ours} / {plain}" for ours, plain in zip(*pair, strict=True)]

    print(f"Compiled for {architecture} by jax {jax.__version__}. Each cell is pallas / jnp.")
    titles = "Kernels", "Passes", "Registers", "Spilled bytes", "Temporary KiB"
    task = functools.partial(compile_both, architecture=architecture)
    return print_table(titles, isolated(task, cases, deadline, jobs), cells)


def report_memory(cases, deadline, architecture, jobs):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # XLA says again and again that jnp does not fit
    task = functools.partial(temporaries, architecture=architecture)
    return print_table(
        ["Temporary GiB, by default", "In jnp"],
        isolated(task, cases, deadline, jobs),
        lambda _, sizes: [f"{size / 2**30:.1f}" for size in sizes],
    )


def run(checked, timed, deadline, parts=None, jobs=1, implementation="pallas", device="cuda"):
    """Print the tables of `parts`, or of all. Gives the number of cases that failed.

    Those of torch, which is optional, count only if `parts` names it.
    """
    passed = {part: {} for part in PARTS}
    if "check" in (parts or PARTS):
        passed["check"] = report_checks(checked, deadline, implementation, jobs)
    if "time" in (parts or PARTS):
        passed["time"] = report_times(timed, deadline, implementation)
    if "torch" in (parts or PARTS):
        passed["torch"] = report_torch(timed, deadline, device, passed["time"])
    counted = set(parts or ("check", "time"))
    total = sum(len(checked if part == "check" else timed) for part in counted)
    right = sum(len(passed[part]) for part in counted)
    print(f"\n{right} of {total} cases passed.", flush=True)
    return total - right


def shard(text):
    """The slice of a table's cases that "K/N" stands for."""
    k, n = map(int, text.split("/"))
    if not 1 <= k <= n:
        raise ValueError(text)
    return slice(k - 1, None, n)


def parse(arguments):
    """The options, with the cases that they leave `checked`, `timed` and `in_blocks`."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, add_mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_mode("--compiled", nargs="?", const="sm_90a", choices=offline.ARCHITECTURES)
    add_mode("--parts", nargs="+", choices=PARTS, help="print only these tables")
    add("--only", default="", metavar="TEXT", help="cases whose name holds TEXT")
    add("--shard", type=shard, default="1/1", metavar="K/N", help="every Nth case, from the Kth")
    add("--jobs", type=int, default=1, help="processes that check or compile; timings run alone")
    add("--minutes", type=float, default=7.5, help="stop after this long")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    parts = {"time"} if options.compiled else set(options.parts or PARTS)

    def chosen(cases):
        return [case for case in cases if options.only.lower() in str(case).lower()][options.shard]

    options.checked = chosen(CHECKED) if "check" in parts else []
    options.timed = chosen(TIMED) if parts - {"check"} else []
    options.in_blocks = chosen(IN_BLOCKS) if options.compiled else []
    if not (options.checked or options.timed or options.in_blocks):
        parser.error(f"no case of these parts and this shard has {options.only!r} in its name")
    return options


def main(arguments=None):
    options = parse(arguments)
    deadline = time.monotonic() + 60 * options.minutes
    # This process, its children and torch share the GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if not options.compiled and (platform := jax.default_backend()) != "gpu":
        sys.exit(
            f"No NVIDIA GPU: JAX runs on {platform}, so nothing was checked or timed. "
            "--compiled reports on the kernels without one."
        )
    smallest = jax.jit(functools.partial(ops.reduce_max, implementation="pallas"))
    try:
        traced = smallest.trace(offline.spec([128], "float32"))
        traced.lower(lowering_platforms=("cuda",) if options.compiled else None)
    except ops.UnsupportedError as error:
        sys.exit(f"The Pallas back end is unavailable. {error}")
    if options.compiled:
        if reason := offline.missing():
            sys.exit(reason)
        os.environ.update(offline.ENVIRONMENT)  # for the children
        tables = (report_compiled, options.timed), (report_memory, options.in_blocks)
        settings = deadline, options.compiled, options.jobs
        missed = [len(own) - len(report(own, *settings)) for report, own in tables if own]
        sys.exit(any(missed))

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}", flush=True)
    sys.exit(bool(run(options.checked, options.timed, deadline, options.parts, options.jobs)))


if __name__ == "__main__":
    main()
