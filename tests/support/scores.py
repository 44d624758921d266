"""Work between matmuls, as people write it, and seeded random score functions."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.scipy.special import logsumexp

import jax_ops as ops
from jax_ops._kernels.cpu.scores import call

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def operands(n, m, depth=24, dtype=np.float32, seed=0):
    """Queries, keys and values."""
    rng = np.random.default_rng(seed)
    drawn = rng.normal(size=(n, depth)), rng.normal(size=(m, depth)), rng.normal(size=(m, depth))
    return [np.asarray(x * depth**-0.25, dtype) for x in drawn]


def types(n, m, depth=24):
    return [jax.ShapeDtypeStruct((count, depth), np.float32) for count in (n, m, m)]


def layouts_of(function, *arguments):
    """The layout and the operands' dtypes of each score kernel that a jitted function lowers to."""
    with mock.patch.object(call, "build", wraps=call.build) as build:
        function.lower(*arguments)
    return [own.args[:2] for own in build.call_args_list]


def fused(function, **options):
    """A new one, which no cache knows."""
    return ops.fuse(lambda *arrays: function(*arrays), **options)


def in_float64(function, *arrays):
    with jax.enable_x64(True):
        wide = (
            np.asarray(x, float) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays
        )
        return jax.tree.map(np.asarray, jax.jit(function)(*wide))


def mostly_slow(cases, others):
    """Parameters, of which only the `others` are not slow."""
    return [pytest.param(x, marks=() if x in others else pytest.mark.slow) for x in cases]


def assert_within(results, expected, tolerance):
    """Of each array's largest finite element. NaN and the infinities must be in the same places."""
    for x, y in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x, float), np.asarray(y, float)
        largest = abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * largest)


def behind(q, k):
    """How far each key lies behind each query."""
    return jnp.arange(len(q))[:, None] - jnp.arange(len(k))


def causal(q, k, v, fill=-jnp.inf):
    return jax.nn.softmax(jnp.where(behind(q, k) >= 0, q @ k.T, fill)) @ v


def labels_for(q, k):
    return jnp.arange(len(q)) * 7 % len(k)


def contrastive(q, k, v):
    logits = q @ k.T / 0.3
    return cross_entropy(logits, labels_for(q, k)), cross_entropy(logits.T, labels_for(k, q))


def late_interaction(q, k, v):
    queries, documents = q.reshape(2, -1, q.shape[1]), k.reshape(2, -1, q.shape[1])
    return jnp.einsum("bid,njd->bnij", queries, documents).max(-1).sum(-1)


def shifted_labels(q, k, v):
    logits = q.reshape(2, -1, q.shape[1]) @ k.T
    return cross_entropy(logits[:, :-1], labels_for(q, k).reshape(2, -1)[:, 1:])


def smoothed(q, k, v):
    targets = optax.smooth_labels(jax.nn.one_hot(labels_for(q, k), len(k), dtype=q.dtype), 0.1)
    logits = q @ k.T
    return optax.softmax_cross_entropy(logits, targets) + 1e-2 * logsumexp(logits, 1) ** 2


def with_a_sink(q, k, v):
    return jax.nn.softmax(jnp.concatenate([q @ k.T, q[:, :1]], 1))[:, :-1] @ v


def by_distance(q, k, v):
    return jax.nn.softmax(q @ k.T - ((q[:, None, :3] - v[:, :3]) ** 2).sum(-1)) @ v


def differential(q, k, v):
    return (jax.nn.softmax(q @ k.T) - 0.5 * jax.nn.softmax(q @ v.T)) @ v


def images(q, k, v):
    """The rows and the columns are two axes each."""
    q, k, v = (x.reshape(2, -1, x.shape[1]) for x in (q, k, v))
    weights = jax.nn.softmax(jnp.einsum("abd,xyd->abxy", q, k), (2, 3))
    return jnp.einsum("abxy,xyd->abd", weights, v)


FORMULAS = {
    "softmax": lambda q, k, v: jax.nn.softmax(q @ k.T) @ v,
    "softmax of columns": lambda q, k, v: jax.nn.softmax(q @ k.T, 0) @ v,
    "turned": lambda q, k, v: v.T @ jax.nn.softmax(k @ q.T, 0),
    "sigmoid": lambda q, k, v: jax.nn.sigmoid(q @ k.T - 2) @ v,
    "linear": lambda q, k, v: jnp.tril(q @ k.T) @ v,
    "one value": lambda q, k, v: jnp.exp(q @ k.T) @ v[:, 0],
    "narrow values": lambda q, k, v: jax.nn.softmax(q @ k.T) @ v[:, :5],
    "loss": lambda q, k, v: cross_entropy(q @ k.T + v[:, 0], labels_for(q, k)).mean(),
    "likeliest": lambda q, k, v: jax.nn.log_softmax(q @ k.T).max(1),
    "divergence": lambda q, k, v: optax.kl_divergence(
        jax.nn.log_softmax(q @ k.T), jax.nn.softmax(q @ v.T)
    ),
    "both extremes": lambda q, k, v: ((q @ k.T).min(0), (q @ k.T).max(1)),
    "total": lambda q, k, v: jax.nn.softplus(q @ k.T).mean(),
    "logsumexp of all": lambda q, k, v: logsumexp(q @ k.T),
    "variance": lambda q, k, v: jnp.tanh(q @ k.T).var(1),
    "with its weights": lambda q, k, v: (p := jax.nn.softmax(q @ k.T), p @ v),
    "symmetric": lambda q, k, v: logsumexp(k @ v.T + (k @ v.T).T, 1),
    "two layers": lambda q, k, v: causal(causal(q, k, v), k, v),
    **{
        function.__name__.replace("_", " "): function
        for function in (
            *(causal, contrastive, late_interaction, shifted_labels, smoothed),
            *(with_a_sink, by_distance, differential, images),
        )
    },
}
INDICES = {
    "nearest": lambda q, k, v: ((k * k).sum(1) - 2 * q @ k.T).argmin(1),
    "argmax of columns": lambda q, k, v: (q @ k.T).argmax(0),
    "count": lambda q, k, v: (q @ k.T > 1).sum(1),
    "any": lambda q, k, v: ((q @ k.T > 3).any(0), (q @ k.T < 3).all(1)),
}


