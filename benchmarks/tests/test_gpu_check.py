"""benchmarks/gpu_check.py, as far as a CPU can take it."""

import contextlib
import dataclasses
import functools
import math
import os
import re
import shlex
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from benchmarks import gpu_check
from benchmarks.gpu import offline, workers
from benchmarks.gpu.blocks import PROGRAMS, Blocks
from benchmarks.gpu.cases import CHECKED, IN_BLOCKS, TIMED
from benchmarks.gpu.kinds import (
    ArgReduce,
    Fuse,
    InPlace,
    NormInGroups,
    Quantize,
    Reduce,
    Rounding,
    Sliced,
    Train,
)
from benchmarks.gpu.pairs import Pairs
from benchmarks.pairs.problems import PROBLEMS
from jax_ops._kernels import compat
from tests.support.gpu import compiler
from tests.support.interpreter import interpreted
from tests.support.processes import ROOT

needs_mosaic_gpu = pytest.mark.skipif(not compat.HAS_MOSAIC_GPU, reason="needs jax 0.11.2")
SMALL = [
    Reduce((6, 128)),
    Quantize((6, 128), asymmetric=True),
    Fuse("add_norm_quantize", (6, 128)),
    ArgReduce((6, 128)),
    NormInGroups((6, 128)),
    Train("layer_norm", (6, 128)),
    Pairs(PROBLEMS[0], (6, 3), gradients=True),
]
SURROUNDED = [case for case in CHECKED if isinstance(case, Sliced | InPlace | Rounding)]
PEERS = list(dict.fromkeys(dataclasses.replace(case, shape=(9, 256)) for case in TIMED))


class Wrong(Reduce):
    def ours(self, implementation):
        return Reduce(self.shape, kind="min").ours(implementation)


class WrongByDefault(Reduce):
    def ours(self, implementation):
        return Reduce(self.shape, kind="max" if implementation else "min").ours(implementation)


class Crashing(Reduce):
    def ours(self, implementation):
        os._exit(1)


@pytest.mark.thorough
def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": ""}
    command = [sys.executable, gpu_check.__file__]
    child = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (1, "")
    assert "No NVIDIA GPU" in child.stderr


@needs_mosaic_gpu
@pytest.mark.parametrize("case", SMALL, ids=str)
def test_the_kernels_pass_in_the_interpreter(case):
    with interpreted():
        gpu_check.check(case, "pallas")


@pytest.mark.sampled
@pytest.mark.parametrize("case", SURROUNDED, ids=str)
def test_xla_passes_what_a_wrong_result_fails(rng, case):
    gpu_check.check(case, "xla")
    inputs = case.inputs(rng)
    first, *others = jax.tree.leaves(jax.jit(case.ours("xla"))(*inputs))
    with pytest.raises(AssertionError):
        gpu_check.verify(case, [first + 2, *others], inputs)


@needs_mosaic_gpu
@pytest.mark.slow
@pytest.mark.parametrize("case", SURROUNDED, ids=str)
def test_those_cases_pass_in_the_interpreter(case):
    with interpreted():
        gpu_check.check(case, "pallas")


@pytest.mark.thorough
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_case_in_blocks_passes_what_a_wrong_result_fails(rng, name):
    case = Blocks(name, 131, 2**16)
    inputs = case.inputs(rng)
    compiled = case.ours("pallas").lower(*inputs).compile()
    assert "while" in compiled.as_text()
    first, *others = jax.tree.leaves(compiled(*inputs))
    gpu_check.verify(case, [first, *others], inputs)
    with pytest.raises(AssertionError):
        gpu_check.verify(case, [first + 2, *others], inputs)


@pytest.mark.slow
@pytest.mark.parametrize("case", IN_BLOCKS, ids=str)
def test_on_an_h100_blocks_fit_where_jnp_does_not(case):
    compiler.require()
    task = functools.partial(gpu_check.temporaries, architecture="sm_90a")
    [(_, (ours, plain))] = workers.isolated(task, [case], math.inf)
    assert ours < 5 * 2**30
    assert plain > 60 * 2**30


def test_a_lost_rounding_to_fp8_is_noticed(rng):
    case = Rounding("fake_quantize to fp8")
    x, y = case.inputs(rng)
    with pytest.raises(AssertionError):
        gpu_check.verify(case, x.astype(np.float32), [x, y])


@pytest.mark.parametrize("task", [gpu_check.check, gpu_check.measure])
def test_a_wrong_default_route_is_noticed(task):
    with pytest.raises(AssertionError, match=r"^default: "):
        task(WrongByDefault((4, 8)), "xla")


