"""Neural networks, forward only."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs import layers
from benchmarks.programs.program import Program, constant, identity, integers, normal, weights


def encoder(piece=identity):
    def embed(table, blocks, tokens, lengths):
        mask = jnp.arange(tokens.shape[1]) < lengths[:, None]

        def softmax(scores):
            return layers.masked_softmax(scores, mask[:, None, None])

        x = table[tokens]
        for p in blocks:
            x = layers.block(p, x, softmax, piece)
        pooled = jnp.sum(x * mask[..., None], 1) / lengths[:, None]
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)

    blocks, lengths = [layers.block_inputs(256)] * 3, constant([128, 97, 64, 110], np.int32)
    return Program(embed, (normal(4096, 256), blocks, integers(4, 128, below=4096), lengths))


def decoder_scan(piece=identity):
    def logits(params, tokens):
        return layers.gpt(params, tokens, piece)

    params = layers.gpt_inputs(4096, 256, 128, layers.block_inputs(128, 6))
    return Program(logits, (params, integers(2, 256, below=4096)))


def decoding_step(piece=identity):
    batch, heads, length, width, depth = 4, 8, 512, 512, 2

    @piece
    def rotate(x, position):
        a, b = jnp.split(x, 2, -1)
        angle = position * 10000.0 ** (-jnp.arange(a.shape[-1]) / a.shape[-1])
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def step(caches, blocks, x, position):
        softmax = piece(lambda s: layers.masked_softmax(s, jnp.arange(length) <= position))
        updated = []
        for (keys, values), p in zip(caches, blocks, strict=True):
            qkv = piece(layers.rms_norm)(x, p["gain1"]) @ p["qkv"]
            q, k, v = (a.reshape(batch, heads, 1, -1) for a in jnp.split(qkv, 3, -1))
            keys = lax.dynamic_update_slice_in_dim(keys, rotate(k, position), position, 2)
            values = lax.dynamic_update_slice_in_dim(values, v, position, 2)
            updated.append((keys, values))
            mixed = layers.attention(rotate(q, position), keys, values, softmax)
            x = x + mixed.reshape(x.shape) @ p["out"]
            h = piece(layers.rms_norm)(x, p["gain2"])
            x = x + piece(lambda a, b: jax.nn.silu(a) * b)(h @ p["gate"], h @ p["up"]) @ p["down"]
        return updated, x

    cache, gain = normal(batch, heads, length, width // heads), normal(width, mean=1.0, scale=0.1)
    block = {
        "gain1": gain,
        "qkv": weights(width, 3 * width),
        "out": weights(width, width),
        "gain2": gain,
        "gate": weights(width, 3 * width),
        "up": weights(width, 3 * width),
        "down": weights(3 * width, width),
    }
    state = [(cache, cache)] * depth, [block] * depth, normal(batch, width)
    # One row of the cache changes, and it is rotated by angles of up to 100 radians.
    return Program(step, (*state, constant(100, np.int32)), donate_argnums=(0,), tolerance=1e-3)


def mlp(piece=identity):
    def predict(params, x):
        return piece(jax.nn.softmax)(layers.mlp(params, x, piece))

    return Program(predict, (layers.mlp_inputs(256, 512, 512, 100), normal(1024, 256)))


def lstm(piece=identity):
    @piece
    def cell(gates, c):
        i, f, g, o = jnp.split(gates, 4, -1)
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c

    def run(p, xs):
        def step(state, x):
            h, c = cell(layers.dense(p, jnp.concatenate([x, state[0]], -1)), state[1])
            return (h, c), h

        zeros = jnp.zeros((xs.shape[1], 256))
        return lax.scan(step, (zeros, zeros), xs)[1]

    return Program(run, (layers.dense_inputs(64 + 256, 4 * 256), normal(64, 32, 64)))


def gru(piece=identity):
    @piece
    def cell(from_x, from_h, h):
        (xr, xz, xn), (hr, hz, hn) = jnp.split(from_x, 3, -1), jnp.split(from_h, 3, -1)
        reset, update = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
        return (1 - update) * jnp.tanh(xn + reset * hn) + update * h

    def run(p, recurrent, xs):
        def step(h, from_x):
            return cell(from_x, h @ recurrent, h), None

        return lax.scan(step, jnp.zeros((xs.shape[1], 64)), layers.dense(p, xs))[0]

    return Program(run, (layers.dense_inputs(32, 192), weights(64, 192), normal(256, 16, 32)))


def conv_block(piece=identity):
    @piece
    def activate(x, norm):
        return jax.nn.silu(layers.group_norm(x, **norm))

    def residual(params, x):
        h = x
        for norm, kernel in params:
            h = lax.conv_general_dilated(
                activate(h, norm), kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
        return lax.reduce_window(x + h, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    params = [(layers.norm_inputs(32), normal(3, 3, 32, 32, scale=0.06))] * 2
    return Program(residual, (params, normal(8, 32, 32, 32)))


def expert_gate(piece=identity):
    def route(router, x):
        probabilities = piece(jax.nn.softmax)(x @ router)
        top, experts = lax.top_k(probabilities, 2)
        chosen = jax.nn.one_hot(experts, router.shape[1])
        gates = jnp.sum(chosen * (top / top.sum(-1, keepdims=True))[..., None], 1)
        balance = router.shape[1] * jnp.sum(chosen.mean((0, 1)) * probabilities.mean(0))
        return gates, balance

    return Program(route, (weights(256, 64), normal(4096, 256)), outliers=1e-4)


def graph_net(piece=identity):
    def propagate(rounds, nodes, senders, receivers):
        degree = jax.ops.segment_sum(jnp.ones(len(receivers)), receivers, len(nodes))
        for message, norm in rounds:
            pairs = jnp.concatenate([nodes[senders], nodes[receivers]], -1)
            messages = piece(jax.nn.silu)(layers.dense(message, pairs))
            total = jax.ops.segment_sum(messages, receivers, len(nodes))
            nodes = piece(layers.layer_norm)(
                nodes + total / jnp.maximum(degree, 1)[:, None], **norm
            )
        return nodes

    rounds = [(layers.dense_inputs(128, 64), layers.norm_inputs(64))] * 2
    ends = integers(32768, below=4096)
    return Program(propagate, (rounds, normal(4096, 64), ends, ends))


def attention(piece=identity):
    def attend(q, k, v):
        return layers.attention(q, k, v, piece(jax.nn.softmax))

    return Program(attend, (normal(8, 1024, 64),) * 3)


def causal_attention(piece=identity):
    def attend(q, k, v):
        return layers.attention(q, k, v, piece(layers.causal_softmax))

    return Program(attend, (normal(8, 1024, 64),) * 3)


def token_sampling(piece=identity):
    @piece
    def filtered(logits, seen):
        logits = jnp.where(seen > 0, logits - 0.5, logits) / 0.8
        p = jax.nn.softmax(logits)
        return jnp.where(p >= 0.05 * p.max(-1, keepdims=True), logits, -jnp.inf)

    def sample(logits, history, seed):
        rows = jnp.arange(len(logits))
        logits = filtered(logits, jnp.zeros_like(logits).at[rows[:, None], history].add(1))
        tokens = jax.random.categorical(jax.random.key(seed), logits)
        return tokens, piece(jax.nn.log_softmax)(logits)[rows, tokens]

    history = integers(16, 128, below=32000)
    return Program(sample, (normal(16, 32000, scale=3.0), history, constant(0, np.int32)))


PROGRAMS = {
    builder.__name__: builder
    for builder in (
        encoder,
        decoder_scan,
        decoding_step,
        mlp,
        lstm,
        gru,
        conv_block,
        expert_gate,
        graph_net,
        attention,
        causal_attention,
        token_sampling,
    )
}
