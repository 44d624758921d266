"""`fuse` reads random functions right, although their axes are easy to mistake for each other."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from jax_ops._kernels.dispatch import routing
from tests.support.arrays import assert_same
from tests.support.random_shapes import (
    draw,
)


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 260), marks=pytest.mark.slow)], ids=str
)
def test_random_functions_match_numpy(seeds):
    fused = 0
    for seed in seeds:
        function, arrays = draw(seed)
        with routing.watch() as routes:
            results = ops.fuse(functools.partial(function, jnp))(*arrays)
        fused += any(route.operator == "fuse" for route in routes)
        try:
            assert_same(results, function(np, *arrays))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    # The others ran as plain functions, and prove nothing about the reading.
    assert fused > len(seeds) // 3
