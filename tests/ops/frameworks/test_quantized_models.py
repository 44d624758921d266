"""Unchanged models of Flax Linen, Flax NNX and Equinox on quantised weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jax_ops as ops
from tests.support.flax import require_flax
from tests.support.weights import assert_near, dequantised, in_floats, normal

TOKENS = np.arange(6, dtype=np.int32)[None] * 7
INT4 = {"dtype": "int4", "group_size": 32}


def coded(tree):
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, ops.QuantizedArray))
    return sorted(
        (x.dtype.name, x.scale.shape) for x in leaves if isinstance(x, ops.QuantizedArray)
    )


def filled(rng, types):
    return jax.tree.map(lambda x: normal(rng, x.shape, x.dtype) / 16, types)


@pytest.fixture
def nnx():
    require_flax()
    from flax import nnx

    return nnx


def linen_model(dtype):
    require_flax()
    from flax import linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(4, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
            return x + nn.Dense(256, dtype=dtype)(nn.gelu(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed, axes = nn.Embed(300, 256, dtype=dtype), {"params": 0}
            stack = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs=axes, length=2)
            return embed.attend(stack()(embed(tokens), None)[0])

    return Model()


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 1e-5), pytest.param("bfloat16", 2**-5, marks=pytest.mark.thorough)],
)
def test_a_linen_transformer_under_scan_with_a_tied_embedding(rng, dtype, tolerance):
    model = linen_model(dtype)
    params = filled(rng, jax.eval_shape(model.init, jax.random.key(0), TOKENS))
    weights = ops.quantize_weights(model.apply, params, TOKENS, **INT4)
    matrices = [(2, 4, 2, 256), *[(2, 8, 4, 64)] * 3, (2, 8, 256)]
    assert coded(weights) == [*(("int4", shape) for shape in matrices), ("int8", (300, 1))]
    plan = ops.plan(ops.with_quantized_weights(model.apply), weights, TOKENS)
    assert "dequantised" not in str(plan)
    assert_near(plan(weights, TOKENS), jax.jit(model.apply)(in_floats(weights), TOKENS), tolerance)


@pytest.mark.thorough
def test_an_nnx_model_decodes_with_its_own_cache(nnx, rng):
    layer = nnx.MultiHeadAttention(4, 256, decode=True, rngs=nnx.Rngs(0))
    layer.init_cache((1, 4, 256))
    x = normal(rng, (2, 1, 1, 256))

    def step(layer, x):
        return layer(x), layer

    quantised = ops.quantize_weights(step, layer, x[0], **INT4)
    floats, run = in_floats(quantised), jax.jit(ops.with_quantized_weights(step))
    for token in x:
        found, quantised = run(quantised, token)
        assert_near(found, floats(token))
    assert len(coded(quantised)) == 4
    with pytest.raises(ops.UnsupportedError, match="return the module"):
        ops.with_quantized_weights(quantised)(x[0])


@pytest.mark.thorough
def test_an_nnx_stack_trains_adapters_around_frozen_weights(nnx, rng):
    class Stack(nnx.Module):
        def __init__(self, rngs):
            def make(key):
                return nnx.LoRALinear(256, 256, lora_rank=2, rngs=nnx.Rngs(key))

            self.layers = nnx.vmap(make)(jax.random.split(rngs(), 2))

        def __call__(self, x):
            return nnx.scan(lambda x, own: jnp.tanh(own(x)), out_axes=nnx.Carry)(x, self.layers)

    x = normal(rng, (3, 256))
    model = ops.quantize_weights(Stack.__call__, Stack(nnx.Rngs(0)), x)
    assert coded(model) == [("int8", (2, 1, 256))]
    assert_near(ops.with_quantized_weights(model)(x), in_floats(model)(x))
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)

    def loss(adapters, frozen):
        return optax.l2_loss(nnx.merge(graph, adapters, frozen, copy=True)(x), x).mean()

    own = jax.grad(ops.with_quantized_weights(loss))
    assert not dequantised(own, adapters, frozen)
    expected = jax.grad(loss)(adapters, in_floats(frozen))
    jax.tree.map(assert_near, ops.fuse(own)(adapters, frozen), expected)


@pytest.mark.thorough
def test_an_equinox_model_as_an_argument_or_as_the_function(rng):
    keys = jax.random.split(jax.random.key(0), 3)
    layers = [eqx.nn.Embedding(300, 256, key=keys[0]), eqx.nn.MLP(256, 8, 256, 2, key=keys[1])]
    model = eqx.nn.Sequential(list(map(eqx.nn.Lambda, layers)))

    def fn(model, tokens):
        return jax.vmap(model)(tokens)

    quantised = ops.quantize_weights(fn, model, TOKENS[0], method="mse", **INT4)
    assert coded(quantised) == [*[("int4", (256, 8))] * 2, ("int8", (300, 1))]
    expected = fn(in_floats(quantised), TOKENS[0])
    assert_near(eqx.filter_jit(ops.with_quantized_weights(fn))(quantised, TOKENS[0]), expected)
    assert_near(ops.with_quantized_weights(quantised)(jnp.asarray(7)), expected[1])


@pytest.mark.thorough
def test_orbax_restores_a_bfloat16_model(rng, tmp_path):
    def fn(params, x):
        return x @ params["w"]

    params, x = {"w": normal(rng, (256, 256), "bfloat16")}, normal(rng, 256, "bfloat16")
    weights = ops.quantize_weights(fn, params, x)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", weights)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", weights)
    assert_near(ops.with_quantized_weights(fn)(restored, x), fn(params, x), 0.03)
