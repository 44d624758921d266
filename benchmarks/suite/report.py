"""The tables and the plot."""

import itertools
import math

from benchmarks import tables
from benchmarks.suite.contenders import PEERS
from benchmarks.tables import markdown

# For each group, as a share of the first input.
LARGEST_WORKSPACE = {
    **dict.fromkeys(("reduce", "argmax", "quantize", "prefill", "scaling", "elementwise"), 0.01),
    "formats": 0.01,
    "short": 0.02,
    "training": 0.05,
}
LEAST_MEAN_RATIO = 1.5  # of the "reduce" group, to the best peer
LARGEST_TENFOLD_TIME = 11


def best_peer(record):
    return min(
        (n for n in record["seconds"] if n in PEERS), key=record["seconds"].get, default=None
    )


def ratio(record, other):
    """The time of a contender, or of the best of the "peers", over ours, or None."""
    seconds = record["seconds"].get(best_peer(record) if other == "peers" else other)
    return seconds and seconds / record["seconds"]["ours"]


def misses(record):
    targets = record["targets"].items()
    missed = [
        f"{other} {least:.2f}"
        for other, least in targets
        if (ratio(record, other) or least) < least
    ]
    if targets and record["workspace"] >= LARGEST_WORKSPACE.get(record["group"], math.inf):
        missed.append(f"workspace is {record['workspace']:.0%}")
    return missed


def _figure(value, form="{:.2f}"):
    return "" if value is None else form.format(value)


def table(records):
    header = ["Case", "ms", "GB/s", "Of floor", "x jnp", "x best", "Best peer", "Target missed"]
    rows = [
        [
            record["name"],
            f"{1e3 * record['seconds']['ours']:.3g}",
            f"{record['bytes'] / record['seconds']['ours'] / 1e9:.1f}",
            _figure(ratio(record, "floor"), "{:.0%}"),
            _figure(ratio(record, "jnp")),
            _figure(ratio(record, "peers")),
            best_peer(record) or "",
            ", ".join(misses(record)),
        ]
        for record in records
    ]
    return markdown(header, rows)


def spread(records, other):
    """The geometric mean of the ratios to a contender, and the worst of them."""
    return tables.spread([value for record in records if (value := ratio(record, other))])


def summary(records):
    """Each group in a line, and the targets that span several cases."""
    groups = {}
    for record in records:
        groups.setdefault(record["group"], []).append(record)
    rows = [
        [
            name,
            str(len(group)),
            *(spread(group, other) for other in ("floor", "jnp", "peers")),
            str(sum(bool(misses(record)) for record in group)),
        ]
        for name, group in groups.items()
    ]
    header = ["Group", "Cases", "Of floor", "x jnp", "x best peer", "Missing a target"]
    lines = [markdown(header, rows), "", "Geometric means, with the worst case in brackets."]
    if "reduce" in groups:
        lines.append(f"The target for the mean of `reduce` is {LEAST_MEAN_RATIO} x the best peer.")
    if "fuse" in groups:
        lines.append(
            f"`fuse` against the same function under jit: {spread(groups['fuse'], 'unfused')}."
        )
    for record in groups.get("argmax", ()):
        lines.append(f"{record['name']}: {ratio(record, 'reduce_max'):.0%} of `reduce_max`.")
    jitted = [r["seconds"] for r in groups.get("elementwise", ()) if "jnp" in r["seconds"]]
    if jitted:
        ratios = [seconds["jnp"] / seconds["unfused"] for seconds in jitted]
        lines.append(
            f"The element-wise operators under jit, against `jnp`: {tables.spread(ratios)}."
        )
    for small, large in itertools.combinations(groups.get("scaling", ()), 2):
        if round(large["bytes"] / small["bytes"]) == 10:
            growth = large["seconds"]["ours"] / small["seconds"]["ours"]
            lines.append(
                f"Ten times the rows take `{small['name'].split()[0]}` {growth:.1f} times as long "
                f"(target: at most {LARGEST_TENFOLD_TIME})."
            )
    return "\n".join(lines)


def notes(records):
    """Why peers were left out, each reason once."""
    reasons = {}
    for record in records:
        for peer, reason in record["notes"].items():
            reasons.setdefault((peer, reason), []).append(record["name"])
    return "\n".join(
        f"{peer} was left out of {len(names)} cases, such as {names[0]}: {reason}"
        for (peer, reason), names in reasons.items()
    )


def plot(records, title, path):
    """Bandwidth against size, for the cases that sweep sizes or else for all."""
    from matplotlib.figure import Figure

    swept = [r for r in records if r["group"] in ("decode", "prefill") and "vmap" not in r["name"]]
    panels = {}
    for record in sorted(swept or records, key=lambda record: record["bytes"]):
        panels.setdefault(record["name"].split()[0] if swept else "all cases", []).append(record)
    figure = Figure((5.5 * len(panels), 4.2), layout="constrained")
    styles = {"floor": {"color": "gray", "linestyle": "--"}, "ours": {"color": "black", "lw": 2.5}}
    styles |= {peer: {"color": f"C{i}", "lw": 1} for i, peer in enumerate(PEERS)}
    for axes, (label, group) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name, style in styles.items():
            points = [(r["bytes"], r["seconds"][name]) for r in group if name in r["seconds"]]
            if points:
                rates = [size / seconds / 1e9 for size, seconds in points]
                axes.loglog([size for size, _ in points], rates, marker=".", label=name, **style)
        axes.set(title=label, xlabel="bytes read and written", ylabel="GB/s")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", ncols=2)
    figure.suptitle(title)
    figure.savefig(path, dpi=90)
