"""Chains of any length, on which the time to compile is measured."""

import functools

import jax.numpy as jnp


def tanh_steps(count):
    return lambda x, c: functools.reduce(lambda x, _: jnp.tanh(x) + c, range(count), x)


def shifted_slices(count):
    """Of a matrix with at least twice as many columns."""
    return lambda x, _: sum(x[:, i : i + x.shape[1] // 2] for i in range(count))
