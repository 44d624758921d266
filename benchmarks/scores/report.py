"""A table with a row for each case, and another row where `fuse` is also inside the gradient."""

from benchmarks.scores.contenders import INSIDE
from benchmarks.tables import markdown

TIMES = "x: the speed of fuse over the other's."
PEAKS = "Peak: the growth of a new process's peak memory in a call, less the results."
SHARES = "Temporaries are XLA's count. %: of the bytes of all the scores in float32."


def _share(count, case):
    return f"{count / 2**20:.1f} ({count / case.score_bytes:.1%})"


def _times(case, figures):
    ours = figures["fuse"].seconds
    cells = {f"{name} ms": f"{1e3 * own.seconds:.1f}" for name, own in figures.items()}
    rivals = [name for name in figures if name != "fuse"]
    return cells | {f"x {name}": f"{figures[name].seconds / ours:.2f}" for name in rivals}


def _peaks(case, figures):
    return {f"{name} peak MiB": _share(own.peak_bytes, case) for name, own in figures.items()}


def _row(name, case, figures, ours, columns):
    shown = {key: own for key, own in figures.items() if key != INSIDE} | {"fuse": figures[ours]}
    return {
        "Case": f"{name}, as {ours}" if ours == INSIDE else name,
        "Operands": ", ".join(dict.fromkeys(str(list(x.shape)) for x in case.inputs[:2])),
        **columns(case, shown),
        **{
            f"{key} temporaries MiB": _share(shown[key].temporary_bytes, case)
            for key in ("jit", "fuse")
        },
    }


def _rows(cases, measured, columns):
    return [
        _row(name, cases[name], figures, ours, columns)
        for name, figures in measured.items()
        for ours in ("fuse", INSIDE)
        if ours in figures
    ]


def summary(cases, measured):
    """Only the speeds and the temporaries."""
    rows = _rows(cases, measured, _times)
    rivals = [key for key in rows[0] if key.startswith("x ")]
    body = [
        [
            *(row[key] for key in ("Case", "fuse ms", *rivals)),
            " / ".join(row[f"{key} temporaries MiB"].split()[0] for key in ("fuse", "jit")),
        ]
        for row in rows
    ]
    return markdown(["Case", "ms", *rivals, "MiB, `fuse` / `jit`"], body)


def table(cases, measured, peak=False):
    rows = _rows(cases, measured, _peaks if peak else _times)
    body = markdown(list(rows[0]), [list(row.values()) for row in rows])
    return f"{PEAKS if peak else TIMES}\n{SHARES}\n\n{body}"
