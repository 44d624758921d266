"""A row for each program, and the programs that miss a target."""

import statistics

from benchmarks.programs import FAMILIES
from benchmarks.tables import markdown, spread


def speed(figures, name, over="jit"):
    return figures[over].seconds / figures[name].seconds


def mebibytes(figures, name):
    return figures[name].temporary_bytes / 2**20


def allowed_bytes(under_jit):
    """The temporaries that meet the target. A kernel's partial sums need a little where XLA has
    none, as it does not count what its library calls use.
    """
    return 1.1 * under_jit + 2**15


COLUMNS = {
    "jit ms": lambda f: f"{1000 * f['jit'].seconds:.2f}",
    "whole x": lambda f: f"{speed(f, 'whole'):.2f}",
    "hand x": lambda f: f"{speed(f, 'by hand'):.2f}",
    "jit MiB": lambda f: f"{mebibytes(f, 'jit'):.3f}",
    "whole MiB": lambda f: f"{mebibytes(f, 'whole'):.3f}",
    "hand MiB": lambda f: f"{mebibytes(f, 'by hand'):.3f}",
    "jit s": lambda f: f"{f['jit'].compile_seconds:.2f}",
    "whole s": lambda f: f"{f['whole'].compile_seconds:.2f}",
    "kernels": lambda f: str(f["whole"].kernels),
}
LEGEND = "x: speed over jit's. MiB: temporaries. s: time to trace, lower and compile."
MISSES = {
    "Under 0.95 of jit's speed": lambda f: speed(f, "whole") < 0.95,
    "Over 1.1 times jit's temporaries and 32 KiB": lambda f: (
        f["whole"].temporary_bytes > allowed_bytes(f["jit"].temporary_bytes)
    ),
    "More than 10% behind by hand": lambda f: speed(f, "whole", over="by hand") < 0.9,
}


def _line(name, cells):
    return f"{name:22}" + "".join(f"{cell:>10}" for cell in cells)


def header():
    return f"{LEGEND}\n\n{_line('program', COLUMNS)}"


def row(name, figures):
    return _line(name, [cell(figures) for cell in COLUMNS.values()])


def _family(title, group):
    def total(figure):
        ours, plain = (sum(getattr(f[name], figure) for f in group) for name in ("whole", "jit"))
        return f"{ours / plain:.2f}" if plain else ""

    speeds = spread([speed(figures, "whole") for figures in group])
    return [title, str(len(group)), speeds, total("temporary_bytes"), total("compile_seconds")]


def families(measured):
    rows = [
        _family(title, group)
        for title, names in (FAMILIES | {"All": measured}).items()
        if (group := [measured[name] for name in names if name in measured])
    ]
    return markdown(["Programs", "Count", "Speed", "Temporaries", "Time to compile"], rows)


def summary(measured):
    whole, by_hand = (
        statistics.geometric_mean(speed(figures, name) for figures in measured.values())
        for name in ("whole", "by hand")
    )
    lines = [f"Geometric mean of {len(measured)} speeds: whole {whole:.2f}, by hand {by_hand:.2f}"]
    for title, misses in MISSES.items():
        names = [name for name, figures in measured.items() if misses(figures)]
        lines.append(f"{title}: {', '.join(names) or 'none'}")
    return "\n".join(lines)
