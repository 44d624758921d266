"""A table with a row for each case, and one of the geometric means and the worst cases."""

from benchmarks.pairs.contenders import PEERS
from benchmarks.tables import markdown, spread

LEGEND = (
    "x: the speed of fuse over the other's. MiB: temporaries.\n"
    "-: it has no form of the problem. memory: not run, as its temporaries are over the budget."
)
GROUPS = {
    "Up to 8 dimensions, forward": lambda case: case.dimensions <= 8 and not case.gradients,
    "Up to 8 dimensions, with gradients": lambda case: case.dimensions <= 8 and case.gradients,
    "64 dimensions, forward": lambda case: case.dimensions == 64 and not case.gradients,
    "64 dimensions, with gradients": lambda case: case.dimensions == 64 and case.gradients,
}
RIVALS = {"x jit": ["jit"], "x best peer": list(PEERS)}


def speed(figures, rivals):
    """That of `fuse` over the fastest of the rivals, or None if either side did not run."""
    times = [figures[name].seconds for name in rivals if name in figures and figures[name].seconds]
    return min(times) / figures["fuse"].seconds if times and figures["fuse"].seconds else None


def _milliseconds(figures, name):
    if name not in figures:
        return "-"
    return f"{1e3 * figures[name].seconds:.2f}" if figures[name].seconds else "memory"


def table(measured, names):
    header = ["Case", *(f"{name} ms" for name in names), *RIVALS, "jit MiB", "fuse MiB"]
    rows = [
        [
            case.name,
            *(_milliseconds(figures, name) for name in names),
            *(f"{x:.2f}" if (x := speed(figures, own)) else "-" for own in RIVALS.values()),
            *(f"{figures[name].temporary_bytes / 2**20:.2f}" for name in ("jit", "fuse")),
        ]
        for case, figures in measured.items()
    ]
    return markdown(header, rows)


def _mean(group, rivals):
    if not (speeds := [x for figures in group if (x := speed(figures, rivals))]):
        return "-"
    count = f", in {len(speeds)}" if len(speeds) < len(group) else ""
    return f"{spread(speeds)}{count}"


def summary(measured):
    rows = [
        [title, str(len(group)), *(_mean(group, rivals) for rivals in RIVALS.values())]
        for title, belongs in GROUPS.items()
        if (group := [figures for case, figures in measured.items() if belongs(case)])
    ]
    return markdown(["Problems", "Cases", *RIVALS], rows)
