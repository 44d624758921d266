"""Grids whose points read their neighbours, in each of the usual spellings."""

import jax.numpy as jnp
from jax import lax

from benchmarks.programs.program import Program, identity, normal


def periodic_laplacian(u):
    neighbours = sum(jnp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (1, -1))
    return neighbours - 2 * u.ndim * u


def neighbour_sum(u):
    """For the interior of a grid."""
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def diffuse(u):
    return u + 0.2 * periodic_laplacian(u)


def heat_roll(piece=identity):
    def solve(u):
        return lax.fori_loop(0, 20, lambda _, u: piece(diffuse)(u), u)

    return Program(solve, (normal(512, 512),))


def heat_pad(piece=identity):
    @piece
    def step(u):
        return u + 0.2 * (neighbour_sum(jnp.pad(u, 1, mode="edge")) - 4 * u)

    def solve(u):
        return lax.scan(lambda u, _: (step(u), jnp.mean(u**2)), u, length=20)

    return Program(solve, (normal(512, 512),))


def jacobi_at(piece=identity):
    @piece
    def sweep(u, source):
        return u.at[1:-1, 1:-1].set(0.25 * (neighbour_sum(u) + source[1:-1, 1:-1]))

    def solve(u, source):
        return lax.fori_loop(0, 20, lambda _, u: sweep(u, source), u)

    return Program(solve, (normal(512, 512),) * 2)


def three_stencil_steps(piece=identity):
    def advance(u):
        for _ in range(3):
            u = piece(diffuse)(u)
        return u

    return Program(advance, (normal(1024, 1024),))


def hyperdiffusion(piece=identity):
    def step(u):
        laplacian = piece(periodic_laplacian)
        return u - 0.005 * laplacian(laplacian(u))

    return Program(step, (normal(72, 72, 64),))


def conjugate_gradients(piece=identity):
    @piece
    def operator(u):
        return 4.1 * u - neighbour_sum(jnp.pad(u, 1))

    @piece
    def advance(x, r, p, ap, squared):
        alpha = squared / jnp.sum(p * ap)
        x, r = x + alpha * p, r - alpha * ap
        new = jnp.sum(r * r)
        return x, r, r + new / squared * p, new

    def solve(b):
        def body(state):
            x, r, p, squared = state
            return advance(x, r, p, operator(p), squared)

        initial = jnp.sum(b * b)
        state = jnp.zeros_like(b), b, b, initial
        return lax.while_loop(lambda state: state[3] > 1e-11 * initial, body, state)[0]

    return Program(solve, (normal(256, 256),))


PROGRAMS = {
    builder.__name__: builder
    for builder in (
        heat_roll,
        heat_pad,
        jacobi_at,
        three_stencil_steps,
        hyperdiffusion,
        conjugate_gradients,
    )
}
