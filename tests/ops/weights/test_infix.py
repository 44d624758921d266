"""`x @ q`, `q @ x` and `q.mT`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from tests.support.weights import FORMATS, assert_near, normal


def test_it_is_the_matmul_with_float_activations_for_any_kind_of_x(rng):
    q, x = ops.dynamic_quantize(normal(rng, (64, 40)), 0), normal(rng, (3, 64))
    expected = ops.quantized_matmul(x, q, activations="float")
    assert_same([x @ q, np.asarray(x) @ q, x.tolist() @ q], [expected] * 3)
    assert_same(jax.jit(lambda x, q: (q.T @ x.T).T)(x, q), expected)
    assert (x.astype("bfloat16") @ q).dtype == jnp.bfloat16


@pytest.mark.sampled
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((40,), (2, 40, 48)),
        ((2, 3, 5, 40), (2, 1, 40, 48)),
        ((3, 48, 40), (40,)),
        ((1, 5, 40), (3, 40, 48)),
    ],
)
def test_stacks_broadcast_as_in_numpy(rng, left, right, axis):
    a, b = normal(rng, left), normal(rng, right)
    p, q = (ops.dynamic_quantize(x, max(axis, -x.ndim), dtype="nvfp4") for x in (a, b))
    found = jax.jit(lambda: (a @ q, p @ b, p @ q))()
    x, y = p.dequantize(), q.dequantize()
    jax.tree.map(assert_near, found, (a @ y, x @ b, x @ y))


def attention(x, keys, values):
    return jax.nn.softmax(x @ keys.mT / 8) @ values


@pytest.mark.sampled
@pytest.mark.parametrize("form", FORMATS)
def test_attention_over_a_cache_makes_no_copy_of_it(rng, native, form):
    options = FORMATS[form] | ({"group_size": 32} if "group_size" in FORMATS[form] else {})
    keys, values = (ops.dynamic_quantize(normal(rng, (2, 1001, 64)), **options) for _ in range(2))
    x = normal(rng, (2, 2, 64))
    compiled = jax.jit(attention).lower(x, keys, values).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < keys.values.size // 2
    assert_near(compiled(x, keys, values), attention(x, keys.dequantize(), values.dequantize()))


def test_mt_swaps_the_last_two_axes(rng):
    q = ops.dynamic_quantize(normal(rng, (2, 6, 6)), (1, 2), group_size=(4, 3))
    assert_same(q.mT.dequantize(), q.dequantize().mT)
    with pytest.raises(ops.ShapeError, match="two axes"):
        _ = q[0, 0].mT


def test_other_arithmetic_is_as_it_was(rng):
    q = ops.dynamic_quantize(normal(rng, (4, 4)))
    floats, x = np.asarray(q), np.ones((4, 4))
    assert_same([np.abs(q), x - q, x @ q], [abs(floats), x - floats, x @ floats])
    for refused in (jnp.asarray, jnp.ones(4).__add__, jnp.tanh):
        with pytest.raises(ops.DTypeError, match="dequantize"):
            refused(q)


def test_bad_operands_are_named(rng):
    q = ops.dynamic_quantize(normal(rng, (4, 4)))
    with pytest.raises(ops.ShapeError, match=r"\(3,\) by \(4, 4\)"):
        jnp.ones(3) @ q
    with pytest.raises(ops.DTypeError, match="int32"):
        q @ jnp.ones(4, "int32")
