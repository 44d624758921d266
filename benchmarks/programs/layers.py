"""The layers that several programs share, each beside the inputs that are its parameters."""

import jax
import jax.numpy as jnp

from benchmarks.programs.program import normal, weights


def norm_inputs(*shape):
    return {"gain": normal(*shape, mean=1.0, scale=0.1), "bias": normal(*shape, scale=0.1)}


def standardise(x, axis):
    return (x - x.mean(axis, keepdims=True)) * jax.lax.rsqrt(x.var(axis, keepdims=True) + 1e-5)


def layer_norm(x, gain, bias):
    return standardise(x, -1) * gain + bias


def rms_norm(x, gain):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * gain


def group_norm(x, gain, bias, groups=8):
    grouped = x.reshape(*x.shape[:-1], groups, -1)
    return standardise(grouped, (1, 2, 4)).reshape(x.shape) * gain + bias


def batch_norm(x, gain, bias):
    return standardise(x, (0, 1, 2)) * gain + bias


def dense_inputs(fan_in, fan_out):
    return {"w": weights(fan_in, fan_out), "b": normal(fan_out, scale=0.1)}


def dense(p, x):
    return x @ p["w"] + p["b"]


def mlp_inputs(*widths):
    return list(map(dense_inputs, widths[:-1], widths[1:]))


def mlp(layers, x, piece):
    for p in layers[:-1]:
        x = piece(lambda h, b: jax.nn.gelu(h + b))(x @ p["w"], p["b"])
    return dense(layers[-1], x)


def masked_softmax(scores, mask):
    return jax.nn.softmax(jnp.where(mask, scores, -1e30))


def causal_softmax(scores):
    i = jnp.arange(scores.shape[-1])
    return masked_softmax(scores, i[:, None] >= i)


def attention(q, k, v, softmax):
    """The arrays are [..., heads, tokens, width]."""
    return softmax(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5) @ v


def block_inputs(width, *stack):
    return {
        "norm1": norm_inputs(*stack, width),
        "qkv": weights(*stack, width, 3 * width),
        "out": weights(*stack, width, width),
        "norm2": norm_inputs(*stack, width),
        "up": weights(*stack, width, 4 * width),
        "down": weights(*stack, 4 * width, width),
    }


def block(p, x, softmax, piece, heads=4):
    """A pre-norm transformer layer on [batch, tokens, width]."""
    qkv = piece(layer_norm)(x, **p["norm1"]) @ p["qkv"]
    q, k, v = (a.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for a in jnp.split(qkv, 3, -1))
    x = x + attention(q, k, v, piece(softmax)).swapaxes(1, 2).reshape(x.shape) @ p["out"]
    hidden = piece(layer_norm)(x, **p["norm2"]) @ p["up"]
    return x + piece(jax.nn.gelu)(hidden) @ p["down"]


def gpt_inputs(vocabulary, length, width, blocks):
    return {
        "tokens": normal(vocabulary, width, scale=0.1),
        "positions": normal(length, width, scale=0.1),
        "blocks": blocks,
        "norm": norm_inputs(width),
    }


def gpt(params, tokens, piece, checkpoint=False):
    """The logits. Blocks in a list are unrolled, and stacked ones are scanned."""

    def layer(x, p):
        return block(p, x, causal_softmax, piece), None

    x = params["tokens"][tokens] + params["positions"]
    if checkpoint:
        layer = jax.checkpoint(layer)
    if isinstance(params["blocks"], list):
        for p in params["blocks"]:
            x, _ = layer(x, p)
    else:
        x, _ = jax.lax.scan(layer, x, params["blocks"])
    return piece(layer_norm)(x, **params["norm"]) @ params["tokens"].T


def squared_distances(x, y):
    return jnp.sum((x[:, None] - y[None]) ** 2, -1)