@pytest.mark.sampled
@pytest.mark.parametrize("case", SMALL, ids=str)
def test_a_wrong_last_row_of_any_result_is_noticed(rng, case):
    case = dataclasses.replace(case, shape=(2 * gpu_check.ROWS_VERIFIED, 32))
    inputs = case.inputs(rng)
    results = jax.tree.leaves(jax.jit(case.ours("xla"))(*inputs))
    gpu_check.verify(case, results, inputs)
    for i, result in enumerate(results):
        with pytest.raises(AssertionError):
            gpu_check.verify(
                case,
                [*results[:i], result.at[-1].add(2 + abs(result[-1]) // 8), *results[i + 1 :]],
                inputs,
            )


def finite_inputs(case, rng):
    return [np.where(np.isfinite(x) & (x != 0), x, x.dtype.type(1)) for x in case.inputs(rng)]


@pytest.mark.sampled
@pytest.mark.parametrize("case", PEERS, ids=str)
def test_the_jnp_peer_computes_the_same(rng, case):
    inputs = finite_inputs(case, rng)
    peer = jax.jit(case.peer(jax.numpy), compiler_options={"xla_allow_excess_precision": False})
    gpu_check.verify(case, peer(*inputs), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("case", PEERS, ids=str)
def test_the_torch_peer_computes_the_same(rng, case):
    torch = pytest.importorskip("torch")
    inputs = finite_inputs(case, rng)
    results = case.peer(torch)(*(gpu_check.as_tensor(x, "cpu") for x in inputs))
    arrays = [
        x.to(torch.float32).numpy().astype(str(x.dtype).removeprefix("torch."))
        for x in jax.tree.leaves(results)
    ]
    gpu_check.verify(case, arrays, inputs)


@pytest.mark.slow
def test_neither_a_wrong_result_nor_a_crash_stops_the_rest(capsys):
    checked = [Wrong((4, 8)), Crashing((4, 9)), Reduce((4, 10))]
    timed = [Wrong((4, 11)), Quantize((4, 12))]
    assert gpu_check.run(checked, timed, math.inf, ["check", "time"], implementation="xla") == 3
    lines = capsys.readouterr().out.splitlines()
    wrong, crash, right, untimed, timed = (line.split(" | ") for line in lines if "[4, " in line)
    assert wrong[1].startswith("FAILED AssertionError")
    assert crash[1].startswith("FAILED the process crashed")
    assert right[1] == "ok |"
    assert untimed[1].startswith("FAILED AssertionError")
    assert len(timed) == 7
    assert lines[-1] == "2 of 5 cases passed."


@pytest.mark.slow
def test_a_task_that_hangs_is_ended_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(workers, "SECONDS_PER_TASK", 3)
    *others, (_, hung) = workers.isolated(time.sleep, [600, 0, 0.01], math.inf, jobs=2)
    assert others == [(0, None), (0.01, None)]
    assert "was ended" in hung.reason


@pytest.mark.parametrize(
    ("parts", "failures", "rows"),
    [(None, 3, 3), (["check"], 1, 1), (["time"], 2, 2), (["torch"], 2, 0)],
)
def test_a_case_that_time_does_not_allow_fails(capsys, parts, failures, rows):
    assert gpu_check.run(SMALL[:1], SMALL[1:3], -math.inf, parts) == failures
    printed = capsys.readouterr().out
    assert printed.count("FAILED not run: out of time") == rows
    assert ("torch.compile is left out: not run" in printed) == (parts in (None, ["torch"]))


@pytest.mark.parametrize(("parts", "ratio"), [(["torch"], "-"), (["time", "torch"], "1.50")])
def test_a_row_is_written_before_the_next_case_starts(monkeypatch, tmp_path, parts, ratio):
    def here(task, cases, *_):
        for case in cases:
            yield case, task(case)
            assert case == "cuda" or str(case) in log.read_text().splitlines()[-1]

    times = dict.fromkeys(["kernel", "default", "jnp", "copy"], (1, 2e-6))
    monkeypatch.setattr(gpu_check, "isolated", here)
    monkeypatch.setattr(gpu_check, "measure", lambda case, implementation: times)
    monkeypatch.setattr(gpu_check, "require_torch", lambda device: None)
    monkeypatch.setattr(gpu_check, "measure_torch", lambda case, device: 3e-6)
    with (log := tmp_path / "log").open("w") as file, contextlib.redirect_stdout(file):
        assert gpu_check.run([], SMALL[:2], math.inf, parts) == 0
    assert f"| {SMALL[1]} | 3 | {ratio} |" in log.read_text()


def test_the_documented_commands_give_each_row_of_each_table_once():
    page = (ROOT / "docs/gpu.md").read_text(encoding="utf-8")
    rows = {part: [] for part in gpu_check.PARTS}
    for line in re.findall(r"^python benchmarks/gpu_check.py (--parts.*)", page, re.M):
        options = gpu_check.parse(shlex.split(line))
        for part in options.parts:
            rows[part] += map(str, options.checked if part == "check" else options.timed)
    for part, names in rows.items():
        cases = CHECKED if part == "check" else TIMED
        assert sorted(names) == sorted(map(str, cases))


@pytest.mark.parametrize(
    "line",
    [
        "--shard 0/2",
        "--shard 3/2",
        "--jobs 0",
        "--compiled --parts time",
        "--parts time --only vmap",
    ],
)
def test_a_command_that_could_not_do_its_work_is_refused(line):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.parse(line.split())


def test_ptxas_is_sought_in_xlas_order(monkeypatch):
    """jax names the folder "None" if NVIDIA's wheels lack ptxas, as those that torch brings do."""
    monkeypatch.setattr(jax._src.lib, "cuda_path", "None")
    monkeypatch.setenv("PATH", "/tools")
    monkeypatch.setenv("CUDA_HOME", "/kit")
    monkeypatch.setattr(offline.shutil, "which", lambda name, path: path)
    assert offline._ptxas() == "None/bin:/tools:/kit/bin:/usr/local/cuda/bin:/opt/cuda/bin"


@needs_mosaic_gpu
@pytest.mark.slow
def test_the_compiled_report(capsys):
    compiler.require()
    with pytest.raises(SystemExit) as stop:
        gpu_check.main(["--compiled", "--only", "Quantize bfloat16[65536, 4096] to int8"])
    assert not stop.value.code
    _, kernels, passes, *_ = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert kernels.startswith("1 / ")
    assert passes == "1 / 2"
