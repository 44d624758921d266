"""`fuse` reads random functions right, although their axes are easy to mistake for each other."""

import functools
import re

import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from tests.support.random_shapes import draw

pytestmark = pytest.mark.usefixtures("native")

NOTHING_TO_COMPUTE = "only copy or repeat values|computes nothing"
NO_ROWS = "on unrelated axes|whose result the rows then use"


@pytest.mark.parametrize(
    ("seeds", "without_rows"),
    [(range(60), 3), pytest.param(range(60, 260), 14, marks=pytest.mark.slow)],
    ids=str,
)
def test_random_functions_match_numpy(seeds, without_rows):
    """Each is one kernel, as XLA would prove nothing about the reading, or has a known reason."""
    reasons = []
    for seed in seeds:
        function, arrays = draw(seed)
        plain = functools.partial(function, jnp)
        try:
            results = ops.fuse(plain, implementation="native")(*arrays)
        except ops.UnsupportedError as error:
            reasons += [] if re.search(NOTHING_TO_COMPUTE, str(error)) else [str(error)]
            results = ops.fuse(plain)(*arrays)
        try:
            assert_same(results, function(np, *arrays))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert [bool(re.search(NO_ROWS, reason)) for reason in reasons] == [True] * without_rows
