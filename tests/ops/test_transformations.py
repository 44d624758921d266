"""jit, vmap, differentiation, scan and remat give the results of a plain call."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample

f32 = np.float32


def layer(x, implementation=None):
    centred = ops.sub(x, ops.reduce_max(x, -1, keepdims=True, implementation=implementation))
    coded = ops.dynamic_quantize(centred, asymmetric=True, implementation=implementation)
    return ops.reduce_absmax(x, 0, implementation=implementation), coded


def expected_layer(x):
    centred = oracle.elementwise("sub", x, oracle.reduce("max", x, -1, keepdims=True))
    return [oracle.reduce("absmax", x, 0), *oracle.dynamic_quantize(centred, asymmetric=True)]


def expected_layers(xs):
    return [np.stack(leaves) for leaves in zip(*map(expected_layer, xs), strict=True)]


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_layer(self):
        x = sample(np.random.default_rng(0), (6, 40), "bfloat16")
        assert_same(self.variant(layer)(x), expected_layer(x))


def test_with_jit_disabled(rng, implementation):
    x = sample(rng, (6, 40), f32)
    with jax.disable_jit():
        assert_same(layer(x, implementation), expected_layer(x))


@pytest.mark.thorough
def test_nested_vmap_over_any_axes(rng, implementation):
    x = sample(rng, (2, 3, 4, 10), f32)
    pairs = list(itertools.product(range(4), range(3)))
    for outer, inner in pairs[7::4] if implementation == "pallas" else pairs:
        mapped = jax.vmap(jax.vmap(lambda x: layer(x, implementation), inner), outer)
        slices = [expected_layers(np.moveaxis(s, inner, 0)) for s in np.moveaxis(x, outer, 0)]
        assert_same(jax.jit(mapped)(x), [np.stack(s) for s in zip(*slices, strict=True)])


def test_vmap_of_groups_and_of_dequantize(rng):
    x = sample(rng, (4, 3, 8), f32)
    coded = jax.vmap(lambda x: ops.dynamic_quantize(x, group_size=4), 1, 1)(x)
    assert_same(coded, oracle.dynamic_quantize(x, group_size=4))
    assert_same(jax.vmap(ops.QuantizedArray.dequantize)(coded), coded.dequantize())


def test_scan_and_remat(rng, implementation):
    xs = sample(rng, (2, 4, 10), f32)
    body = jax.checkpoint(lambda _, x: (None, layer(x, implementation)))
    if implementation == "pallas":
        body = body.__wrapped__  # remat compiles its function, which the interpreter cannot follow
    assert_same(jax.lax.scan(body, None, xs)[1], expected_layers(xs))


def test_forward_and_reverse_mode(rng, implementation):
    x, tangent = sample(rng, (2, 3, 4, 5), f32)
    function = functools.partial(ops.reduce_max, axis=(0, 2), implementation=implementation)
    winners = x == x.max((0, 2), keepdims=True)
    assert_same(jax.jvp(function, (x,), (tangent,))[1], (tangent * winners).sum((0, 2)))
    assert_same(jax.vjp(function, x)[1](np.ones(4, f32)), winners.astype(f32))


def test_gradient_under_vmap_scan_and_remat(rng):
    xs = sample(rng, (3, 4, 5), f32)

    def total(xs):
        step = jax.checkpoint(lambda carry, x: (carry + jax.vmap(ops.reduce_min)(x).sum(), None))
        return jax.lax.scan(step, f32(0), xs)[0]

    assert_same(jax.jit(jax.grad(total))(xs), (xs == xs.min(2, keepdims=True)).astype(f32))


def test_second_derivatives():
    hessian = jax.hessian(lambda x: ops.reduce_absmax(x) ** 2)(np.array([1, -3, 2], f32))
    assert_same(hessian, np.diag(np.array([0, 2, 0], f32)))


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_a_reduction_of_integers_inside_a_differentiated_function(dtype):
    def function(x):
        return (x * ops.reduce_max(ops.cast(x, dtype)).astype(f32)).sum()

    assert_same(jax.grad(function)(np.array([0.5, 1.5], f32)), np.ones(2, f32))


def test_other_platforms_get_the_xla_definition():
    traced = jax.jit(layer).trace(jax.ShapeDtypeStruct((64, 512), jnp.bfloat16))
    for platform in ("tpu", "cuda"):
        assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_function_traced_in_64_bit_mode_lowers_outside_it():
    x = np.array([2**40 + 1, 5])
    with jax.enable_x64(True):
        traced = jax.jit(lambda x: ops.reduce_max(x)).trace(x)
    compiled = traced.lower().compile()
    with jax.enable_x64(True):
        assert_same(compiled(x), x[0])
