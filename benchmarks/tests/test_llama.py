"""The Llama example on a tiny random model, with no network."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_ops as ops
from benchmarks.llama import __main__ as command
from benchmarks.llama import checkpoint, engines
from jax_ops._ops.weights import quantize
from tests.support.processes import ROOT

WIDTH, WORDS, HEAD = 64, 40, 16
SETTINGS = {
    "model_type": "qwen2",
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500,
    "tie_word_embeddings": True,
}
ROWS = {"q": 64, "k": 32, "v": 32, "o": 64, "gate": 96, "up": 96, "down": 64}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(quantize, "_FEWEST_ELEMENTS", 1)


@pytest.fixture
def stored(rng):
    shapes = {"embed_tokens.weight": (WORDS, WIDTH), "norm.weight": WIDTH}
    for layer in ("layers.0", "layers.1"):
        shapes |= {f"{layer}.{n}_layernorm.weight": WIDTH for n in ("input", "post_attention")}
        for name, rows in ROWS.items():
            module = f"{layer}.{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj"
            shapes[f"{module}.weight"] = rows, 96 if name == "down" else WIDTH
            shapes |= {f"{module}.bias": rows} if name in ("q", "k", "v") else {}
    return {
        f"model.{name}": rng.standard_normal(shape, np.float32) / 8 + ("norm" in name)
        for name, shape in shapes.items()
    }


@pytest.fixture
def tokens(rng):
    return rng.integers(WORDS, size=engines.WINDOW, dtype=np.int32)


@pytest.fixture
def folder(stored, tokens, tmp_path):
    """The model as Hugging Face stores it, and a text whose words are the numbers of `tokens`."""
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    words = {"type": "WordLevel", "vocab": {str(n): n for n in range(WORDS)}, "unk_token": "0"}
    tokenizer = {"version": "1.0", "model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text.txt").write_text(" ".join(map(str, tokens)))
    return tmp_path


def reference(stored, tokens):
    """The logits in float64, with RoPE as a product of complex numbers."""
    turns = np.exp(1j * np.outer(range(len(tokens)), 500 ** (-np.arange(0, HEAD, 2) / HEAD)))

    def linear(name, x):
        return x @ stored[f"{name}_proj.weight"].T + stored.get(f"{name}_proj.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * stored[f"{name}.weight"]

    def head(q, k, v):
        q, k = ((x[:, : HEAD // 2] + 1j * x[:, HEAD // 2 :]) * turns for x in (q, k))
        scores = np.tril(np.exp((q @ k.conj().T).real / HEAD**0.5))
        return scores / scores.sum(1, keepdims=True) @ v

    x = stored["model.embed_tokens.weight"][tokens].astype(float)
    for layer in ("model.layers.0", "model.layers.1"):
        normed = norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            np.hsplit(linear(f"{layer}.self_attn.{n}", normed), ROWS[n] // HEAD) for n in "qkv"
        )
        mixed = np.hstack([head(q[i], k[i // 2], v[i // 2]) for i in range(4)])
        x = x + linear(f"{layer}.self_attn.o", mixed)
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (linear(f"{layer}.mlp.{name}", normed) for name in ("gate", "up"))
        x = x + linear(f"{layer}.mlp.down", gate / (1 + np.exp(-gate)) * up)
    return norm("model.norm", x) @ stored["model.embed_tokens.weight"].T


def test_the_float_model_is_llama_and_its_cache_changes_no_token(folder, stored, tokens):
    engine = engines.by_columns(*checkpoint.load(folder)[:2])
    text = np.array([*tokens[:5], *command.generate(engine, tokens[:5])], np.int32)
    expected = reference(stored, text)
    np.testing.assert_allclose(engine.logits(text), expected, atol=1e-4)
    assert list(text[5:]) == list(expected.argmax(1)[4:-1])
    assert len(set(text[5:])) > 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("W8A8, per group", "jax"),
        ("Qwix W8A8", "qwix"),
        ("ONNX Runtime W8A8", "onnxruntime"),
        ("ONNX Runtime int8 in 32s", "onnxruntime"),
        ("llama.cpp Q8_0", "llama_cpp"),
    ],
)
def test_an_engine_of_8_bits_is_near_the_float_model(folder, stored, tokens, name, needs):
    pytest.importorskip(needs)
    engine = engines.ENGINES[name](*checkpoint.load(folder)[:2], tokens[None])
    expected = reference(stored, tokens[:32])
    assert 0 < np.std(engine.logits(tokens[:32]) - expected) < 0.1 * np.std(expected)


@pytest.mark.thorough
def test_a_quantised_checkpoint_runs_as_it_is_stored(folder, stored, tokens, monkeypatch):
    coded = {n: ops.dynamic_quantize(w, dtype="nvfp4") for n, w in stored.items() if "proj.w" in n}
    monkeypatch.setattr(ops, "load_quantized", lambda _: stored | coded)
    config, floats, weights = checkpoint.load(folder)
    expected = reference(stored | {n: np.array(w.dequantize()) for n, w in coded.items()}, tokens)
    found = engines.as_stored(config, weights, "float").logits(tokens)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert [type(w) for w in weights["blocks"][0]["qkv"]] == [ops.QuantizedArray] * 3
    assert [(w.shape, w.dtype) for w in floats["blocks"][0]["qkv"]] == [((128, WIDTH), np.float32)]


def test_llama_3_slows_only_the_slow_channels_down():
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    rope["original_max_position_embeddings"] = 50 * np.pi
    settings = {"rope_theta": 1000, "rope_scaling": rope}  # so 25, 2.5 and 0.25 turns
    np.testing.assert_allclose(checkpoint._frequencies(settings, 6), [1, 0.1 * 9 / 16, 0.01 / 8])


@pytest.mark.parametrize(
    ("change", "agreement", "passes"),
    [
        (0.004, 0.95, True),
        (0.006, 1, False),
        (-0.006, 1, False),
        (0, 0.94, False),
        (np.nan, 1, False),
    ],
)
def test_the_quality_bounds(change, agreement, passes):
    assert command.is_close({"change": change, "agreement": agreement}) == passes


def run(folder, *options):
    pytest.importorskip("tokenizers", "1.0")
    files = "--model", folder, "--text", folder / "text.txt", "--out", folder
    files += "--calibration", folder / "text.txt"
    return command.main([*map(str, files), "--prompt", "1 2 3", "--quick", *options])


@pytest.mark.thorough
def test_the_command_generates_and_scores(folder, stored, tokens, capsys):
    run(folder, "weight-only")
    assert "float32: '1 2 3" in capsys.readouterr().out
    results = json.loads((folder / "llama.json").read_text())
    logits = reference(stored, tokens)[:-1]
    losses = np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), tokens[1:]]
    assert results["float32"]["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert results["float32"]["divergence"] == 0 < results["int8, weight-only"]["divergence"] < 1e-3
    matrices = [w for w in stored.values() if w.ndim == 2]
    floats = sum(w.nbytes for w in stored.values())
    saved = sum(3 * w.size - 4 * len(w) for w in matrices)
    assert [r["bytes"] for r in results.values()] == [floats, floats - saved]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", None, "tokenizer.json"),
        ("text.txt", None, "No such file"),
        ("text.txt", "1 2 3", "has 3 tokens, but needs 256"),
        ("config.json", '{"model_type": "gpt2"}', "of type 'gpt2'"),
        ("config.json", '{"model_type": "llama"}', "lack 'num_attention_heads'"),
        ("config.json", json.dumps(SETTINGS | {"rope_scaling": {"type": "yarn"}}), "'yarn'"),
        ("model.safetensors", "cut short", "model.safetensors"),
    ],
)
def test_a_bad_file_is_named(folder, name, content, words, capsys):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(SystemExit, match="2"):
        run(folder)
    assert words in capsys.readouterr().err


def test_a_missing_package_names_the_extra(folder, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SystemExit, match="2"):
        run(folder)
    assert "[llama]" in capsys.readouterr().err


@pytest.mark.thorough
def test_the_example_runs_from_a_copy(tmp_path):
    """The copy hides the checkout's own `benchmarks`."""
    shutil.copytree(ROOT / "benchmarks/llama", tmp_path / "benchmarks/llama")
    for name in ("__init__.py", "tables.py", "timing.py"):
        shutil.copy(ROOT / "benchmarks" / name, tmp_path / "benchmarks")
    command = [sys.executable, "-m", "benchmarks.llama", "--help"]
    assert "--model" in subprocess.check_output(command, cwd=tmp_path, text=True)
