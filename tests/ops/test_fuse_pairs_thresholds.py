"""Where two parts of a function compute one formula for all pairs, both get the same bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jax_ops as ops
from benchmarks.reference.pieces import assert_near, in_float64
from tests.support.pairs import WAYS, clouds, squares

pytestmark = pytest.mark.usefixtures("native")
# XLA rounds the first otherwise than a pair kernel, and a row kernel the others.
FORMULAS = {
    "product and sum": lambda x, y: x[:, :1] * y[:, 0] + y[:, 1],
    "squares": squares,
    "division": lambda x, y: abs(x[:, :1] - y[:, 0]) / 7,
    "power": lambda x, y: (abs(x[:, :1] - y[:, 0]) + 1) ** 1.5,
    "matmul": lambda x, y: x @ y.T,
}
every_formula = pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
every_size = pytest.mark.parametrize("sizes", [(600, 500), (60, 50)], ids=str)
ONLY_THE_TOP = jax.checkpoint_policies.save_only_these_names("top")
WIDE = np.random.default_rng(1).uniform(1, 2, (500, 32)).astype(np.float32)


def matmul_in_a_loop(d):
    """No pair kernel would gain in the body."""
    top = d.max(1, keepdims=True)

    def body(_, last):
        return (jnp.where(d == top + 0 * last[:, None], 1.0, 0) @ WIDE[: d.shape[1]]).min(1)

    return lax.fori_loop(0, 2, body, jnp.zeros(len(d))) >= 1


def top_k_before_a_loop(d):
    fifth = lax.top_k(d, 5)[0][:, -1:]

    def body(_, last):
        return (d >= fifth + 0 * last[:, None]).sum(1, dtype=np.int32)

    return lax.fori_loop(0, 2, body, jnp.zeros(len(d), np.int32)) >= 5


def _in_a_branch(d, x):
    return lax.cond(x[0, 0] < 99, lambda: d.max(1), lambda: d.min(1))[:, None]


def refused_after_a_branch(d, x):
    """The formula outside is too deep for a kernel."""
    found = (d == _in_a_branch(d, x)).astype(np.int32)
    for _ in range(80):
        found = (found * 3) % 2
    return found.sum(1) > 0


@pytest.mark.sampled
@every_size
@every_formula
@pytest.mark.parametrize(
    "finds",
    [
        lambda d, x: matmul_in_a_loop(d),
        lambda d, x: top_k_before_a_loop(d),
        lambda d, x: d == _in_a_branch(d, x),
        refused_after_a_branch,
    ],
    ids=["matmul in a loop", "top k before a loop", "returned after a branch", "refused"],
)
def test_each_row_meets_its_threshold(formula, finds, sizes):
    found = ops.fuse(lambda x, y: finds(formula(x, y), x))(*clouds(*sizes)[:2])
    assert np.reshape(found, (sizes[0], -1)).any(1).all()


def through_a_branch(d, x):
    return _in_a_branch(d(), x)


def with_a_saved_maximum(d, x):
    def inner(scale):
        both = d()
        top = checkpoint_name(lax.stop_gradient(both.max(1, keepdims=True)), "top")
        return jnp.sin(jnp.where(both >= top, both * scale, 0) @ WIDE[: both.shape[1]] / 9)

    return jax.checkpoint(inner, policy=ONLY_THE_TOP)(1.0)


def through_a_scan(d, x):
    both = d()
    return lax.scan(lambda c, _: (c + (both * (1 + 0 * c[0])).max(1), None), x[:, 0], length=2)[0]


@pytest.mark.sampled
@every_formula
@pytest.mark.parametrize("way", ["fuse of grad", "grad of fuse"])
@pytest.mark.parametrize("picks", [through_a_branch, with_a_saved_maximum, through_a_scan])
def test_each_maximum_gets_its_gradient(formula, picks, way):
    def function(x, y, _):
        return picks(lambda: formula(x, y), x)

    arrays = clouds(600, 500)
    exact = in_float64(WAYS[way](jax.jit, function), *arrays)
    assert_near(WAYS[way](ops.fuse, function)(*arrays), exact)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["matmul", "squares"])
@pytest.mark.parametrize("way", ["fuse of grad", "grad of fuse"])
def test_both_passes_normalise_the_points_alike(name, way):
    def unit(x):
        return x / jnp.linalg.norm(x, axis=1, keepdims=True)

    def function(x, y, _):
        def inner(x, y):
            both = FORMULAS[name](unit(x), unit(y))
            top = checkpoint_name(lax.stop_gradient(both.max(1, keepdims=True)), "top")
            return jnp.where(both >= top, both, 0).sum(1)

        return jax.checkpoint(inner, policy=ONLY_THE_TOP)(x, y)

    by_x, *_ = WAYS[way](ops.fuse, function)(*clouds(301, 270))
    assert by_x.any(1).all()


@pytest.mark.parametrize("dtype", ["uint8", pytest.param("bfloat16", marks=pytest.mark.thorough)])
def test_a_loop_that_counts_in_a_narrow_dtype_keeps_it(dtype):
    def function(x, y):
        def add(counts, radius):
            return counts + (squares(x, y) < radius).astype(dtype), None

        return lax.scan(add, jnp.zeros((len(x), len(y)), dtype), np.float32([1.5, 4.5, 9.5]))[0]

    arrays = [np.round(3 * x) for x in clouds(600, 500)[:2]]
    found, expected = ops.fuse(function)(*arrays), jax.jit(function)(*arrays)
    np.testing.assert_array_equal(found, expected, strict=True)
