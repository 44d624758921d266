"""Random functions whose axes are easy to mistake for each other."""

import math

import numpy as np

import jax_ops as ops


def _reduction(rng, x, y):
    name = rng.choice(["max", "min", "sum", "ours"])
    axis = -1 if rng.random() < 0.7 else int(rng.integers(max(x.ndim, 1)))
    axis, keepdims = axis if x.ndim else (), bool(rng.random() < 0.6)

    def reduce(xp, x, y):
        reducer = getattr(xp, name, np.max if xp is np else ops.reduce_max)
        return reducer(x, axis, keepdims=keepdims)

    return reduce


def _elementwise(rng, x, y):
    return rng.choice(
        [
            lambda xp, x, y: x + y,
            lambda xp, x, y: x - 2 * y,
            lambda xp, x, y: xp.maximum(x, y),
            lambda xp, x, y: xp.where(x > y, x, 1),
            lambda xp, x, y: x + xp.ones_like(y),
            lambda xp, x, y: xp.broadcast_arrays(x, y)[0],
        ]
    )


def _new_axis(rng, x, y):
    axis = int(rng.integers(x.ndim + 1))
    return lambda xp, x, y: xp.expand_dims(x, axis)


def _reshape(rng, x, y):
    shapes = [y.shape, x.shape[::-1], np.squeeze(x).shape, (*x.shape[:-1], 2, -1)]
    shapes += [(math.prod(x.shape[:2]), *x.shape[2:]), (*x.shape[:-2], -1)]
    shape = shapes[rng.integers(len(shapes))]
    return lambda xp, x, y: xp.reshape(x, shape)


def _transpose(rng, x, y):
    return lambda xp, x, y: xp.transpose(x)


def draw(seed):
    """`function(xp, *arrays)` and its arrays. Every step is exact in float32."""
    rng = np.random.default_rng(seed)
    full = rng.choice([4, 4, 4, 2, 1], rng.integers(1, 4))
    shapes = [full, *(np.where(rng.random(full.size) < 0.7, full, 1)[i:] for i in (0, 1))]
    arrays = [np.asarray(rng.integers(-9, 10, shape), np.float32) for shape in shapes]
    values, steps = list(arrays), []
    for _ in range(rng.integers(2, 9)):
        kinds = [_elementwise, _reduction, _new_axis, _reshape, _transpose]
        kind = rng.choice(kinds, p=[0.48, 0.25, 0.1, 0.14, 0.03])
        i, j = len(values) - 1 - rng.integers(2), rng.integers(len(values))
        step = kind(rng, values[i], values[j])
        try:
            values.append(np.asarray(step(np, values[i], values[j])))
        except ValueError:  # the shapes do not fit
            continue
        steps.append((step, i, j))
    outputs = [-1, rng.integers(len(values))]
    return as_function(steps, outputs), arrays


def as_function(steps, outputs):
    """Each step takes two numbered values, counting the arrays and then the steps' results."""

    def function(xp, *arrays):
        values = list(arrays)
        for step, i, j in steps:
            values.append(step(xp, values[i], values[j]))
        return [values[i] for i in outputs]

    return function
