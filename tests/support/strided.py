"""Functions of a four-axis array that reduce axes other than the last."""

import numpy as np
from jax import lax


def normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def group_norm(x, groups):
    """With the channels last."""
    return normalised(x.reshape(*x.shape[:-1], groups, -1), (1, 2, 4)).reshape(x.shape)


def _centred(x, axes):
    return x - x.max(axes, keepdims=True)


def _sum(x, axes, **options):
    return x.astype(np.float32).sum(axes, **options)


# Each takes NumPy or `jnp` first, and is exact on small whole numbers.
STRIDED = {
    "one axis": lambda xp, x: _centred(x, 1),
    "two rounds": lambda xp, x: (
        (y := _centred(x, 1)).astype(np.float32) * _sum(y, 1, keepdims=True)
    ),
    "merged axes": lambda xp, x: (_centred(x, (0, 1, 2)), _sum(x, (0, 1, 2))),
    "groups": lambda xp, x: _centred(x, (1, 3)),
    "positions": lambda xp, x: (_centred(x, 1) > -2).argmax(1).astype(np.int32),
    "a column": lambda xp, x: _centred(
        x + xp.arange(x.shape[1], dtype=np.int32)[:, None, None].astype(x.dtype) % 4, 1
    ),
    "a column reduction": lambda xp, x: _sum(_centred(x, 1), (0, 2, 3)),
    "over the outer axis too": lambda xp, x: _centred(x, 1).min((0, 1)),
    "truth": lambda xp, x: (x > 8).any(1, keepdims=True) & (x < 0),
}
