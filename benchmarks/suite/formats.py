"""Each number format in Qwix and in torchao, as a function that quantises and one that restores."""

import jax.numpy as jnp

from benchmarks.reference.oracle import BLOCK_FORMATS, CODE_RANGES


def _has_offset(options):
    return options.get("asymmetric") or options.get("integer_offset")


def in_qwix(options):
    """Its offsets are always whole numbers, its codes signed, and its NVFP4 has one level."""
    import qwix

    name = options["dtype"]
    size = BLOCK_FORMATS.get(name, (None, options.get("group_size")))[1]
    how = {
        "qtype": name if name in BLOCK_FORMATS else jnp.dtype(name.removeprefix("u")),
        "channelwise_axes": [0],
        "tiled_axes": {1: size} if size else {},
        "calibration_method": "minmax" if _has_offset(options) else "absmax",
    }
    return lambda x: qwix.quantize(x, **how), qwix.dequantize


def in_torchao(options, width):
    """None where it lacks the format. It leaves 4-bit integers in bytes."""
    import torch
    from torchao import quantization as affine
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    name = options["dtype"]
    if name == "nvfp4":

        def in_two_levels(x):
            outer = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().amax())
            return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer)

        return in_two_levels, lambda q: q.dequantize(torch.bfloat16)
    if name in BLOCK_FORMATS:
        element = torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2
        return (
            lambda x: mx_tensor.to_mx(x, element, 32, mx_tensor.ScaleCalculationMode.RCEIL),
            lambda q: mx_tensor.to_dtype(q[1], q[0], element, 32, torch.bfloat16),
        )
    if "int" not in name:
        return None
    block, codes = (1, options.get("group_size") or width), getattr(torch, name.replace("4", "8"))
    mapping = affine.MappingType["ASYMMETRIC" if _has_offset(options) else "SYMMETRIC"]

    def quantize(x):
        scale, zero = affine.choose_qparams_affine(x, mapping, block, codes, *CODE_RANGES[name])
        return affine.quantize_affine(x, block, scale, zero, codes, *CODE_RANGES[name]), scale, zero

    def restore(q):
        arguments = q[0], block, *q[1:], codes, *CODE_RANGES[name]
        return affine.dequantize_affine(*arguments, output_dtype=torch.bfloat16)

    return quantize, restore
