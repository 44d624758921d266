"""The `config.json` that `save_quantized` writes, and what it keeps of an earlier one."""

import copy

import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from tests.checkpoints.saving import config_of, contents, fp8, quantised, save_quantized
from tests.checkpoints.writing import FP8, INT4, config, group

ONE, ROWS = np.float32([1]), quantised(fp8, block=(1, 64))
STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
DYNAMIC = STATIC | {"strategy": "token", "dynamic": True}


def section(folder, tensors, model=None):
    save_quantized(folder, tensors, config=model)
    assert_same(ops.load_quantized(folder), tensors)
    return config_of(folder).get("quantization_config")


def of_each_target(section, key):
    groups = section["config_groups"].values()
    return {target: group.get(key) for group in groups for target in group["targets"]}


def with_inputs(targets, inputs, weights=FP8):
    return group(targets, weights, "float-quantized") | {"input_activations": inputs}


def test_modules_of_one_scheme_share_a_group(tmp_path):
    q, head = quantised("int4"), np.ones((2, 2), np.float32)
    tensors = {"a.weight": q, "b.weight": q, "head.weight": head, "norm.weight": ONE}
    weights = INT4 | {"group_size": 32, "symmetric": True, "dynamic": False}
    assert section(tmp_path, tensors, {"tie_word_embeddings": True}) == {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized",
        "config_groups": {"group_0": group(["a", "b"], weights, "pack-quantized")},
        "ignore": ["head", "lm_head"],
    }
    assert section(tmp_path, tensors | {"c.weight": ROWS})["format"] == "mixed-precision"


OLD = config(with_inputs(["Linear"], DYNAMIC), ignore=["re:.*up", "Embedding", "gate"])
STALE = {
    "at the top": OLD,
    "in text_config": {"text_config": OLD},
    "under its old name": {"compression_config": OLD["quantization_config"]},
    "of another method": {"quantization_config": {"quant_method": "gptq", "bits": 4}},
    "with a file name": {"transformers_weights": "other.safetensors"},
}


@pytest.mark.parametrize("kind", STALE)
def test_nothing_stale_is_written(tmp_path, kind):
    model = STALE[kind] | {"vocab_size": 3}
    given = copy.deepcopy(model)
    written = section(tmp_path, {"up.weight": quantised("int4")}, model)
    assert of_each_target(written, "input_activations") == {"up": None}
    assert set(written["ignore"]) <= {"gate"}
    save_quantized(tmp_path, {"up.weight": ONE}, config=model)
    assert {key: x for key, x in config_of(tmp_path).items() if x} == {"vocab_size": 3}
    assert model == given


def test_the_config_is_by_default_that_of_the_folder(tmp_path):
    save_quantized(tmp_path, {"up.weight": ROWS}, config=OLD | {"vocab_size": 3})
    save_quantized(tmp_path, {"up.weight": ONE})
    assert config_of(tmp_path) == {"vocab_size": 3}
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ops.ArgumentError, match=r"^save_quantized: .*cut off.*Pass a config"):
        save_quantized(tmp_path, {"up.weight": ONE})
    save_quantized(tmp_path, {"up.weight": ONE}, config={})
    assert config_of(tmp_path) == {}


def test_activations_stay_with_their_codes_and_their_scales(tmp_path):
    groups = with_inputs(["re:static"], STATIC), with_inputs(["Linear"], DYNAMIC)
    expected = {"static": STATIC, "dynamic": DYNAMIC}
    expected |= dict.fromkeys(("static_without_scale", "embed_tokens", "head", "other_codes"))
    tensors = {f"{module}.weight": ROWS for module in expected}
    tensors |= {"static.input_scale": ONE, "other_codes.weight": quantised("int8")}
    written = section(tmp_path, tensors, config(*groups, ignore=["head"]))
    assert of_each_target(written, "input_activations") == expected
    assert section(tmp_path, ops.load_quantized(tmp_path)) == written


@pytest.mark.parametrize("has_scales", [True, False])
def test_the_cache_and_attention_stay_with_their_scales(tmp_path, has_scales):
    attention = {"targets": ["LlamaAttention"], "input_activations": STATIC}
    model = config(attention, kv_cache_scheme=STATIC, moe_sparsity_config={"num_experts": [2]})
    scales = {f"attention.{x}_scale": ONE for x in "qkv" if has_scales}
    written = section(tmp_path, {"up.weight": ROWS} | scales, model)
    assert written.get("kv_cache_scheme") == (STATIC if has_scales else None)
    assert (attention in written["config_groups"].values()) == has_scales
    assert written["moe_sparsity_config"] == {"num_experts": [2]}


def test_a_small_matrix_keeps_the_stated_blocks_if_they_fit(tmp_path):
    blocks = FP8 | {"strategy": "block", "block_structure": [128, 128]}
    tensors = {"a.weight": quantised(fp8, (4, 256), (4, 128)), "b.weight": ROWS}
    written = section(tmp_path, tensors, config(group(["Linear"], blocks)))
    a, b = of_each_target(written, "weights").values()
    assert (a["block_structure"], b["strategy"]) == ([128, 128], "channel")


@pytest.mark.parametrize(
    ("error", "words", "model"),
    [
        (ops.ArgumentError, "must be a dict", "config.json"),
        (ops.ArgumentError, "only what JSON can", {"dtype": np.dtype("f4")}),
        (ops.ArgumentError, "not as compressed-tensors", config(config_groups=["group_0"])),
        (ops.ArgumentError, "not as compressed-tensors", config(ignore=["re:("])),
        (ops.UnsupportedError, "transform", config(transform_config={"config_groups": {"R": {}}})),
    ],
)
def test_a_bad_config_writes_nothing(tmp_path, error, words, model):
    with pytest.raises(error, match=words):
        save_quantized(tmp_path, {"up.weight": ROWS}, config=model)
    assert not contents(tmp_path)
