"""Check the contenders of one case against float64, and find their times or their peak memory."""

import dataclasses

import jax
import numpy as np

from benchmarks import memory, timing
from benchmarks.pairs import measure as pairs
from benchmarks.pairs.measure import Mismatch
from benchmarks.programs.measure import allowed_error
from benchmarks.reference.pieces import in_float64
from benchmarks.scores.contenders import CONTENDERS, in_numpy
from benchmarks.scores.problems import cases

# Where every call takes longer than this, in seconds, no untimed call comes before a sample.
LONG = 0.15


@dataclasses.dataclass(frozen=True)
class Figures:
    """Only XLA counts temporaries. A run finds either the `seconds` or the `peak_bytes`."""

    temporary_bytes: int | None
    seconds: float | None = None
    peak_bytes: int | None = None


def reference(case, arguments):
    """The results in float64, for one item of a batch at a time, so that the scores fit."""
    whole = case.exact or case.function

    def by_items(*operands):
        one = jax.checkpoint(lambda item: whole(*(x[None] for x in item))[0])
        return jax.lax.map(one, operands)

    return in_float64(case.transformed(by_items if case.batched else whole), *arguments)


def check(name, results, expected, case, arguments):
    if np.issubdtype(expected[0].dtype, np.integer):
        return pairs.check(name, results, expected, [np.asarray(x, float) for x in arguments])
    if [x.shape for x in results] != [x.shape for x in expected]:
        raise Mismatch(f"{name}: the results have other shapes than float64's")
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        excess = np.max(
            abs(result.astype(float) - wanted) / allowed_error(wanted, 0, case.tolerance)
        )
        if not excess <= 1:  # This way round, a NaN is wrong.
            raise Mismatch(f"{name}: result {number} has {excess:.3g} times the allowed error")


def times(case_name, quick, names, rounds):
    """The `Figures` of each contender, from interleaved rounds."""
    case = cases(quick)[case_name]
    arguments = case.arguments()
    expected = reference(case, arguments)
    ways, first = {name: CONTENDERS[name](case, arguments) for name in names}, {}
    timing.release_freed_memory()
    for name, way in ways.items():
        first[name], results = timing.timed(way.call)
        check(name, list(map(in_numpy, results)), expected, case, arguments)
    calls = {name: way.call for name, way in ways.items()}
    seconds = timing.race(calls, rounds, warm=min(first.values()) < LONG)
    return {name: Figures(way.temporary_bytes, seconds[name]) for name, way in ways.items()}


def _first_call(case_name, quick, name):
    """A later call would miss any scratch that a kernel keeps. So it is a small case that loads
    the code and starts the threads.
    """
    small, case = cases(quick=True)[case_name], cases(quick)[case_name]
    jax.block_until_ready(CONTENDERS[name](small, small.arguments()).call())
    way = CONTENDERS[name](case, jax.block_until_ready(case.arguments()))
    growth, _, results = memory.peak_growth(way.call)
    beyond = max(growth - sum(result.nbytes for result in results), memory.LEAST_BYTES)
    return Figures(way.temporary_bytes, peak_bytes=beyond), list(map(in_numpy, results))


def peaks(case_name, quick, names):
    """The `Figures` of each contender, each from a new process. The results' bytes do not count."""
    case, figures = cases(quick)[case_name], {}
    arguments = case.arguments()
    expected = reference(case, arguments)
    timing.release_freed_memory()
    for name in names:
        figures[name], results = memory.in_a_new_process(_first_call, case_name, quick, name)
        check(name, results, expected, case, arguments)
    return figures
