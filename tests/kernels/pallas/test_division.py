"""The checks of gpu_check.py allow for a GPU's division, modelled as `a * (1 / b)`, and no more."""

import math
import re

import jax
import numpy as np
import pytest

from benchmarks import gpu_check
from benchmarks.gpu import cases
from benchmarks.gpu.kinds import Quantize
from benchmarks.reference import oracle
from jax_ops._kernels.xla import rounding
from tests.support.interpreter import interpreted


def by_reciprocal(a, b):
    return a * (1 / b)


@oracle.quietly
def with_integer_offset(x, divide=by_reciprocal, round_offset=np.rint, round_code=np.rint):
    """uint8 codes of rows, their scales and their offsets."""
    x = x.astype(np.float32)
    lo, hi = x.min(1, keepdims=True, initial=0), x.max(1, keepdims=True, initial=0)
    scale = np.where(np.isfinite(hi - lo), divide(hi - lo, np.float32(255)), np.nan)
    offset = np.where(scale > 0, round_offset(divide(-lo, scale)), 0)
    codes = np.where(scale > 0, round_code(divide(x, scale)) + offset, 0)
    return [oracle.code(codes, np.uint8), scale, offset]


WITH_INTEGER_OFFSET = Quantize((67, 2048), code="uint8", integer_offset=True)


def test_an_offset_and_a_code_may_both_move_on_a_tie(rng):
    (x,) = WITH_INTEGER_OFFSET.inputs(rng)
    exact, approximate = with_integer_offset(x, np.divide), with_integer_offset(x)
    assert abs(exact[0].astype(int) - approximate[0]).max() == 2
    for results in (exact, approximate):
        WITH_INTEGER_OFFSET.verify(results, x)


def changed(position, index, amount):
    def results(x):
        arrays = with_integer_offset(x)
        arrays[position][index] += amount
        return arrays

    return results


MISTAKES = {
    "one code is off by one": changed(0, (9, 9), 1),
    "a code in a row of zeros": changed(0, (0, 9), 1),
    "an offset in a row with NaN": changed(2, 2, 1),
    "a scale is off by 8 ULP": changed(1, 1, 2.0**-30),
    "one offset is off, and its codes too": lambda x: with_integer_offset(
        x, round_offset=lambda q: np.rint(q) + (np.arange(67) == 9)[:, None]
    ),
    "offsets have fractions": lambda x: with_integer_offset(x, round_offset=np.copy),
    "codes round up early": lambda x: with_integer_offset(
        x, round_code=lambda q: np.rint(q + 1e-3)
    ),
    "offsets move without their codes": lambda x: [
        with_integer_offset(x, np.divide)[0],
        *with_integer_offset(x)[1:],
    ],
    "codes have another type": lambda x: [y.astype(np.float32) for y in with_integer_offset(x)],
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_tie_excuses_nothing_else(rng, mistake):
    (x,) = WITH_INTEGER_OFFSET.inputs(rng)
    with pytest.raises(AssertionError):
        WITH_INTEGER_OFFSET.verify(MISTAKES[mistake](x), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [c for c in cases.CHECKED if re.search("quantize|div", str(c)) and math.prod(c.shape) < 3e5],
    ids=str,
)
def test_the_kernels_pass_with_approximate_division(monkeypatch, rng, case):
    inputs, divide = case.inputs(rng), rounding.divide
    monkeypatch.setattr(
        rounding, "divide", lambda a, b: rounding.multiply(a, divide(jax.lax.full_like(b, 1), b))
    )
    with interpreted():
        gpu_check.verify(case, case.ours("pallas")(*inputs), inputs)
