"""The numerics contract on a GPU's default route, read from what XLA compiles for an H100.

The optimised HLO is run in NumPy. What LLVM and ptxas could still change is read from the PTX.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import jax_ops as ops
from benchmarks.gpu.offline import Case, spec
from benchmarks.reference.arrays import NEWER_FORMATS, SCHEMES, assert_same, mode_for, named, sample
from benchmarks.reference.rounding_chains import INEXACT, NUMPY, STEPS, chain
from tests.support.gpu import compiler, hlo
from tests.support.matmul import symmetric_matmul

f32 = np.float32
SHAPE = (8, 128)


class Check(NamedTuple):
    """`ours` and `reference` take `count` arrays of `dtype`."""

    ours: Callable
    reference: Callable
    dtype: str
    count: int = 2

    def case(self):
        return Case(self.ours, [spec(SHAPE, self.dtype)] * self.count)


def on_both(function, dtype, count=2, wrap=lambda f: f):
    ours, reference = (functools.partial(function, m) for m in (ops, NUMPY))
    return Check(wrap(ours), reference, dtype, count)


def side_by_side(chains, dtype, wrap=lambda f: f):
    """Each chain has inputs of its own: XLA merges casts only where nothing else uses them."""

    def function(m, *arrays):
        inputs = zip(chains, arrays[::2], arrays[1::2], strict=True)
        own = wrap if m is ops else lambda f: f
        return [own(functools.partial(chain, names, m))(x, y) for names, x, y in inputs]

    return on_both(function, dtype, 2 * len(chains))


def fake(**options):
    def function(m, x):
        return m.cast(m.fake_quantize(x, **options), f32)

    return function


SINGLE = [(name,) for name in STEPS | INEXACT]
QUICK = {
    **{f"each in {d}": side_by_side(SINGLE, d) for d in ("bfloat16", "float16", "float32")},
    "each fused": side_by_side(SINGLE, "bfloat16", ops.fuse),
    "there and back": on_both(lambda m, x: m.sub(m.add(x, 256), 256), "bfloat16", 1),
    "reduced product": on_both(
        lambda m, x, y: m.cast(m.reduce_max(m.mul(x, y), 1), f32), "float16"
    ),
    **{
        f"fake_quantize {named(options)}": on_both(fake(**options), "bfloat16", 1)
        for options in [{"dtype": d, "asymmetric": a} for d, a in SCHEMES]
    },
    **{
        f"{source} to {target}": on_both(
            lambda m, x, target=target: m.cast(m.cast(x, target), f32), source, 1
        )
        for source, target in itertools.product(("int32", "float64"), ("bfloat16", "float32"))
    },
    "float64 and back": on_both(lambda m, x: m.cast(m.cast(x, f32), np.float64), "float64", 1),
    "product": Check(
        lambda x, w, scale: ops.cast(ops.quantized_matmul(x, _weights(ops, w, scale)), f32),
        lambda x, w, scale: symmetric_matmul(x, _weights(NUMPY, w, scale), f32(0)).astype(f32),
        "bfloat16",
        3,
    ),
}
SLOW = {
    f"{first}, then each in {dtype}": side_by_side([(first, second) for second in STEPS], dtype)
    for first in STEPS | INEXACT
    for dtype in ("bfloat16", "float32")
}
# One program has them all, each on an input of its own.
SLOW["the other formats"] = on_both(
    lambda m, *xs: [fake(**o)(m, x) for o, x in zip(NEWER_FORMATS, xs, strict=True)],
    "bfloat16",
    len(NEWER_FORMATS),
)
CHECKS = QUICK | SLOW
CASES = {name: check.case() for name, check in CHECKS.items()}
CASES["plain jnp"] = Case(lambda x: x.astype("bfloat16").astype(f32) * 2, [spec(SHAPE, f32)])


def _weights(m, w, scale):
    return ops.QuantizedArray(m.cast(w, np.int8).T, m.cast(scale[:, :1], f32).T)


@functools.cache
def compiled(slow):
    names = SLOW if slow else [*QUICK, "plain jnp"]
    return compiler.compile_cases(f"{__name__}:CASES", "sm_90a", names)


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_the_compiled_code_gives_the_oracles_bits(rng, name):
    compiler.require()
    check, code = CHECKS[name], compiled(name in SLOW)[name]
    arrays = [sample(rng, SHAPE, check.dtype) for _ in range(check.count)]
    if check.dtype == "int32":
        arrays[0][0, 0] = 2**24 + 2**16 + 1
    with mode_for(check.dtype):
        assert_same(hlo.run(code.hlo, *arrays), check.reference(*arrays))
    # ptxas merges a product and a sum unless they name their rounding.
    assert not re.findall(r"\b(?:add|sub|mul)(?:\.ftz)?\.b?f\d+", code.ptx)
    if not re.search(r" (sine|cosine|tanh)\(", code.hlo):
        assert "fma." not in code.ptx


def test_the_check_sees_that_xla_drops_an_unguarded_rounding(rng):
    compiler.require()
    x = sample(rng, SHAPE, f32)
    assert_same(hlo.run(compiled(False)["plain jnp"].hlo, x), x * 2)
