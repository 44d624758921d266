"""GPT-2 in float32 and in W8A8: perplexity, top-1 agreement, weight bytes and tokens a second.

The four linear layers of every block are quantised: weights per column, activations per token.
The embedding, which is also the output layer, stays in float32. The exit status is 1 if a W8A8
model is more than 1% from the float perplexity or agrees with it on 90% of the tokens or fewer.

The default text, gpt2_text.txt, was written for this benchmark by a language model.
"""

import argparse
import functools
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops

MODEL = "distilbert/distilgpt2"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
TEXT = Path(__file__).with_name("gpt2_text.txt")
LINEARS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
WINDOW = 256  # tokens in a sequence
BATCH = 2  # sequences in a call; the first batch calibrates and is not scored
QUICK_BATCHES = 2
LARGEST_PERPLEXITY_CHANGE = 0.01
LEAST_AGREEMENT = 0.90


@dataclass(frozen=True)
class Config:
    """The entries of config.json that the forward pass needs."""

    n_layer: int
    n_head: int
    n_positions: int
    layer_norm_epsilon: float

    @property
    def linears(self):
        return [f"h.{block}.{name}" for block in range(self.n_layer) for name in LINEARS]


@dataclass(frozen=True)
class Score:
    perplexity: float
    predictions: np.ndarray
    weight_bytes: int
    tokens_a_second: float


def load(model):
    """The configuration, weights and tokeniser in a folder, or under a name on Hugging Face."""
    from huggingface_hub import snapshot_download
    from safetensors import SafetensorError
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = Path(snapshot_download(model, allow_patterns=list(FILES)))
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(f"{model} lacks {', '.join(missing)}")
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if settings.get("model_type") != "gpt2":
        raise ValueError(f"{model} is of type {settings.get('model_type')!r}, not 'gpt2'")
    if missing := [name for name in Config.__annotations__ if name not in settings]:
        raise ValueError(f"config.json lacks {', '.join(missing)}")
    try:
        stored = load_file(folder / "model.safetensors")
    except SafetensorError as error:
        raise ValueError(f"model.safetensors is damaged ({error})") from error
    config = Config(*(settings[name] for name in Config.__annotations__))
    weights = {
        name.removeprefix("transformer."): jnp.asarray(array, jnp.float32)
        for name, array in stored.items()
        # Causal masks and a second copy of the embedding are stored as if they were weights.
        if not name.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))
    }
    return config, weights, Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


@ops.fuse
def smooth_and_quantize(x, smoothing):
    return ops.dynamic_quantize(ops.mul(x, smoothing))


def linear(weights, name, x):
    w, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    if not isinstance(w, ops.QuantizedArray):
        return x @ w + bias
    if f"{name}.smoothing" in weights:
        x = smooth_and_quantize(x, weights[f"{name}.smoothing"])
    return ops.quantized_matmul(x, w, bias)


