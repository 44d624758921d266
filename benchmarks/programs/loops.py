"""Loops with small bodies, where the cost of a step counts for more than its arithmetic."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs import layers
from benchmarks.programs.program import Program, distributions, identity, integers, normal, uniform


def logistic_map(size, steps, piece=identity):
    @piece
    def grow(u):
        # A rate this low is not chaotic, and stops short of the fixed point, where all agree.
        return u + 2 / steps * u * (1 - u)

    def iterate(u):
        return lax.fori_loop(0, steps, lambda _, u: grow(u), u)

    return Program(iterate, (uniform(size, low=0.1, high=0.9),))


def nested_scalar_loops(piece=identity):
    @piece
    def huber(a, b):
        gap = jnp.abs(a - b)
        return jnp.where(gap < 1, gap**2 / 2, gap - 0.5)

    def total(x, y):
        def row(i, sums):
            return sums.at[i].set(lax.fori_loop(0, len(y), lambda j, s: s + huber(x[i], y[j]), 0.0))

        return lax.fori_loop(0, len(x), row, jnp.zeros_like(x))

    return Program(total, (normal(384), normal(384)))


def hmm_forward(states, steps, piece=identity):
    @piece
    def advance(belief, log_transition, log_emitted):
        joint = jax.nn.logsumexp(belief[:, None] + log_transition, 0) + log_emitted
        evidence = jax.nn.logsumexp(joint)
        return joint - evidence, evidence

    def filtered(transition, emission, symbols):
        log_transition, log_emission = jnp.log(transition), jnp.log(emission)

        def step(belief, symbol):
            return advance(belief, log_transition, log_emission[:, symbol])

        belief, evidence = lax.scan(step, jnp.full(states, -jnp.log(states)), symbols)
        return belief, evidence.sum()

    inputs = distributions(states, states), distributions(states, 16), integers(steps, below=16)
    return Program(filtered, inputs)


def kalman_filter(piece=identity):
    def track(measurements):
        motion, sensor = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

        @piece
        def step(state, z):
            mean, covariance = state
            mean, covariance = motion @ mean, motion @ covariance @ motion.T + 0.01 * jnp.eye(4)
            innovation = sensor @ covariance @ sensor.T + 0.25 * jnp.eye(2)
            gain = jnp.linalg.solve(innovation, sensor @ covariance).T
            mean = mean + gain @ (z - sensor @ mean)
            return (mean, covariance - gain @ sensor @ covariance), mean

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), measurements)[1]

    return Program(track, (normal(1000, 2),))


def invariant_distances(piece=identity):
    @piece
    def smooth(values, points):
        affinity = jnp.exp(-layers.squared_distances(points, points))
        return 0.9 * values + 0.1 * jnp.sum(affinity * values, 1) / affinity.sum(1)

    def spread(values, points):
        return lax.fori_loop(0, 30, lambda _, values: smooth(values, points), values)

    return Program(spread, (normal(512), normal(512, 8)))


def layer_norm_loop(piece=identity):
    def accumulate(x, updates, norm):
        @piece
        def step(x, update):
            return layers.layer_norm(x + update, **norm), None

        return lax.scan(step, x, updates)[0]

    return Program(accumulate, (normal(64, 256), normal(200, 256), layers.norm_inputs(256)))


PROGRAMS = {
    "logistic_map_8": partial(logistic_map, 8, 20_000),
    "logistic_map_4096": partial(logistic_map, 4096, 2000),
    "logistic_map_65536": partial(logistic_map, 65536, 200),
    "nested_scalar_loops": nested_scalar_loops,
    "hmm_forward_8": partial(hmm_forward, 8, 4000),
    "hmm_forward_64": partial(hmm_forward, 64, 500),
    "kalman_filter": kalman_filter,
    "invariant_distances": invariant_distances,
    "layer_norm_loop": layer_norm_loop,
}
