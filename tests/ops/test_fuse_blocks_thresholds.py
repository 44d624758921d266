"""A value that two loops make is never compared with the maximum that the other one found.

XLA rounds a product of 33 terms differently for blocks of different shapes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.pieces import assert_near
from tests.support.blocks import M, N, in_xla, lowered, specs

# The points fit, and their scores do not.
LIMIT = 30_000
PICKS = {
    "rows, then a total": lambda s: jnp.log(jnp.exp(s.max(1)).sum()),
    "columns, then a total": lambda s: s.min(0).sum() ** 2,
    "both axes": lambda s: s.min(0).sum() + s.max(1).sum(),
    "all": lambda s: s.max() + s.min(1).mean(),
}


def scores(x, y):
    return jnp.tanh(x @ y.T / 30) * 1.1 + 0.3 * x[:, :1]


@pytest.fixture
def points(rng):
    return [rng.standard_normal((n, 33), np.float32) for n in (N, M)]


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "xla"], indirect=True)
@pytest.mark.parametrize("inside", [True, False], ids=["fuse of grad", "grad of fuse"])
@pytest.mark.parametrize("name", PICKS)
def test_the_gradient_of_an_extreme_is_not_lost(points, name, inside, implementation):
    def loss(x, y):
        return PICKS[name](scores(x, y))

    fuse = functools.partial(ops.fuse, implementation=implementation, max_temporary=LIMIT)
    gradient = functools.partial(jax.grad, argnums=(0, 1))
    plan = ops.plan(fuse(gradient(loss)) if inside else gradient(fuse(loss)), *points)
    assert "over max_temporary" not in str(plan)
    assert_near(plan(*points), jax.jit(gradient(loss))(*points))


def mutual(x, y):
    s = scores(x, y)
    in_row, in_column = s == s.max(1, keepdims=True), s == s.max(0)
    return in_row.sum(1), in_column.sum(0), (in_row & in_column).sum()


def test_each_row_and_each_column_holds_its_maximum(points):
    in_row, in_column, both = in_xla(mutual, LIMIT)(*points)
    assert (in_row == 1).all() and (in_column == 1).all()
    assert both == jax.jit(mutual)(*points)[2]


def test_what_is_compared_along_both_axes_is_made_in_a_loop_of_its_own():
    """On a GPU, XLA would merge it with its neighbours, which differ from loop to loop."""
    text = lowered(in_xla(mutual), *specs((256, 3), (160, 3)))
    assert text.count("stablehlo.while") == 4  # two, with one of a single round in each


@jax.custom_vjp
def largest(x, y):
    return scores(x, y).max(0)


def _forward(x, y):
    return (top := scores(x, y).max(0)), (x, y, top)


def _backward(saved, cotangent):
    x, y, top = saved
    s, back = jax.vjp(scores, x, y)
    return back((s == top) * cotangent)


largest.defvjp(_forward, _backward)


@pytest.mark.thorough
def test_a_rule_that_compares_with_a_saved_maximum_gets_no_blocks(points):
    def loss(x, y):
        return (largest(x, y) ** 2).sum()

    exact = jax.jit(jax.grad(loss))(*points)
    apart, whole = (
        ops.plan(f, *points) for f in (jax.grad(in_xla(loss, LIMIT)), in_xla(jax.grad(loss), LIMIT))
    )
    assert "may compare its own copy" in str(apart)
    assert "in blocks" not in str(apart)
    assert "in blocks" in str(whole)
    assert_near([apart(*points), whole(*points)], [exact, exact])
