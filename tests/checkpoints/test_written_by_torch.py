"""Folders that compressed-tensors itself writes give exactly the weights that it computes with."""

import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, bfloat16

torch = pytest.importorskip("torch")
ct = pytest.importorskip("compressed_tensors")
# Each preset, the dtype of its codes, and a shape [N, K] with short blocks where it allows them.
PRESETS = {
    "W8A8": ("int8", (20, 48)),
    "FP8_DYNAMIC": ("float8_e4m3fn", (20, 48)),
    "FP8": ("float8_e4m3fn", (20, 48)),
    "FP8_BLOCK": ("float8_e4m3fn", (320, 192)),
    "W4A16": ("int4", (20, 256)),
    "W4A16_ASYM": ("int4", (20, 256)),
    "MXFP8": ("float8_e4m3fn", (20, 96)),
    "MXFP4": ("float4_e2m1fn", (20, 96)),
    "NVFP4": ("float4_e2m1fn", (20, 96)),
    "W8A16": ("int8", (20, 256)),
    "W4A8": ("int4", (20, 256)),
}


def calibrate(layer):
    """Give a layer the scales of its own weight, and return the weight that it then stands for."""
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = layer.quantization_scheme.weights, layer.weight.data
    (n, k), outer = weight.shape, None
    rows, columns = args.block_structure or (
        n if args.strategy == "tensor" else 1,
        args.group_size or k,
    )
    filled = torch.nn.functional.pad(weight, (0, -k % columns, 0, -n % rows))
    blocks = filled.reshape(-1, rows, filled.shape[1] // columns, columns)
    if hasattr(layer, "weight_global_scale"):
        outer = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, outer)
    for parameter, value in ((layer.weight_scale, scale), (layer.weight_zero_point, zero)):
        parameter.data = value.reshape(parameter.shape).to(parameter.dtype)
    for name, parameter in layer.named_parameters():
        if name.startswith("input_") and "scale" in name:
            parameter.data.fill_(0.5)
    return fake_quantize(weight, layer.weight_scale, layer.weight_zero_point, args, outer)


def write(folder, groups, shapes):
    """A model of linear layers, and the weight of each."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from safetensors.torch import save_file

    torch.manual_seed(0)
    layers = {name: torch.nn.Linear(k, n, dtype=torch.bfloat16) for name, (n, k) in shapes.items()}
    model = torch.nn.ModuleDict(layers)
    for layer in layers.values():
        layer.weight.data = (torch.randn_like(layer.weight) + 0.5) * torch.rand_like(
            layer.weight[:, :1]
        )
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["head"]))
    weights = {name: x.weight if name == "head" else calibrate(x) for name, x in layers.items()}
    weights = {name: x.detach().float().numpy().astype(bfloat16) for name, x in weights.items()}
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {k: x.contiguous() for k, x in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(str(folder))
    return weights


@pytest.mark.parametrize("preset", PRESETS)
def test_each_scheme(tmp_path, preset):
    dtype, shape = PRESETS[preset]
    expected = write(tmp_path, {preset: ["Linear"]}, dict.fromkeys(("up", "down", "head"), shape))
    loaded = ops.load_quantized(tmp_path)
    assert {name for name in loaded if "input_" not in name} == {
        f"{module}.{part}" for module in expected for part in ("weight", "bias")
    }
    assert_same(loaded["head.weight"], expected.pop("head"))
    for module, weight in expected.items():
        q = loaded[f"{module}.weight"]
        assert q.dtype == np.dtype(dtype)
        assert_same(q.dequantize(bfloat16), weight)


def test_several_schemes_in_one_model(tmp_path):
    groups = {"W4A16_ASYM": ["Linear"], "NVFP4A16": ["re:.*gate"], "FP8_BLOCK": ["down"]}
    expected = write(tmp_path, groups, dict.fromkeys(("up", "the_gate", "down"), (192, 256)))
    loaded = [ops.load_quantized(tmp_path)[f"{module}.weight"] for module in expected]
    assert [q.dtype.name for q in loaded] == ["int4", "float4_e2m1fn", "float8_e4m3fn"]
    assert_same([q.dequantize(bfloat16) for q in loaded], list(expected.values()))


@pytest.mark.parametrize("preset", ["W3A16", "MXFP6A16"])
def test_another_width_is_refused(tmp_path, preset):
    write(tmp_path, {preset: ["Linear"]}, {"up": (8, 128)})
    with pytest.raises(ops.UnsupportedError, match=r"uses [36]-bit"):
        ops.load_quantized(tmp_path)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "W4A16_ASYM", "MXFP4", "NVFP4"])
def test_experts_that_the_library_has_stacked(tmp_path, preset):
    from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker
    from safetensors.torch import load_file, save_file

    projections, path = ("gate_proj", "up_proj", "down_proj"), tmp_path / "model.safetensors"
    names = [f"mlp/experts/{i}/{name}" for name in projections for i in range(3)]
    weights = write(tmp_path, {preset: ["Linear"]}, dict.fromkeys(names, (16, 256)))
    gate, up, down = np.stack(list(weights.values())).reshape(3, 3, 16, 256)
    tensors = {name.replace("/", "."): x.clone() for name, x in load_file(path).items()}
    save_file(tensors, path)
    save_file(MoEExpertPacker.from_pretrained(tmp_path).process(tensors), path)
    loaded = ops.load_quantized(tmp_path)
    assert_same(loaded["mlp.experts.down_proj.weight"].dequantize(bfloat16), down)
    joined = np.concatenate([gate, up], 1)
    assert_same(loaded["mlp.experts.gate_up_proj.weight"].dequantize(bfloat16), joined)
