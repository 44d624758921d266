"""Gradients, training steps and updates."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs import layers
from benchmarks.programs.program import (
    Program,
    constant,
    identity,
    integers,
    normal,
    uniform,
    weights,
)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def sgd(params, grads):
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)


def adam(params, state, grads, decay=0.0):
    m, v, count = state
    count = count + 1
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
    v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g**2, v, grads)

    def update(p, m, v):
        direction = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
        return p - 1e-3 * (direction + decay * p)

    return jax.tree.map(update, params, m, v), (m, v, count)


def adam_inputs(params):
    """A state in mid-training. From zero, a step is the sign of a gradient, which rounding tips."""
    m = jax.tree.map(lambda p: normal(*p.shape, scale=1e-3), params)
    v = jax.tree.map(lambda p: uniform(*p.shape, low=1e-6, high=1e-5), params)
    return m, v, constant(1000, np.int32)


def _gpt_step(piece, blocks, checkpoint):
    def loss(params, tokens):
        logits = layers.gpt(params, tokens[:, :-1], piece, checkpoint)
        return piece(cross_entropy)(logits, tokens[:, 1:])

    def step(params, tokens):
        value, grads = jax.value_and_grad(loss)(params, tokens)
        return piece(sgd)(params, grads), value

    inputs = layers.gpt_inputs(4096, 256, 128, blocks), integers(2, 257, below=4096)
    return Program(step, inputs, donate_argnums=(0,))


def gpt_step_scan(piece=identity):
    return _gpt_step(piece, layers.block_inputs(128, 3), checkpoint=True)


def gpt_step_unrolled(piece=identity):
    return _gpt_step(piece, [layers.block_inputs(128)] * 2, checkpoint=False)


def mlp_adam_step(piece=identity):
    def loss(params, x, y):
        return piece(lambda a, b: jnp.mean((a - b) ** 2))(layers.mlp(params, x, piece), y)

    def step(params, state, x, y):
        value, grads = jax.value_and_grad(loss)(params, x, y)
        return *piece(adam)(params, state, grads), value

    params = layers.mlp_inputs(256, 512, 512, 16)
    inputs = params, adam_inputs(params), normal(256, 256), normal(256, 16)
    return Program(step, inputs, donate_argnums=(0, 1))


def classifier_grad(piece=identity):
    @piece
    def mean_loss(logits, labels):
        return jnp.mean(jax.nn.logsumexp(logits, -1) - logits[np.arange(len(labels)), labels])

    def loss(p, x, labels):
        return mean_loss(layers.dense(p, x), labels)

    inputs = layers.dense_inputs(64, 4000), normal(1024, 64), integers(1024, below=4000)
    return Program(jax.value_and_grad(loss), inputs)


def vae_grad(piece=identity):
    @piece
    def negative_elbo(logits, x, mean, log_variance):
        likelihood = x * jax.nn.log_sigmoid(logits) + (1 - x) * jax.nn.log_sigmoid(-logits)
        divergence = 0.5 * (jnp.exp(log_variance) + mean**2 - 1 - log_variance)
        return jnp.mean(divergence.sum(-1) - likelihood.sum(-1))

    def loss(params, x, seed):
        mean, log_variance = jnp.split(layers.mlp(params["encoder"], x, piece), 2, -1)
        noise = jax.random.normal(jax.random.key(seed), mean.shape)
        logits = layers.mlp(params["decoder"], mean + jnp.exp(log_variance / 2) * noise, piece)
        return negative_elbo(logits, x, mean, log_variance)

    params = {
        "encoder": layers.mlp_inputs(784, 256, 64),
        "decoder": layers.mlp_inputs(32, 256, 784),
    }
    return Program(jax.value_and_grad(loss), (params, uniform(512, 784), constant(0, np.int32)))


def logistic_regression(piece=identity):
    @piece
    def log_loss(z, y):
        return jnp.mean(jnp.logaddexp(0, z) - y * z)

    def loss(w, x, y):
        return log_loss(x @ w, y) + 1e-3 * jnp.sum(w**2)

    inputs = normal(32, scale=0.2), normal(100_000, 32), integers(100_000, below=2)
    return Program(jax.value_and_grad(loss), inputs)


def custom_vjp_grad(piece=identity):
    @jax.custom_vjp
    def norm(x, gain):
        return forward(x, gain)[0]

    @piece
    def forward(x, gain):
        scale = jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
        return x * scale * gain, (x, scale, gain)

    @piece
    def backward(saved, dy):
        x, scale, gain = saved
        unit, g = x * scale, dy * gain
        return scale * (g - unit * jnp.mean(g * unit, -1, keepdims=True)), (dy * unit).sum(0)

    norm.defvjp(forward, backward)

    def loss(params, x):
        return jnp.mean(jnp.tanh(norm(x @ params["w"], params["gain"])) ** 2)

    params = {"w": weights(64, 1024), "gain": normal(1024, mean=1.0, scale=0.1)}
    return Program(jax.value_and_grad(loss), (params, normal(2048, 64)))


def attention_grad(piece=identity):
    def loss(q, k, v):
        return jnp.sum(layers.attention(q, k, v, piece(layers.causal_softmax)) ** 2)

    return Program(jax.grad(loss, (0, 1, 2)), (normal(4, 1024, 32),) * 3, tolerance=3e-4)


def per_example_grads(piece=identity):
    def loss(params, x, label):
        return piece(cross_entropy)(layers.mlp(params, x, piece), label)

    @piece
    def clipped_mean(grads):
        squares = sum(jnp.sum(g.reshape(len(g), -1) ** 2, 1) for g in jax.tree.leaves(grads))
        factor = jnp.minimum(1, 1 / jnp.sqrt(squares))
        return jax.tree.map(lambda g: jnp.tensordot(factor, g, 1) / len(g), grads)

    def private_gradient(params, xs, labels):
        return clipped_mean(jax.vmap(jax.grad(loss), (None, 0, 0))(params, xs, labels))

    inputs = layers.mlp_inputs(128, 256, 10), normal(128, 128), integers(128, below=10)
    return Program(private_gradient, inputs)


def sgd_update(piece=identity):
    def update(params, grads):
        return (piece(sgd)(params, grads),)

    return Program(update, (normal(2048, 2048),) * 2, donate_argnums=(0,))


def adamw_update(piece=identity):
    @piece
    def update(params, state, grads):
        norm = jnp.sqrt(sum(jnp.sum(g**2) for g in jax.tree.leaves(grads)))
        grads = jax.tree.map(lambda g: g * jnp.minimum(1, 1 / norm), grads)
        return adam(params, state, grads, decay=0.01)

    params = [layers.block_inputs(256)] * 2
    return Program(update, (params, adam_inputs(params), params), donate_argnums=(0, 1))


PROGRAMS = {
    builder.__name__: builder
    for builder in (
        gpt_step_scan,
        gpt_step_unrolled,
        mlp_adam_step,
        classifier_grad,
        vae_grad,
        logistic_regression,
        custom_vjp_grad,
        attention_grad,
        per_example_grads,
        sgd_update,
        adamw_update,
    )
}
