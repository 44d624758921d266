"""compressed-tensors itself reads from saved folders exactly the weights that were saved."""

import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, bfloat16
from jax_ops._checkpoints import save
from tests.checkpoints.saving import CONVERTED, SCHEMES, config_of, quantised, save_quantized
from tests.checkpoints.test_written_by_torch import PRESETS, ct, torch, write

ALL = SCHEMES | CONVERTED
MATRICES = {name: quantised(*scheme) for name, scheme in ALL.items() if "stack" not in name}


def files(folder):
    from safetensors.torch import load_file

    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def scheme_of(folder):
    from compressed_tensors.quantization import QuantizationConfig

    return QuantizationConfig.model_validate(config_of(folder)["quantization_config"])


def assert_is_weight_of(weight, q):
    """The library computes in the dtype of the scale, and the block formats in bfloat16."""
    dtype = bfloat16 if q.scale.dtype.itemsize == 1 else q.scale.dtype
    assert_same(weight.detach().double().numpy(), np.float64(q.dequantize(dtype)))


@pytest.mark.parametrize("scheme", MATRICES)
@pytest.mark.parametrize("layer", ["Linear", "Embedding"])
def test_a_model_takes_each_scheme(tmp_path, scheme, layer):
    """As transformers does it: an empty model is compressed, filled and decompressed."""
    from compressed_tensors.quantization import apply_quantization_config

    q, head = MATRICES[scheme], np.ones((2, 2), np.float32)
    save_quantized(tmp_path, {"up.weight": q, "head.weight": head})
    with torch.device("meta"):
        up = torch.nn.Embedding(*q.shape)
        up = torch.nn.Linear(*q.shape[::-1], bias=False) if layer == "Linear" else up
        model = torch.nn.ModuleDict({"up": up, "head": torch.nn.Linear(2, 2, bias=False)})
    apply_quantization_config(model, config := scheme_of(tmp_path))
    compressor = ct.ModelCompressor(quantization_config=config)
    compressor.compress_model(model)
    model.load_state_dict(files(tmp_path), assign=True)
    compressor.decompress_model(model)
    assert_is_weight_of(up.weight, q)


def test_the_converter_reads_shards_of_many_schemes(tmp_path, monkeypatch):
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer

    monkeypatch.setattr(save, "_SHARD_BYTES", 500)
    save_quantized(tmp_path, {f"{name}.weight": q for name, q in MATRICES.items()})
    read = CompressedTensorsDequantizer(tmp_path, dtype=torch.float32).validate(files(tmp_path))
    assert len(read) == len(MATRICES)
    for name, q in MATRICES.items():
        assert_is_weight_of(read[f"{name}.weight"], q)


@pytest.mark.parametrize("scheme", [name for name in ALL if "stack" in name])
def test_a_stack(tmp_path, scheme):
    """The library takes blocks and FP4 only a matrix at a time."""
    from compressed_tensors.compressors import BaseCompressor

    save_quantized(tmp_path, {"weight": (q := quantised(*ALL[scheme]))})
    (group,), tensors = scheme_of(tmp_path).config_groups.values(), files(tmp_path)
    decompress = BaseCompressor.get_value_from_registry(group.format).decompress
    if "fp4" in scheme or "blocks" in scheme:
        each = ({name: x[i] for name, x in tensors.items()} for i in range(3))
        weight = torch.stack([decompress(matrix, group)["weight"] for matrix in each])
    else:
        weight = decompress(tensors, group)["weight"]
    assert_is_weight_of(weight, q)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_folder_of_the_library_is_saved_as_the_library_wrote_it(tmp_path, preset):
    def state():
        (group,) = scheme_of(tmp_path).config_groups.values()
        data = {
            k: (x.dtype, x.shape, x.view(torch.uint8).tolist()) for k, x in files(tmp_path).items()
        }
        fields = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure")
        weights = [getattr(group.weights, field) for field in (*fields, "scale_dtype")]
        return data, weights, group.format, group.input_activations

    write(tmp_path, {preset: ["Linear"]}, dict.fromkeys(("up", "head"), PRESETS[preset][1]))
    before = state()
    save_quantized(tmp_path, ops.load_quantized(tmp_path))
    assert state() == before
    assert scheme_of(tmp_path).ignore == ["head"]
