"""Autotuning. The clock is replaced, so that no test depends on how fast anything is."""

import dataclasses
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from jax_ops._executor import tuning
from jax_ops._kernels.jobs.reduction import Reduction

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture
def prefer(monkeypatch):
    """Make an executable a second faster for each operator that has the given back end."""

    def install(**wanted):
        def race(entrants, _data):
            return [9 - sum(wanted[r.operator] == r.backend for r in e.routes) for e in entrants]

        monkeypatch.setattr(tuning, "_race", race)

    return install


def backends(plan):
    return dict(re.findall(r"(\w+)\(.*\) +(xla|native)(?:,.*)?$", str(plan), re.MULTILINE))


def both(x):
    return ops.reduce_max(x, -1), ops.dynamic_quantize(x)


@pytest.mark.parametrize(("first", "second"), [("xla", "native"), ("native", "xla")])
def test_each_operator_gets_its_fastest_back_end(prefer, first, second, rng):
    prefer(reduce_max=first, dynamic_quantize=second)
    x = sample(rng, (4, 64), "float16")
    plan = ops.plan(both, jax.ShapeDtypeStruct(x.shape, x.dtype), autotune=True)
    assert backends(plan) == {"reduce_max": first, "dynamic_quantize": second}
    for compiled in (plan._allocating, plan._reusing(()).compiled):
        assert ('"jax_ops_reduce"' in compiled.as_text()) == (first == "native")
    assert_same(plan(x, out=plan(x)), (x.max(-1), oracle.dynamic_quantize(x)))


def test_a_tie_keeps_xla(prefer):
    prefer(reduce_max=None)
    plan = ops.plan(ops.reduce_max, np.ones(8, "f4"), autotune=True)
    assert backends(plan) == {"reduce_max": "xla"}


def test_a_winner_does_not_meet_the_loser_again(prefer):
    prefer(reduce_max="native")
    plan = ops.plan(ops.reduce_max, np.ones(8, "f4"), autotune=True)
    assert re.findall(r"\) on (\w+)", str(plan)) == ["native"]


def test_a_race_gives_each_entrant_its_own_best_time(monkeypatch):
    now = [0.0]

    def entrant(*seconds):
        remaining = list(seconds)

        def call():
            now[0] += remaining.pop(0)

        return types.SimpleNamespace(compiled=call)

    monkeypatch.setattr(tuning, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    assert tuning._race([entrant(9, 5, 4, 6, 7), entrant(8, 8, 8, 8, 2)], ()) == [4, 2]
    # Quick calls go on beyond the fewest rounds.
    assert tuning._race([entrant(*[2**-10] * 9, *[2**-11] * 99)], ()) == [2**-11]


def test_a_named_implementation_is_left_alone(prefer):
    prefer(reduce_max="xla")
    x = np.ones((4, 8), "f4")
    plan = ops.plan(lambda x: ops.reduce_max(x, implementation="native"), x, autotune=True)
    assert backends(plan) == {"reduce_max": "native"}
    assert "autotune" not in str(plan)


def fail(_results):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda results: [results[0] * 1.001], "dropped: disagrees with XLA"),
        (lambda results: [jnp.nan_to_num(results[0])], "dropped: disagrees with XLA"),
        (fail, "dropped: RuntimeError: no such instruction"),
    ],
)
def test_a_faulty_kernel_is_dropped_however_fast(prefer, monkeypatch, fault, verdict, rng):
    native, *others = Reduction.kernels
    faulty = dataclasses.replace(native, run=lambda *args: fault(native.run(*args)))
    monkeypatch.setattr(Reduction, "kernels", (faulty, *others))
    prefer(reduce_max="native")
    x = sample(rng, (4, 64), "f4")
    x[1, 2] = np.nan
    plan = ops.plan(lambda x: ops.reduce_max(x, 1), x, autotune=True)
    assert verdict in str(plan)
    assert_same(plan(x), x.max(1))


def test_a_fused_function_with_specs_of_every_kind_on_the_real_clock(rng):
    def fn(x, mask, shift, key, factor):
        fused = ops.fuse(lambda x: ops.dynamic_quantize(ops.muls(x, factor)))
        return fused(x), mask, shift, jax.random.key_data(key), key

    args = sample(rng, (8, 32), "f4"), np.ones(2, bool), np.ones(2, "i8"), jax.random.key(0)
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
    plan = ops.plan(fn, *specs, 2.0, autotune=True)
    assert re.search(r"fuse\(.* on native +(kept|slower): [\d,]+ us against", str(plan))
    assert_same(plan(*args, 2.0)[0], oracle.dynamic_quantize(2 * args[0]))


@pytest.mark.parametrize(
    ("dtype", "changed", "value", "agrees"),
    [
        ("int8", 1, 17, True),
        ("int8", 1, 18, False),
        ("int8", 2, 17, True),
        ("int8", 3, 17, False),
        ("float8_e4m3fn", 1, 18, True),
        ("float8_e4m3fn", 1, 22, False),
        ("int32", 1, 17, False),
        ("bfloat16", 200, 16.125, True),
        ("bfloat16", 1, 16.5, False),
        ("float32", 200, 16.0002, True),
        ("float32", 1, 16.0003, False),
        ("float32", 1, np.inf, False),
    ],
)
def test_what_counts_as_agreement(dtype, changed, value, agrees):
    reference = np.full(200, 16, dtype)
    result = reference.copy()
    result[:changed] = value
    assert tuning._agrees(result, reference) == agrees


def test_one_large_value_does_not_excuse_errors_in_the_others():
    assert not tuning._agrees(np.float32([1e6, 1, 1, 2]), np.float32([1e6, 1, 1, 1]))
