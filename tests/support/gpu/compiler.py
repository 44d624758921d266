"""Lowering for CUDA, and compiling to machine code, on a machine with no GPU.

Lowering needs only jax. Compiling needs jax's CUDA plugin and ptxas, and runs in a child process
because a kernel that the compiler cannot handle aborts the process:

    CASES = {"rows": Case(fn, [spec((8192, 4096), "bfloat16")])}
    require()
    assert compile_cases(f"{__name__}:CASES", "sm_90a")["rows"].spill_bytes == 0
"""

import dataclasses
import importlib
import importlib.util
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import traceback

import jax
import pytest

from benchmarks.gpu.offline import ENVIRONMENT, Case, Compiled, compile_here, missing
from tests.support.processes import ROOT


class CompileError(Exception):
    """A case did not compile."""


class Batch(dict):
    """`Compiled` by case name. Looking up a case that failed raises its error."""

    def __getitem__(self, name):
        result = super().__getitem__(name)
        if isinstance(result, str):
            raise CompileError(result)
        return result


def lower(fn, *specs):
    """The StableHLO of `fn` for CUDA. This includes Mosaic's layout inference, for sm_90."""
    with Case(fn, specs).mode():
        traced = jax.jit(lambda *arrays: fn(*arrays)).trace(*specs)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def mosaic_calls(stablehlo):
    """The number of Pallas kernels in what `lower` returns."""
    return stablehlo.count("custom_call @mosaic_gpu")


def require():
    """Skip the calling test if it cannot compile, or fail it if JAX_OPS_REQUIRE_CUDA_COMPILER=1."""
    if reason := missing():
        required = os.environ.get("JAX_OPS_REQUIRE_CUDA_COMPILER") == "1"
        (pytest.fail if required else pytest.skip)(reason)


def compile_cases(table, architecture, names=None):
    """A `Batch` for the cases of `table`, or for those in `names`.

    `table` is "module:attribute", naming a dict from strings to `Case`s. One child process imports
    it and compiles them all. If a case aborts the child, another carries on with the next case.
    """
    pending = list(_load(table) if names is None else names)
    batch = Batch()
    while pending:
        with tempfile.TemporaryDirectory() as folder:
            child = subprocess.run(
                [sys.executable, "-m", __name__, table, architecture, folder, *pending],
                cwd=ROOT,
                env={**os.environ, **ENVIRONMENT},
                capture_output=True,
                text=True,
            )
            for path in pathlib.Path(folder).glob("*/result.json"):
                name, result = json.loads(path.read_text())
                batch[name] = result if isinstance(result, str) else Compiled(**result)
                pending.remove(name)
        if pending:
            batch[pending.pop(0)] = f"exit status {child.returncode}: {child.stderr[-4000:]}"
    return batch


def _load(table):
    module, attribute = table.split(":")
    return getattr(importlib.import_module(module), attribute)


def _serve(table, architecture, folder, *names):
    cases = _load(table)
    for number, name in enumerate(names):
        dump = pathlib.Path(folder, str(number))
        try:
            result = dataclasses.asdict(compile_here(cases[name], architecture, dump))
        except Exception:
            result = traceback.format_exc()
        (dump / "result.json").write_text(json.dumps([name, result]))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
