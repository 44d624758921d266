"""`load_quantized`: shards, damage, schemes that it must refuse, memory and progress."""

import json
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, bfloat16
from jax_ops._checkpoints import extra
from tests.support.processes import python

f32 = np.float32
WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
INDEX = "model.safetensors.index.json"


def configure(folder, weights=(), **changes):
    group = {"targets": ["Linear"], "weights": WEIGHTS | dict(weights)}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config |= {"config_groups": {"group_0": group}, **changes}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def module(name, rows=4, columns=189):
    """Each word holds the codes -8, -1, 0, 7, 1, 2, 3, 4. The last word and group are short."""
    return {
        f"{name}.weight_packed": np.full((rows, -(-columns // 8)), 0xCBA9F870, np.uint32).view(
            np.int32
        ),
        f"{name}.weight_shape": np.int64([rows, columns]),
        f"{name}.weight_scale": np.tile(1 + np.arange(-(-columns // 128)), (rows, 1)).astype(
            bfloat16
        ),
    }


def save(folder, tensors):
    """The tensors take turns in two shards, so a module lies in both."""
    places = {name: SHARDS[i % 2] for i, name in enumerate(tensors)}
    for shard in SHARDS:
        save_file({name: x for name, x in tensors.items() if places[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


@pytest.fixture
def folder(tmp_path):
    configure(tmp_path)
    others = {
        "norm.weight": np.ones(3, bfloat16),
        "position_ids": np.arange(3),
        "step": f32(2)[...],
    }
    save(tmp_path, module("layer.0") | others)
    return tmp_path


@pytest.mark.parametrize("has_index", [True, False])
def test_a_sharded_folder(folder, has_index, capsys):
    if not has_index:
        (folder / INDEX).unlink()
    loaded = ops.load_quantized(str(folder))
    assert list(loaded) == ["layer.0.weight", "norm.weight", "position_ids", "step"]
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(loaded))
    q, row = loaded.pop("layer.0.weight"), np.resize(f32([-8, -1, 0, 7, 1, 2, 3, 4]), 189)
    assert_same(q.dequantize(), np.tile(row * f32(1 + np.arange(189) // 128), (4, 1)))
    assert (q.dtype.name, q.scale.dtype) == ("int4", bfloat16)
    assert_same(list(loaded.values()), [np.ones(3, bfloat16), np.int32([0, 1, 2]), f32(2)])
    assert capsys.readouterr() == ("", "")


def test_a_model_that_is_not_quantised(tmp_path):
    tensors = {
        "a.weight": np.eye(3, dtype=f32),
        "b.weight": np.int8([[1]]),
        "none": np.ones(0, f32),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same(ops.load_quantized(tmp_path), tensors)


@pytest.mark.parametrize("prefix", ["parts/", "./parts/", "parts\\"])
def test_an_index_that_names_a_sub_folder(folder, prefix):
    expected = ops.load_quantized(folder)
    (folder / "parts").mkdir()
    for shard in SHARDS:
        (folder / shard).rename(folder / "parts" / shard)
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    places = {name: prefix + shard for name, shard in places.items()}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    assert_same(ops.load_quantized(folder), expected)


def test_the_path_of_one_file(folder):
    whole = ops.load_quantized(folder)
    # The shard has only the shape of its weight, and brings the rest along.
    expected = {name: whole[name] for name in ("layer.0.weight", "norm.weight", "step")}
    assert_same(ops.load_quantized(folder / SHARDS[1]), expected)
    save_file(module("other"), folder / "blob")
    (folder / "other.safetensors").symlink_to(folder / "blob")
    loaded = ops.load_quantized(folder / "other.safetensors")
    assert_same(loaded, {"other.weight": whole["layer.0.weight"]})
    (folder / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(ops.UnsupportedError, match="GGUF"):
        ops.load_quantized(folder / "model.gguf")


def test_the_hidden_files_of_macos_are_no_shards(folder):
    (folder / INDEX).unlink()
    (folder / f"._{SHARDS[0]}").write_bytes(bytes(4096))
    assert len(ops.load_quantized(folder)) == 4


def test_a_long_load_shows_progress(folder, monkeypatch, capsys):
    monkeypatch.setattr(extra, "_SECONDS_WITHOUT_PROGRESS", 0)
    ops.load_quantized(folder)
    assert "load_quantized: 100%" in capsys.readouterr().err


def edit(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def holding(**changes):
    tensors = module("m") | {f"m.{part}": x for part, x in changes.items()}
    return lambda folder: save(folder, {name: x for name, x in tensors.items() if x is not None})


def configured(*weights, **changes):
    return lambda folder: configure(folder, *weights, **changes)


ONE = np.ones(1, np.int32)
DAMAGE = {
    f"lacks the shard {SHARDS[1]}": remove(SHARDS[1]),
    f"lacks the shard {SHARDS[0]}": remove(SHARDS[0], INDEX),
    "holds no .safetensors": remove(*SHARDS, INDEX),
    f"{SHARDS[0]} is cut off": edit(SHARDS[0], lambda data: data[:-1]),
    f"{SHARDS[1]} is cut off": edit(SHARDS[1], lambda data: data[:20]),
    "config.json is cut off": edit("config.json", lambda data: data[:-5]),
    "puts norm.bias in": edit(INDEX, lambda data: data.replace(b"norm.weight", b"norm.bias")),
    "a file of that folder": edit(INDEX, lambda data: data.replace(b"model-", b"../model-")),
    "no config.json with": remove("config.json"),
    "not as compressed-tensors writes it": configured(config_groups=["group_0"]),
    r"weight_scale is bfloat16 \[4, 2\].*needs .*\[4, 3\]": configured({"group_size": 64}),
    "weight_zero_point is missing": configured({"symmetric": False}),
    "m.weight_scale is missing": holding(weight_scale=None),
    "m.weight_zero_point is no part": holding(weight_zero_point=ONE),
    "no target of config.json matches 'layer.0'": configured(
        config_groups={"group_0": {"targets": ["lm_head", "re:.*proj"], "weights": WEIGHTS}}
    ),
    "'group' lacks positive sizes": configured({"group_size": None}),
    "128.5 is no integer": configured({"group_size": 128.5}),
    "'maybe' is neither true nor false": configured({"symmetric": "maybe"}),
    "must name a file": edit(INDEX, lambda data: data.replace(b"model-", b"/model-")),
    r"weight_packed is int32 \[4, 24\]": holding(weight_shape=np.int64([4, 200])),
}
FOREIGN = {
    "method 'gptq'": configured(quant_method="gptq"),
    "method 'awq'": configured(quant_method="awq"),
    "GPTQ or AWQ": holding(qweight=ONE),
    r"activation order \(actorder": configured({"actorder": "group"}),
    r"activation order \(it holds": holding(weight_g_idx=ONE),
    "sparsity": configured(sparsity_config={"format": "sparse-24-bitmask"}),
    "transforms": configured(transform_config={"config_groups": {"R1": {}}}),
    "format 'marlin-24'": configured(format="marlin-24"),
    "strategy 'attn_head'": configured({"strategy": "attn_head"}),
    "scheme 'W3A16'": configured(config_groups={"W3A16": ["Linear"]}),
    "it holds m.weight_offset": holding(weight_offset=np.ones((4, 2), f32)),
    "ModelOpt": lambda folder: (folder / "config.json").rename(folder / "hf_quant_config.json"),
    "GGUF": lambda folder: [remove(*SHARDS, INDEX)(folder), (folder / "model.gguf").touch()],
    "uncompressed weight": holding(weight=np.ones((4, 189), f32)),
}


@pytest.mark.parametrize("words", [*DAMAGE, *FOREIGN])
def test_the_error_names_the_cause(folder, words):
    (DAMAGE | FOREIGN)[words](folder)
    with pytest.raises(ops.ArgumentError if words in DAMAGE else ops.UnsupportedError, match=words):
        ops.load_quantized(folder)


def test_a_name_on_the_hub_and_a_wide_integer_are_errors(tmp_path):
    with pytest.raises(ops.ArgumentError, match="snapshot_download"):
        ops.load_quantized("someone/model")
    save_file({"seed": np.int64([2**40])}, tmp_path / "model.safetensors")
    with pytest.raises(ops.DTypeError, match="seed is int64"):
        ops.load_quantized(tmp_path)


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_stays_within_one_and_a_half_times_the_files(tmp_path):
    configure(tmp_path)
    tensors = {name: x for i in range(6) for name, x in module(f"m{i}", 4096, 8192).items()}
    save_file(tensors | {"table": np.ones((4096, 4096), bfloat16)}, tmp_path / "model.safetensors")
    script = f"""
import re, jax, jax_ops
def memory(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
jax.jit(lambda x: x + 1)(1).block_until_ready()
before = memory("VmRSS")
model = jax.block_until_ready(jax_ops.load_quantized({str(tmp_path)!r}))
print(memory("VmHWM") - before)
"""
    ratio = int(python("-c", script).stdout) / (tmp_path / "model.safetensors").stat().st_size
    assert 0.9 < ratio < 1.5