def _layers(step, q):
    return lax.scan(lambda x, _: (step(x), None), q, length=2)[0]


LOOPS = {
    "scan": lambda q, k, v: _layers(lambda x: x + causal(x, k, v), q),
    "checkpoint": lambda q, k, v: jax.checkpoint(causal)(q, k, v),
    "scan of checkpoints": lambda q, k, v: _layers(jax.checkpoint(lambda x: causal(x, k, v)), q),
    "cond": lambda q, k, v: lax.cond(q[0, 0] > 0, causal, lambda *xs: causal(*xs) * 2, q, k, v),
}

# Each takes the positions of the queries and of the keys, and the padding of the keys.
_MASKS = (
    lambda i, j, padding: i >= j,
    lambda i, j, padding: (i >= j) & (i - j < 20),
    lambda i, j, padding: (abs(i - j) < 30) | (j < 3),
    lambda i, j, padding: i // 25 == j // 25,
    lambda i, j, padding: ~padding,
    lambda i, j, padding: (i > j) & ~padding,  # the first row is masked throughout
)
_FILLS = (
    lambda mask, s: jnp.where(mask, s, -1e30 if s.dtype != np.float16 else -6e4),
    lambda mask, s: jnp.where(~mask, -2e4, s),
    lambda mask, s: s + jnp.where(mask | ~mask.any(-1, keepdims=True), 0, -jnp.inf).astype(s.dtype),
    lambda mask, s: s * mask,
)
# Each takes the scores, the distances, a slope for each head, and a bias for all pairs.
_CHANGES = (
    lambda s, apart, slopes, bias: 3 * jnp.tanh(s / 3),
    lambda s, apart, slopes, bias: s - slopes * abs(apart).astype(s.dtype) / 16,
    lambda s, apart, slopes, bias: s + bias,
    lambda s, apart, slopes, bias: s + bias[0],
    lambda s, apart, slopes, bias: s * bias[:, :1] / 2,
    lambda s, apart, slopes, bias: s * jax.nn.sigmoid(s),
    lambda s, apart, slopes, bias: s - s.mean(-1, keepdims=True),
)
_WEIGHTS = (
    jax.nn.softmax,
    jax.nn.softmax,
    lambda s: jnp.exp(jax.nn.log_softmax(s)),
    lambda s: jax.nn.sigmoid(s - 1),
    lambda s: jnp.exp(s - s.max(-1, keepdims=True)),
)


@dataclasses.dataclass(eq=False)
class RandomAttention:
    """Ragged sizes, grouped heads, any order of the axes, and a random score function."""

    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        ranges = {"b": (1, 3), "h": (1, 3), "g": (1, 4), "i": (8, 140), "j": (8, 210)}
        ranges |= {"d": (16, 41), "e": (2, 41)}
        self.lengths = {axis: int(rng.integers(*ends)) for axis, ends in ranges.items()}
        layouts = "bhgid", "bhjd", "bhje", "bhgie"
        self.axes = ["".join(rng.permutation(list(own))) for own in layouts]

        def some(options, most):
            return [options[i] for i in rng.permutation(len(options))[: rng.integers(most + 1)]]

        self.changes, self.masks = some(_CHANGES, 2), some(_MASKS, 2)
        self.fill, self.weights = (own[rng.integers(len(own))] for own in (_FILLS, _WEIGHTS))

    def operands(self, dtype=np.float32):
        rng, n = np.random.default_rng(self.seed), self.lengths
        drawn = [rng.normal(size=[n[i] for i in own]) for own in (*self.axes[:3], "hg", "ij")]
        padding = np.arange(n["j"]) >= rng.integers(1, n["j"] + 1, (n["b"], 1, 1, 1, 1))
        return *(np.asarray(x, dtype) for x in drawn), padding

    def __call__(self, q, k, v, slopes, bias, padding):
        of_q, of_k, of_v, of_result = self.axes
        i, j = jnp.arange(self.lengths["i"])[:, None], jnp.arange(self.lengths["j"])
        s = jnp.einsum(f"{of_q},{of_k}->bhgij", q, k) * self.lengths["d"] ** -0.5
        for change in self.changes:
            s = change(s, i - j, slopes[..., None, None], bias)
        for mask in self.masks:
            s = self.fill(jnp.broadcast_to(mask(i, j, padding), s.shape), s)
        return jnp.einsum(f"bhgij,{of_v}->{of_result}", self.weights(s), v)

    def with_gradients(self, wrap=lambda function: function):
        """The bias gets one for every other seed, as its gradient is as large as the scores."""

        def both(*arrays):
            count = 4 + self.seed % 2
            result, back = jax.vjp(lambda *xs: wrap(self)(*xs, *arrays[count:]), *arrays[:count])
            return result, back(
                jnp.cos(jnp.arange(result.size)).reshape(result.shape).astype(result.dtype)
            )

        return both
