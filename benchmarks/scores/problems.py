"""The problems, in plain jnp and optax as users write them, and their operands."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.programs import layers
from benchmarks.programs.program import Input, Program, constant, integers, normal, weights
from benchmarks.reference.pieces import with_gradients

CAP = 30.0
TEMPERATURE = 0.07
# A window is this share of the tokens.
WINDOW = 1 / 4
# A quick run divides the long axes by this.
QUICK_DIVISOR = 16


def unmasked(q, k, v):
    return layers.attention(q, k, v, jax.nn.softmax)


def causal(q, k, v):
    return layers.attention(q, k, v, layers.causal_softmax)


def causal_bfloat16(q, k, v):
    scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=jnp.float32)
    return layers.causal_softmax(scores * q.shape[-1] ** -0.5).astype(v.dtype) @ v


def grouped_window(q, k, v):
    """The arrays are [batch, tokens, heads, width]."""
    earlier = int(WINDOW * q.shape[1]) - 1
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(earlier, 0))


def _grouped_window_written_out(q, k, v):
    """`dot_product_attention` takes its softmax in float32, even of float64."""
    behind = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    visible = (behind >= 0) & (behind < int(WINDOW * q.shape[1]))
    q, k, v = (x.repeat(q.shape[2] // x.shape[2], 2).swapaxes(1, 2) for x in (q, k, v))
    return layers.attention(q, k, v, lambda s: layers.masked_softmax(s, visible)).swapaxes(1, 2)


def alibi_capped(q, k, v, slopes):
    def softmax(scores):
        behind = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
        biased = CAP * jnp.tanh(scores / CAP) - slopes[:, None, None] * behind
        return jax.nn.softmax(jnp.where(behind >= 0, biased, -jnp.inf))

    return layers.attention(q, k, v, softmax)


def cross_entropy(x, w, labels):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()


def tied_cross_entropy(x, embedding, labels):
    return cross_entropy(x, embedding.T, labels)


def contrastive(images, texts):
    logits, labels = images @ texts.T / TEMPERATURE, jnp.arange(len(images))
    loss = optax.softmax_cross_entropy_with_integer_labels
    return (loss(logits, labels).mean() + loss(logits.T, labels).mean()) / 2


def nearest_neighbour(x, y):
    return ((y**2).sum(1) - 2 * (x @ y.T)).argmin(1)


def late_interaction(queries, documents):
    return jnp.einsum("qid,njd->qnij", queries, documents).max(-1).sum(-1)


@dataclasses.dataclass(frozen=True)
class Case:
    """A function, and how it is called and checked.

    Attributes:
        inputs: An `Input` for each operand.
        scores: How many elements the first matmul has.
        trained: If it is not 0, the value is followed by the gradients of so many operands.
        both_ways: `jit(grad(fuse(f)))` runs too, beside `fuse(grad(f))`.
        batched: The first axis of every operand and of the value is a batch.
        exact: The function for the reference, where `function` itself would round to float32.
        tolerance: The error allowed in an element, over its size plus the array's typical size.
    """

    function: Callable
    inputs: tuple[Input, ...]
    scores: int
    trained: int = 0
    both_ways: bool = False
    batched: bool = False
    exact: Callable | None = None
    tolerance: float = 2e-4

    @property
    def score_bytes(self):
        """The scores are float32 in every case."""
        return 4 * self.scores

    def arguments(self):
        """The operands. If any is trained, the value's cotangent is last."""
        program = Program(self.function, self.inputs)
        if not self.trained:
            return program.arguments()
        value = jax.eval_shape(self.function, *program.shapes())
        cotangent = normal(*value.shape) if value.shape else constant(1)
        return Program(self.function, (*self.inputs, cotangent)).arguments()

    def transformed(self, function):
        """A JAX function of the operands, as one from the `arguments` to a tuple of results."""
        return (
            with_gradients(function, self.trained) if self.trained else lambda *x: (function(*x),)
        )


def _attention(function, heads, tokens, width, *others, dtype=np.float32, **options):
    operand = dataclasses.replace(normal(heads, tokens, width), dtype=dtype)
    return Case(function, (*[operand] * 3, *others), heads * tokens**2, batched=True, **options)


def _both_passes(name, case, **options):
    trained = dataclasses.replace(case, trained=3, **options)
    return {f"{name} forward": case, f"{name} grad": trained}


def _attentions(n):
    found = {}
    for function in (causal, unmasked):
        name = function.__name__
        found |= _both_passes(name, _attention(function, 24, n(1024), 64), both_ways=True)
        found |= _both_passes(f"{name} long", _attention(function, 4, n(4096), 64))
    queries, shared = normal(2, n(1024), 12, 64), normal(2, n(1024), 3, 64)
    slopes = constant(2 ** (-8 * np.arange(1, 25) / 24))
    return found | {
        "short forward": _attention(unmasked, n(384), 128, 32),
        "grouped_window forward": Case(
            grouped_window,
            (queries, shared, shared),
            24 * n(1024) ** 2,
            batched=True,
            exact=_grouped_window_written_out,
        ),
        "alibi_capped forward": _attention(alibi_capped, 24, n(1024), 64, slopes),
        "causal bfloat16 forward": _attention(
            causal_bfloat16, 24, n(1024), 64, dtype=jnp.bfloat16, exact=causal, tolerance=0.05
        ),
    }


def _losses(n):
    rows, classes, pairs = n(1024), n(32_000), n(4096)
    x, labels = normal(rows, 256), integers(rows, below=classes)
    loss = functools.partial(Case, scores=rows * classes, trained=2, both_ways=True)
    embedding, unit = normal(classes, 256, scale=256**-0.5), normal(pairs, 128, scale=128**-0.5)
    return {
        "cross_entropy grad": loss(cross_entropy, (x, weights(256, classes), labels)),
        "cross_entropy tied grad": loss(tied_cross_entropy, (x, embedding, labels)),
        "contrastive grad": Case(contrastive, (unit, unit), pairs**2, trained=2),
    }


def _searches(n):
    points = normal(n(4096), 64), normal(n(8192), 64)
    texts = normal(n(32), 32, 128), normal(n(256), 128, 128)
    return {
        "nearest_neighbour forward": Case(nearest_neighbour, points, n(4096) * n(8192)),
        "late_interaction forward": Case(late_interaction, texts, n(32) * 32 * n(256) * 128),
    }


def cases(quick=False):
    """Each `Case` by its name. Building them makes no operand."""

    def n(size):
        return size // QUICK_DIVISOR if quick else size

    return _attentions(n) | _losses(n) | _searches(n)
