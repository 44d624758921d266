"""The public surface, what importing does, and the command line."""

import importlib.metadata
import inspect
import shutil

import pytest

import jax_ops
from jax_ops import ascend
from jax_ops._cli import demo
from jax_ops._kernels.cpu import library
from jax_ops.ascend import aclnn, atb
from tests.support.processes import ROOT, python

# Only the package makes these, so their constructors are not public.
RETURNED = (jax_ops.Plan, jax_ops.PortabilityReport, aclnn.Executor, atb.Operation)


def signature(function):
    """Names, kinds and defaults, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe(name, thing):
    if inspect.ismodule(thing) or thing in RETURNED:
        yield name
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"{name}({', '.join(base.__name__ for base in thing.__bases__)})"
    elif hasattr(thing, "__members__"):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in thing)
    else:
        yield name + signature(thing)
    if inspect.isclass(thing) and not hasattr(thing, "__members__"):
        members = dict.fromkeys(inspect.get_annotations(thing)) | dict(vars(thing))
        for key in sorted(key for key in members if not key.startswith("_") or key == "__call__"):
            value = getattr(thing, key, None)
            yield f"{name}.{key}{signature(value) if inspect.isroutine(value) else ''}"


def public_surface():
    for module in (jax_ops, ascend, aclnn, atb):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_public_names_and_signatures_are_pinned():
    """So that a change to them is a deliberate one. CONTRIBUTING.md says when one may be made."""
    assert list(public_surface()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_the_version_is_the_installed_one():
    assert jax_ops.__version__ == importlib.metadata.version("jax_ops")


@pytest.mark.thorough
def test_importing_has_no_side_effects():
    script = """
import sys, jax
before = dict(jax.config.values)
import jax_ops, jax_ops.ascend
assert {name: jax.config.values[name] for name in before} == before
assert not jax._src.xla_bridge.backends_are_initialized()
assert "jax.experimental.pallas" not in sys.modules and "llvmlite" not in sys.modules
"""
    result = python("-W", "error", "-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.thorough
def test_info_says_why_a_back_end_is_missing():
    result = python("-m", "jax_ops", "info")
    lines = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert result.returncode == 0
    assert lines["pallas"].startswith("missing: it needs")
    assert lines["native"].startswith("missing: " if library.problem() else "available, using")


@pytest.mark.thorough
def test_info_says_when_a_checkout_hides_the_installation(tmp_path):
    shutil.copytree(ROOT / "jax_ops", tmp_path / "jax_ops", ignore=shutil.ignore_patterns("*.so"))
    script = f"""
import runpy, sys
sys.meta_path[:] = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
sys.path.insert(0, {str(tmp_path)!r})
sys.argv[1:] = ["info"]
runpy.run_module("jax_ops", run_name="__main__")
"""
    assert "hides any installed jax_ops" in python("-c", script).stdout


@pytest.mark.thorough
def test_xla_serves_if_jaxlib_refuses_the_handlers(native):
    script = """
import jax, numpy as np
# Another handler under one of our names gets the refusal that an outdated one would.
import ctypes, importlib.metadata
(path,) = (f for f in importlib.metadata.files("jax_ops") if f.name == "libjax_ops.so")
other = jax.ffi.pycapsule(ctypes.CDLL(str(path.locate())).jax_ops_locate)
jax._src.lib._jax.register_custom_call_target("jax_ops_reduce", other, "cpu", 1)
import jax_ops
from jax_ops._cli import info
assert jax_ops.reduce_max(np.arange(5, dtype="f4")) == 4
info.main()
"""
    result = python("-c", script)
    assert "missing: this jaxlib refuses the C++ kernels" in result.stdout, result.stderr


@pytest.mark.thorough
def test_an_unknown_command_lists_the_known_ones():
    result = python("-m", "jax_ops", "bench")
    assert result.returncode == 2 and "products" in result.stderr


@pytest.fixture
def small_demo(monkeypatch):
    monkeypatch.setattr(demo, "_TOKENS", 256)
    monkeypatch.setattr(demo, "_WIDTH", 1024)


@pytest.mark.thorough
def test_the_demo_agrees_with_numpy(native, small_demo, capsys):
    assert demo.main() == 0
    rows = [row for row in capsys.readouterr().out.splitlines() if " native " in row]
    assert [row.split()[1] for row in rows[:3]] == ["all", "causal", "add,"]
    assert all(row.endswith(("close", "exact")) for row in rows[:3])
    assert [row.split()[-1] for row in rows[3:]] == ["exact"] * 6


@pytest.mark.thorough
def test_the_demo_agrees_with_numpy_when_xla_serves(small_demo, monkeypatch, capsys):
    monkeypatch.setattr(library, "problem", lambda: "it is missing")
    assert demo.main() == 0
    assert capsys.readouterr().out.count(" xla ") == 9


def test_the_demo_fails_on_a_wrong_result(small_demo, monkeypatch, capsys):
    monkeypatch.setattr(demo, "reduce_max", jax_ops.reduce_min)
    assert demo.main() == 1
    assert capsys.readouterr().out.count("WRONG") == 4


def test_the_demo_fails_on_each_wrong_program(small_demo, monkeypatch, capsys):
    monkeypatch.setattr(demo, "fuse", lambda f: lambda *xs: f(*xs[:-1], xs[-1] * 1.001))
    assert demo.main() == 1
    assert capsys.readouterr().out.count("WRONG") == 3
