"""`save_quantized`: what comes back, what is refused, shards and memory."""

import collections
import dataclasses
import json
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.oracle import exactly
from jax_ops._checkpoints import extra, replacing, save
from jax_ops._checkpoints.files import DTYPES
from tests.checkpoints.saving import CONVERTED, SCHEMES, e8m0, fp4, fp8, quantised, save_quantized
from tests.support.processes import python

f32 = np.float32


def round_trip(folder, tensors):
    save_quantized(folder, tensors)
    return ops.load_quantized(folder)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_same(actual, expected)
    for got, want in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.asarray(got).tobytes() == np.asarray(want).tobytes()


def test_every_scheme_in_one_folder_keeps_its_bits(tmp_path):
    tensors = {f"{name}.weight": quantised(*scheme) for name, scheme in SCHEMES.items()}
    loaded = round_trip(tmp_path, tensors)
    assert_same_bits(loaded, tensors)
    assert_same_bits(round_trip(tmp_path, loaded), tensors)


@pytest.mark.parametrize("scheme", CONVERTED)
def test_other_leaves_for_the_same_numbers(tmp_path, scheme):
    q = quantised(*CONVERTED[scheme])
    loaded = round_trip(tmp_path, {"w": q})["w"]
    assert (loaded.dtype.name, loaded.offset.dtype) == (q.dtype.name.lstrip("u"), np.int8)
    assert_same(exactly(loaded), exactly(q))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        *({"dtype": name} for name in ("int8", fp8, "mxfp8", "mxfp4", "nvfp4")),
        {"dtype": "int4", "group_size": 64},
        {"dtype": "int4", "group_size": 32, "asymmetric": True, "integer_offset": True},
        {"dtype": "uint8", "asymmetric": True, "integer_offset": True},
    ],
    ids=str,
)
def test_what_dynamic_quantize_makes(tmp_path, rng, options):
    q = ops.dynamic_quantize(rng.standard_normal((6, 96), f32), **options)
    assert_same_bits(round_trip(tmp_path, {"w": q})["w"].dequantize(), q.dequantize())


def test_joined_projections_keep_a_scale_each(tmp_path):
    nvfp4 = quantised(fp4, (3, 4, 32), (1, 1, 16), fp8)
    halves = f32(np.arange(1, 7)).reshape(3, 2, 1).repeat(2, 1)
    tensors = {
        "a.gate_up_proj": quantised(fp8, (3, 4, 7), (1, 2, 7)),
        "b.gate_up_proj.weight": dataclasses.replace(nvfp4, divisor=halves),
    }
    assert_same_bits(round_trip(tmp_path, tensors), tensors)


def test_nvfp4_without_a_divisor_and_a_float64_scale(tmp_path, x64):
    tensors = {
        "a": dataclasses.replace(quantised(*SCHEMES["nvfp4"]), divisor=None),
        "b": quantised("int8", scale="float64"),
    }
    loaded = round_trip(tmp_path, tensors)
    assert_same(exactly(loaded["a"]), exactly(tensors["a"]))
    assert_same(loaded["b"].scale, f32(tensors["b"].scale))


def test_plain_tensors_of_every_dtype_are_never_taken_for_codes(tmp_path, x64):
    (tmp_path / "tokenizer.json").write_text("{}")
    data = np.arange(1, 13).reshape(3, 4)
    tensors = {f"{name}.weight": data.astype(name) for name in DTYPES.values()}
    tensors |= {"int8.weight_scale": f32([2]), "q.weight": quantised("int8")}
    assert_same_bits(round_trip(tmp_path, tensors), tensors)


def test_a_tensor_that_another_tool_has_quantised_since_is_no_longer_plain(tmp_path):
    save_quantized(tmp_path, {"m.weight": np.ones((2, 2), f32)})
    with safe_open(path := tmp_path / "model.safetensors", "numpy") as file:
        metadata = file.metadata()
    save_file({"m.weight": np.ones((2, 2), np.int8), "m.step": f32([2])}, path, metadata)
    with pytest.raises(ops.UnsupportedError, match=r"m\.weight in int8"):
        ops.load_quantized(tmp_path)


