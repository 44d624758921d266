"""Random functions that cut, join, pick from and reduce their arrays. Every step is exact."""

import jax
import numpy as np

from tests.support.random_shapes import as_function


def _axis(rng, x):
    return x.ndim - 1 if rng.random() < 0.75 else int(rng.integers(x.ndim))


def _elementwise(rng, x):
    return rng.choice(
        [
            lambda xp, x, y: x + y,
            lambda xp, x, y: xp.clip(x, -3, 3) * y,
            lambda xp, x, y: xp.where(x > y, x, 2 * y),
            lambda xp, x, y: 1 - x,
        ]
    )


def _reduction(rng, x):
    name, keepdims = rng.choice(["sum", "sum", "max", "min"]), bool(rng.random() < 0.7)
    choices = [(-1,), (-1,), (-2, -1), (0,), range(x.ndim - 1), range(x.ndim), (-2,)]
    axes = tuple(choices[rng.integers(len(choices))])
    if keepdims and rng.random() < 0.6:
        return lambda xp, x, y: x - getattr(x, name)(axes, keepdims=True)
    return lambda xp, x, y: getattr(x, name)(axes, keepdims=keepdims)


def _slice(rng, x):
    axis = _axis(rng, x)
    n = x.shape[axis]
    cuts = [
        (0, n // 2),
        (n // 2, n),
        (1, n),
        (0, n - 1),
        (0, n, 2),
        (1, n, 2),
        (n // 4, n),
        (1, n, 3),
    ]
    index = (slice(None),) * axis + (slice(*cuts[rng.integers(len(cuts))]),)
    return lambda xp, x, y: x[index]


def _rearranged_halves(rng, x):
    axis = _axis(rng, x)

    def swapped(xp, x, y):
        first, second = xp.split(x, 2, axis)
        return xp.concatenate([-second, first + 1], axis)

    def gated(xp, x, y):
        first, second = xp.split(x, 2, axis)
        return xp.clip(first, -3, 3) * second

    def paired(xp, x, y):
        return xp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)

    return rng.choice([swapped, gated, paired])


def _join(rng, x):
    axis, shift = _axis(rng, x), int(rng.choice([1, 5, x.shape[-1] // 4]))
    widths = [(shift, 3) if i == axis else (0, 0) for i in range(x.ndim)]
    return rng.choice(
        [
            lambda xp, x, y: xp.concatenate([x, y], axis),
            lambda xp, x, y: xp.stack([x, y], axis),
            lambda xp, x, y: xp.roll(x, shift, axis),
            lambda xp, x, y: xp.pad(x, widths, constant_values=2),
            lambda xp, x, y: xp.flip(x, axis),
            lambda xp, x, y: xp.repeat(x, 2, axis),
            lambda xp, x, y: xp.tile(x, 2),
        ]
    )


def _positions(rng, x):
    axis = _axis(rng, x)

    def counts(xp, x):
        return xp.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis)).astype(x.dtype)

    def picked(xp, x, y):
        where = xp.broadcast_to(y, x.shape).argmax(-1, keepdims=True)
        return x + xp.take_along_axis(x, where, -1)

    return rng.choice([lambda xp, x, y: x + counts(xp, x), picked])


def _groups(rng, x):
    size = int(rng.choice([2, 4, 8]))

    def centred(xp, x, y):
        groups = x.reshape(*x.shape[:-1], -1, size)
        return (groups - groups.max(-1, keepdims=True)).reshape(x.shape)

    return rng.choice([centred, lambda xp, x, y: x.reshape(*x.shape[:-1], size, -1)])


def _foreign(rng, x):
    return rng.choice(
        [lambda xp, x, y: xp.cumsum(xp.sign(x), -1), lambda xp, x, y: x.swapaxes(0, -1)]
    )


_KINDS = {
    _elementwise: 5,
    _reduction: 4,
    _slice: 1.5,
    _rearranged_halves: 2,
    _join: 2,
    _positions: 1.5,
    _groups: 1.5,
    _foreign: 0.5,
}


def draw(seed, most_steps=7):
    """`function(xp, *arrays)` and its arrays. Its values stay small enough for exact sums."""
    rng = np.random.default_rng(seed)
    leading = rng.choice([1, 2, 3, 8, 37, 70], rng.integers(1, 3))
    full = np.array([*leading, rng.choice([8, 24, 40, 64, 136])])
    shapes = [full, full, full[-1:], np.where(rng.random(full.size) < 0.6, full, 1)]
    arrays = [np.asarray(rng.integers(-4, 5, shape), np.float32) for shape in shapes]
    values, steps, wanted = list(arrays), [], rng.integers(2, most_steps)
    weights = np.array(list(_KINDS.values()))
    while len(steps) < wanted:
        i = len(values) - 1 if steps and rng.random() < 0.8 else rng.integers(len(steps) + 2)
        j = rng.integers(len(values))
        try:
            step = rng.choice(list(_KINDS), p=weights / weights.sum())(rng, values[i])
            result = np.asarray(step(np, values[i], values[j]))
        except (ValueError, IndexError):  # the shapes do not fit
            continue
        if result.ndim and 0 < result.size < 10**5 and abs(result).sum() < 2**23:
            values.append(result)
            steps.append((step, i, j))
    outputs = [-1, rng.integers(len(arrays), len(values))]
    return as_function(steps, outputs), arrays


def pulled_back(function):
    """The results of `function`, and its gradients for a cotangent of small whole numbers."""

    def both(*arrays):
        results, back = jax.vjp(function, *arrays)
        weights = [np.resize(np.float32([1, -2, 0, 3, 1, 2, -1]), x.shape) for x in results]
        weights = [w.astype(x.dtype) for w, x in zip(weights, results, strict=True)]
        return results, back(weights)

    return both
