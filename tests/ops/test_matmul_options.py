"""The options of `quantized_matmul`: activations, the layout of the weights, and back ends."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, named, sample
from benchmarks.reference.oracle import exactly
from tests.support.matmul import ACTIVATIONS, UINT8, WEIGHTS, as_multiplied, assert_matmul, coded

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32
every_format = pytest.mark.parametrize("options", WEIGHTS, ids=named)
every_kind = pytest.mark.parametrize("activations", ACTIVATIONS)
both_back_ends = pytest.mark.parametrize("backend", ["xla", "native"])


@pytest.fixture
def x(rng):
    return sample(rng, (2, 3, 160), f32)


@pytest.fixture
def weights(rng):
    return sample(rng, (160, 72), f32)


@every_format
@every_kind
@pytest.mark.sampled
def test_every_format_with_every_kind_of_activations(x, weights, options, activations):
    w = ops.dynamic_quantize(weights, 0, **options)

    @jax.jit
    def each(x, w, stored):
        product = functools.partial(ops.quantized_matmul, x, activations=activations)
        return [
            product(stored if transposed else w, transposed=transposed, implementation=backend)
            for transposed, backend in [(False, "xla"), (True, "xla"), (True, "native")]
        ]

    for result in each(x, w, w.T):
        assert_matmul(result, as_multiplied(x, w, activations), w)


@both_back_ends
def test_groups_with_offsets_keep_the_bits_of_their_definition(x, weights, backend):
    w, rows = coded(weights, 0, group_size=32, **UINT8), coded(x, -1)
    expected = np.zeros((2, 3, 72), f32)
    for group, (scale, offset) in enumerate(zip(w.scale, w.offset, strict=True)):
        a, b = (v.astype(int) for v in (rows.values[..., 32 * group :], w.values[32 * group :]))
        a, nearest = a[..., :32], np.clip(np.round(offset), 0, 255)
        sums = (a @ (b[:32] - nearest.astype(int))).astype(f32)
        sums -= a.sum(-1, keepdims=True).astype(f32) * (offset - nearest)
        expected += sums * np.minimum(rows.scale, scale) * np.maximum(rows.scale, scale)
    assert_same(ops.quantized_matmul(x, w, implementation=backend), expected)


@pytest.mark.sampled
@every_kind
@pytest.mark.parametrize("name", ["int8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("rows", [3, 40])
def test_a_nan_spoils_its_row_or_column_and_no_other(rng, weights, activations, name, rows):
    x = sample(rng, (rows, 160), f32)
    x[1, 159], weights[7, 70] = np.nan, np.inf
    w = ops.dynamic_quantize(weights.T, dtype=name)
    result = ops.quantized_matmul(x, w, activations=activations, transposed=True)
    assert_same(np.isnan(result), (np.arange(rows) == 1)[:, None] | (np.arange(72) == 70))


@pytest.mark.sampled
@both_back_ends
@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (1, None)], ids=str)
def test_vmap_over_rows_and_a_stack_of_weights(rng, x, backend, axes):
    """Inside a vmap over the rows, so that the stack is not the first axis."""
    stack = [ops.dynamic_quantize(sample(rng, (72, 160), f32), dtype="nvfp4") for _ in range(2)]
    w = stack[0] if axes[1] is None else jax.tree.map(lambda *leaves: jnp.stack(leaves), *stack)
    product = functools.partial(ops.quantized_matmul, transposed=True, implementation=backend)
    results = jax.vmap(jax.vmap(product, axes), (0, None))(np.stack([x, 2 * x]), w)
    for i, result in enumerate(results[1]):
        rows = 2 * (x if axes[0] is None else x.take(i, axes[0]))
        assert_same(result, product(rows, stack[0 if axes[1] is None else i]))


def test_vmap_over_the_scales_alone(x, weights):
    w = coded(weights, 0)
    scales = np.stack([w.scale, 3 * w.scale])

    def product(scale):
        return ops.quantized_matmul(x, ops.QuantizedArray(w.values, scale))

    assert_same(jax.vmap(product)(scales), np.stack(list(map(product, scales))))


@pytest.mark.thorough
@every_kind
def test_gradients_through_transposed_weights(rng, x, weights, activations):
    w = ops.dynamic_quantize(weights, 0, dtype="int4", group_size=32)
    cotangent = sample(rng, (2, 3, 72), f32)

    def layer(x, scale):
        stored = ops.QuantizedArray(w.values.T, scale.T)
        return ops.quantized_matmul(x, stored, activations=activations, transposed=True)

    x_bar, scale_bar = jax.jit(lambda *args: jax.vjp(layer, *args)[1](cotangent))(x, w.scale)
    np.testing.assert_allclose(x_bar, cotangent @ exactly(w).T, atol=1e-3)
    rows = exactly(as_multiplied(x, w, activations))
    w_bar = np.einsum("abk,abn->kn", rows, cotangent) * np.asarray(w.values, float)
    np.testing.assert_allclose(scale_bar, w_bar.reshape(5, 32, 72).sum(1), rtol=1e-4, atol=1e-2)


def test_a_weight_only_product_has_its_mixed_derivative(x, weights):
    w = coded(weights, 0)

    def total(x, scale):
        return ops.quantized_matmul(x, ops.QuantizedArray(w.values, scale), activations="float")[0]

    mixed = jax.jit(jax.jacfwd(jax.grad(total, 1)))(x[0, 0], w.scale)
    assert_same(mixed[0, 0], w.values[:, 0].astype(f32))


def test_other_forms_of_the_options_and_16_bit_rows(x, weights):
    w, x = coded(weights.T, 1), x.astype(jnp.bfloat16)
    options = {"activations": "Float", "transposed": np.True_, "implementation": "NATIVE"}
    expected = ops.quantized_matmul(x.astype(f32), w, activations="float", transposed=True)
    assert_same(ops.quantized_matmul(x, w, **options), oracle.cast(np.asarray(expected), x.dtype))


@pytest.mark.sampled
@every_format
@pytest.mark.parametrize("transposed", [False, True])
def test_one_token_reads_the_weights_where_they_lie(options, transposed):
    quantize = functools.partial(ops.dynamic_quantize, axis=int(transposed), **options)
    w = jax.eval_shape(quantize, jax.ShapeDtypeStruct((3072, 3072), f32))
    product = functools.partial(ops.quantized_matmul, transposed=transposed)
    plan = ops.plan(product, jax.ShapeDtypeStruct((1, 3072), f32), w)
    assert re.search(r"quantized_matmul\(.*native, one generated kernel", str(plan))
    assert plan.workspace_size < w.nbytes / 100


def test_autotuning_tries_the_kernel(x, weights):
    plan = ops.plan(ops.quantized_matmul, x, coded(weights, 0), autotune=True)
    assert re.search(r"quantized_matmul\(.*\) on native +(kept|slower)", str(plan))


def test_a_chain_runs_up_to_the_product_and_on_from_it(rng, weights):
    x, w = sample(rng, (64, 160), f32), coded(weights, 0)

    def layer(x):
        return ops.dynamic_quantize(ops.mul(ops.quantized_matmul(ops.add(x, x), w), 3.0))

    plan = ops.plan(ops.fuse(layer), x)
    assert_same(plan(x), layer(x))
    assert plan._allocating.as_text().count('custom_call_target="jax_ops_') == 3


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x, w: {"activations": "int8"}, ops.ArgumentError, "'per_group', 'float', but got"),
        (lambda x, w: {"activations": None}, ops.ArgumentError, "activations must be"),
        (lambda x, w: {"x": coded(x, -1), "activations": "float"}, ops.ArgumentError, "already"),
        (lambda x, w: {"transposed": True}, ops.ShapeError, "Pass transposed=False"),
        (lambda x, w: {"w": coded(w.T, 1)}, ops.ShapeError, "Pass transposed=True"),
        (lambda x, w: {"w": coded(w.T, 0), "transposed": True}, ops.ShapeError, "axis=1"),
        (lambda x, w: {"transposed": "no"}, ops.JaxOpsError, "transposed"),
        (lambda x, w: {"activations": "float", "implementation": "pallas"}, ValueError, "cannot"),
        (
            lambda x, w: {"x": coded(x, -1, **UINT8), "implementation": "native"},
            ops.UnsupportedError,
            "without an offset",
        ),
        (
            lambda x, w: {"w": coded(w, 0, group_size=10), "implementation": "native"},
            ops.UnsupportedError,
            "multiple of 4",
        ),
    ],
)
def test_bad_options_are_refused(x, weights, change, error, words):
    with pytest.raises(error, match=f"quantized_matmul: .*{words}"):
        ops.quantized_matmul(**{"x": x, "w": coded(weights, 0)} | change(x, weights))