def test_layouts_in_memory(tmp_path):
    data, q = (
        f32(np.arange(24)).reshape(4, 6),
        quantised("int4", (8, 64), (1, 8), "float32", "int8"),
    )
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    sharded, spread = jax.device_put((data, q), jax.NamedSharding(mesh, jax.P("x", "y")))
    views = {"t": data.T, "step": data[::-1, ::2], "wide": np.broadcast_to(data[0], (3, 6))}
    same = views | {"0-d": f32(3), "empty": data[:0], "q": jax.tree.map(np.asfortranarray, q)}
    changed = {"big": data.astype(">f4"), "sharded": sharded, "spread": spread, "n": 3, "x": 0.5}
    expected = {"big": data, "sharded": data, "spread": q, "n": jnp.asarray(3), "x": jnp.array(0.5)}
    assert_same(round_trip(tmp_path, same | changed), same | expected)


def test_the_paths_of_a_pytree_are_joined_by_dots(tmp_path):
    Layer = collections.namedtuple("Layer", "weight bias")
    q, other, bias = quantised("int8"), quantised("int8", block=(1, 16)), f32([1])
    tree = {"layers": [Layer(q, None), Layer(q, bias)], "a.b": {"weight": q, "kernel": other}}
    names = {"layers.0.weight": q, "layers.1.weight": q, "layers.1.bias": bias}
    assert_same_bits(round_trip(tmp_path, tree), names | {"a.b.weight": q, "a.b.kernel": other})


def test_a_weight_has_the_scheme_of_its_own_name(tmp_path):
    """Groups of 32 and of 40 both fit the two scales of either."""
    tensors = {"m.weight": quantised("int8"), "m.other": quantised("int8", block=(1, 40))}
    assert_same_bits(round_trip(tmp_path, tensors), tensors)


def test_shards_and_progress(tmp_path, monkeypatch, capsys):
    tensors = {f"{n}.weight": quantised("int8", seed=n) for n in range(3)}
    tensors["large"] = np.ones(1000, f32)
    monkeypatch.setattr(save, "_SHARD_BYTES", 2 * tensors["0.weight"].nbytes)
    assert_same_bits(round_trip(tmp_path, tensors), tensors)
    assert capsys.readouterr() == ("", "")
    shards = {path.name: load_file(path) for path in sorted(tmp_path.glob("*.safetensors"))}
    assert list(shards) == [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert list(map(len, shards.values())) == [6, 3, 1]
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(x.nbytes for x in jax.tree.leaves(shards))},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    monkeypatch.setattr(extra, "_SECONDS_WITHOUT_PROGRESS", 0)
    save_quantized(tmp_path, tensors)
    assert "save_quantized: 100%" in capsys.readouterr().err


def changed(*scheme, **fields):
    return dataclasses.replace(quantised(*scheme), **fields)


def offsets(dtype, value):
    return changed(dtype, offset=np.full((4, 2), value, f32))


