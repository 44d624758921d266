"""A float model on quantised weights, on four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ops as ops
from tests.support.meshes import automatic, explicit, on
from tests.support.weights import assert_near, in_floats, normal

SPECS = {"table": P("b"), "up": P(None, None, "b"), "down": P(None, "b"), "experts": P("b")}
SHAPES = {
    "table": (256, 256),
    "up": (2, 256, 4, 64),
    "down": (2, 256, 256),
    "experts": (4, 256, 64),
}


def model(sharding, params, tokens):
    def layer(x, own):
        hidden = jnp.tanh(jnp.einsum("tk,khd->thd", x, own[0])).reshape(len(x), -1)
        return x + jnp.dot(hidden, own[1], out_sharding=sharding), None

    x = params["table"].at[tokens].get(out_sharding=sharding)
    x, _ = lax.scan(layer, x, (params["up"], params["down"]))
    experts = params["experts"].at[tokens % 4].get(out_sharding=sharding)
    return x @ params["table"].T, jnp.einsum("tk,tkn->tn", x, experts)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"dtype": "int4", "group_size": 32, "method": "gptq"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@on("automatic", "explicit")
def test_tensor_parallel_weights_stay_where_they_are(rng, devices, options):
    def fn(params, tokens):
        return model(P() if devices is explicit else None, params, tokens)

    params = {name: devices.put(normal(rng, SHAPES[name]) / 16, *SPECS[name]) for name in SPECS}
    tokens = np.arange(8, dtype=np.int32) * 5
    with jax.set_mesh(devices.mesh):
        weights = ops.quantize_weights(fn, params, tokens, **options)
        jitted = jax.jit(ops.with_quantized_weights(fn))
        compiled, found = jitted.lower(weights, tokens).compile(), jitted(weights, tokens)
        expected = jax.jit(fn)(in_floats(weights), tokens)
    for name, weight in weights.items():
        assert weight.values.sharding.is_equivalent_to(params[name].sharding, weight.ndim)
    assert "all-gather" not in compiled.as_text()
    jax.tree.map(assert_near, found, expected)


@pytest.mark.sampled
@pytest.mark.parametrize("group_size", [None, 32, 96])
@on("automatic", "explicit")
def test_a_shard_map_inside_and_its_gradient(rng, devices, group_size):
    @jax.shard_map(mesh=devices.mesh, in_specs=(P("b"), P(None, "b")), out_specs=P())
    def fn(w, x):
        return lax.psum(x @ w, "b")

    def both(fn):
        return jax.jit(jax.value_and_grad(lambda w, x: jnp.sin(fn(w, x) / 16).sum(), 1))

    weight = ops.dynamic_quantize(normal(rng, (256, 64)), 0, group_size=group_size)
    weight = jax.tree.map(lambda a: devices.put(a, "b" if len(a) % 4 == 0 else None), weight)
    x, floats = devices.put(normal(rng, (3, 256)), None, "b"), np.asarray(jax.device_get(weight))
    with jax.set_mesh(devices.mesh):
        own = ops.with_quantized_weights(fn)
        assert "dequantised" not in str(ops.plan(own, weight, x))
        found, expected = both(own)(weight, x), both(fn)(devices.put(floats, "b"), x)
    jax.tree.map(assert_near, found, expected)


@pytest.mark.sampled
@on("automatic", "explicit", "manual", "part-manual", "explicit and automatic")
def test_rows_on_each_device(rng, devices):
    def fn(x, w):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), x, w)[0]

    weight, x = ops.dynamic_quantize(normal(rng, (2, 64, 64)), 1), normal(rng, (8, 64))
    expected = fn(x, weight.dequantize())
    with jax.set_mesh(devices.mesh):
        mapped = jax.jit(devices.mapped(ops.with_quantized_weights(fn), weight))
        args = devices.put(x, devices.mesh.axis_names[0]), devices.put(weight)
        assert_near(mapped(*args), expected)
        if devices is explicit:
            assert_near(ops.with_quantized_weights(lambda x, w: x @ w[1].T)(*args), x @ weight[1].T)


@pytest.mark.thorough
def test_a_sharding_constraint_reaches_the_codes(rng):
    def fn(w, x):
        return x @ lax.with_sharding_constraint(w, P(None, "b"))

    weight, x = ops.dynamic_quantize(normal(rng, (64, 256)), 0), normal(rng, (3, 64))
    with jax.set_mesh(automatic.mesh):
        found = jax.jit(ops.with_quantized_weights(fn))(automatic.put(weight), automatic.put(x))
    assert found.sharding.spec == P(None, "b")
    assert_near(found, x @ weight.dequantize())
