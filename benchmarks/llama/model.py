"""A Llama-style decoder with a KV cache, on weights that are floats or `QuantizedArray`s of [N, K].

One sequence at a time; use `jax.vmap` for a batch.
"""

import functools
from collections.abc import Callable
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
    matmul: Callable = lambda x, w: x @ w.T

    @property
    def head_size(self):
        return 2 * len(self.frequencies)


def quantized(activations):
    """A `Config.matmul`. A checkpoint may leave some of its matrices in floats."""

    def matmul(x, w):
        if isinstance(w, ops.QuantizedArray):
            return ops.quantized_matmul(x, w, activations=activations, transposed=True)
        return x @ w.T

    return matmul


def linear(config, x, matrices):
    """Matmuls with one input are faster as one matrix, but a quantised file keeps them apart."""
    return jnp.concatenate([config.matmul(x, w) for w in matrices], -1)


@functools.partial(ops.fuse, static_argnums=3)
def add_and_norm(x, update, weight, epsilon):
    x += update
    return x, x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * weight


@ops.fuse
def rope(x, cos, sin):
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


@ops.fuse
def masked_softmax(scores, visible):
    return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))


@ops.fuse
def swiglu(x):
    gate, up = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * up


def attention(config, qkv, cache, start, angles):
    qkv = qkv.reshape(len(qkv), -1, config.head_size).swapaxes(0, 1)
    turned, v = jnp.split(qkv, [config.heads + config.kv_heads])
    q, k = jnp.split(rope(turned, *angles), [config.heads])
    keys = jax.lax.dynamic_update_slice_in_dim(cache[0], k.mT, start, 2)
    values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, 1)
    q = q.reshape(config.kv_heads, -1, *q.shape[1:]) * config.head_size**-0.5
    visible = jnp.arange(keys.shape[2]) <= start + jnp.arange(q.shape[2])[:, None]
    weights = masked_softmax(jnp.einsum("hgtd,hds->hgts", q, keys), visible)
    mixed = jnp.moveaxis(jnp.einsum("hgts,hsd->hgtd", weights, values), 2, 0)
    return mixed.reshape(len(mixed), -1), (keys, values)


@functools.partial(jax.jit, static_argnums=0)
def block(config, weights, x, update, cache, start, angles):
    """The stream, and an update that the next norm adds to it."""
    x, normed = add_and_norm(x, update, weights["attention_norm"], config.epsilon)
    qkv = linear(config, normed, weights["qkv"]) + weights.get("qkv_bias", 0)
    mixed, cache = attention(config, qkv, cache, start, angles)
    update = linear(config, mixed, weights["out"])
    x, normed = add_and_norm(x, update, weights["mlp_norm"], config.epsilon)
    hidden = swiglu(linear(config, normed, weights["gate_up"]))
    return x, linear(config, hidden, weights["down"]), cache


def empty_cache(config, weights, length):
    """The keys lie transposed, or XLA would transpose them all for each token."""
    values = np.zeros((config.kv_heads, length, config.head_size), np.float32)
    return [(jnp.array(values.mT), jnp.array(values)) for _ in weights["blocks"]]


def hidden_states(config, weights, tokens, cache, start):
    """For `tokens` that follow `start` others, whose keys and values are in the cache."""
    x = weights["embedding"][tokens]
    x = x.dequantize() if isinstance(x, ops.QuantizedArray) else x
    turns = (start + jnp.arange(len(tokens)))[:, None] * np.float32(config.frequencies)
    angles, update, updated = (jnp.cos(turns), jnp.sin(turns)), jnp.zeros_like(x), []
    for own, old in zip(weights["blocks"], cache, strict=True):
        x, update, new = block(config, own, x, update, old, start, angles)
        updated.append(new)
    return add_and_norm(x, update, weights["norm"], config.epsilon)[1], updated


@functools.partial(jax.jit, static_argnums=0)
def logits(config, weights, x):
    return config.matmul(x, weights.get("head", weights["embedding"]))


def next_token(config, weights, tokens, cache, start):
    """The likeliest token after `tokens`, as an array of one, and the cache with them in it."""
    x, cache = hidden_states(config, weights, tokens, cache, start)
    return ops.reduce_argmax(logits(config, weights, x[-1:]), -1), cache


def decode(config, count, weights, token, cache, start):
    """The `count` tokens that follow one, with the last of them and the cache to go on from."""

    def step(state, position):
        state = next_token(config, weights, *state, position)
        return state, state[0][0]

    return jax.lax.scan(step, (token, cache), start + jnp.arange(count))
