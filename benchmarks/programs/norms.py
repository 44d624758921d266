"""Norms and softmaxes on their own, most over axes other than the last."""

from functools import partial

import jax

from benchmarks.programs import layers
from benchmarks.programs.program import Program, identity, normal


def channel_norm(x, gain, bias):
    return layers.standardise(x, 1) * gain[:, None, None] + bias[:, None, None]


def with_silu(norm):
    return lambda *arrays: jax.nn.silu(norm(*arrays))


def affine_inputs(*shape, axis=-1):
    norm = layers.norm_inputs(shape[axis])
    return normal(*shape, mean=0.5), norm["gain"], norm["bias"]


def forward(layer, inputs, piece=identity):
    return Program(piece(lambda *arrays: layer(*arrays)), inputs)


def with_gradients(layer, inputs, piece=identity):
    """The result, and the gradient of each input. The cotangent is an argument, as in a network."""

    def both(cotangent, *arrays):
        result, pull_back = jax.vjp(piece(layer), *arrays)
        return result, pull_back(cotangent)

    return Program(both, (normal(*inputs[0].shape), *inputs))


IMAGES = affine_inputs(8, 64, 64, 32)
IN_BOTH_DIRECTIONS = {
    "group_norm": (layers.group_norm, IMAGES),
    "group_norm_silu": (with_silu(layers.group_norm), IMAGES),
    "batch_norm": (layers.batch_norm, IMAGES),
    "batch_norm_silu": (with_silu(layers.batch_norm), IMAGES),
    "layer_norm": (layers.layer_norm, affine_inputs(2048, 768)),
    "softmax": (jax.nn.softmax, (normal(2048, 1024),)),
}
FORWARD_ONLY = {
    "softmax_axis_1_of_3": (partial(jax.nn.softmax, axis=1), (normal(32, 256, 128),)),
    "softmax_axis_1_of_4": (partial(jax.nn.softmax, axis=1), (normal(8, 21, 96, 96),)),
    "logsumexp_axis_0": (partial(jax.nn.logsumexp, axis=0), (normal(2048, 1024),)),
    "layer_norm_nchw": (channel_norm, affine_inputs(8, 96, 40, 40, axis=1)),
}
PROGRAMS = {
    name + suffix: partial(build, *case)
    for name, case in IN_BOTH_DIRECTIONS.items()
    for suffix, build in [("", forward), ("_grad", with_gradients)]
} | {name: partial(forward, *case) for name, case in FORWARD_ONLY.items()}