UNSUPPORTED, SHAPE, DTYPE = ops.UnsupportedError, ops.ShapeError, ops.DTypeError
NVFP4 = SCHEMES["nvfp4"]
REFUSED = {
    "float8_e5m2 codes": (UNSUPPORTED, quantised("float8_e5m2")),
    "float4_e2m1fn codes with float32 scales": (UNSUPPORTED, quantised(fp4)),
    "int8 codes with float8_e8m0fnu scales": (UNSUPPORTED, quantised("int8", scale=e8m0)),
    "0.5 is no int8 code.*integer_offset=True": (UNSUPPORTED, offsets("int8", 0.5)),
    "1e-09 is no uint8 code": (UNSUPPORTED, offsets("uint8", 1e-9)),
    "8.0 is no int4 code": (UNSUPPORTED, offsets("int4", 8)),
    "-1.0 is no uint4 code": (UNSUPPORTED, offsets("uint4", -1)),
    "nan is no int8 code": (UNSUPPORTED, offsets("int8", np.nan)),
    "17.0 is no float8_e4m3fn code": (UNSUPPORTED, offsets(fp8, 17)),
    "an offset, which mxfp4": (UNSUPPORTED, quantised(fp4, scale=e8m0, offset="float32")),
    "a divisor, which only": (UNSUPPORTED, changed("int8", divisor=f32([[2]]))),
    "divisor varies": (UNSUPPORTED, changed(*NVFP4, divisor=f32([[1, 2, 3]]))),
    "whole groups of 32": (UNSUPPORTED, quantised(fp8, (4, 48), scale=e8m0)),
    "whole groups of 16": (UNSUPPORTED, quantised(fp4, scale=fp8)),
    "two projections of 3 rows, but 2": (UNSUPPORTED, quantised(fp8, (2, 6, 8), (1, 2, 4))),
    "of 3 rows, but 8": (UNSUPPORTED, quantised("uint4", (2, 6, 8), (1, 1, 4))),
    r"\(64, 1\).*pass q.T": (SHAPE, quantised("int8", (64, 4), (64, 1))),
    r"\(32, 1\).*pass q.T": (SHAPE, quantised(fp4, (64, 4), (32, 1), e8m0)),
    "pass q.mT": (SHAPE, quantised("int8", (2, 64, 4), (1, 32, 1))),
    r"shape \(8,\)": (SHAPE, quantised("int8", (8,), (8,))),
    r"shape \(2, 2, 2, 8\)": (SHAPE, quantised("int8", (2, 2, 2, 8), (1, 1, 1, 8))),
    "not empty": (SHAPE, quantised("int8", (0, 64))),
    "does not fit values": (SHAPE, ops.QuantizedArray(np.int8([[1, 2, 3]]), f32([[1, 2]]))),
    "is int4": (DTYPE, np.zeros(2, "int4")),
    "is a str": (DTYPE, "text"),
    "masked": (DTYPE, np.ma.ones(2)),
    "abstract": (ops.ArgumentError, jax.ShapeDtypeStruct((2,), f32)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_refusal_names_the_tensor_and_writes_nothing(tmp_path, words):
    error, x = REFUSED[words]
    with pytest.raises(error, match=f"^save_quantized: .*z.gate_up_proj.*{words}"):
        save_quantized(tmp_path / "new", {"a": quantised("int8"), "z.gate_up_proj": x})
    assert not (tmp_path / "new").exists()


Q, ONE = quantised("int8"), f32([1])


@pytest.mark.parametrize(
    ("words", "tensors"),
    [
        ("two tensors have the name a.b", {"a.b": ONE, "a": {"b": ONE}}),
        ("w and w_scale", {"w": Q, "w_scale": ONE}),
        ("w and w_global", {"w": Q, "w_global": Q}),
        ("m.weight and m.weight_g_idx", {"m.weight": Q, "m.weight_g_idx": ONE}),
        ("m and m.weight", {"m": Q, "m.weight": Q}),
        ("__metadata__ has a meaning", {"__metadata__": ONE}),
        ("re:a has a meaning", {"re:a": Q}),
        ("one QuantizedArray", Q),
        ("holds no array", {"a": None}),
    ],
)
def test_names_that_a_reader_would_mistake(tmp_path, words, tensors):
    with pytest.raises(ops.ArgumentError, match=words):
        save_quantized(tmp_path, tensors)


def test_arrays_without_values(tmp_path):
    with pytest.raises(ops.ArgumentError, match="w is traced"):
        jax.eval_shape(lambda q: save_quantized(tmp_path, {"w": q}), Q)
    (x := jax.device_put(ONE)).delete()
    with pytest.raises(ops.ArgumentError, match="w has been deleted"):
        save_quantized(tmp_path, {"w": x})


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_that_of_a_shard_and_not_of_the_model(tmp_path, monkeypatch):
    """JAX would keep a copy on the host of each 4-bit array, and of each sharded one."""
    # Otherwise the free gaps in glibc's heap count too, and with these sizes they are a shard.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**17))
    script = f"""
import re, jax, numpy as np, jax_ops, safetensors.numpy, tqdm.auto
from jax_ops._checkpoints import save
jax.config.update("jax_num_cpu_devices", 2)
def memory(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
q = jax_ops.QuantizedArray(np.ones((2048, 4096), "int4"), np.ones((2048, 1), "f4"))
model = [(jax.device_put(q), jax.device_put(np.ones(2**20, "f4"), rows)) for _ in range(32)]
jax.block_until_ready(model)
save._SHARD_BYTES = 2**25
open("/proc/self/clear_refs", "w").write("5")
before = memory("VmRSS")
save.save_quantized({str(tmp_path)!r}, model)
print(memory("VmHWM") - before)
"""
    peak = int(python("-c", script).stdout)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) > 8 * 2**25
    assert peak < 2 * 2**25


def test_saving_on_windows_says_why_it_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(replacing, "sys", types.SimpleNamespace(platform="win32"))
    with pytest.raises(ops.UnsupportedError, match="Windows"):
        ops.save_quantized(tmp_path / "model", {"w": np.ones(3, np.float32)})
    assert not (tmp_path / "model").exists()
