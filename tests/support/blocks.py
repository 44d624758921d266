"""Programs with an intermediate that is much larger than their arguments and results."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

import jax_ops as ops

# Both are prime.
N, M = 211, 157
LIMIT = 20_000


def in_xla(function, limit=LIMIT):
    """With blocks, and no kernel that could make them needless."""
    return ops.fuse(function, implementation="xla", max_temporary=limit)


def specs(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def lowered(function, *arguments, platform="cuda"):
    return function.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


class Program(NamedTuple):
    """A function of float32 arrays of these shapes. It has `room` for so many times the limit."""

    function: Callable
    shapes: tuple[tuple[int, ...], ...] = (N, 3), (M, 3)
    differentiable: bool = True
    room: int = 3

    def arrays(self, rng):
        return [rng.standard_normal(shape, np.float32) for shape in self.shapes]

    def loss(self, *arrays):
        leaves = jax.tree.leaves(self.function(*arrays))
        return sum(jnp.sin(x).sum() for x in leaves if jnp.issubdtype(x.dtype, jnp.floating))

    def gradient(self, inner=lambda f: f):
        return jax.value_and_grad(inner(self.loss), range(len(self.shapes)))


def squares(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def labels(count=N, classes=M):
    return np.arange(count, dtype=np.int32) * 7 % classes


def attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2
    positions = jnp.arange(q.shape[1])
    weights = jax.nn.softmax(jnp.where(positions[:, None] >= positions, scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def two_layers(x, w):
    for _ in range(2):
        x = x + attention(x @ w, x, x)
        x = x - x.mean((0, 1))
    return x


def cross_entropy(x, w):
    picked = labels(x.size // x.shape[-1], len(w)).reshape(*x.shape[:-1], 1)
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w.T), picked, -1).mean()


def indexed(x, w):
    logits = (x @ w.T).reshape(-1, len(w))
    picked = logits[jnp.arange(len(logits)), labels(len(logits), len(w))]
    return (logsumexp(logits, -1) - picked).mean()


def contrastive(x, y):
    scores = x @ y.T
    return (logsumexp(scores, 0) + logsumexp(scores, 1) - 2 * jnp.diagonal(scores)).mean()


def chamfer(x, y):
    distances = jnp.sqrt(squares(x, y) + 0.1) / 7
    return distances.min(0).mean() + distances.min(1).mean()


def nucleus(x, y):
    ordered = jnp.sort(jax.nn.softmax(x @ y.T))[:, ::-1]
    return (jnp.cumsum(ordered, -1) * ordered).sum(-1)


def above_top_k(x, y):
    scores = jnp.tanh(x @ y.T / 7)
    return jnp.where(scores >= lax.top_k(scores, 3)[0][:, -1:], scores, 0).sum(0)


def sinkhorn(x, y):
    cost = squares(x, y)

    def once(g, _):
        f = -logsumexp(g - cost, 1)
        return -logsumexp(f[:, None] - cost, 0), None

    return lax.scan(once, jnp.zeros(len(y)), length=3)[0]


def moves(x, y):
    left, right = jnp.split(jnp.pad(x @ y.T, ((0, 0), (1, 2))), 2, 1)
    both = jnp.concatenate([jnp.roll(left, 3, 1), jnp.tile(right[:, ::2], (1, 2))], 1)
    return jnp.stack([both, both**2]).at[:, :, 5].set(1.0).mean((0, 2))


def messages(x, y):
    edges = np.arange(20 * N, dtype=np.int32)
    return jax.ops.segment_sum(jnp.tanh(x[edges % N] * y[edges % M]), edges * 3 % M, M)


def symmetric(x):
    kernel = jnp.exp(-squares(x, 2 * x))
    return jnp.cumsum(kernel, 1).mean(1), ((kernel + kernel.T) ** 2).sum(1)


def mixture(x, means):
    covariance = jnp.eye(3) + 0.1 * means[:3].T @ means[:3]
    densities = jax.scipy.stats.multivariate_normal.logpdf(x[:, None], means, covariance)
    return logsumexp(densities, 1) / 10


def convolved(x, kernel):
    maps = jnp.tanh(lax.conv(x, kernel, (1, 1), "SAME"))
    return lax.reduce_window(maps, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").mean((2, 3))


def operators(x, y):
    codes = ops.dynamic_quantize(jnp.floor(4 * x) @ jnp.floor(4 * y).T)
    return ops.reduce_max(codes.values, -1), ops.reduce_argmax(codes.values, -1), codes.scale


_HEADS = (2, 67, 2, 4)
PROGRAMS = {
    "neighbours": Program(lambda x, y: lax.top_k(-squares(x, y), 5)),
    "attention": Program(attention, (_HEADS,) * 3),
    "two layers": Program(two_layers, (_HEADS, (4, 4)), room=6),
    "grouped heads": Program(
        lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True),
        ((2, 67, 4, 2), (2, 67, 2, 2), (2, 67, 2, 2)),
    ),
    "cross-entropy": Program(cross_entropy),
    "indexed, with a batch of 2": Program(indexed, ((2, 101, 3), (M, 3))),
    "contrastive": Program(contrastive, ((N, 3), (N, 3))),
    "chamfer": Program(chamfer),
    "largest of all": Program(lambda x, y: jnp.tanh(x @ y.T / 17).max()),
    "nucleus": Program(nucleus),
    "above top k": Program(above_top_k),
    "columns": Program(lambda x, y: jnp.median(x @ y.T, 0)),
    "sinkhorn": Program(sinkhorn),
    "moves": Program(moves),
    "messages": Program(messages, room=6),
    "symmetric": Program(symmetric, ((N, 3),)),
    "mixture": Program(mixture),
    "convolved": Program(convolved, ((37, 1, 6, 6), (16, 1, 3, 3)), differentiable=False),
    "positions": Program(
        lambda x, y: (squares(x, y).argmin(1), (squares(x, y) < 1).any(0), (x @ y.T > 0).sum()),
        differentiable=False,
    ),
    "operators": Program(operators, differentiable=False),
}
