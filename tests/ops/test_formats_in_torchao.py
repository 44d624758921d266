"""The formats against torchao, which shares no code or author with the oracle."""

import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import sample

torch = pytest.importorskip("torch")
pytest.importorskip("torchao")
f32 = np.float32


@pytest.fixture
def x(rng):
    return sample(rng, (64, 512), f32) * np.logspace(-1, 1, 64, dtype=f32)[:, None]


def bytes_of(x):
    return x.view(torch.uint8).numpy()


def packed(codes):
    codes = np.asarray(codes).view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_microscaling_is_its_rceil_bit_for_bit(x, name):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    element = torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2
    scale, codes = to_mx(torch.tensor(x), element, 32, ScaleCalculationMode.RCEIL)
    q = ops.dynamic_quantize(x, dtype=name)
    ours = packed(q.values) if name == "mxfp4" else np.asarray(q.values).view(np.uint8)
    np.testing.assert_array_equal(ours, bytes_of(codes))
    np.testing.assert_array_equal(np.asarray(q.scale).view(np.uint8), bytes_of(scale))


def test_nvfp4_bit_for_bit(x):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    outer = per_tensor_amax_to_scale(torch.tensor(x).abs().max())
    scale, codes = nvfp4_quantize(torch.tensor(x), 16, outer)
    q = ops.dynamic_quantize(x, dtype="nvfp4")
    np.testing.assert_array_equal(np.asarray(q.scale).view(np.uint8), bytes_of(scale))
    np.testing.assert_array_equal(packed(q.values), bytes_of(codes))
    np.testing.assert_allclose(q.divisor * outer.item(), 1, 2**-22)


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("int4", -8, 7), ("uint4", 0, 15), ("int8", -128, 127)]
)
def test_integer_groups(x, dtype, low, high):
    """In symmetric int4 a group's most negative value is a tie, which a last bit decides."""
    from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

    symmetric, tensor = dtype == "int4", torch.tensor(x)
    mapping = MappingType.SYMMETRIC if symmetric else MappingType.ASYMMETRIC
    scale, zero = choose_qparams_affine(tensor, mapping, (1, 32), torch.int8, low, high)
    codes = quantize_affine(tensor, (1, 32), scale, zero, torch.int8, low, high).numpy()
    q = ops.dynamic_quantize(x, dtype=dtype, group_size=32, integer_offset=not symmetric)
    np.testing.assert_array_equal(q.scale, scale.reshape(q.scale.shape))
    np.testing.assert_array_equal(0 if symmetric else q.offset, zero.reshape(q.scale.shape))
    is_tie = symmetric & (x == -np.repeat(abs(x).reshape(64, -1, 32).max(-1), 32, 1))
    np.testing.assert_array_equal(np.asarray(q.values).astype(np.int8)[~is_tie], codes[~is_tie])
