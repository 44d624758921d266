"""The operators, `QuantizedArray` and `fuse` inside Equinox modules, with no adapter."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, sample
from benchmarks.reference.oracle import exactly, round_trip
from tests.support.layers import call, norm_total, total
from tests.support.matmul import coded, symmetric_matmul

f32 = np.float32


class EquinoxLinear(eqx.Module):
    weights: ops.QuantizedArray
    bias: jax.Array

    def __init__(self, weights, bias):
        self.weights, self.bias = ops.dynamic_quantize(weights, axis=0), jnp.asarray(bias)

    def __call__(self, x):
        return ops.quantized_matmul(x, self.weights, self.bias)


def test_a_layer_runs_eagerly_and_under_jit(x, weights, bias):
    layer = EquinoxLinear(weights, bias)
    expected = symmetric_matmul(x, coded(weights, 0), bias)
    assert_same([layer(x), eqx.filter_jit(call)(layer, x)], [expected] * 2)


def test_equinox_differentiates_the_floats_and_leaves_the_codes(x, weights, bias):
    w = coded(weights, 0)
    gradient = eqx.filter_jit(eqx.filter_grad(total))(EquinoxLinear(weights, bias), x)
    assert gradient.weights.values is None
    assert_same(gradient.bias, np.full(16, len(x), f32))
    expected = exactly(coded(x, -1)).sum(0) @ w.values
    np.testing.assert_allclose(gradient.weights.scale[0], expected, rtol=1e-4)


def test_equinox_trains_through_fake_quantize(x):
    layer = eqx.nn.Linear(16, 8, use_bias=False, key=jax.random.key(0))

    def loss(layer):
        rounded = eqx.tree_at(lambda m: m.weight, layer, replace_fn=ops.fake_quantize)
        return (rounded(x[0]) ** 2).sum() / 2

    gradient = eqx.filter_jit(eqx.filter_grad(loss))(layer)
    expected = np.outer(round_trip(np.asarray(layer.weight)) @ x[0].astype(np.float64), x[0])
    np.testing.assert_allclose(gradient.weight, expected, atol=1e-5)


def test_equinox_builds_an_ensemble_and_saves_it(rng, x, tmp_path):
    weights, biases = sample(rng, (3, 16, 16), f32), sample(rng, (3, 16), f32)
    build = eqx.filter_vmap(EquinoxLinear)
    eqx.tree_serialise_leaves(tmp_path / "layers.eqx", build(weights, biases))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "layers.eqx", build(0 * weights, 0 * biases))
    results = eqx.filter_vmap(call, in_axes=(0, None))(loaded, x)
    for result, w, bias in zip(results, weights, biases, strict=True):
        assert_same(result, symmetric_matmul(x, coded(w, 0), bias))


def test_a_fused_equinox_module_has_gradients(x):
    norm = eqx.nn.LayerNorm(16)
    fused, plain = (eqx.filter_grad(norm_total)(m, x[0]) for m in (ops.fuse(norm), norm))
    np.testing.assert_allclose(jax.tree.leaves(fused), jax.tree.leaves(plain), rtol=1e-5)


class Scaling(eqx.Module):
    counts: jax.Array
    factor: float

    def __call__(self):
        return self.counts * self.factor


def test_python_fields_that_are_equal_need_not_be_the_same():
    fused = ops.fuse(Scaling(jnp.arange(1, 5), 1))
    for factor in (1, 1.0, True, np.float16(1), 0.0, -0.0):
        other = jax.tree.map(lambda x, new=factor: x if eqx.is_array(x) else new, fused)
        result, expected = other(), Scaling(jnp.arange(1, 5), factor)()
        assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes())
