"""Seeded random programs on large values, whose numbers are exact in any order of their sums."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LENGTHS = 2, 6, 7, 12, 13, 20


def _axis(rng, x):
    return int(rng.integers(x.ndim))


def _positions(x, axis):
    return lax.broadcasted_iota(jnp.int32, x.shape, axis)


def _merged(rng, x):
    axis = int(rng.integers(max(1, x.ndim - 1)))
    return (x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]) + 1).reshape(x.shape)


def _product(rng, x):
    axis = _axis(rng, x)
    weights = rng.integers(-1, 2, (x.shape[axis],) * 2).astype(np.float32)
    return jnp.moveaxis(jnp.tensordot(x, weights, (axis, 0)), -1, axis)


def _picked(rng, x):
    axis = _axis(rng, x)
    shape = [1 if i == axis else n for i, n in enumerate(x.shape)]
    return x - jnp.take_along_axis(x, rng.integers(x.shape[axis], size=shape), axis)


def _anywhere(rng, x):
    """Some of the indices are out of bounds."""
    return tuple(rng.integers(-n - 2, n + 2, 5).astype(np.int32) for n in x.shape)


def _reduced(rng, x, keepdims=True):
    axes = tuple(i for i in range(x.ndim) if rng.random() < 0.4) or (_axis(rng, x),)
    return [jnp.sum, jnp.max, jnp.min][rng.integers(3)](x, axes, keepdims=keepdims)


def _from_top_k(rng, x):
    axis = _axis(rng, x)
    return x + jnp.moveaxis(lax.top_k(jnp.moveaxis(x, axis, -1), 2)[0][..., 1:], -1, axis)


def _in_scan(rng, x):
    weights = jnp.ones((2, *x.shape[-1:]))
    return (
        x + lax.scan(lambda own, w: (own + (x * w).sum(-1), None), x[..., 0], weights)[0][..., None]
    )


def _window(rng, x):
    axis = _axis(rng, x)
    return x + lax.dynamic_slice_in_dim(x, jnp.int32(rng.integers(2)), 1, axis)


_STEPS = [
    lambda rng, x: x - _reduced(rng, x),
    lambda rng, x: jnp.where(x == _reduced(rng, x), 3, x),
    lambda rng, x: jnp.sort(x, _axis(rng, x)),
    lambda rng, x: jnp.cumsum(x, _axis(rng, x)),
    lambda rng, x: jnp.flip(x, _axis(rng, x)) + x,
    lambda rng, x: jnp.roll(x, 1, _axis(rng, x)),
    lambda rng, x: x.transpose(rng.permutation(x.ndim)),
    lambda rng, x: jnp.where(_positions(x, _axis(rng, x)) >= _positions(x, _axis(rng, x)), x, 1),
    lambda rng, x: x + jnp.argmax(x, _axis(rng, x), keepdims=True),
    lambda rng, x: x.at[_anywhere(rng, x)].add(2),
    lambda rng, x: x + x.at[_anywhere(rng, x)].get(mode="fill", fill_value=1).sum(),
    lambda rng, x: x + x.at[_anywhere(rng, x)].get(mode="clip").sum(),
    lambda rng, x: jnp.take(x, rng.permutation(x.shape[-1]), -1),
    lambda rng, x: x + (x > 0).all(_axis(rng, x), keepdims=True),
    lambda rng, x: jax.checkpoint(lambda y: y * y.max(-1, keepdims=True))(x),
    lambda rng, x: jnp.stack([x, -2 * x], _axis(rng, x)).sum(0) if len({*x.shape}) == 1 else -x,
    _merged,
    _product,
    _picked,
    _from_top_k,
    _in_scan,
    _window,
]


def draw(seed):
    """A function, its arguments, and a limit that its values pass."""
    rng = np.random.default_rng(seed)
    batch = tuple(rng.choice(_LENGTHS[:3], rng.integers(2)))
    rows, columns = rng.choice(_LENGTHS[1:], 2)
    arrays = [rng.integers(-3, 4, (*batch, n, 2)).astype(np.float32) for n in (rows, columns)]

    def function(x, y):
        own = np.random.default_rng(seed + 1)
        values = [
            x @ y.mT if own.random() < 0.5 else (x[..., None, :] - y[..., None, :, :]).max(-1)
        ]
        for _ in range(own.integers(1, 6)):
            step = _STEPS[own.integers(len(_STEPS))]
            value = step(own, values[-min(len(values), own.choice([1, 1, 1, 2]))])
            values.append(lax.rem(value, jnp.float32(8)))
        return [_reduced(own, value, keepdims=False) for value in values[-own.integers(1, 3) :]]

    return function, arrays, int(4 * np.prod(batch) * rows * columns / rng.choice([1.5, 3, 9]))
