"""A Llama-style decoder in floats, with a KV cache. Matrices are [N, K], as checkpoints hold them.

One sequence at a time; use `jax.vmap` for a batch.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops


@dataclass(frozen=True)
class Config:
    heads: int
    kv_heads: int
    frequencies: tuple[float, ...]  # of RoPE, one for each pair of a head's channels
    epsilon: float

    @property
    def head_size(self):
        return 2 * len(self.frequencies)


def linear(x, matrices):
    """Matmuls with one input are faster as one matrix, but a quantised file keeps them apart."""
    return jnp.concatenate([x @ w.T for w in matrices], -1)


def norm(config, x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.epsilon) * weight


def rope(x, cos, sin):
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attention(config, qkv, cache, start, angles):
    qkv = qkv.reshape(len(qkv), -1, config.head_size).swapaxes(0, 1)
    turned, v = jnp.split(qkv, [config.heads + config.kv_heads])
    q, k = jnp.split(rope(turned, *angles), [config.heads])
    keys = jax.lax.dynamic_update_slice_in_dim(cache[0], k.mT, start, 2)
    values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, 1)
    q = q.reshape(config.kv_heads, -1, *q.shape[1:]) * config.head_size**-0.5
    visible = jnp.arange(keys.shape[2]) <= start + jnp.arange(q.shape[2])[:, None]
    weights = jax.nn.softmax(jnp.where(visible, jnp.einsum("hgtd,hds->hgts", q, keys), -jnp.inf))
    mixed = jnp.moveaxis(jnp.einsum("hgts,hsd->hgtd", weights, values), 2, 0)
    return mixed.reshape(len(mixed), -1), (keys, values)


@functools.partial(ops.fuse, static_argnums=0)
def block(config, weights, x, cache, start, angles):
    qkv = linear(norm(config, x, weights["attention_norm"]), weights["qkv"])
    mixed, cache = attention(config, qkv + weights.get("qkv_bias", 0), cache, start, angles)
    x += linear(mixed, weights["out"])
    gate, up = jnp.split(linear(norm(config, x, weights["mlp_norm"]), weights["gate_up"]), 2, -1)
    return x + linear(jax.nn.silu(gate) * up, weights["down"]), cache


def empty_cache(config, weights, length):
    """The keys lie transposed, or XLA would transpose them all for each token."""
    values = np.zeros((config.kv_heads, length, config.head_size), np.float32)
    return [(jnp.array(values.mT), jnp.array(values)) for _ in weights["blocks"]]


def logits(config, weights, tokens, cache, start, last=None):
    """For the `last` so many `tokens`, which follow `start` others, and the updated cache."""
    x, updated = weights["embedding"][tokens], []
    turns = (start + jnp.arange(len(tokens)))[:, None] * np.float32(config.frequencies)
    for own, old in zip(weights["blocks"], cache, strict=True):
        x, new = block(config, own, x, old, start, (jnp.cos(turns), jnp.sin(turns)))
        updated.append(new)
    x = norm(config, x[-(last or 0) :], weights["norm"])
    return x @ weights.get("head", weights["embedding"]).T, updated
