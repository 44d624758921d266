"""Numerical methods, statistics and simulations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm

from benchmarks.programs.layers import squared_distances
from benchmarks.programs.program import Input, Program, constant, identity, normal, uniform


def clusters(count, width, groups):
    """Points in groups that lie well apart. The first few are one from each group."""

    def draw(rng, shape):
        centres = 6 * rng.standard_normal((groups, width))
        return centres[np.arange(count) % groups] + rng.standard_normal(shape)

    return Input((count, width), draw)


def soft_minimum(cost, potential, axis):
    return -0.1 * (logsumexp((potential - cost) / 0.1, axis) - np.log(cost.shape[axis]))


def sinkhorn_stored(piece=identity):
    def potentials(x, y):
        cost = squared_distances(x, y)

        @piece
        def iterate(_, state):
            f = soft_minimum(cost, state[1][None], 1)
            return f, soft_minimum(cost, f[:, None], 0)

        return lax.fori_loop(0, 8, iterate, (jnp.zeros(len(x)), jnp.zeros(len(y))))

    return Program(potentials, (uniform(1024, 3),) * 2)


def sinkhorn_recomputed(piece=identity):
    @piece
    def transform(x, y, potential):
        return soft_minimum(squared_distances(x, y), potential, 1)

    def potentials(x, y):
        def iterate(_, state):
            f = transform(x, y, state[1])
            return f, transform(y, x, f)

        return lax.fori_loop(0, 8, iterate, (jnp.zeros(len(x)), jnp.zeros(len(y))))

    return Program(potentials, (uniform(1024, 3),) * 2)


def k_means(piece=identity):
    @piece
    def nearest(x, centres):
        return squared_distances(x, centres).argmin(1)

    def fit(x):
        def iterate(_, centres):
            labels = nearest(x, centres)
            counts = jnp.bincount(labels, length=32)
            return jax.ops.segment_sum(x, labels, 32) / jnp.maximum(counts, 1)[:, None]

        return lax.fori_loop(0, 5, iterate, x[:32])

    return Program(fit, (clusters(16384, 16, 32),))


def gaussian_mixture(piece=identity):
    @piece
    def expect(x, shares, means, variances):
        joint = norm.logpdf(x[:, None], means, jnp.sqrt(variances)).sum(-1) + jnp.log(shares)
        evidence = logsumexp(joint, 1, keepdims=True)
        return jnp.exp(joint - evidence), evidence.mean()

    def fit(x):
        def iterate(params, _):
            r, likelihood = expect(x, *params)
            mass = r.sum(0)[:, None]
            means = r.T @ x / mass
            variances = jnp.sum(r[..., None] * (x[:, None] - means) ** 2, 0) / mass
            return (mass[:, 0] / len(x), means, variances + 1e-3), likelihood

        return lax.scan(iterate, (jnp.full(16, 1 / 16), x[:16], jnp.ones_like(x[:16])), length=5)

    return Program(fit, (clusters(8192, 8, 16),))


def n_body(piece=identity):
    @piece
    def acceleration(x, mass):
        offsets = x[None] - x[:, None]
        inverse_cubes = (jnp.sum(offsets**2, -1) + 0.01) ** -1.5
        return jnp.sum(offsets * (mass * inverse_cubes)[..., None], 1)

    def step(x, v, mass):
        v = v + 0.01 * acceleration(x, mass)
        return x + 0.01 * v, v

    return Program(step, (normal(2048, 3), normal(2048, 3), uniform(2048)))


def rk4_pendulums(piece=identity):
    def slope(y):
        angle, speed = y
        return jnp.stack([speed, -jnp.sin(angle) - 0.1 * speed])

    @piece
    def step(y, h=0.05):
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))

    def integrate(y):
        return lax.fori_loop(0, 40, lambda _, y: step(y), y)

    return Program(integrate, (uniform(2, 16384, low=-1.0),))


def hmc_leapfrog(piece=identity):
    @piece
    def potential(q, scales):
        return 3 * jnp.sum(jnp.log1p((q / scales) ** 2 / 5), -1)

    def propose(q, p, scales):
        def energy(q, p):
            return potential(q, scales) + jnp.sum(p**2, -1) / 2

        def leap(_, state):
            q, p = state
            q = q + 0.05 * p
            p = p - 0.1 * jax.grad(lambda q: potential(q, scales).sum())(q)
            return q + 0.05 * p, p

        end = lax.fori_loop(0, 16, leap, (q, p))
        return end[0], jnp.minimum(1, jnp.exp(energy(q, p) - energy(*end)))

    inputs = normal(1024, 128), normal(1024, 128), uniform(128, low=0.5, high=2.0)
    # The acceptance takes a difference of two energies near 150.
    return Program(propose, inputs, tolerance=3e-4)


def black_scholes(piece=identity):
    @piece
    def prices(spot, strike, years, volatility):
        spread, discounted = volatility * jnp.sqrt(years), strike * jnp.exp(-0.03 * years)
        d1 = jnp.log(spot / discounted) / spread + spread / 2
        call = spot * norm.cdf(d1) - discounted * norm.cdf(d1 - spread)
        return call, call - spot + discounted

    ranges = (50, 150), (50, 150), (0.1, 2), (0.1, 0.5)
    return Program(prices, tuple(uniform(1_000_000, low=low, high=high) for low, high in ranges))


def mandelbrot(piece=identity):
    @piece
    def iterate(x, y, count, real, imaginary):
        inside = x**2 + y**2 <= 4
        x, y = jnp.where(inside, x**2 - y**2 + real, x), jnp.where(inside, 2 * x * y + imaginary, y)
        return x, y, count + inside

    def escape_times(xs, ys):
        real, imaginary = jnp.meshgrid(xs, ys)
        state = real, imaginary, jnp.zeros(real.shape, jnp.int32)
        return lax.fori_loop(0, 32, lambda _, state: iterate(*state, real, imaginary), state)[2]

    axes = constant(np.linspace(-2, 1, 512)), constant(np.linspace(-1.5, 1.5, 512))
    return Program(escape_times, axes, outliers=1e-3)


def weighted_histogram(piece=identity):
    def radial_profile(points, values):
        radius = piece(lambda points: jnp.linalg.norm(points, axis=-1))(points)
        totals, _ = jnp.histogram(radius, 64, (0, 1), weights=values)
        return totals / jnp.maximum(jnp.histogram(radius, 64, (0, 1))[0], 1)

    # Rounding may move a point over an edge, into a bin of a few hundred.
    return Program(radial_profile, (uniform(400_000, 2), uniform(400_000)), tolerance=2e-3)


def power_iteration(piece=identity):
    @piece
    def normalise(v):
        length = jnp.linalg.norm(v)
        return v / length, length

    def dominant(matrix, v):
        return lax.scan(lambda v, _: normalise(matrix @ v), v, length=20)

    return Program(dominant, (uniform(1024, 1024), uniform(1024)))


def broadcast_product(piece=identity):
    @piece
    def product(a, b):
        return (a[:, :, None] * b).sum(1)

    return Program(product, (normal(256, 256),) * 2)


def large_cond(piece=identity):
    @piece
    def squash(x):
        return jax.nn.softmax(5 * jnp.tanh(x / 5))

    @piece
    def rescale(x):
        positive = jax.nn.softplus(x)
        return positive / positive.sum(-1, keepdims=True)

    def normalise(x, limit):
        return lax.cond(jnp.abs(x).max() > limit, squash, rescale, x)

    return Program(normalise, (normal(2048, 1024), constant(3.0)))


PROGRAMS = {
    builder.__name__: builder
    for builder in (
        sinkhorn_stored,
        sinkhorn_recomputed,
        k_means,
        gaussian_mixture,
        n_body,
        rk4_pendulums,
        hmc_leapfrog,
        black_scholes,
        mandelbrot,
        weighted_histogram,
        power_iteration,
        broadcast_product,
        large_cond,
    )
}