def forward(config, weights, tokens, linear=linear):
    """The logits for one sequence."""

    def norm(name, x):
        x = jax.nn.standardize(x, epsilon=config.layer_norm_epsilon, algorithm="stable")
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for block in (f"h.{i}" for i in range(config.n_layer)):
        qkv = linear(weights, f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        q, k, v = jnp.unstack(qkv.reshape(len(tokens), 3, config.n_head, -1), axis=1)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear(weights, f"{block}.attn.c_proj", attended.reshape(x.shape))
        hidden = linear(weights, f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        x += linear(weights, f"{block}.mlp.c_proj", jax.nn.gelu(hidden))
    return norm("ln_f", x) @ weights["wte.weight"].T


@functools.partial(jax.jit, static_argnums=0)
def calibrate(config, weights, batch):
    """For each linear layer, the largest magnitude that each of its input channels takes."""

    def inputs(tokens):
        seen = {}

        def recording(weights, name, x):
            seen[name] = x
            return linear(weights, name, x)

        forward(config, weights, tokens, recording)
        return seen

    return {name: ops.reduce_absmax(x, (0, 1)) for name, x in jax.vmap(inputs)(batch).items()}


def quantize(config, weights, ranges=None):
    """The weights with int8 linear layers.

    Given the `ranges` of the inputs, SmoothQuant divides each input channel by a factor and
    multiplies its weights by it, so that both have the same range.
    """
    result = dict(weights)
    for name in config.linears:
        w = weights[f"{name}.weight"]
        if ranges is not None:
            ratio = jnp.maximum(ranges[name], 1e-5) / jnp.maximum(ops.reduce_absmax(w, 1), 1e-5)
            factor = jnp.sqrt(ratio)
            w, result[f"{name}.smoothing"] = w * factor[:, None], 1 / factor
        result[f"{name}.weight"] = ops.dynamic_quantize(w, axis=0)
    return result


def predict(config, weights, tokens):
    """For each token after the first, its negative log-likelihood and the model's own choice."""
    logits = forward(config, weights, tokens)[:-1]
    actual = jnp.take_along_axis(logits, tokens[1:, None], 1)[:, 0]
    return jax.nn.logsumexp(logits, 1) - actual, logits.argmax(1)


def score(label, config, weights, batches):
    from tqdm import tqdm

    with tqdm(total=batches.size, desc=f"{label}, compiling", unit="token", leave=False) as bar:
        batched = jax.vmap(functools.partial(predict, config), (None, 0))
        run = jax.jit(batched).lower(weights, batches[0]).compile()
        bar.set_description(label)
        results, seconds = [], []
        for batch in batches:
            start = time.perf_counter()
            results.append(jax.device_get(run(weights, batch)))
            seconds.append(time.perf_counter() - start)
            bar.update(batch.size)
    losses, predictions = zip(*results, strict=True)
    return Score(
        float(np.exp(np.mean(losses, dtype=np.float64))),
        np.array(predictions),
        sum(array.nbytes for array in jax.tree.leaves(weights)),
        batches[0].size / np.median(seconds),
    )


def batches_of(tokens, window):
    """[batches, BATCH, window], without the tokens that do not fill a batch."""
    count = len(tokens) // (BATCH * window)
    if count < 2:
        raise ValueError(f"the text has {len(tokens)} tokens, but needs {2 * BATCH * window}")
    return np.array(tokens[: count * BATCH * window], np.int32).reshape(count, BATCH, window)


def report(scores):
    """Print a table, and return the labels of the models that are too far from the first one."""
    baseline = next(iter(scores.values()))
    row = "{:<18} {:>10} {:>8} {:>15} {:>13} {:>9}".format
    print(row("model", "perplexity", "change", "top-1 agreement", "weight bytes", "tokens/s"))
    missed = []
    for label, result in scores.items():
        change = result.perplexity / baseline.perplexity - 1
        agreement = np.mean(result.predictions == baseline.predictions)
        quality = f"{result.perplexity:.2f}", f"{change:+.2%}", f"{agreement:.1%}"
        print(row(label, *quality, f"{result.weight_bytes:,}", f"{result.tokens_a_second:,.0f}"))
        if not (abs(change) <= LARGEST_PERPLEXITY_CHANGE and agreement > LEAST_AGREEMENT):
            missed.append(label)
    return missed


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help=f"a folder or a Hugging Face name ({MODEL})")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file to score")
    parser.add_argument("--quick", action="store_true", help="score only the start of the text")
    options = parser.parse_args(arguments)
    print(f"Loading {options.model}", file=sys.stderr)
    try:
        text = options.text.read_text(encoding="utf-8-sig")
        config, weights, tokenizer = load(options.model)
        batches = batches_of(tokenizer.encode(text).ids, min(WINDOW, config.n_positions))
    except ModuleNotFoundError as error:
        parser.error(f"{error}; install the extra with: pip install '.[gpt2]'")
    except (OSError, ValueError) as error:
        parser.error(f"cannot run {options.model} on {options.text}: {error}")
    calibration, scored = batches[0], batches[1:][: QUICK_BATCHES if options.quick else None]

    print(f"Calibrating on {calibration.size} tokens and quantising", file=sys.stderr)
    models = {
        "float32": weights,
        "W8A8": quantize(config, weights),
        "W8A8, SmoothQuant": quantize(config, weights, calibrate(config, weights, calibration)),
    }
    scores = {label: score(label, config, model, scored) for label, model in models.items()}
    device = jax.devices()[0].device_kind
    print(f"{options.model}, {scored.size:,} tokens, jax {jax.__version__} on {device}")
    if missed := report(scores):
        print(f"Outside the quality bounds: {'; '.join(missed)}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
