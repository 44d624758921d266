"""benchmarks/encoder.py, on a tiny random model, with no network."""

import functools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_ops as ops
from benchmarks import encoder

WIDTH, WORDS = 16, "abcdef"
SETTINGS = {"num_hidden_layers": 1, "num_attention_heads": 2, "layer_norm_eps": 1e-12}
TABLES = {"word": len(WORDS), "position": 32, "token_type": 2}
ATTENTION = ("self.query", "self.key", "self.value", "output.dense")
DENSE = (*(f"attention.{name}" for name in ATTENTION), "intermediate.dense", "output.dense")
NORMS = ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output")


@pytest.fixture
def folder(rng, tmp_path, monkeypatch):
    """The model as Hugging Face stores it. Its paraphrases share most of their words."""
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in TABLES.items()}
    for name in DENSE:
        module = f"encoder.layer.0.{name}"
        shapes |= {f"{module}.weight": (WIDTH, WIDTH), f"{module}.bias": WIDTH}
    shapes |= {f"{name}.LayerNorm.{part}": WIDTH for name in NORMS for part in ("weight", "bias")}
    stored = {
        name: rng.standard_normal(shape, np.float32) / (1 if "word" in name else 4)
        + name.endswith("Norm.weight")
        for name, shape in shapes.items()
    }
    save_file(stored, tmp_path / "model.safetensors")
    words = {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(WORDS)}, "unk_token": "a"}
    tokenizer = {"version": "1.0", "model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    for name, content in {"config": SETTINGS, "tokenizer": tokenizer}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    monkeypatch.setattr(encoder, "PARAPHRASES", [("a b c", "c a b a"), ("d e f", "f e d d e")])
    monkeypatch.setattr(encoder, "QUICK_SHAPES", [(4, 8)])
    return tmp_path


def test_the_command_passes_a_model_that_matches_the_paraphrases(folder, capsys):
    assert encoder.main(["--model", str(folder), "--quick"]) == 0
    assert "| [4, 8] " in capsys.readouterr().out


@pytest.mark.thorough
def test_the_command_catches_other_embeddings_and_a_wrong_ranking(folder, monkeypatch, capsys):
    def ignoring_the_mask(model):
        return jax.jit(lambda weights, tokens, mask: model(weights, tokens, mask | True))

    monkeypatch.setattr(ops, "fuse", ignoring_the_mask)
    monkeypatch.setattr(encoder, "PARAPHRASES", [("a b", "e f"), ("b a", "f e")])
    assert encoder.main(["--model", str(folder), "--quick"]) == 1
    complaints = capsys.readouterr().err
    assert "not those of jit" in complaints
    assert "not nearest to its paraphrase" in complaints


@pytest.mark.thorough
def test_padding_changes_no_embedding(folder):
    settings, weights, sentences = encoder.load(folder)
    embed = jax.jit(functools.partial(encoder.embed, settings, weights))
    short, long = (embed(*encoder.padded(sentences, length)) for length in (5, 32))
    np.testing.assert_allclose(short, long, atol=1e-5)


def test_another_kind_of_model_is_refused(folder, capsys):
    (folder / "config.json").write_text(json.dumps(SETTINGS | {"model_type": "mpnet"}))
    with pytest.raises(SystemExit):
        encoder.main(["--model", str(folder)])
    assert "its model_type is 'mpnet', not 'bert'" in capsys.readouterr().err
