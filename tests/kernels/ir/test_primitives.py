"""The table of primitives has no hole: each row runs wherever it says, and gives what XLA gives.

A new row for a function of `lax` is covered as it stands.
"""

import functools
import inspect
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax import lax
from jax.interpreters import ad

import jax_ops as ops
from benchmarks.gpu import offline
from jax_ops._kernels.cpu.rows import steps as cpu_steps
from jax_ops._kernels.frontend import decompose, moves, picks
from jax_ops._kernels.ir.facts import Kind, Source, rule_for
from jax_ops._kernels.ir.primitives import PRIMITIVES
from jax_ops._kernels.xla.bounded import bounded
from tests.support.gpu import compiler
from tests.support.processes import ROOT

DTYPES = ["bool", "int32", "uint32", "float32", "float64"]
# The primitives that are no function of `lax` with the same name and only arrays as arguments.
CALLS = {
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "add_any": lambda x, y: ad.add_jaxvals_p.bind(x, y),
    "integer_pow": lambda x: lax.integer_pow(x, 3),
    "one_minus_square": lambda x: jax.jvp(lax.tanh, (x,), (x,))[1],
    "select_n": lambda x, y: lax.select(x > y, x, y),
    "convert_element_type": lambda x: x.astype(np.float16),
    "bitcast_convert_type": lambda x: x.view(f"u{x.dtype.itemsize}"),
    "jax_ops_bounded": lambda x: bounded(lax.floor(x), 0, 9),
}


def rows_of(kind):
    return {name: row for name, row in PRIMITIVES.items() if row.kind is kind}


def call(name, operands):
    if PRIMITIVES[name].kind is Kind.REDUCTION:
        return getattr(lax, name)(operands[0], (1,))
    function = CALLS.get(name) or getattr(lax, name)
    parameters = inspect.signature(function).parameters.values()
    return function(*operands[: sum(p.default is p.empty for p in parameters)])


def taking(dtype):
    """The primitives of a row program that this JAX has for a dtype."""
    found = []
    for name, row in (rows_of(Kind.ELEMENTWISE) | rows_of(Kind.REDUCTION)).items():
        if row.cpu and (name in CALLS or hasattr(lax, name)):
            try:
                jax.eval_shape(functools.partial(call, name), operands(dtype))
                found.append(name)
            except (TypeError, ValueError):
                pass
    return found


def operands(dtype):
    x = np.random.default_rng(0).uniform(0.1, 2.9, (3, 4, 8))
    return list(x > 1 if dtype == "bool" else x.astype(dtype))


def all_of(names, *arrays):
    return {name: call(name, arrays) for name in names}


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cpu_kernel_has_every_primitive_in_every_real_dtype(native, x64, dtype):
    function = functools.partial(all_of, taking(dtype))
    plan = ops.plan(ops.fuse(function, implementation="native"), *operands(dtype))
    assert "one generated kernel" in str(plan)
    expected = jax.jit(function)(*operands(dtype))
    for name, actual in plan(*operands(dtype)).items():
        np.testing.assert_allclose(actual, expected[name], 1e-5, 2e-6, err_msg=name)


@pytest.mark.sampled
@pytest.mark.parametrize("implementation", ["pallas"], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_each_rule_for_the_gpu_gives_what_xla_gives(implementation, dtype):
    rules = {name: rule_for(PRIMITIVES[name].gpu, np.dtype(dtype)) for name in taking(dtype)}
    names = [name for name, rule in rules.items() if rule not in (None, Source.LIBRARY)]
    function = functools.partial(all_of, names)
    fused = ops.fuse(function, implementation=implementation)
    with jax.disable_jit(False):
        expected = jax.jit(function)(*operands(dtype))
        lowered = compiler.lower(fused, *[offline.spec((4, 256), dtype)] * 3)
    assert compiler.mosaic_calls(lowered) == 1
    for name, actual in fused(*operands(dtype)).items():
        np.testing.assert_allclose(actual, expected[name], 1e-5, 2e-6, err_msg=name)


def test_every_row_with_a_rule_is_tried(x64):
    tried = {name for dtype in DTYPES for name in taking(dtype)}
    untried = {name for name, row in PRIMITIVES.items() if row.cpu or row.gpu} - tried
    assert untried <= {"log2", "sinpi", "cospi"} - set(dir(lax))


def test_the_back_end_and_the_front_end_have_rules_for_these_rows_and_no_others():
    def from_source(source):
        return {name for name, row in PRIMITIVES.items() if source in row.cpu.values()}

    assert set(cpu_steps.RULES) <= from_source(Source.OWN)
    assert set(cpu_steps._LIBRARY) == from_source(Source.LIBRARY)
    source = (ROOT / "jax_ops/_kernels/cpu/src/library.cc").read_text()
    assert source.partition("= {")[2].partition("}")[0].count(",") + 1 == len(cpu_steps._LIBRARY)
    assert set(rows_of(Kind.MOVE)) <= set(vars(moves._Mover))
    assert set(rows_of(Kind.POLYNOMIAL)) == set(decompose._POLYNOMIALS)
    assert set(rows_of(Kind.ARG_REDUCTION)) == set(picks._EXTREMES)


@pytest.mark.parametrize("name", rows_of(Kind.REDUCTION))
def test_a_reducer_says_the_truth_about_itself(name):
    reducer, x = PRIMITIVES[name].reducer, np.int32([-3, 0, 2, 7])
    identity = np.full(4, np.clip(reducer.identity, -(2**31), 2**31 - 1), np.int32)
    assert reducer.primitive.name == name
    assert np.array_equal(reducer.combine.bind(x, identity), x)
    assert np.array_equal(reducer.combine.bind(x, x), x) == reducer.ignores_repeats
    assert reducer.finish(x, (0,)) == functools.reduce(reducer.combine.bind, x)


def test_a_row_with_no_rule_is_an_obstacle_and_no_crash(native, monkeypatch, kernels_at_any_cost):
    monkeypatch.setitem(PRIMITIVES, "bessel_i0e", replace(PRIMITIVES["exp"], cpu={}))
    x = operands("float32")[0]
    plan = ops.plan(ops.fuse(lambda x: lax.bessel_i0e(x) * 2), x)
    assert "obstacle: bessel_i0e of float32" in str(plan)
    np.testing.assert_allclose(plan(x), lax.bessel_i0e(x) * 2, 1e-6)
