"""Choosing back ends by timing them on the user's own device."""

import math
import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._chips.call import describe
from jax_ops._errors import UnsupportedError
from jax_ops._executor import arrays, executable
from jax_ops._executor.executable import Executable
from jax_ops._executor.trace import Trace
from jax_ops._kernels import x64
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.dispatch.routing import Route
from jax_ops._kernels.formats import CODES

# A race lasts at least this many rounds and this many seconds.
_ROUNDS, _SECONDS = 5, 0.02
# The share of codes that may lie next to a tie, and so differ by one step.
_NEAR_TIES = 0.01


@dataclass(frozen=True)
class Trial:
    change: str
    outcome: str


def tune(trace: Trace, args: tuple[Any, ...]) -> tuple[Executable, tuple[Trial, ...]]:
    """The fastest executable that agrees with XLA, found by changing one route at a time.

    The whole function is timed, because a kernel also changes what XLA can fuse around it.
    """
    best = executable.allocating(trace, lambda route: "xla" if "xla" in route.eligible else None)
    if all(len(route.eligible) == 1 for route in best.routes):
        return best, ()
    if not all(s.is_fully_addressable for s in jax.tree.leaves(best.compiled.output_shardings)):
        raise UnsupportedError(
            "plan: autotune cannot span processes, which might each choose differently. "
            "Tune one shard, and name the winner with implementation=."
        )
    trials: list[Trial] = []
    tried: set[tuple[Route, Backend]] = set()
    with x64.mode(trace.wide):
        data = _data(trace, args)
        reference = jax.block_until_ready(best.compiled(*data))
        # A change can bring new routes with it: those inside a `fuse` that runs step by step.
        while untried := [
            (route, backend)
            for route in best.routes
            for backend in route.eligible
            if backend != route.backend and (route, backend) not in tried
        ]:
            route, backend = untried[0]
            choices = {r: r.backend for r in best.routes} | {route: backend}
            best, outcome = _challenge(trace, best, choices, data, reference)
            change = f"{route.operator}({describe(route.operands)}) on {backend}"
            trials.append(Trial(change, outcome))
            tried |= {(route, backend), (route, route.backend)}
    return best, tuple(trials)


def _challenge(
    trace: Trace, best: Executable, choices: dict[Route, Backend], data: Any, reference: Any
) -> tuple[Executable, str]:
    """The better of `best` and the executable with `choices`, and why."""
    try:
        rival = executable.allocating(trace, choices.get)
        results = jax.block_until_ready(rival.compiled(*data))
    except Exception as error:  # A kernel may fail in any way on a GPU that it has never met.
        return best, f"dropped: {type(error).__name__}: {error}".splitlines()[0]
    if not all(map(_agrees, jax.tree.leaves(results), jax.tree.leaves(reference))):
        return best, "dropped: disagrees with XLA"
    before, after = _race([best, rival], data)
    times = f"{after * 1e6:,.0f} us against {before * 1e6:,.0f} us"
    return (rival, f"kept: {times}") if after < before else (best, f"slower: {times}")


def _race(entrants: list[Executable], data: Any) -> list[float]:
    """The best time of each. They take turns, so that a busy moment hits them alike."""
    times = [math.inf] * len(entrants)
    rounds, deadline = 0, time.perf_counter() + _SECONDS
    while rounds < _ROUNDS or time.perf_counter() < deadline:
        for position, entrant in enumerate(entrants):
            start = time.perf_counter()
            jax.block_until_ready(entrant.compiled(*data))
            times[position] = min(times[position], time.perf_counter() - start)
        rounds += 1
    return times


def _data(trace: Trace, args: tuple[Any, ...]) -> Any:
    """The arguments on their devices, with seeded random values in place of specs."""
    rng = np.random.default_rng(0)

    def fill(spec: Any, x: Any) -> jax.Array:
        if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
            if _is_key(spec):
                x = jnp.zeros(spec.shape, spec.dtype)
            elif jnp.issubdtype(spec.dtype, jnp.inexact):
                x = rng.standard_normal(spec.shape, np.float32).astype(spec.dtype)
            else:
                x = rng.integers(0, 2 if spec.dtype == bool else 100, spec.shape).astype(spec.dtype)
        x = np.asarray(x, spec.dtype) if arrays.is_number(x) else arrays.as_array("plan", x)
        return jax.device_put(x, spec.sharding)

    return jax.tree.map(fill, trace.inputs, args)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _agrees(result: Any, reference: Any) -> bool:
    """Whether two results differ by no more than sums in another order and GPU division explain."""
    if _is_key(reference):
        return bool((result == reference).all())
    dtype = reference.dtype
    got, want = np.asarray(result), np.asarray(reference)
    if not jnp.issubdtype(dtype, jnp.inexact) and dtype not in CODES:
        return np.array_equal(got, want)
    if dtype.itemsize < 4:
        got, want = got.astype(np.float32), want.astype(np.float32)
    if dtype in CODES:
        if jnp.issubdtype(dtype, jnp.integer):
            relative, step = 0.0, 1.0
        else:
            relative, step = float(jnp.finfo(dtype).eps), float(jnp.finfo(dtype).smallest_subnormal)
        differing = np.count_nonzero(~np.isclose(got, want, 0, 0, equal_nan=True))
        few = differing <= _NEAR_TIES * want.size
        return bool(few) and np.allclose(got, want, relative, step, equal_nan=True)
    # 16-bit results were float32 until their last rounding.
    tolerance = float(jnp.finfo(dtype).eps) * (1 if dtype.itemsize == 2 else 64)
    magnitudes = np.abs(want[np.isfinite(want)])
    typical = float(np.median(magnitudes)) if magnitudes.size else 0.0
    return np.allclose(got, want, tolerance, tolerance * typical, equal_nan=True)
