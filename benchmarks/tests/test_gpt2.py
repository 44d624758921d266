"""The GPT-2 benchmark on a tiny random model, with no network."""

import dataclasses
import json
import math
import sys

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks import gpt2
from tests.support.arrays import assert_same

CONFIG = gpt2.Config(n_layer=1, n_head=2, n_positions=16, layer_norm_epsilon=1e-5)
WIDTH, WORDS = 32, 20


def random_weights(rng, config):
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (config.n_positions, WIDTH)}
    for name, (rows, columns) in zip(
        config.linears, [(1, 3), (1, 1), (1, 4), (4, 1)] * config.n_layer, strict=True
    ):
        shapes |= {
            f"{name}.weight": (rows * WIDTH, columns * WIDTH),
            f"{name}.bias": columns * WIDTH,
        }
    norms = ["ln_f", *(f"h.{i}.ln_{j}" for i in range(config.n_layer) for j in (1, 2))]
    shapes |= {f"{norm}.{part}": WIDTH for norm in norms for part in ("weight", "bias")}
    result = {name: rng.standard_normal(shape, np.float32) / 6 for name, shape in shapes.items()}
    return result | {f"{norm}.weight": result[f"{norm}.weight"] + 1 for norm in norms}


@pytest.fixture
def weights(rng):
    return random_weights(rng, CONFIG)


@pytest.fixture
def tokens(rng):
    return rng.integers(WORDS, size=(8, CONFIG.n_positions), dtype=np.int32)


def reference(weights, tokens, blocks=("h.0",)):
    """The logits of one sequence, and the input of each linear layer, in float64."""
    inputs = {}

    def linear(name, x):
        inputs[name] = x
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def head(q, k, v):
        scores = np.tril(np.exp(q @ k.T / math.sqrt(q.shape[1])))
        return scores / scores.sum(1, keepdims=True) @ v

    x = weights["wte.weight"][tokens].astype(np.float64) + weights["wpe.weight"]
    for block in blocks:
        parts = np.hsplit(linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)), 6)
        x = x + linear(f"{block}.attn.c_proj", np.hstack([head(*parts[i::2]) for i in (0, 1)]))
        h = linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        h = h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        x = x + linear(f"{block}.mlp.c_proj", h)
    return norm("ln_f", x) @ weights["wte.weight"].T, inputs


forward = jax.jit(gpt2.forward, static_argnums=0)


def test_the_float_model_is_gpt2(rng, tokens):
    config = dataclasses.replace(CONFIG, n_layer=2)
    weights = random_weights(rng, config)
    expected, _ = reference(weights, tokens[0], ("h.0", "h.1"))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(forward(config, weights, tokens[0]), expected, atol=1e-4)


def test_calibration_finds_each_channels_largest_input(weights, tokens):
    with jax.default_matmul_precision("highest"):
        ranges = gpt2.calibrate(CONFIG, weights, tokens[:2])
    inputs = [reference(weights, sequence)[1] for sequence in tokens[:2]]
    assert set(ranges) == set(CONFIG.linears)
    for name, found in ranges.items():
        np.testing.assert_allclose(found, np.abs([i[name] for i in inputs]).max((0, 1)), atol=1e-4)


def test_smoothquant_repairs_a_model_with_an_outlier_channel(weights, tokens):
    weights["h.0.ln_2.weight"][3] *= 200
    weights["h.0.mlp.c_fc.weight"][3] /= 200
    expected, inputs = reference(weights, tokens[0])
    ranges = {name: abs(x).max(0).astype(np.float32) for name, x in inputs.items()}

    def error(model):
        coded = {name for name, w in model.items() if isinstance(w, ops.QuantizedArray)}
        assert coded == {f"{name}.weight" for name in CONFIG.linears}
        return np.std(forward(CONFIG, model, tokens[0]) - expected) / np.std(expected)

    assert error(gpt2.quantize(CONFIG, weights)) > 0.1
    assert error(gpt2.quantize(CONFIG, weights, ranges)) < 0.05


@pytest.mark.parametrize(
    ("perplexity", "disagreements", "passes"),
    [(100.9, 9, True), (101.1, 0, False), (98.9, 0, False), (100, 10, False), (np.nan, 0, False)],
)
def test_the_quality_bounds(perplexity, disagreements, passes):
    scores = {
        "float32": gpt2.Score(100, np.zeros(100), 4, 1),
        "W8A8": gpt2.Score(perplexity, np.arange(100) < disagreements, 1, 1),
    }
    assert gpt2.report(scores) == ([] if passes else ["W8A8"])


@pytest.fixture
def folder(weights, tokens, tmp_path):
    """The model as Hugging Face stores it, and a text whose words are the numbers of `tokens`."""
    tokenizers = pytest.importorskip("tokenizers", reason="needs the gpt2 extra")
    from safetensors.numpy import save_file

    stored = {f"transformer.{name}": array for name, array in weights.items()}
    stored["transformer.h.0.attn.bias"] = np.tri(16, dtype=np.float32)
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **vars(CONFIG)}))
    vocabulary = {str(word): word for word in range(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text(" ".join(map(str, tokens.ravel())))
    return tmp_path


def run(folder, *options):
    return gpt2.main(["--model", str(folder), "--text", str(folder / "text.txt"), *options])


def test_the_command_scores_a_folder(folder, weights, tokens, capsys):
    status = run(folder, "--quick")
    output = capsys.readouterr()
    title, _, *lines = output.out.splitlines()
    rows = {line[:18].strip(): line[18:].replace(",", "").split() for line in lines}
    assert (status, list(rows)) == (0, ["float32", "W8A8", "W8A8, SmoothQuant"])
    assert "64 tokens" in title
    assert "Calibrating" in output.err

    logits = np.array([reference(weights, sequence)[0][:-1] for sequence in tokens[2:6]])
    actual = np.take_along_axis(logits, tokens[2:6, 1:, None], 2)[..., 0]
    perplexity = np.exp(np.mean(np.log(np.exp(logits).sum(2)) - actual))
    assert float(rows["float32"][0]) == pytest.approx(perplexity, abs=0.006)

    floats = sum(array.nbytes for array in weights.values())
    linears = [weights[f"{name}.weight"] for name in CONFIG.linears]
    saved = sum(3 * w.size - 4 * w.shape[1] for w in linears)
    assert [int(rows[label][3]) for label in ("float32", "W8A8")] == [floats, floats - saved]


def test_loading_drops_prefixes_and_masks(folder, weights):
    config, loaded, _ = gpt2.load(str(folder))
    assert (config, set(loaded)) == (CONFIG, set(weights))
    assert_same(loaded, weights)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", None, "lacks tokenizer.json"),
        ("text.txt", None, "No such file"),
        ("text.txt", "1 2 3", "has 3 tokens, but needs 64"),
        ("config.json", '{"model_type": "llama"}', "of type 'llama'"),
        ("config.json", '{"model_type": "gpt2"}', "config.json lacks n_layer"),
        ("model.safetensors", "cut short", "model.safetensors"),
    ],
)
def test_a_bad_file_is_named(folder, name, content, words, capsys):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(SystemExit, match="2"):
        run(folder)
    assert words in capsys.readouterr().err


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SystemExit, match="2"):
        gpt2.main(["--model", str(tmp_path)])
    assert "[gpt2]" in capsys.readouterr().err
