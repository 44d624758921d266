"""Embed sentences with a trained BERT in plain jnp, under `jit` and under `fuse`.

The exit status is 1 if their embeddings differ, or if a sentence is not nearest to its paraphrase.
The sentences were written for this by a language model.
"""

import argparse
import functools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks import command, timing
from benchmarks.llama import checkpoint
from benchmarks.programs import layers
from benchmarks.tables import markdown

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHAPES, QUICK_SHAPES = ((32, 128), (2, 512), (8, 512)), ((2, 32),)  # sentences, tokens
LARGEST_DISTANCE = 1e-4  # between two embeddings of one text, each of length 1
# The two of a pair share few words, so that it takes their meaning to match them.
PARAPHRASES = (
    ("The train was late because of snow.", "Wintry weather delayed the railway service."),
    ("She baked a loaf for breakfast.", "The woman made fresh bread in the morning."),
    ("My laptop will not turn on.", "This computer refuses to start."),
    ("The striker scored in the last minute.", "A late goal decided the football match."),
    ("Prices rose sharply last year.", "Inflation has been high for twelve months."),
    ("A puppy is chasing its ball.", "The young dog runs after a toy."),
    ("The doctor prescribed antibiotics.", "A physician gave him medicine for his infection."),
    ("Astronomers found a distant planet.", "A telescope revealed a world around another star."),
)
_SUPPORTED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


def embed(settings, weights, tokens, mask):
    """A unit vector for each row of tokens: the mean of the last layer where `mask` is true."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        x = jax.nn.standardize(x, epsilon=settings["layer_norm_eps"])
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attend(name, x):
        heads = (*x.shape[:2], settings["num_attention_heads"], -1)
        q, k, v = (
            dense(f"{name}.{part}", x).reshape(heads).swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = layers.attention(q, k, v, lambda s: layers.masked_softmax(s, mask[:, None, None]))
        return mixed.swapaxes(1, 2).reshape(x.shape)

    def add(name, x, branch):
        return norm(name, x + dense(f"{name}.dense", branch))

    words, places, kinds = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x = norm("embeddings", words[tokens] + places[: tokens.shape[1]] + kinds[0])
    for number in range(settings["num_hidden_layers"]):
        layer = f"encoder.layer.{number}"
        x = add(f"{layer}.attention.output", x, attend(f"{layer}.attention.self", x))
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = add(f"{layer}.output", x, hidden)
    pooled = x.mean(1, where=mask[..., None])
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def load(folder):
    """The settings, the weights, and the tokens of each sentence, with those of a pair adjacent."""
    from tokenizers import Tokenizer

    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    for key, supported in _SUPPORTED.items():
        if settings.get(key, supported) != supported:
            raise ValueError(f"its {key} is {settings[key]!r}, not {supported!r}")
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    sentences = [np.array(encode(text).ids) for pair in PARAPHRASES for text in pair]
    return settings, ops.load_quantized(folder), sentences


def padded(rows, length):
    """The tokens and the mask."""
    mask = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(rows)
    return jnp.asarray(tokens), jnp.asarray(mask)


def passages(sentences, count, length):
    """Rows of shuffled sentences, which fill from all of `length` down to half of it."""
    rng, rows = np.random.default_rng(0), []
    for size in np.linspace(length, length // 2, count, dtype=int):
        text = np.concatenate([sentences[i] for i in rng.permutation(len(sentences))])
        rows.append(np.resize(text, size))
    return padded(rows, length)


def margin(embeddings):
    """The least lead in cosine of a sentence's paraphrase over every unrelated sentence."""
    cosines, rows = np.asarray(embeddings) @ np.asarray(embeddings).T, np.arange(len(embeddings))
    unrelated = np.where(rows[:, None] // 2 == rows // 2, -np.inf, cosines)
    return np.min(cosines[rows, rows ^ 1] - unrelated.max(1))


def compare(functions, arguments, rounds):
    """A row of the table, and the largest distance between the two embeddings of a text."""
    built = {name: function.lower(*arguments).compile() for name, function in functions.items()}
    calls = {name: functools.partial(own, *arguments) for name, own in built.items()}
    distance = np.linalg.norm(np.subtract(calls["fuse"](), calls["jit"]()), axis=1).max()
    seconds = timing.race(calls, rounds)
    row = {
        "Sentences, tokens": str(list(arguments[1].shape)),
        **{f"{name} ms": f"{1e3 * seconds[name]:.1f}" for name in calls},
        "x jit": f"{seconds['jit'] / seconds['fuse']:.2f}",
        **{
            f"{name} temporaries MiB": f"{own.memory_analysis().temp_size_in_bytes / 2**20:.1f}"
            for name, own in built.items()
        },
        "Distance": f"{distance:.1e}",
    }
    return row, distance


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encoder", description=__doc__)
    parser.add_argument("--model", default=MODEL, help=f"a folder or a Hugging Face name ({MODEL})")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="few tokens, to check the results")
    return parser


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        settings, weights, sentences = load(checkpoint.find(options.model))
    except ModuleNotFoundError as error:
        parser.error(f"{error}; install the extra with: pip install '.[llama]'")
    except (OSError, ValueError, ops.JaxOpsError) as error:
        parser.error(f"cannot run {options.model}: {error}")

    print(f"{options.model}, {command.title(options.quick)}\n", flush=True)
    model = functools.partial(embed, settings)
    functions = {"jit": jax.jit(model), "fuse": ops.fuse(model)}
    shapes, rounds = (QUICK_SHAPES, 1) if options.quick else (SHAPES, options.rounds)
    batches = [(weights, *passages(sentences, *shape)) for shape in shapes]
    rows, distances = zip(*(compare(functions, batch, rounds) for batch in batches), strict=True)
    print(markdown(list(rows[0]), [list(row.values()) for row in rows]))
    lead = margin(functions["fuse"](weights, *padded(sentences, shapes[0][1])))
    print(f"\nUnder fuse, the least lead of a paraphrase over the other sentences is {lead:.3f}.")

    checks = {
        "The embeddings of fuse are not those of jit.": np.max(distances) <= LARGEST_DISTANCE,
        "A sentence is not nearest to its paraphrase.": lead > 0,
    }
    for complaint, holds in checks.items():
        if not holds:
            print(complaint, file=sys.stderr)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    timing.keep_freed_memory()
    sys.exit(main())
