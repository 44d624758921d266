"""Train a small GPT in Flax NNX under `jit` and under `fuse`: losses, time and temporaries.

The two runs share their code, weights and batches. One has `ops.fuse(step)` where the other has
`jax.jit(step)`. The text is this project's manual, a byte at a time.
"""

import argparse
import dataclasses
import statistics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import jax_ops as ops
from benchmarks import command, timing
from benchmarks.tables import markdown

# A rounding to bfloat16 is 0.4%, and the two runs round at different steps.
LARGEST_LOSS_GAP = 0.01


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int = 4
    width: int = 256
    heads: int = 4
    vocabulary: int = 32_000  # bytes use few of these, but the loss costs what a tokeniser's would
    batch: int = 2
    length: int = 1024
    dtype: str = "float32"


TINY = Config(layers=1, width=64, heads=2, vocabulary=256, batch=2, length=64)


def rotate(x, cos, sin):
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def swiglu(x):
    gate, up = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * up


def mean_loss(logits, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
    return losses.mean()


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width, options = config.width, {"dtype": config.dtype, "rngs": rngs}
        self.heads = config.heads
        self.norms = nnx.data([nnx.RMSNorm(width, **options) for _ in range(2)])
        shapes = [(1, 1)] * 4 + [(1, 6), (3, 1)]
        self.query, self.key, self.value, self.mix, self.up, self.down = (
            nnx.Linear(width * i, width * o, use_bias=False, **options) for i, o in shapes
        )

    def attend(self, x, cos, sin):
        heads = (*x.shape[:2], self.heads, -1)
        q, k, v = (f(x).reshape(heads) for f in (self.query, self.key, self.value))
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return self.mix(mixed.reshape(x.shape))

    def __call__(self, x, cos, sin):
        x += self.attend(self.norms[0](x), cos, sin)
        return x + self.down(swiglu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, config, rngs):
        self.config = config
        self.embed = nnx.Embed(config.vocabulary, config.width, dtype=config.dtype, rngs=rngs)
        self.blocks = nnx.data([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)

    def loss(self, tokens):
        half = self.config.width // self.config.heads // 2
        angles = np.arange(tokens.shape[1] - 1)[:, None, None] * 1e4 ** (-np.arange(half) / half)
        cos, sin = (f(angles).astype(self.config.dtype) for f in (np.cos, np.sin))
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, cos, sin)
        return mean_loss(self.embed.attend(self.norm(x)), tokens[:, 1:])


class Run:
    """One model in training, with the loss and the seconds of each step so far."""

    def __init__(self, config, jit):
        model, optimiser = Transformer(config, nnx.Rngs(0)), optax.adamw(1e-3)
        definition, weights = nnx.split(model)

        def step(weights, state, tokens):
            loss, gradients = nnx.value_and_grad(Transformer.loss)(
                nnx.merge(definition, weights), tokens
            )
            updates, state = optimiser.update(gradients, state, weights)
            return loss, optax.apply_updates(weights, updates), state

        self.state = weights, optimiser.init(weights)
        tokens = jax.ShapeDtypeStruct((config.batch, config.length + 1), np.int32)
        self.compile_seconds, self.compiled = timing.timed(
            lambda: jit(step, donate_argnums=(0, 1)).lower(*self.state, tokens).compile()
        )
        self.losses, self.seconds = [], []

    def step(self, tokens):
        seconds, (loss, *self.state) = timing.timed(lambda: self.compiled(*self.state, tokens))
        self.seconds.append(seconds)
        self.losses.append(float(loss))


def train(config, steps):
    """The run under `jit` and the one under `fuse`, which take turns at each batch."""
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = np.frombuffer(b"".join(page.read_bytes() for page in pages), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(text, config.length + 1)
    runs, rng = [Run(config, jit) for jit in (jax.jit, ops.fuse)], np.random.default_rng(0)
    for _ in trange(steps, leave=False, disable=None):
        tokens = windows[rng.integers(len(windows), size=config.batch)].astype(np.int32)
        for run in runs:
            run.step(tokens)
    return runs


def report(plain, fused):
    """Print both runs. Gives the largest relative gap between their losses."""
    shown = np.unique(np.linspace(0, len(plain.losses) - 1, 5, dtype=int))
    rows = {f"Loss at step {i + 1}": [run.losses[i] for run in (plain, fused)] for i in shown}
    for label, figure in {
        "Median step, ms": lambda run: 1e3 * statistics.median(run.seconds),
        "Peak temporaries, MiB": lambda run: (
            run.compiled.memory_analysis().temp_size_in_bytes / 2**20
        ),
        "Compiling, s": lambda run: run.compile_seconds,
    }.items():
        rows[label] = figure(plain), figure(fused)
    cells = [[label, f"{a:.5g}", f"{b:.5g}", f"{a / b:.2f}"] for label, (a, b) in rows.items()]
    print(markdown(["", "`jit`", "`fuse`", "Ratio"], cells))
    gap = np.abs(np.divide(fused.losses, plain.losses) - 1).max()
    print(f"\nThe losses differ by at most {gap:.1e} of their value.")
    return gap


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to check the losses")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    config = dataclasses.replace(TINY if options.quick else Config(), dtype=options.dtype)
    print(f"{command.title(options.quick)}\n{config}\n")
    if not report(*train(config, options.steps)) <= LARGEST_LOSS_GAP:
        raise SystemExit("The two loss curves differ.")


if __name__ == "__main__":
    timing.keep_freed_memory()
    main()
