"""Codes that no rule reads never come back as arrays, and other narrow tensors do."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from tests.checkpoints.writing import INT4, config, f32, fp8, group, load, numbers, packed, weight

CODES, SCALE, BIAS = numbers((4, 32)), np.ones((4, 1), f32), np.ones(4, f32)
FP8, INT8, BYTES, WORDS = f32(CODES).astype(fp8), np.int8(CODES), np.uint8(CODES + 8), packed(CODES)
FOREIGN = {
    "Mistral": {"l.weight": FP8, "l.qscale_weight": SCALE},
    "MLX": {"l.weight": WORDS.view(np.uint32), "l.scales": SCALE, "l.biases": SCALE},
    "MLX, all zero": {"l.weight": np.zeros((4, 4), np.uint32), "l.scales": SCALE},
    "any name": {"l.weight": INT8, "l.step": SCALE},
    "no module": {"w": FP8, "s": SCALE},
    "Flax": {"l.kernel": INT8, "l.kernel_scale": SCALE},
    "gpt-oss": {"experts.down_proj_blocks": BYTES, "experts.down_proj_scales": BYTES[:, :1]},
    "quanto": {"l.weight._data": INT8, "l.weight._scale": SCALE},
    "HQQ": {"l.W_q": WORDS, "l.scale": SCALE, "l.zero": SCALE},
    "AQLM": {"l.codes": np.int16(CODES), "l.codebooks": SCALE},
    "below the weight": {"l.weight": BYTES.ravel(), "l.weight.absmax": SCALE},
    "in a child": {"l.weight": FP8, "l.quantizer.scale": SCALE},
    "elsewhere": {"l.weight": INT8, "scales.l": SCALE},
    "widened": {"l.weight": f32(CODES), "l.weight_scale_inv": SCALE},
}
MASK, POSITIONS = np.tri(4)[None, None], np.arange(512)[None]
ORDINARY = {
    "BERT": {"embeddings.position_ids": POSITIONS, "embeddings.word.weight": SCALE},
    "batch norm": {"bn.num_batches_tracked": np.array(7), "bn.running_mean": BIAS},
    "uint8 mask": {"attn.causal": np.uint8(MASK), "attn.bias": np.uint8(MASK), "attn.fill": BIAS},
    "bool mask": {"attn.mask": MASK > 0, "attn.fill": BIAS},
    "Swin": {"attn.index": np.int32(POSITIONS), "attn.table": SCALE},
    "generator": {"state": BYTES.ravel(), "step": BIAS},
    "cast to fp8": {"l.weight": FP8, "l.bias": BIAS, "cls": FP8, "pos": FP8, "norm.weight": BIAS},
    "cache": {"attn.k_scale": SCALE, "attn.k_zero_point": np.int8(SCALE)},
    "a name of another scheme": {"l.compressed": SCALE},
}


@pytest.mark.parametrize("tool", FOREIGN)
def test_codes_are_refused(tmp_path, tool):
    with pytest.raises(ops.UnsupportedError, match=f"it holds ({'|'.join(FOREIGN[tool])})"):
        load(tmp_path, FOREIGN[tool])


def test_codes_are_refused_beside_weights_that_can_be_read(tmp_path):
    tensors = weight("m.weight", "int4")[0] | FOREIGN["MLX"]
    with pytest.raises(ops.UnsupportedError, match=r"l\.weight in uint32"):
        load(tmp_path, tensors, config(group(["Linear"], INT4)))


@pytest.mark.parametrize("place", ["scales.safetensors", "scales.npz", "config.json", "metadata"])
def test_an_integer_weight_is_refused_if_its_scale_may_be_unread(tmp_path, place):
    assert_same(load(tmp_path, {"l.weight": INT8}), {"l.weight": INT8})
    if place == "metadata":
        save_file({"l.weight": INT8}, tmp_path / "model.safetensors", {"l": "0.5"})
    else:
        (tmp_path / place).write_text('{"quantization": {"l": 0.5}}')
    with pytest.raises(ops.UnsupportedError, match=rf"l\.weight in int8.* may lie in .*{place}"):
        ops.load_quantized(tmp_path)


def test_a_shard_without_an_index_may_lack_the_scales_of_its_fp8(tmp_path):
    shard = tmp_path / "model-00001-of-00002.safetensors"
    save_file({"l.weight": FP8}, shard)
    with pytest.raises(ops.UnsupportedError, match="another shard"):
        ops.load_quantized(shard)
    save_file({"l.bias": BIAS}, tmp_path / "model-00002-of-00002.safetensors")
    assert_same(ops.load_quantized(tmp_path), {"l.bias": BIAS, "l.weight": FP8})


@pytest.mark.parametrize("model", ORDINARY)
def test_other_narrow_tensors_are_arrays(tmp_path, model):
    expected = {k: np.int32(x) if x.dtype == np.int64 else x for k, x in ORDINARY[model].items()}
    assert_same(load(tmp_path, ORDINARY[model]), expected)
