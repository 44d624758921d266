"""Time and memory against the number of points, each figure from a new process. It needs Linux."""

import dataclasses
import sys

import jax

from benchmarks import memory, timing
from benchmarks.pairs import measure
from benchmarks.pairs.contenders import CONTENDERS, MEMORY_BUDGET
from benchmarks.pairs.problems import CASES
from benchmarks.tables import markdown

CASE = CASES["soft_minimum 3d forward"]  # the README's example
SIZES = (1000, 2500, 6300, 16_000, 40_000, 100_000)
CHECKED_ROWS = 64
# A call that takes longer than this, in seconds, is timed once.
LONG = 2
COLOURS = {"fuse": "C0", "jit": "C1", "pykeops": "C2", "torch.compile": "C3", "ott": "C4"}


@dataclasses.dataclass(frozen=True)
class Cost:
    seconds: float
    bytes: int


def _check_first_rows(name, results, arguments):
    x, *others = arguments
    few = [x[:CHECKED_ROWS], *others]
    measure.check(name, [results[0][:CHECKED_ROWS]], measure.reference(CASE, few), few)


def _cost_of(call, rounds):
    growth, seconds = memory.peak_growth(call)[:2]
    if seconds < LONG:
        seconds = timing.race({"": call}, rounds, warm=seconds < measure.SLOW)[""]
    return Cost(seconds, max(growth, memory.LEAST_BYTES))


def cost(name, points, rounds):
    """That of the fastest way. Its first call compiles, so the second gives the peak's growth."""
    arguments, costs = CASE.arguments(points), []
    for way in CONTENDERS[name](CASE, arguments):
        timing.release_freed_memory()
        _check_first_rows(name, jax.block_until_ready(way.call()), arguments)
        costs.append(_cost_of(way.call, rounds))
    return min(costs, key=lambda cost: cost.seconds)


def curve(name, sizes, rounds, most_seconds):
    """The `Cost` at each size, up to one at which quadratic growth would exceed a budget."""
    costs = {}
    for points in sizes:
        if costs:
            last, factor = costs[max(costs)], (points / max(costs)) ** 2
            if factor * last.seconds > most_seconds or factor * last.bytes > MEMORY_BUDGET:
                break
        print(f"{name}, {points:,} points", file=sys.stderr, flush=True)
        costs[points] = memory.in_a_new_process(cost, name, points, rounds)
    return costs


def table(curves):
    def cell(cost):
        return f"{1e3 * cost.seconds:.1f} ms, {cost.bytes / 2**20:.1f} MiB" if cost else "-"

    rows = [
        [f"{points:,}", *(cell(costs.get(points)) for costs in curves.values())]
        for points in sorted(set().union(*curves.values()))
    ]
    return markdown(["Points", *curves], rows)


def draw(path, curves):
    from matplotlib.figure import Figure

    figure = Figure((8, 3.8), layout="constrained")
    panels = {
        "seconds": lambda cost: cost.seconds,
        "growth of peak memory, MiB": lambda cost: cost.bytes / 2**20,
    }
    for axes, (label, height) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, costs in curves.items():
            heights = [height(cost) for cost in costs.values()]
            style = (
                {"lw": 3.5, "markersize": 7}
                if name in ("jit", "fuse")
                else {"lw": 1, "markersize": 3}
            )
            axes.loglog(list(costs), heights, "o-", color=COLOURS[name], label=name, **style)
        axes.set(xlabel="points in each cloud", ylabel=label)
        axes.grid(alpha=0.3)
    figure.legend(handles=axes.lines, loc="outside upper right", ncols=len(curves), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
