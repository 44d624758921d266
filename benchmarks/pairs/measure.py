"""Check the contenders of one case against float64, and time them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.pairs.contenders import CONTENDERS, MEMORY_BUDGET

TOLERANCE = 2e-4
# A call that takes over `SLOW` seconds is timed in only so many rounds.
SLOW, SLOW_ROUNDS = 0.5, 2
# One that takes more seconds or temporaries than these is timed only as it is checked, if that
# does not compile it too.
HOPELESS_SECONDS, HOPELESS_BYTES = 10, MEMORY_BUDGET / 4
# The reference of a problem that is not row-wise holds all the pairs at once.
MOST_POINTS = int((MEMORY_BUDGET / 128) ** 0.5)


class Mismatch(Exception):
    """A contender's results are not those of the reference."""


@dataclasses.dataclass(frozen=True)
class Figures:
    """It has no `seconds` if its temporaries are over the budget."""

    seconds: float | None
    temporary_bytes: int | None


def reference(case, arguments):
    """The results in float64, a row at a time where the problem allows it."""
    whole = case.problem.function

    def by_rows(x, *others):
        one = jax.checkpoint(lambda row: whole(row[None], *others)[0])
        return jax.lax.map(one, x)

    with jax.enable_x64(True):
        function = jax.jit(case.transformed(by_rows if case.problem.rowwise else whole))
        results = function(*(jnp.asarray(x, jnp.float64) for x in arguments))
        return [np.asarray(result) for result in results]


def _distances(indices, x, y):
    """Rounding may decide between two neighbours, so an index is judged by its distance."""
    found = np.linalg.norm(x - y.take(indices, axis=0, mode="clip"), axis=1)
    return np.where((indices >= 0) & (indices < len(y)), found, np.inf)


def check(name, results, expected, arguments):
    results = [np.asarray(result) for result in results]
    if [result.shape for result in results] != [wanted.shape for wanted in expected]:
        raise Mismatch(f"{name}: the results have other shapes than the reference's")
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if np.issubdtype(wanted.dtype, np.integer):
            result, wanted = _distances(result, *arguments), _distances(wanted, *arguments)
        # A few close pairs have huge forces, so a mean would allow the others any error.
        allowed = TOLERANCE * (np.abs(wanted) + np.quantile(np.abs(wanted), 0.9))
        error = np.abs(result - wanted)
        if wrong := np.count_nonzero(~(error <= allowed)):  # This way round, a NaN is wrong.
            raise Mismatch(
                f"{name}: result {number} differs from float64's in {wrong} of {wanted.size}"
                f" elements, by up to {error.max():.3g}"
            )


def _is_hopeless(way, seconds):
    compiled = way.temporary_bytes is not None
    return compiled and (seconds > HOPELESS_SECONDS or way.temporary_bytes > HOPELESS_BYTES)


def _worth_another_round(samples):
    """A race needs a runner, so the fastest stays even if it is slow."""
    running = [
        way for way, times in samples.items() if len(times) < SLOW_ROUNDS or min(times) < SLOW
    ]
    return running or [min(samples, key=lambda way: min(samples[way]))]


def measure(case, names, points, rounds):
    """The `Figures` of each contender that has a form of the case. Its fastest way counts."""
    arguments = case.arguments(points)
    expected = reference(case, arguments)
    ways = {name: own for name in names if (own := CONTENDERS[name](case, arguments))}
    calls, seconds = {}, {}
    for name, own in ways.items():
        for way in own:
            if (way.temporary_bytes or 0) > MEMORY_BUDGET:
                continue
            timing.release_freed_memory()
            first, results = timing.timed(way.call)
            check(name, results, expected, arguments)
            if _is_hopeless(way, first):
                seconds[name] = first
            else:
                calls.setdefault(name, []).append(way.call)
    if calls:
        seconds |= timing.race(calls, rounds, goes_on=_worth_another_round)
    return {name: Figures(seconds.get(name), own[0].temporary_bytes) for name, own in ways.items()}
