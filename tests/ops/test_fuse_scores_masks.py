"""Skipping the columns that a mask rules out changes no result, whatever lies under the mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import logsumexp

from benchmarks.reference.arrays import assert_same
from jax_ops._kernels.cpu.scores import layout, rows
from tests.support import scores
from tests.support.pairs import gradients
from tests.support.scores import assert_within, behind, causal, fused

pytestmark = pytest.mark.usefixtures("native", "kernels_at_any_cost")
LOWEST = np.finfo(np.float32).min


def masked(fill, offset=0):
    return lambda q, k, v: jax.nn.softmax(jnp.where(behind(q, k) >= offset, q @ k.T, fill)) @ v


def additive(fill):
    return lambda q, k, v: jax.nn.softmax(q @ k.T + jnp.where(behind(q, k) >= 0, 0, fill)) @ v


def two_masks(q, k, v):
    own = jnp.where(jnp.arange(len(k)) < 100, q @ k.T, -1e9)
    return jax.nn.softmax(jnp.where(behind(q, k) < 0, -1e9, own)) @ v


SKIPPED = {
    "infinite": causal,
    "lowest": masked(LOWEST),
    "added": additive(-jnp.inf),
    "added and finite": additive(-1e9),
    "two masks": two_masks,
    "where argument": lambda q, k, v: jax.nn.softmax(q @ k.T, where=behind(q, k) >= 0) @ v,
    "multiplied": lambda q, k, v: (jnp.exp(q @ k.T) * (behind(q, k) >= 0)) @ v,
    "linear": scores.FORMULAS["linear"],
    "maximum": lambda q, k, v: jnp.where(behind(q, k) >= 0, q @ k.T, -1e9).max(1),
    "logsumexp": lambda q, k, v: logsumexp(jnp.where(behind(q, k) >= 0, q @ k.T, -jnp.inf), 1),
}
# The first rows of these are masked throughout.
EMPTY_ROWS = {"infinite": masked(-jnp.inf, 40), "lowest": masked(LOWEST, 40)}


def with_value(function):
    return lambda *arrays: (function(*arrays), gradients(function)(*arrays))


def without_skipping(monkeypatch, function, arrays):
    with monkeypatch.context() as patch:
        patch.setattr(rows, "may_skip_all", lambda places, _: places.code.constant(False, bool))
        return fused(function)(*arrays)


@pytest.mark.sampled
@pytest.mark.parametrize("name", SKIPPED)
def test_the_proof_holds_and_skipping_keeps_the_bits(monkeypatch, name):
    function, arrays = with_value(SKIPPED[name]), scores.operands(150, 170)
    assert any(own.masks for own, _ in scores.layouts_of(fused(SKIPPED[name]), *arrays))
    results = fused(function)(*arrays)
    assert_same(results, without_skipping(monkeypatch, function, arrays))
    assert_within(results, scores.in_float64(function, *arrays), 1e-5)


def test_ordinary_numbers_pass_the_proof_and_dead_columns_are_not_read(monkeypatch):
    """With every factor taken to be small, a NaN under the mask shows whether it was multiplied."""
    monkeypatch.setattr(rows.RowNumbers, "magnitude", lambda self, x: self.like(3, x))
    q, k, v = scores.operands(64, 200)
    v[100] = np.nan
    assert np.isfinite(fused(causal)(q, k, v)).all()
    monkeypatch.setattr(layout, "masks", lambda _: [])
    assert np.isnan(fused(causal)(q, k, v)).all()


@pytest.mark.sampled
@pytest.mark.parametrize("name", EMPTY_ROWS)
def test_a_row_that_is_masked_throughout_gives_what_jnp_gives(name):
    function, arrays = with_value(EMPTY_ROWS[name]), scores.operands(150, 170)
    expected = jax.jit(function)(*arrays)
    assert np.isnan(expected[0][0]).all() == (name == "infinite")
    assert_within(fused(function)(*arrays), expected, 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["infinite", "added and finite", "multiplied", "linear"])
def test_nan_and_infinity_under_a_mask_give_what_jnp_gives(name):
    function = with_value(SKIPPED[name])
    own, plain = fused(function), jax.jit(function)
    for operand in range(3):
        for number in (np.nan, np.inf):
            arrays = scores.operands(150, 170)
            arrays[operand][3 if operand == 0 else 160, 2] = number
            assert_within(own(*arrays), plain(*arrays), 1e-5)


@pytest.mark.parametrize("depth", [0, 3, 24], ids=["chain", "pairs", "scores"])
def test_a_product_with_a_mask_is_zero_where_the_other_factor_overflows(depth):
    def function(q, k, mask):
        return (jnp.exp(100 * (q @ k.T if depth else q)) * mask).sum(1)

    q, k = np.ones((2, 256, depth or 256), np.float32)
    results = fused(function, implementation="native")(q, k, np.zeros((256, 256), bool))
    np.testing.assert_array_equal(results, 0)


@pytest.mark.parametrize("of_scores", [False, True], ids=["an array", "a sine"])
def test_a_comparison_of_floats_without_bounds_may_go_either_way(of_scores):
    def function(q, k, signs):
        own = q @ k.T
        others = jnp.sin(own) if of_scores else signs
        return jnp.where(signs > 0, own, 0).sum(1) + jnp.where(others < 0, own * own, 0).sum(1)

    q, k, _ = scores.operands(64, 200)
    arrays = q, k, np.where(np.arange(200) < 90, 1, -np.ones((64, 1), np.float32))
    assert_within(fused(function)(*arrays), scores.in_float64(function, *arrays), 1e-5)


def test_a_score_that_overcomes_a_finite_mask_counts():
    function, (q, k, v) = additive(-1e4), scores.operands(64, 200)
    k[150] = 1e5 * q[5]
    results = fused(function)(q, k, v)
    np.testing.assert_array_equal(results[5], v[150])


def test_a_mask_that_rules_nothing_out_is_not_tried():
    def dropout(q, k, v):
        return jnp.where(behind(q, k) % 3 > 0, jax.nn.softmax(q @ k.T), 0) @ v

    for function in (dropout, scores.FORMULAS["loss"], masked(0.0)):
        layouts = scores.layouts_of(fused(with_value(function)), *scores.types(150, 170))
        assert layouts
        assert not any(own.masks for own, _ in layouts)
