"""`fake_quantize` with a given scale, and its gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample

f32 = np.float32


def gradients(cotangent, x, scale, offset, **options):
    def fake(x, scale, offset):
        return ops.fake_quantize(x, scale=scale, offset=offset, **options)

    result, pull_back = jax.vjp(fake, x, scale, offset)
    return result, *pull_back(cotangent)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", oracle.CODE_RANGES)
def test_it_is_the_round_trip_through_quantize(rng, dtype, implementation):
    x, scale = sample(rng, (9, 64), "bfloat16"), rng.uniform(0.01, 0.5, 64).astype(f32)
    x[0, :3], offset = (np.nan, np.inf, -np.inf), rng.uniform(0, 5, (9, 1)).astype(f32)
    options = {"scale": scale, "offset": offset, "implementation": implementation}
    expected = oracle.dequantize(oracle.quantize(x, scale, offset, dtype), scale, offset, x.dtype)
    assert_same(ops.fake_quantize(x, dtype=dtype, **options), expected)


def test_each_gradient_inside_and_outside_the_range(implementation):
    x = f32([-100, -4.75, 0.625, 3.125, 3.375, np.inf])
    half, one, weights = np.full(6, 0.5, f32), np.ones(6, f32), f32([1, 2, 3, 4, 5, 6])
    result, *found = gradients(weights, x, half, one, dtype="int4", implementation=implementation)
    assert result.tolist() == [-4.5, -4.5, 0.5, 3, 3, 3]
    expected = [0, 1, 1, 1, 0, 0], [-9, 0.5, -0.25, -0.25, 6, 6], [-0.5, 0, 0, 0, -0.5, -0.5]
    assert_same(found, [weights * f32(each) for each in expected])


def test_a_float_code_saturates_past_its_largest_number_and_nan_shows_in_the_scale():
    x, one = f32([5.5, 6, 6.25, np.nan]), np.ones(4, f32)
    _, of_x, of_scale, _ = gradients(one, x, one, None, dtype="float4_e2m1fn")
    assert_same([of_x[:3], of_scale], [f32([1, 1, 0]), f32([0.5, 0, 6, np.nan])])


@pytest.mark.parametrize(("dtype", "low", "high"), [("int8", -128, 127), ("uint4", 0, 15)])
@pytest.mark.parametrize("channels", [1, 8])
def test_against_torch(rng, dtype, low, high, channels):
    """torch multiplies by a reciprocal, which is exact for these scales."""
    torch = pytest.importorskip("torch")
    x, cotangent = sample(rng, (2, 8, 300), f32)
    scale = (2.0 ** rng.integers(-2, 1, channels) * 16 / (high - low + 1)).astype(f32)
    offset = rng.uniform(2, 9, channels).astype(f32)
    tensors = [torch.tensor(a, requires_grad=True) for a in (x, scale, offset)]
    if channels == 1:
        result = torch._fake_quantize_learnable_per_tensor_affine(*tensors, low, high, 1.0)
    else:
        result = torch._fake_quantize_learnable_per_channel_affine(*tensors, 0, low, high, 1.0)
    expected = result.detach(), *torch.autograd.grad(result, tensors, torch.tensor(cotangent))
    options = {"dtype": dtype, "integer_offset": True}
    found = gradients(cotangent, x, scale[:, None], offset[:, None], **options)
    assert_same(found[:2], [each.numpy() for each in expected[:2]])
    assert 0.02 < np.mean(found[1] == 0) < 0.9
    for got, want in zip(found[2:], expected[2:], strict=True):
        np.testing.assert_allclose(got[:, 0], want, 1e-4, 1e-4)


def test_a_scale_for_each_group_of_which_the_last_is_short(rng):
    x, cotangent = sample(rng, (2, 4, 40), f32)
    scale = rng.uniform(0.2, 0.5, (4, 3)).astype(f32)
    found = gradients(cotangent, x, scale, None, dtype="int4", group_size=16)
    each = gradients(cotangent, x, scale[:, np.arange(40) // 16], None, dtype="int4")
    assert_same(found[:2], each[:2])
    np.testing.assert_allclose(found[2], np.add.reduceat(each[2], [0, 16, 32], 1), 1e-5, 1e-5)


def test_a_scale_is_learned_under_vmap_and_scan(rng):
    x = rng.standard_normal((2, 4096), f32) * f32([[1], [3]])
    fake = jax.vmap(lambda x, scale: ops.fake_quantize(x, dtype="int4", scale=scale))

    def error(scale):
        return jnp.mean((fake(x, scale) - x) ** 2, 1)

    def step(scale, _):
        return scale - 0.05 * jax.grad(lambda s: error(s).sum())(scale), None

    learned, _ = jax.lax.scan(step, f32([0.05, 0.05]), length=200)
    dynamic = jnp.mean((ops.fake_quantize(x, dtype="int4") - x) ** 2, 1)
    assert (error(learned) < 0.8 * dynamic).all()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"offset": 1}, ops.ArgumentError, "needs a scale"),
        ({"scale": 1, "asymmetric": True}, ops.ArgumentError, "needs an offset"),
        ({"scale": 1, "dtype": "mxfp4"}, ops.ArgumentError, "its own scales"),
        ({"scale": np.ones(3, f32)}, ops.ShapeError, "do not broadcast"),
        ({"scale": np.ones((4, 1), f32), "axis": 0}, ops.ShapeError, "each slice or group"),
        ({"scale": np.ones((4, 4), f32), "group_size": 2}, ops.ShapeError, "each slice or group"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=f"^fake_quantize: .*{words}"):
        functools.partial(ops.fake_quantize, np.ones((4, 4), f32))(**options)
