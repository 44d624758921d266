"""The problems, in plain jnp as users write them, and their operands."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from benchmarks.reference.pieces import with_gradients

# No squared distance is over 3, so no exponential is subnormal, which would slow only some peers.
EPS = 0.05
LENGTH = 0.2


def gaussian_sum(x, y):
    return jnp.exp(-((x[:, None] - y) ** 2).sum(-1) / EPS).sum(1)


def kernel_product(x, y, v):
    return jnp.exp(-((x[:, None] - y) ** 2).sum(-1) / EPS) @ v


def soft_minimum(x, y, g):
    return logsumexp(g - ((x[:, None] - y) ** 2).sum(-1) / EPS, 1)


def nearest_neighbour(x, y):
    return ((x[:, None] - y) ** 2).sum(-1).argmin(1)


def chamfer(x, y):
    squares = ((x[:, None] - y) ** 2).sum(-1)
    return squares.min(1).mean() + squares.min(0).mean()


def gravity(x, mass):
    apart = x - x[:, None]
    squares = jnp.where(jnp.eye(len(x), dtype=bool), jnp.inf, (apart**2).sum(-1))
    return mass[:, None] * ((mass * squares**-1.5)[..., None] * apart).sum(1)


def coulomb(x, charge):
    itself = jnp.eye(len(x), dtype=bool)
    # The norm has no gradient at zero.
    distances = jnp.linalg.norm(jnp.where(itself[..., None], 1, x[:, None] - x), axis=-1)
    return jnp.where(itself, 0, charge[:, None] * charge / distances).sum() / 2


def matern(x, y, weights):
    def kernel(a, b):
        r = 3**0.5 / LENGTH * jnp.sqrt(jnp.sum((a - b) ** 2))
        return (1 + r) * jnp.exp(-r)

    return jax.vmap(lambda a: jax.vmap(lambda b: kernel(a, b))(y))(x) @ weights


OPERANDS = {
    "points": lambda rng, n, dimensions: rng.random((n, dimensions)) * (3 / dimensions) ** 0.5,
    "columns": lambda rng, n, _: rng.standard_normal((n, 4)),
    "signed": lambda rng, n, _: rng.standard_normal(n),
    "positive": lambda rng, n, _: rng.uniform(0.5, 1.5, n),
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """It is `rowwise` if each row of the result reads only that row of the first operand."""

    function: Callable
    operands: tuple[str, ...]
    dimensions: tuple[int, ...] = (3,)
    rowwise: bool = True
    differentiable: bool = True

    @property
    def name(self):
        return self.function.__name__


# KeOps takes ten seconds to compile each formula and each of its gradients, for each dimension.
# So only three problems have all the dimensions.
PROBLEMS = (
    Problem(gaussian_sum, ("points", "points")),
    Problem(kernel_product, ("points", "points", "columns"), (3, 8, 64)),
    Problem(soft_minimum, ("points", "points", "signed"), (3, 8, 64)),
    Problem(nearest_neighbour, ("points", "points"), (3, 8, 64), differentiable=False),
    Problem(chamfer, ("points", "points"), rowwise=False),
    Problem(gravity, ("points", "positive"), rowwise=False),
    Problem(coulomb, ("points", "positive"), rowwise=False),
    Problem(matern, ("points", "points", "signed")),
)


@dataclasses.dataclass(frozen=True)
class Case:
    """With `gradients`, the value is followed by the gradient of each operand."""

    problem: Problem
    dimensions: int
    gradients: bool

    @property
    def name(self):
        return f"{self.problem.name} {self.dimensions}d {'grad' if self.gradients else 'forward'}"

    def arguments(self, points):
        """The operands in NumPy's float32. With `gradients`, the value's cotangent is last."""
        rng = np.random.default_rng(0)
        arrays = [OPERANDS[kind](rng, points, self.dimensions) for kind in self.problem.operands]
        if self.gradients:
            arrays.append(
                rng.uniform(0.5, 1.5, jax.eval_shape(self.problem.function, *arrays).shape)
            )
        return [np.asarray(array, np.float32) for array in arrays]

    def transformed(self, function):
        """A JAX function of the operands, as one from the `arguments` to a tuple of results."""
        if self.gradients:
            return with_gradients(function, len(self.problem.operands))
        return lambda *operands: (function(*operands),)


CASES = {
    case.name: case
    for problem in PROBLEMS
    for dimensions in problem.dimensions
    for gradients in (False, True)[: 1 + problem.differentiable]
    for case in [Case(problem, dimensions, gradients)]
}
