"""Write the tables and plots of docs/performance.md from what the benchmarks left in a folder."""

import argparse
import json
import re
import sys
from pathlib import Path

from benchmarks import matmul
from benchmarks.llama import __main__ as llama
from benchmarks.suite import report
from benchmarks.tables import markdown

GROUPS = {
    "fuse": "`fuse`, 16 to 8192 rows",
    "training": "`fuse` with gradients, and gates and rotations",
    "formats": "`dynamic_quantize` and `fake_quantize` in each format",
    "quantize": "`dynamic_quantize` to 8 bits",
    "reduce": "`reduce_max`, each dtype and pattern of axes",
    "argmax": "`reduce_argmax`",
    "elementwise": "Element-wise operators, called alone",
    "prefill": "`reduce_max` and `dynamic_quantize`, 256 rows or more",
    "decode": "`reduce_max` and `dynamic_quantize`, 1 and 16 rows",
    "softmax": "A softmax on `reduce_max`, outside `fuse`",
}
BEHIND = 1 / 1.05


def _of(records, group):
    return [record for record in records if record["group"] == group]


def allocators(kept, default):
    by_name = {record["name"]: record for record in kept}
    header = ["Case", "Kept: ms", "x jnp", "x best peer", "Default, in turns: ms", "x jnp"]

    def cells(record, *others):
        ratios = (f"{report.ratio(record, other):.1f}" for other in others)
        return f"{1e3 * record['seconds']['ours']:.1f}", *ratios

    rows = [
        [r["name"], *cells(by_name[r["name"]], "jnp", "peers"), *cells(r, "jnp")] for r in default
    ]
    return markdown(header, rows)


def summary(records):
    header = ["Work", "Cases", "Of the floor", "x jnp", "x best peer"]
    rows = [
        [title, str(len(own)), *(report.spread(own, other) for other in ("floor", "jnp", "peers"))]
        for group, title in GROUPS.items()
        if (own := _of(records, group))
    ]
    return markdown(header, rows)


def losses(records):
    """For each group, how many cases a peer wins by 5%, and the worst of them."""
    rows = []
    for group, title in GROUPS.items():
        if lost := [r for r in _of(records, group) if (report.ratio(r, "peers") or 1) < BEHIND]:
            worst = min(lost, key=lambda record: report.ratio(record, "peers"))
            against = f"{report.ratio(worst, 'peers'):.2f} x {report.best_peer(worst)}"
            rows.append(
                [title, f"{len(lost)} of {len(_of(records, group))}", worst["name"], against]
            )
    return markdown(["Work", "Lost", "The worst case", "Its speed"], rows)


def _bars(path, label, series):
    """`series` maps each kind of bar to its length in each row."""
    from matplotlib.figure import Figure

    rows = list(next(iter(series.values())))
    figure = Figure((8, 1 + len(rows) * (0.15 + 0.1 * len(series))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(series)
    colours = {"jax_ops": "C0", "jnp": "C1", "best other peer": "C7", "floor": "lightgray"}
    for i, (name, lengths) in enumerate(series.items()):
        places = [rows.index(row) + (i + 0.5) * height - 0.4 for row in lengths]
        axes.barh(places, list(lengths.values()), height, label=name, color=colours.get(name))
    axes.set(yticks=range(len(rows)), yticklabels=rows, xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    if len(series) > 1:
        figure.legend(loc="outside upper right", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=90)


def _bandwidths(path, records):
    series = {name: {} for name in ("jax_ops", "jnp", "best other peer", "floor")}
    for record in records:
        seconds, row = record["seconds"], re.sub(r"^fuse | \w+ \[.*", "", record["name"])
        others = [seconds[name] for name in report.PEERS if name in seconds and name != "jnp"]
        times = seconds["ours"], seconds.get("jnp"), min(others, default=None), seconds["floor"]
        for lengths, time in zip(series.values(), times, strict=True):
            lengths.update({row: record["bytes"] / time / 1e9} if time else {})
    _bars(path, "GB/s of operands and results", {k: v for k, v in series.items() if v})


def plots(folder, records, models):
    chains = [r for r in _of(records, "fuse") if "[8192," in r["name"]]
    _bandwidths(folder / "chains.png", chains + _of(records, "training"))
    _bandwidths(folder / "formats.png", _of(records, "formats"))
    rates = {name: record["decode"] for name, record in models.items()}
    _bars(folder / "decoding.png", "tokens a second", {"jax_ops": rates})


def filled(text, tables):
    """`text` with each table after its own `<!-- name -->`, in place of the one that was there."""
    for name, table in tables.items():
        marker = f"<!-- {name} -->\n"
        before, after = text.split(marker)
        text = before + marker + table + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return text


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/bench"))
    parser.add_argument("--docs", type=Path, default=Path("docs"))
    options = parser.parse_args(arguments)
    names = "results.json", "default/results.json", "matmul.json", "llama.json"
    try:
        kept, default, matmuls, models = (
            json.loads((options.results / name).read_text()) for name in names
        )
    except OSError as error:
        parser.error(f"{error}; `make performance` runs every benchmark first")
    tables = {
        "allocators": allocators(kept["cases"], default["cases"]),
        "summary": summary(kept["cases"]),
        "losses": losses(kept["cases"]),
        "matmul": matmul.table([r for r in matmuls if r["activations"] != "per_group"]),
        "models": llama.table(models),
    }
    page = options.docs / "performance.md"
    page.write_text(filled(page.read_text(encoding="utf-8"), tables), encoding="utf-8")
    plots(options.docs, kept["cases"], models)
    return 0


if __name__ == "__main__":
    sys.exit(main())
