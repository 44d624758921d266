"""Write the tables and plots of docs/performance.md from what the benchmarks left in a folder."""

import argparse
import json
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

from benchmarks import matmul
from benchmarks.llama import __main__ as llama
from benchmarks.suite import report
from benchmarks.suite.cases import FLOATS
from benchmarks.tables import markdown
from benchmarks.timing import THREADS

GROUPS = {
    "fuse": "`fuse`, 16 to 8192 rows",
    "training": "`fuse` with gradients, and gates and rotations",
    "formats": "`dynamic_quantize` and `fake_quantize` in each format",
    "quantize": "`dynamic_quantize` to 8 bits",
    "reduce": "`reduce_max`, each dtype and pattern of axes",
    "portable": "`reduce_max` of floats with no kernel",
    "argmax": "`reduce_argmax`",
    "elementwise": "Element-wise operators, called alone",
    "prefill": "`reduce_max` and `dynamic_quantize`, 256 rows or more",
    "decode": "`reduce_max` and `dynamic_quantize`, 1 and 16 rows",
    "softmax": "A softmax on `reduce_max`, outside `fuse`",
}
BEHIND = 1 / 1.05
SOFTWARE = (
    *("Python", "jax", "numpy", "torch", "torchao", "onnxruntime"),
    *("pykeops", "ott-jax", "llama_cpp_python"),
)
# The benchmarks that write their own tables.
KEPT = ("programs", "pairs", "scaling", "scores", "cache")


def _label(record):
    return re.sub(r" \w+ \[.*", "", record["name"])


def _dtype(record):
    return re.search(r"(\w+) \[", record["name"])[1]


def _of(records, group):
    return [record for record in records if record["group"] == group]


def run():
    """This process has the machine and the packages of the benchmarks before it."""
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {"Python": platform.python_version()} | {
        package.name.lower(): package.version for package in metadata.distributions()
    }
    named = (f"{name} {versions[name]}" for name in SOFTWARE if name in versions)
    row = [processor[1] if processor else platform.machine(), str(THREADS), ", ".join(named)]
    return markdown(["Processor", "Cores", "Software"], [row])


def headlines(kept, default):
    """A row for each job, with its dtypes side by side."""
    by_name, rows = {record["name"]: record for record in kept}, {}
    for record in default:
        own = by_name[record["name"]]
        ratios = report.ratio(own, "jnp"), report.ratio(own, "peers"), report.ratio(record, "jnp")
        rows.setdefault(_label(own), {})[_dtype(own)] = 1e3 * own["seconds"]["ours"], *ratios

    def cells(by_dtype):
        columns = zip(*(by_dtype[dtype] for dtype in FLOATS if dtype in by_dtype), strict=True)
        return (" / ".join(f"{figure:.1f}" for figure in column) for column in columns)

    header = ["Case", "ms", "x jnp", "x best peer", "x jnp, memory not kept"]
    return markdown(header, [[label, *cells(by_dtype)] for label, by_dtype in rows.items()])


def summary(records):
    def cells(own):
        dtypes = ([record for record in own if _dtype(record) == dtype] for dtype in FLOATS)
        plain = (report.spread(each, "jnp") for each in dtypes)
        return str(len(own)), report.spread(own, "floor"), *plain, report.spread(own, "peers")

    header = ["Work", "Cases", "Of the floor", *(f"x jnp, {x}" for x in FLOATS), "x best peer"]
    groups = ((title, _of(records, group)) for group, title in GROUPS.items())
    return markdown(header, [[title, *cells(own)] for title, own in groups if own])


def short_groups(records):
    own = _of(records, "short")
    row = [str(len(own)), report.spread(own, "whole groups")]
    return markdown(["Cases in groups of 96", "x groups of 128"], [row])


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
        seconds, row = record["seconds"], _label(record).removeprefix("fuse ")
        others = [seconds[name] for name in report.PEERS if name in seconds and name != "jnp"]
        times = seconds["ours"], seconds.get("jnp"), min(others, default=None), seconds["floor"]
        for lengths, time in zip(series.values(), times, strict=True):
            lengths.update({row: record["bytes"] / time / 1e9} if time else {})
    _bars(path, "GB/s of operands and results", {k: v for k, v in series.items() if v})


def plots(folder, records, models):
    chains = [r for r in _of(records, "fuse") if "[8192," in r["name"]] + _of(records, "training")
    _bandwidths(folder / "chains.png", [r for r in chains if _dtype(r) == "bfloat16"])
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
        tables = {name: (options.results / f"{name}.md").read_text("utf-8") for name in KEPT}
    except OSError as error:
        parser.error(f"{error}; `make performance` runs every benchmark first")
    tables |= {
        "run": run(),
        "short": short_groups(kept["cases"]),
        "headlines": headlines(kept["cases"], default["cases"]),
        "summary": summary(kept["cases"]),
        "losses": losses(kept["cases"]),
        "matmul": matmul.table(matmuls),
        "models": llama.table(models),
    }
    page = options.docs / "performance.md"
    page.write_text(filled(page.read_text(encoding="utf-8"), tables), encoding="utf-8")
    plots(options.docs, kept["cases"], models)
    return 0


if __name__ == "__main__":
    sys.exit(main())
