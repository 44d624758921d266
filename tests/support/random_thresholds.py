"""Random functions that compare rounded values with their own extremes.

Such a value may be one for each element, row, column or group, and come from an input or from a
reduction. If it is computed twice, with two roundings, the extreme element misses its threshold.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ops as ops
from benchmarks.reference.pieces import in_float64

# Of `x` [rows, 32 or more], `w` [rows] and `c` [columns]: the values, and the axis that they lack.
SOURCES = [
    (lambda x, w, c: x, None),
    (lambda x, w, c: x * w[:, None] + c, None),
    *[(lambda x, w, c: w, 1), (lambda x, w, c: c, 0)] * 2,
    (lambda x, w, c: x.mean(1), 1),
    (lambda x, w, c: x[:, ::2].min(1) * w, 1),
    (lambda x, w, c: (x * x).mean(0), 0),
    (lambda x, w, c: x.max(0) + c, 0),
    (lambda x, w, c: x @ c / len(c), 1),
    (lambda x, w, c: x.reshape(len(x), -1, 8).mean(2), None),
]
ROUNDINGS = [
    lambda s: s / 7,
    lambda s: s / (s + 3),
    lambda s: jnp.tanh(s / 3),
    jnp.exp,
    jnp.log1p,
    lax.rsqrt,
    lambda s: s**1.3,
]
EXTREMES = [
    *[lambda s, axis: s.max(axis, keepdims=True), lambda s, axis: s.min(axis, keepdims=True)] * 2,
    lambda s, axis: s.max(keepdims=True),
    lambda s, axis: ops.reduce_max(s, axis, keepdims=True),
    lambda s, axis: lax.slice_in_dim(jnp.sort(s, axis), 1, 2, axis=axis),
    lambda s, axis: jnp.take_along_axis(s, s.argmax(axis, keepdims=True), axis),
]
ENDINGS = [
    lambda h: h,
    lambda h: h.sum(1),
    lambda h: h.sum(0),
    lambda h: h / (99 + h.sum(1)[:, None]),
]


def _gate(rng):
    """Gives the rounded values, their threshold, and a mask for `x` that holds where they meet."""
    (source, lacked), rounding, extreme = (
        choices[rng.integers(len(choices))] for choices in (SOURCES, ROUNDINGS, EXTREMES)
    )
    axis, widens_first, is_written_twice = rng.integers(2), *(rng.random(2) < 0.3)
    axis = int(axis) if lacked is None else 1 - lacked

    def gate(x, w, c):
        def rounded(widens_first):
            widened = (lambda s: s) if lacked is None else lambda s: jnp.expand_dims(s, lacked)
            s = source(x, w, c)
            return rounding(widened(s)) if widens_first else widened(rounding(s))

        s = rounded(widens_first)
        threshold = extreme(rounded(not widens_first) if is_written_twice else s, axis)
        mask = s == threshold
        return s, threshold, mask.repeat(8, 1) if 1 < mask.shape[1] < x.shape[1] else mask

    return gate


def draw(seed):
    """A function and several lists of arrays for it, in which no other value is near a tie."""
    rng = np.random.default_rng(seed)
    rows, columns = rng.choice([2, 5, 24, 130]), rng.choice([32, 40, 136])
    gates = [_gate(rng) for _ in range(rng.integers(1, 3))]
    ending, shows_values = ENDINGS[rng.integers(len(ENDINGS))], rng.random() < 0.3

    def function(x, w, c):
        h, shown = x, []
        for gate in gates:
            s, _, mask = gate(x, w, c)
            gain = 3 + (s if s.shape == mask.shape else s.mean())
            h, shown = jnp.where(mask, h * gain, h), [s]
        return [ending(h), *shown * shows_values]

    def margin(*arrays):
        gaps = [abs(s / threshold - 1) for s, threshold, _ in (gate(*arrays) for gate in gates)]
        return jnp.stack([jnp.where(gap < 1e-12, 1, gap).min() for gap in gaps]).min()

    shapes = (rows, columns), rows, columns
    trials = [[rng.uniform(0.5, 2, s).astype(np.float32) for s in shapes] for _ in range(8)]
    margins = in_float64(jax.vmap(margin), *map(np.stack, zip(*trials, strict=True)))
    return function, list(itertools.compress(trials, margins > 4e-6))
