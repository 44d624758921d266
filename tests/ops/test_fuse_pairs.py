"""Reductions over all pairs have the results of float64, in memory that grows with the points."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import logsumexp

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import assert_near, in_float64
from tests.support import pairs
from tests.support.pairs import FORMULAS, INDICES, LOOPS, WAYS, clouds, gaussian, squares
from tests.support.programs import generated_kernels, temporaries

pytestmark = pytest.mark.usefixtures("native", "kernels_at_any_cost")
SIZES = 206, 190
MANY = pairs.types(100_000, 90_000)
MIB = 2**20
FIRST_ORDER = "fuse of grad", "grad of fuse"
SECOND_ORDER = "fuse of second", "second of fuse"


def joined(results):
    """As one array, since a derivative that is zero is so only up to the others' rounding."""
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(results)])


def check(function, way="forward", arrays=None):
    arrays = arrays or clouds(*SIZES)
    compiled = WAYS[way](ops.fuse, function).lower(*arrays).compile()
    results, exact = compiled(*arrays), in_float64(WAYS[way](jax.jit, function), *arrays)
    assert generated_kernels(compiled)
    assert_near(*map(joined if way in SECOND_ORDER else lambda x: x, (results, exact)))


def workspace(function, way="forward", types=MANY):
    return temporaries(WAYS[way](ops.fuse, function).lower(*types).compile())


@pytest.mark.sampled
@pytest.mark.parametrize("name", FORMULAS | INDICES | LOOPS)
def test_a_formula(name):
    function = (FORMULAS | INDICES | LOOPS)[name]
    check(function)
    assert workspace(function) < 16 * MIB


@pytest.mark.sampled
@pytest.mark.parametrize("way", FIRST_ORDER)
@pytest.mark.parametrize("name", FORMULAS | LOOPS)
def test_gradients(name, way):
    check((FORMULAS | LOOPS)[name], way)
    assert workspace((FORMULAS | LOOPS)[name], way) < 32 * MIB


@pytest.mark.parametrize("way", SECOND_ORDER)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "coulomb" else pytest.mark.slow)
        for name in FORMULAS | LOOPS
        if name != "network"
    ],
)
def test_second_derivatives(name, way):
    check((FORMULAS | LOOPS)[name], way)
    assert workspace((FORMULAS | LOOPS)[name], way) < 128 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("way", SECOND_ORDER)
def test_second_derivatives_of_a_network_grow_with_the_points(way):
    """Each point has partial sums for all the weights."""
    check(pairs.network, way)
    half = workspace(pairs.network, way, pairs.types(50_000, 45_000))
    assert workspace(pairs.network, way) < 2.1 * half


def test_a_while_loop_does_not_store_its_costs():
    check(pairs.until_it_settles)
    assert workspace(pairs.until_it_settles) < 16 * MIB


def test_a_fused_step_inside_a_loop_of_the_user():
    step = ops.fuse(lambda x, y, g: -logsumexp(g - squares(y, y) - x[0, 0], 1))

    def solve(x, y, w):
        return lax.fori_loop(0, 3, lambda _, g: step(x, y, g), w)

    for function in (solve, pairs.gradients(solve)):
        assert temporaries(jax.jit(function).lower(*MANY).compile()) < 32 * MIB


@pytest.mark.sampled
@pytest.mark.parametrize("dimensions", [1, 2, 5, 16, 17, 64, 129, 300])
@pytest.mark.parametrize("name", ["logsumexp", "gravity", "chamfer"])
def test_coordinates_of_any_length(name, dimensions):
    check(FORMULAS[name], "fuse of grad", clouds(*SIZES, dimensions))
    types = pairs.types(30_000, 20_000, dimensions)
    assert workspace(FORMULAS[name], "fuse of grad", types) < 4 * 30_000 * 4 * (dimensions + 8)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "sizes", [(4, 9001), (9001, 4), (7, 5000), (33, 1000), (2049, 17), (63, 577)], ids=str
)
@pytest.mark.parametrize("name", ["both axes", "softmax", "mixture", "chamfer"])
def test_clouds_of_unequal_sizes(name, sizes):
    check(FORMULAS[name], "fuse of grad", clouds(*sizes))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["logsumexp", "gravity", "coulomb", "product", "stored"])
def test_float64_keeps_its_precision(x64, name):
    function, arrays = pairs.gradients((FORMULAS | LOOPS)[name]), clouds(*SIZES, dtype=float)
    compiled = ops.fuse(function).lower(*arrays).compile()
    assert generated_kernels(compiled)
    exact = joined(jax.jit(function)(*arrays))
    np.testing.assert_allclose(joined(compiled(*arrays)), exact, 0, 1e-13 * abs(exact).max())


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int32", "int8", "uint8"])
def test_small_whole_numbers_are_exact_in_any_dtype(rng, dtype):
    def function(x, y):
        both = abs(x[:, None] - y).sum(-1)
        return both.min(1), both.argmax(0), (x[:, None] == y).all(-1).any(1)

    arrays = [jnp.asarray(rng.integers(0, 9, (n, 3)), dtype) for n in SIZES]
    compiled = ops.fuse(function).lower(*arrays).compile()
    assert generated_kernels(compiled)
    assert_same(compiled(*arrays), jax.jit(function)(*arrays))


