"""Sums of differences along several axes read their array where it lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.pieces import assert_near, in_float64
from tests.support.programs import generated_kernels, temporaries

pytestmark = pytest.mark.usefixtures("native")


def roughness(x, *axes, over=None):
    return sum((jnp.diff(x, axis=axis) ** 2).sum(over) for axis in axes)


def isotropic(x):
    return jnp.sqrt((x[1:, :-1] - x[:-1, :-1]) ** 2 + (x[:-1, 1:] - x[:-1, :-1]) ** 2 + 1e-2).sum()


CASES = {
    "image": (lambda x: roughness(x, 0, 1), (1000, 900)),
    "volume": (lambda x: roughness(x, 0, 1, 2), (60, 70, 300)),
    "colours last": (lambda x: roughness(x, 1, 2, over=(1, 2, 3)), (4, 300, 310, 3)),
    "colours first": (lambda x: roughness(x, 2, 3), (4, 3, 300, 310)),
    "with a fit": (lambda x: ((x - 0.3) ** 2).mean() + roughness(x, 0, 1) / x.size, (1000, 900)),
    "isotropic": (isotropic, (1000, 900)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("with_gradient", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_no_difference_is_stored(rng, name, with_gradient):
    own, shape = CASES[name]
    function = jax.value_and_grad(lambda x: own(x).sum()) if with_gradient else own
    x = rng.standard_normal(shape, np.float32)
    compiled = ops.fuse(function).lower(x).compile()
    assert_near(compiled(x), in_float64(function, x))
    assert temporaries(compiled) < x.nbytes / 20


@pytest.mark.sampled
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[:, 1:] * x[:, :-1]).sum((1, 2, 3)),
        lambda x: (x[:, :, 2:] - x[:, :, :-2]).max((2, 3)),
        lambda x: (x[:, 1:, 1:, 1:] * x[:, :-1, :-1, :-1]).sum((1, 2, 3)),
        lambda x: ((jnp.roll(x, 3, 2) - x) * x).sum((2, 3)),
        lambda x: (x[:, :, 1:] - x[:, :, :-1].max((2, 3), keepdims=True)).min((1, 2, 3)),
    ],
)
def test_short_last_axes_that_are_reduced_together_keep_their_offsets(rng, function):
    x = rng.integers(-9, 9, (3, 19, 37, 3)).astype(np.float32)
    compiled = ops.fuse(function, implementation="native").lower(x).compile()
    assert generated_kernels(compiled) == 1
    np.testing.assert_array_equal(compiled(x), jax.jit(function)(x))
