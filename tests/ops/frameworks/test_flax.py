"""The operators, `QuantizedArray` and `fuse` inside Flax NNX modules, with no adapter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from benchmarks.reference.oracle import exactly
from tests.support.flax import require_flax
from tests.support.layers import call, norm_total, total
from tests.support.matmul import coded, symmetric_matmul

require_flax()
from flax import nnx  # noqa: E402

f32 = np.float32


class Frozen(nnx.Variable):
    pass


class NnxLinear(nnx.Module):
    """int8 weights, a trainable bias, and the largest input so far."""

    def __init__(self, weights, bias):
        self.weights = Frozen(ops.dynamic_quantize(weights, axis=0))
        self.bias = nnx.Param(jnp.asarray(bias))
        self.largest = nnx.BatchStat(jnp.zeros((), f32))

    def __call__(self, x):
        self.largest[...] = jnp.maximum(self.largest[...], ops.reduce_absmax(x))
        return ops.quantized_matmul(x, self.weights.get_value(), self.bias[...])


class BareNnxLinear(nnx.Module):
    def __init__(self, weights, bias):
        self.weights = nnx.data(ops.dynamic_quantize(weights, axis=0))
        self.bias = nnx.Param(jnp.asarray(bias))

    def __call__(self, x):
        return ops.quantized_matmul(x, self.weights, self.bias[...])


@pytest.mark.parametrize("module", [NnxLinear, BareNnxLinear])
def test_a_layer_runs_eagerly_and_under_jit(module, x, weights, bias):
    layer = module(weights, bias)
    expected = symmetric_matmul(x, coded(weights, 0), bias)
    assert_same([layer(x), nnx.jit(call)(layer, x)], [expected] * 2)


def test_nnx_state_holds_the_codes_and_the_calibration(x, weights, bias):
    layer = NnxLinear(weights, bias)
    nnx.jit(call)(layer, x)
    definition, frozen, rest = nnx.split(layer, Frozen, ...)
    assert_same(frozen, oracle.dynamic_quantize(weights, 0))
    restored = nnx.merge(definition, frozen, rest)
    assert_same(restored.largest[...], abs(x).max())
    assert_same(restored(x), symmetric_matmul(x, coded(weights, 0), bias))


def test_nnx_trains_what_lies_before_frozen_int8_weights(x, weights, bias):
    model = nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), NnxLinear(weights, bias))
    gradients = nnx.jit(nnx.grad(total))(model, x)["layers"]
    through = exactly(coded(weights, 0)).sum(1)
    np.testing.assert_allclose(gradients[0]["bias"][...], len(x) * through, atol=1e-4)
    assert_same(gradients[1], np.full(16, len(x), f32))


def test_nnx_scans_over_a_stack_of_layers(rng, x):
    weights, biases = sample(rng, (3, 16, 16), f32), sample(rng, (3, 16), f32)
    stack = nnx.vmap(lambda w, b: NnxLinear(w, b))(weights, biases)
    result = nnx.scan(call, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(stack, x)
    for w, bias in zip(weights, biases, strict=True):
        x = symmetric_matmul(x, coded(w, 0), bias)
    assert_same(result, x)


def test_a_fused_nnx_module_keeps_its_weights_alive(x):
    norm = nnx.RMSNorm(16, rngs=nnx.Rngs(0))
    whole, method = ops.fuse(norm), ops.fuse(norm.__call__)
    for _ in range(2):
        for fused in (whole, method):
            np.testing.assert_allclose(fused(x), norm(x), rtol=1e-6)
        norm.scale[...] *= 3
    expected = jax.tree.leaves(nnx.grad(norm_total)(norm, x))
    for gradient in (
        jax.grad(norm_total)(whole, x),
        nnx.grad(lambda norm: norm_total(ops.fuse(norm), x))(norm),
    ):
        np.testing.assert_allclose(jax.tree.leaves(gradient), expected, rtol=1e-5)


def test_a_fused_module_inside_a_model_is_trained(x):
    class Model(nnx.Module):
        def __init__(self, wrap):
            self.norm = nnx.data(wrap(nnx.RMSNorm(16, rngs=nnx.Rngs(0))))

        def __call__(self, x):
            return self.norm(x)

    step = nnx.jit(nnx.grad(norm_total))
    fused, plain = (jax.tree.leaves(step(Model(wrap), x)) for wrap in (ops.fuse, lambda m: m))
    assert len(plain) == 1
    np.testing.assert_allclose(fused, plain, rtol=1e-5)


def test_a_module_that_changes_its_state_is_refused(x):
    norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))
    with pytest.raises(ops.UnsupportedError, match="changes its own state"):
        ops.fuse(norm)(x)
    norm.eval()
    np.testing.assert_allclose(ops.fuse(norm)(x), norm(x), rtol=1e-6)


class Sowing(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(16))

    def __call__(self, x):
        self.sow(nnx.Intermediate, "seen", x)
        return x * self.gain


class DecoratedSowing(Sowing):
    @ops.fuse
    def __call__(self, x):
        return super().__call__(x)


@pytest.mark.filterwarnings("ignore:.*sow.* is deprecated")
@pytest.mark.parametrize("make", [lambda: ops.fuse(Sowing()), DecoratedSowing])
def test_a_module_that_gains_state_is_refused(x, make):
    with pytest.raises(ops.UnsupportedError, match="changes its own state"):
        make()(x)


def test_a_method_that_returns_its_module_may_change_it(x):
    class Counting(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.zeros(16))

        @ops.fuse
        def counted(self, x):
            self.total[...] += (x > 0).sum(0)
            return self

    assert_same(Counting().counted(x).total[...], (x > 0).sum(0).astype(f32))
