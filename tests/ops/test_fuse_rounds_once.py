"""An inexact value is computed in one place, so no element misses a threshold made from itself.

XLA and the kernel round `s / 7` and `tanh(s)` differently for about half of all numbers.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import assert_near, in_float64, with_gradients
from jax_ops._kernels.dispatch import routing
from tests.support import random_rows, random_thresholds
from tests.support.fusing import as_one_job

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32


def assert_right_for_each(fused, plain, trials):
    expected = in_float64(jax.vmap(plain), *map(np.stack, zip(*trials, strict=True)))
    for i, arrays in enumerate(trials):
        assert_near(fused(*arrays), jax.tree.map(lambda x, i=i: x[i], expected))


def peak(s, axis=None):
    return s == s.max(axis, keepdims=True)


@as_one_job
def test_the_row_with_the_largest_weight_is_selected(implementation):
    def select(x, w):
        return jnp.where(peak(w / 7)[:, None], x, 0)

    result = ops.fuse(select, implementation=implementation)(np.ones((2, 8), f32), f32([1, 3]))
    assert_same(result, f32([[0] * 8, [1] * 8]))


def after_the_rows(x, w, c):
    s = x.sum(1) / 7
    return x * s[:, None], peak(s)


def in_a_window(x, w, c):
    s = jnp.tanh(c / 3)
    return jnp.where(s[1:] == s[1:].max(), x[:, :-1], 0) * s[:-1]


def shown_and_compared(x, w, c):
    s = jnp.exp(w)
    return jnp.where((s >= s.max())[:, None], x, 0), s == s.max()


def over_groups(x, w, c):
    s = jnp.tanh(x / 3)
    tops = s.reshape(len(x), -1, 8).max(2)
    return s == tops.max(1, keepdims=True), peak(tops, 1), peak(tops.max(1))


def one_number_in_two_chains(x, w, c):
    s = jnp.tanh(w[0] / 3)
    return jnp.cumsum(abs(x) * 0 + s, 1)[:, :1] * (x > 0) == jnp.maximum(x - 9, s)


# Each takes `x` [6, 32], a number for each row, and one for each column.
SEAMS = {
    "before, by columns": lambda x, w, c: jnp.where(peak(jnp.tanh(c / 3)), x, 0),
    "in two shapes": lambda x, w, c: jnp.where(w[:, None] / 7 == (w / 7).max(), x, 0),
    "after the columns": lambda x, w, c: (x + 1, peak(jnp.tanh(x.max(0) / 3))),
    "counted": lambda x, w, c: (peak(w / 7)[:, None] & peak(c / 7) & (x > 0)).sum(),
    "after the rows": after_the_rows,
    "in a window": in_a_window,
    "shown and compared": shown_and_compared,
    "over groups": over_groups,
    "one number in two chains": one_number_in_two_chains,
}


@pytest.mark.parametrize("name", SEAMS)
def test_xla_and_the_kernel_never_both_compute_a_value(rng, name, kernels_at_any_cost):
    trials = [[rng.uniform(0.5, 2, s).astype(f32) for s in [(6, 32), 6, 32]] for _ in range(12)]
    with routing.watch() as routes:
        assert_right_for_each(ops.fuse(SEAMS[name]), SEAMS[name], trials)
    assert "native" in [route.backend for route in routes]


def at_the_top_of_a_column(d, x):
    return jnp.where(peak(d, 0), x * x + 1, 0)


def in_a_loop(x):
    return jnp.where(x / 7 >= lax.map(lambda row: (row / 7).max(), x)[:, None], x * x + 1, 0)


def in_a_branch(x):
    top = lax.cond(x[0, 0] > 9, lambda: x[:, :1], lambda: (x / 7).max(1, keepdims=True))
    return jnp.where(x / 7 >= top, x * x + 1, 0)


def widened(x):
    return (x.astype(jnp.bfloat16) / 7).astype(f32)


def ranked(x):
    z = (x.astype(jnp.bfloat16) @ x[:64].astype(jnp.bfloat16)).astype(f32)
    return jnp.where(z >= lax.top_k(z, 1)[0], x * x + 1, 0)


def weighted(x):
    s = widened(x[:, 0])
    return jnp.where(peak(s)[:, None], x * x + 1, 0)


# Each is nonzero somewhere along the axis. Rows of 3 put some parts in XLA and some in kernels.
PARTS = {
    "centred": (lambda x: at_the_top_of_a_column(x * 1.1 - x.max(0) / 3, x), 0, 3),
    "widened": (lambda x: at_the_top_of_a_column(widened(x), x), 0, 3),
    "widened and ranked": (ranked, 1, 64),
    "widened weights": (weighted, None, 64),
    "in a loop": (in_a_loop, 1, 64),
    "in a branch": (in_a_branch, 1, 64),
}


@pytest.mark.parametrize("name", PARTS)
def test_no_two_parts_round_a_value_apart(rng, name):
    """XLA merges a product into a sum, and skips a rounding to bfloat16 that is widened again."""
    function, axis, width = PARTS[name]
    fused = ops.fuse(function)
    for _ in range(8):
        assert np.asarray(fused(rng.standard_normal((1500, width), f32))).any(axis).all()


def test_a_value_that_xla_needs_too_passes_before_it_is_broadcast():
    def loss(scale, x):
        return jax.scipy.stats.norm.logpdf(x, 0, jnp.exp(scale)).mean()

    specs = (jax.ShapeDtypeStruct(shape, f32) for shape in [(1024,), (4096, 1024)])
    program = jax.jit(ops.fuse(jax.value_and_grad(loss))).lower(*specs).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**20


def test_kernels_centre_a_value_again_and_do_not_store_it():
    fused = ops.fuse(lambda x: (x - x.mean(0)) * lax.rsqrt(x.var(0) + 1e-5))
    program = jax.jit(fused).lower(jax.ShapeDtypeStruct((4096, 1024), f32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**20


def test_a_sum_in_two_shapes_is_one_value_backward_too(rng):
    def select(x, w):
        column = w[:, None]
        return jnp.where(column + column.mean(0) / 3 == (w + w.mean() / 3).max(), x * x, x)

    trials = [[rng.uniform(0.5, 2, s).astype(f32) for s in [(5, 32), 5]] for _ in range(24)]
    gradients = (jax.grad(lambda *xs, f=f: f(*xs).sum()) for f in (ops.fuse(select), select))
    assert_right_for_each(*map(jax.jit, gradients), trials)


@pytest.mark.parametrize("mesh", ["explicit", "manual"])
def test_a_value_that_is_not_sharded_beside_rows_that_are(rng, mesh):
    def select(x, c):
        s = jnp.tanh(c / 3)
        return jnp.where(x > 0, s, 0), s

    specs = jax.P("a"), jax.P()
    fused = ops.fuse(select)
    fused = jax.shard_map(fused, in_specs=specs, out_specs=specs) if mesh == "manual" else fused
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,))):
        arrays = np.ones((4, 64), f32), rng.uniform(0.5, 2, 64).astype(f32)
        rows, alone = jax.jit(fused)(*map(jax.device_put, arrays, specs))
    assert_same(rows, np.tile(alone, (4, 1)))


@pytest.mark.parametrize(
    "seed",
    [
        *(1, 10, 24),
        *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(25, 35)),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(35, 200)),
    ],
)
def test_random_thresholds_and_their_gradients(seed, kernels_at_any_cost):
    function, trials = random_thresholds.draw(seed)
    assert len(trials) > 4
    assert_right_for_each(ops.fuse(function), function, trials)
    both = jax.jit(random_rows.pulled_back(ops.fuse(function)))
    assert_right_for_each(both, random_rows.pulled_back(function), trials)


THRESHOLDS = {
    "top_k": lambda z: lax.top_k(z, 2)[0][:, -1:],
    "sort": lambda z: jnp.sort(z)[:, -2:-1],
    "row maxima": lambda z: z.max(-1, keepdims=True),
    "column maxima": lambda z: z.max(0, keepdims=True),
    "a one-hot sum": lambda z: (z * jax.nn.one_hot(z.argmax(1), 128)).sum(1, keepdims=True),
}


def both_ways(gate, x, in_xla):
    """Either XLA or a kernel may run either pass."""
    with routing.watch(lambda route: "xla" if route.job.role == in_xla else None):
        results = jax.jit(with_gradients(ops.fuse(gate), 1))(x, np.ones_like(x))
    return results, in_float64(with_gradients(gate, 1), x, np.ones_like(x))


@pytest.mark.sampled
@pytest.mark.parametrize("in_xla", [None, "forward", "backward"])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_an_element_never_misses_its_own_threshold(rng, name, in_xla):
    def gate(x):
        z = jnp.tanh(x)
        return jnp.where(z - THRESHOLDS[name](jnp.tanh(x) if name == "sort" else z) >= 0, z * 2, 0)

    assert_near(*both_ways(gate, rng.standard_normal((64, 128), f32) / 3, in_xla))


@pytest.mark.sampled
@pytest.mark.parametrize("in_xla", ["forward", "backward"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_of_huge_scores_has_no_gradient(rng, axis, in_xla):
    """A score that is one step above the saved maximum would give `exp(64)`."""

    def gate(x):
        return jax.nn.softmax(jnp.tanh(x) * 2.0**30, axis) * x

    x = rng.permutation(np.linspace(0.1, 0.9, 64 * 128, dtype=f32)).reshape(64, 128)
    assert_near(*both_ways(gate, x, in_xla))


@pytest.mark.parametrize("in_xla", ["forward", "backward"])
def test_a_custom_rule_compares_the_values_that_it_saved(rng, in_xla):
    def forward(z):
        return z * peak(z, 1), (z, z.max(1, keepdims=True))

    keep_peak = jax.custom_vjp(lambda z: z * peak(z, 1))
    keep_peak.defvjp(forward, lambda saved, g: (g * (saved[0] == saved[1]),))
    x = rng.standard_normal((64, 128), f32) / 3
    assert_near(*both_ways(lambda x: keep_peak(jnp.tanh(x)), x, in_xla))


def squashed(x):
    return jnp.tanh(x * 0.3)


@jax.custom_vjp
def top_with_a_rule(x):
    return squashed(x).max(-1, keepdims=True)


top_with_a_rule.defvjp(
    lambda x: (top := top_with_a_rule(x), (x, top)),
    lambda saved, cotangent: ((squashed(saved[0]) == saved[1]) * cotangent,),
)


def top_by_name(x):
    s = squashed(x)
    top = checkpoint_name(lax.stop_gradient(s.max(-1, keepdims=True)), "top")
    return jnp.where(s == top, x, 0)


@pytest.mark.parametrize("how", ["a custom rule", "a checkpoint"])
def test_a_saved_maximum_meets_a_value_that_the_backward_pass_computes_again(rng, how):
    """Without the rule for thresholds, only one of the two passes would gain from a kernel."""
    policy = jax.checkpoint_policies.save_only_these_names("top")
    with_checkpoint = jax.checkpoint(ops.fuse(top_by_name), policy=policy)
    function = ops.fuse(top_with_a_rule) if how == "a custom rule" else with_checkpoint
    gradient = jax.jit(jax.grad(lambda x: function(x).sum()))(rng.standard_normal((512, 1024), f32))
    assert gradient.sum(-1).min() >= 1
