"""The kind of case in gpu_check.py whose intermediate is made in blocks of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

import jax_ops as ops
from benchmarks.gpu import offline
from benchmarks.reference import pieces

_NEIGHBOURS, _ROWS_VERIFIED = 8, 64


def _neighbours(x, y):
    squares = (x * x).sum(1, keepdims=True) - 2 * x @ y.T + (y * y).sum(1)
    return lax.top_k(-squares, _NEIGHBOURS)[0]


def _attention(q, k, v):
    scores = jnp.einsum("qhd,khd->hqk", q, k) / 8
    weights = jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), scores, -jnp.inf))
    return (jnp.einsum("hqk,khd->qhd", weights, v) ** 2).mean()


def _cross_entropy(x, w):
    labels = jnp.arange(len(x))[:, None] * 7 % len(w)
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w.T / 32), labels, -1).mean()


def _squares(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def _soft_minimum(x, y):
    return logsumexp(-_squares(x, y), 1).mean()


def _chamfer(x, y):
    distances = jnp.sqrt(_squares(x, y) + 0.01)
    return distances.min(0).mean() + distances.min(1).mean()


class _Program(NamedTuple):
    """Each of the `operands` has a case's rows, and then a shape of its own."""

    function: Callable
    operands: tuple[tuple[int, ...], ...]
    gradients: bool = True


PROGRAMS = {
    "neighbours": _Program(_neighbours, ((64,),) * 2, gradients=False),
    "attention": _Program(_attention, ((16, 64),) * 3),
    "cross_entropy": _Program(_cross_entropy, ((1024,),) * 2),
    "soft_minimum": _Program(_soft_minimum, ((3,),) * 2),
    "chamfer": _Program(_chamfer, ((3,),) * 2),
}


@dataclass(frozen=True)
class Blocks:
    """One of `PROGRAMS`. It has no kernel, so in place of one it runs with "xla"."""

    name: str
    rows: int
    max_temporary: int | None = None

    by_row, dtype = False, "float32"

    def __str__(self):
        limit = f" of {self.max_temporary:,} bytes" if self.max_temporary else ""
        gradient = " and its gradient" * PROGRAMS[self.name].gradients
        return f"{self.name}{gradient} of {list(self.shape)} in blocks{limit}"

    @property
    def shape(self):
        return self.specs()[0].shape

    def specs(self):
        shapes = PROGRAMS[self.name].operands
        return [offline.spec((self.rows, *shape), self.dtype) for shape in shapes]

    def inputs(self, rng):
        return [rng.standard_normal(x.shape, np.float32) for x in self.specs()]

    def ours(self, implementation):
        name = "xla" if implementation and self.max_temporary else None
        return ops.fuse(self.peer(jnp), implementation=name, max_temporary=self.max_temporary)

    def peer(self, _):
        function, operands, gradients = PROGRAMS[self.name]
        whole = jax.value_and_grad(function, range(len(operands))) if gradients else function
        # A GPU would otherwise multiply with 10 bits.
        return jax.default_matmul_precision("highest")(whole)

    def verify(self, results, x, *others):
        if not PROGRAMS[self.name].gradients:
            rows = np.linspace(0, self.rows - 1, _ROWS_VERIFIED, dtype=int)
            results, x = [result[rows] for result in results], x[rows]
        pieces.assert_near(results, pieces.in_float64(self.peer(jnp), x, *others))
