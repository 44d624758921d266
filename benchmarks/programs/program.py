"""A program, and arguments that are only drawn when they are needed."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Input:
    """An array yet to be drawn. `draw` takes a NumPy generator and the shape."""

    shape: tuple[int, ...]
    draw: Callable
    dtype: type = np.float32


@dataclasses.dataclass(frozen=True)
class Program:
    """A function and what to call it with.

    Attributes:
        function: If it donates, it returns a tuple that starts with those arguments' next values.
        inputs: A pytree of `Input` for each argument.
        donate_argnums: As in `jax.jit`.
        tolerance: The error allowed in an element, over its size plus the array's typical size.
        outliers: The share of an array that may differ, where rounding can tip a decision.
    """

    function: Callable
    inputs: tuple
    donate_argnums: tuple[int, ...] = ()
    tolerance: float = 1e-4
    outliers: float = 0.0

    def shapes(self):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.inputs)

    def arguments(self):
        """New arrays, with the same values each time."""
        rng = np.random.default_rng(0)
        return jax.tree.map(
            lambda x: jnp.asarray(np.asarray(x.draw(rng, x.shape), x.dtype)), self.inputs
        )


def identity(function):
    return function


def normal(*shape, mean=0.0, scale=1.0):
    return Input(shape, lambda rng, shape: mean + scale * rng.standard_normal(shape, np.float32))


def uniform(*shape, low=0.0, high=1.0):
    return Input(shape, lambda rng, shape: rng.uniform(low, high, shape))


def integers(*shape, below):
    return Input(shape, lambda rng, shape: rng.integers(below, size=shape), np.int32)


def constant(value, dtype=np.float32):
    return Input(np.shape(value), lambda rng, shape: value, dtype)


def weights(*shape):
    """A matrix, or a stack of them, that keeps the size of the rows that it multiplies."""
    return normal(*shape, scale=shape[-2] ** -0.5)


def distributions(*shape):
    """Positive rows that sum to one."""
    return Input(shape, lambda rng, shape: rng.dirichlet(np.full(shape[-1], 2.0), shape[:-1]))
