"""One case of the suite, and its data."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.reference import pieces


@dataclasses.dataclass(frozen=True)
class Case:
    """One job on one set of operands, each a (shape, dtype).

    `targets` holds the least ratio of another's time to ours, for "floor", "jnp", the best of the
    "peers", a peer or one of our own `rivals` by name, or the "unfused" function under jit. Ours
    runs under jit too, unless it is `alone`. With `reuse`, results are written into the buffers of
    the last call. `derive` turns random operands into the real ones. If some are `trained`, the
    last is a cotangent, and their gradients are timed too. It may name the only `peers` to run.
    """

    group: str
    label: str
    operands: list
    ours: Callable
    reference: Callable
    formula: Callable | None
    targets: dict
    onnx: list | None = None
    qwix: dict | None = None
    format: dict | None = None
    exact: bool = True
    alone: bool = False
    reuse: bool = False
    mapped: bool = False
    trained: int = 0
    rivals: dict = dataclasses.field(default_factory=dict)
    peers: tuple | None = None
    derive: Callable = lambda *operands: operands

    @property
    def name(self):
        shape, dtype = self.operands[0]
        words = self.label, dtype, str(list(shape)), "vmap" * self.mapped, "out=" * self.reuse
        return " ".join(filter(None, words))


def sample(rng, shape, dtype):
    """Random data that repeats with a long prime period, which is quicker to make."""
    period = min(1_000_003, int(np.prod(shape)))
    if dtype == "bool":  # false until near the end, or NumPy would stop reading early
        values = np.zeros(shape, bool)
        values.flat[-256:] = rng.random(min(values.size, 256)) < 0.5
        return values
    if np.dtype(dtype).kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, period, dtype)
    elif len(shape) == 1:
        values = rng.uniform(0.5, 1.5, period)
    else:
        values = 3 * rng.standard_normal(period, np.float32)
    return np.resize(values.astype(dtype), shape)


def transformed(case, function):
    if case.trained:
        return pieces.with_gradients(function, case.trained)
    return jax.vmap(function) if case.mapped else function
