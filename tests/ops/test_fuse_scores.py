"""Matmuls inside chains: their results, against float64, and that no scores are stored."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jax_ops as ops
from jax_ops._kernels.chains import transients
from jax_ops._kernels.frontend.pairs import matmuls
from tests.support import scores
from tests.support.pairs import WAYS
from tests.support.scores import (
    FORMULAS,
    INDICES,
    LOOPS,
    assert_within,
    fused,
    in_float64,
    mostly_slow,
)

pytestmark = pytest.mark.usefixtures("native")
FIRST_ORDER = "forward", "fuse of grad", "grad of fuse"


def assert_right(function, way, arrays, tolerance=1e-5):
    own = WAYS[way](fused, function)
    assert scores.layouts_of(own, *arrays)
    assert_within(own(*arrays), in_float64(WAYS[way](jax.jit, function), *arrays), tolerance)


def temporaries(function, *types):
    return function.lower(*types).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.sampled
@pytest.mark.parametrize("way", mostly_slow(FIRST_ORDER, ["fuse of grad"]))
@pytest.mark.parametrize("name", [*FORMULAS, *LOOPS])
def test_a_formula(kernels_at_any_cost, name, way):
    assert_right((FORMULAS | LOOPS)[name], way, scores.operands(198, 262))


@pytest.mark.sampled
@pytest.mark.parametrize("way", mostly_slow(FIRST_ORDER, ["grad of fuse"]))
@pytest.mark.parametrize(
    "name",
    mostly_slow(
        [*(x for x in FORMULAS if x != "with its weights"), *LOOPS],
        ["causal", "loss", "contrastive", "smoothed", "with a sink", *LOOPS],
    ),
)
def test_no_scores_are_stored(name, way):
    function, n, m = WAYS[way](fused, (FORMULAS | LOOPS)[name]), 8192, 8192 + 512
    assert temporaries(function, *scores.types(n, m, 32)) < 0.15 * 4 * n * m


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["forward", "fuse of grad"])
def test_a_diagonal_is_picked_inside_the_kernel(kernels_at_any_cost, way):
    def function(q, k, v):
        return sum(jnp.diag(jax.nn.log_softmax(k @ v.T, axis)) for axis in (0, 1))

    assert_right(function, way, scores.operands(8, 262))
    if way != "forward" and jax.__version_info__ >= (0, 12):
        pytest.xfail("on jax 0.12.2 XLA stores the diagonal's cotangent as a matrix")
    assert temporaries(WAYS[way](fused, function), *scores.types(8, 8192)) < 0.15 * 4 * 8192**2


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["fuse of second", "second of fuse"])
@pytest.mark.parametrize("name", ["causal", "loss"])
def test_second_derivatives(kernels_at_any_cost, name, way):
    assert_right(FORMULAS[name], way, scores.operands(198, 262))


@pytest.mark.sampled
@pytest.mark.parametrize("name", INDICES)
def test_indices_and_counts_are_exact(kernels_at_any_cost, rng, name):
    arrays = [rng.integers(-2, 3, x.shape).astype(np.float32) for x in scores.types(70, 131)]
    assert_right(INDICES[name], "forward", arrays, tolerance=0)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", mostly_slow(range(48), range(12)))
def test_a_random_score_function(kernels_at_any_cost, monkeypatch, seed):
    monkeypatch.setattr(matmuls, "WORTH_REPEATING", matmuls.ALL)
    monkeypatch.setattr(transients, "FEWEST_ELEMENTS", 0)
    problem = scores.RandomAttention(seed)
    arrays, inside = problem.operands(), seed % 3
    own = fused(problem.with_gradients()) if inside else jax.jit(problem.with_gradients(fused))
    assert scores.layouts_of(own, *arrays)
    assert_within(own(*arrays), in_float64(problem.with_gradients(), *arrays), 2e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", mostly_slow(range(100, 108), [100, 101]))
def test_float64_keeps_its_precision(kernels_at_any_cost, x64, seed):
    problem = scores.RandomAttention(seed)
    own, arrays = fused(problem.with_gradients()), problem.operands(np.float64)
    assert scores.layouts_of(own, *arrays)
    assert_within(own(*arrays), in_float64(problem.with_gradients(), *arrays), 1e-13)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("seed", mostly_slow(range(200, 206), [200, 201]))
def test_16_bits_are_within_a_few_roundings(kernels_at_any_cost, seed, dtype):
    problem = scores.RandomAttention(seed)
    own, arrays = fused(problem), problem.operands(dtype)
    assert scores.layouts_of(own, *arrays)
    assert own(*arrays).dtype == dtype
    assert_within(own(*arrays), in_float64(problem, *arrays), 6 * float(jnp.finfo(dtype).eps))


@pytest.mark.thorough
@pytest.mark.parametrize("sizes", [(8, 8, 16), (9, 500, 17), (500, 9, 33), (33, 49, 300)], ids=str)
def test_any_sizes(kernels_at_any_cost, sizes):
    assert_right(FORMULAS["softmax"], "fuse of grad", scores.operands(*sizes))


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [(2, 2, 2), (3, 3, 1), (1, 5, 2)], ids=str)
def test_rows_that_are_several_short_axes(kernels_at_any_cost, rows):
    def function(q, k, v):
        own = jnp.einsum("abcd,jd->cbaj", q.reshape(*rows, -1), k)
        return jax.nn.softmax(jnp.where(jnp.arange(len(k)) < 70, own, -jnp.inf)) @ v

    assert_right(function, "fuse of grad", scores.operands(np.prod(rows), 210))


def test_a_search_of_millions_of_points_keeps_few_rows():
    assert temporaries(fused(INDICES["nearest"]), *scores.types(256, 2**21)) < 0.15 * 2**31


@pytest.mark.thorough
@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, 0), (2, 2, 2)], ids=str)
def test_under_vmap(kernels_at_any_cost, axes):
    arrays = [
        x if axis is None else np.stack([x, -x, x / 2], axis)
        for x, axis in zip(scores.operands(70, 90), axes, strict=True)
    ]
    own = jax.jit(jax.vmap(WAYS["fuse of grad"](fused, scores.causal), axes))
    assert scores.layouts_of(own, *arrays)
    expected = in_float64(jax.vmap(WAYS["fuse of grad"](jax.jit, scores.causal), axes), *arrays)
    assert_within(own(*arrays), expected, 1e-5)


def test_precision_changes_nothing_unless_it_names_a_rounding():
    def largest(precision):
        def function(q, k):
            return jnp.matmul(q, k.T, precision=precision).max(1)

        return fused(function, implementation="native")

    q, k, _ = scores.operands(40, 50)
    np.testing.assert_array_equal(largest("bfloat16")(q, k), largest("highest")(q, k))
    rounded = (x.astype(jnp.bfloat16).astype(np.float32) for x in (q, k))
    named = largest(lax.DotAlgorithmPreset.BF16_BF16_F32)(q, k)
    np.testing.assert_array_equal(named, largest(None)(*rounded))
    assert not np.array_equal(named, largest(None)(q, k))
    with pytest.raises(ops.UnsupportedError, match="dot_general"):
        largest(lax.DotAlgorithmPreset.BF16_BF16_F32_X3)(q, k)


def best(q, k):
    q, k = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (q, k))
    return checkpoint_name((q @ k.T).max(1), "best")


def in_a_branch(function):
    return lambda q, k: lax.cond(q[0, 0] > -9, function, lambda q, k: q[:, 0], q, k)


def in_a_scan(function):
    return lambda q, k: lax.map(lambda own: function(q, own), jnp.stack([k, k])).mean(0)


SAVING_IT = jax.checkpoint_policies.save_only_these_names("best")
HOLDERS = {
    "plain": best,
    "checkpoint": jax.checkpoint(best, policy=SAVING_IT),
    "scan": in_a_scan(best),
    "cond": in_a_branch(best),
    "cond in a scan": in_a_scan(in_a_branch(best)),
    "scan in a cond": in_a_branch(in_a_scan(best)),
    "checkpoint in a cond": in_a_branch(jax.checkpoint(best, policy=SAVING_IT)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["fuse of grad", "grad of fuse"])
@pytest.mark.parametrize("depth", mostly_slow([30, 100, 200], [100]))
@pytest.mark.parametrize("holder", HOLDERS)
def test_each_maximum_gets_its_gradient(holder, depth, way):
    """The backward pass compares the scores that it makes again with a saved maximum."""
    arrays = scores.operands(600, 700, depth)
    expected = in_float64(WAYS[way](lambda f: f, lambda q, k, v: best(q, k)), *arrays)
    results = WAYS[way](fused, lambda q, k, v: HOLDERS[holder](q, k))(*arrays)
    assert_within(results, expected, 1e-5)


def test_a_long_row_does_not_drift():
    q, k, v = np.ones((8, 16), np.float32), *np.full((2, 300_000, 16), 0.1, np.float32)
    result = fused(FORMULAS["softmax"], implementation="native")(q, k, v)
    np.testing.assert_allclose(result, 0.1, rtol=2e-5)


def test_a_plan_names_the_kernel_and_lists_its_rounds():
    plan = ops.plan(fused(scores.causal), *scores.types(1024, 1024, 64))
    assert "native, a generated kernel with matmuls" in str(plan)
    assert "round 3:" in plan.explain()
    assert "skips columns where" in plan.explain()
    assert plan.workspace_size < 2**16


@pytest.mark.sampled
@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: q @ k.T,
        lambda q, k, v: q @ k.T @ v,
        lambda q, k, v: jnp.tanh(q @ k.T),
        lambda q, k, v: jax.nn.softmax(q @ k.T),
        lambda q, k, v: lax.top_k(q @ k.T, 5),
    ],
)
def test_a_matmul_that_is_only_a_matmul_stays_with_xla(function):
    assert not scores.layouts_of(fused(function), *scores.types(1024, 2048, 128))


def test_a_gpu_by_default_repeats_no_matmul_in_its_backward_pass(monkeypatch):
    def matmuls_in(wrap):
        lowered = WAYS["grad of fuse"](wrap, scores.causal).trace(*scores.types(1024, 1024))
        return lowered.lower(lowering_platforms=("cuda",)).as_text().count("dot_general ")

    monkeypatch.setattr(transients, "devices", mock.Mock(default_platform=lambda: "cuda"))
    assert matmuls_in(fused) == matmuls_in(jax.jit) > 0


def test_a_contrastive_loss_gains_at_the_width_of_a_small_model():
    function = WAYS["fuse of grad"](fused, scores.contrastive)
    assert temporaries(function, *scores.types(4096, 4096, 128)) < 0.15 * 4 * 4096**2


def test_an_export_holds_no_kernel():
    arrays = scores.operands(600, 700)
    exported = jax.export.export(fused(scores.causal))(*arrays)
    assert "custom_call" not in exported.mlir_module()
    assert_within(exported.call(*arrays), in_float64(scores.causal, *arrays), 1e-5)
