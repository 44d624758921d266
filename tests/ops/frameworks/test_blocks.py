"""Flax's attention and optax's loss keep to `max_temporary` as they stand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_ops as ops
from benchmarks.reference.pieces import assert_near
from tests.support.flax import require_flax

require_flax()
from flax import linen  # noqa: E402

TOKENS, CLASSES, LIMIT = 192, 499, 2**16


class Model(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(CLASSES, 8)
        attend = linen.MultiHeadDotProductAttention(2, use_bias=False)
        x = embed(ids)
        return embed.attend(x + attend(x, mask=linen.make_causal_mask(ids)))


def loss(params, ids):
    logits = Model().apply(params, ids)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(ids, -1, 1)).mean()


@pytest.mark.thorough
@pytest.mark.parametrize("inside", [True, False], ids=["fuse of grad", "grad of fuse"])
def test_a_language_model_stores_neither_scores_nor_logits(rng, inside):
    ids = rng.integers(CLASSES, size=(2, TOKENS), dtype=np.int32)
    shapes = jax.eval_shape(Model().init, jax.random.key(0), ids)
    params = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 2, shapes)
    fuse = ops.fuse(implementation="xla", max_temporary=LIMIT)
    plan = ops.plan(fuse(jax.grad(loss)) if inside else jax.grad(fuse(loss)), params, ids)
    assert plan.workspace_size < 4 * (2 * 2 * TOKENS**2)
    assert "over max_temporary" not in str(plan)
    assert_near(plan(params, ids), jax.jit(jax.grad(loss))(params, ids))