@pytest.mark.parametrize("name", ["sum", "maximum", "logsumexp", "argmin", "chamfer"])
@pytest.mark.sampled
def test_nan_and_infinity_go_where_they_do_in_numpy(name):
    x, y, w = clouds(*SIZES)
    x[3, 1], x[7, 0], w[5] = np.nan, np.inf, -np.inf if name == "logsumexp" else 1
    function = (FORMULAS | INDICES)[name]
    with np.errstate(all="ignore"):
        assert_near(ops.fuse(function)(x, y, w), function(x, y, w))


def test_ties_go_to_the_first_neighbour_and_share_a_gradient():
    x, y, _ = clouds(*SIZES)
    y[100:] = y[:90]
    assert ops.fuse(lambda x, y: squares(x, y).argmin(1))(x, y).max() < 100
    gradient = ops.fuse(jax.grad(lambda y: squares(x, y).min(1).sum()))(y)
    assert_same(gradient[100:], gradient[:90])
    assert_near(gradient, jax.grad(lambda y: squares(x, y).min(1).sum())(y))


@pytest.mark.parametrize("way", FIRST_ORDER)
def test_a_sharp_soft_minimum_meets_its_own_maximum(way):
    """One rounding of an exponent near 1e9 is 64, so two copies of it would overflow."""
    arrays = clouds(*SIZES)
    sharp = WAYS[way](ops.fuse, lambda x, y, w: logsumexp(-1e10 * squares(x, y), 1) / 1e10)
    hard = WAYS[way](jax.jit, lambda x, y, w: -squares(x, y).min(1))
    assert_near(sharp(*arrays)[:2], hard(*arrays)[:2])


def test_a_long_sum_does_not_drift():
    x, y = np.zeros((4, 2), np.float32), np.full((2_000_000, 2), 0.3, np.float32)
    total = ops.fuse(lambda x, y: squares(x, y).sum(1))(x, y)
    np.testing.assert_allclose(total, 2 * float(y[0, 0]) ** 2 * len(y), 2e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, 0), (0, 0, 0), (2, None, 1)], ids=str)
@pytest.mark.parametrize("way", ["forward", *FIRST_ORDER])
def test_under_vmap(axes, way):
    def batch(x, axis):
        return x if axis is None else np.stack([x, x[::-1], 0.9 * x], axis)

    fused, plain = (
        jax.vmap(WAYS[way](wrap, FORMULAS["logsumexp"]), axes) for wrap in (ops.fuse, jax.jit)
    )
    arrays = list(map(batch, clouds(*SIZES), axes))
    assert_near(fused(*arrays), in_float64(plain, *arrays))
    many = map(batch, clouds(20_000, 20_000), axes)
    assert temporaries(jax.jit(fused).lower(*many).compile()) < 16 * MIB


def test_a_matrix_that_is_returned_agrees_with_its_minima():
    def function(x, y):
        both = jnp.sqrt(squares(x, y)) / 7
        return both, both.min(1), both.argmin(0)

    both, least, nearest = map(np.asarray, ops.fuse(function)(*clouds(*SIZES)[:2]))
    assert_same((least, nearest), (both.min(1), both.argmin(0).astype(np.int32)))


def test_neighbours_within_a_sorted_radius_are_counted_exactly():
    def function(x, y):
        both = jnp.exp(-squares(x, y) / 7)
        return (both >= lax.top_k(both, 5)[0][:, -1:]).sum(1)

    assert (ops.fuse(function)(*clouds(*SIZES)[:2]) == 5).all()


def test_a_plan_names_the_kernel_and_lists_its_steps():
    plan = ops.plan(ops.fuse(FORMULAS["sum"]), *clouds(*SIZES))
    assert "native, a generated kernel over all pairs" in str(plan)
    assert "xla, before it" not in str(plan)
    assert "= reduce_sum(v4, along=3)" in plan.explain()


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["forward", *FIRST_ORDER])
@pytest.mark.parametrize("name", ["chamfer", "logsumexp", "gravity", "product"])
def test_each_back_end_by_name(implementation, name, way):
    named, arrays = functools.partial(ops.fuse, implementation=implementation), clouds(20, 37)
    exact = in_float64(WAYS[way](jax.jit, FORMULAS[name]), *arrays)
    assert_near(WAYS[way](named, FORMULAS[name])(*arrays), exact)


def test_a_named_back_end_says_what_stands_beside_the_pairs():
    function = ops.fuse(lambda x, y: jnp.sort(gaussian(x, y).sum(1)), implementation="native")
    with pytest.raises(ops.UnsupportedError, match="cannot express sort"):
        function(*clouds(20, 37)[:2])


@pytest.mark.parametrize("implementation", [None, "native"])
def test_an_export_holds_no_kernel_and_finds_its_own_minima(implementation):
    arrays, named = clouds(*SIZES), functools.partial(ops.fuse, implementation=implementation)
    exported = jax.export.export(WAYS["grad of fuse"](named, pairs.chamfer))(*arrays)
    assert "jax_ops_rows" not in exported.mlir_module()
    assert_near(exported.call(*arrays), in_float64(pairs.gradients(pairs.chamfer), *arrays))


def test_tuning_does_not_part_kernels_that_must_agree():
    arrays = clouds(*SIZES)
    function = ops.fuse(pairs.gradients(pairs.chamfer))
    plan, usual = (ops.plan(function, *arrays, autotune=tunes) for tunes in (True, False))
    assert plan.explain().count("pair program") == usual.explain().count("pair program") > 1
    assert_near(plan(*arrays), in_float64(pairs.gradients(pairs.chamfer), *arrays))
