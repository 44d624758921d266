"""Time the operators beside their peers and the memory floor. Keep the machine otherwise idle."""

import argparse
import importlib.util
import json
import os
import platform
import re
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU

import jax
from tqdm import tqdm

from benchmarks import timing
from benchmarks.suite import cases, contenders, measure, report


def _installed(peers):
    missing = [n for n in peers if n != "jnp" and not importlib.util.find_spec(n.split(".")[0])]
    if missing:
        print(f"Skipping {', '.join(missing)}: not installed (pip install '.[peers]').")
    return [name for name in peers if name not in missing]


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex for 'group: case name'")
    parser.add_argument("--peers", nargs="*", choices=contenders.PEERS, default=contenders.PEERS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help="tiny arrays: checks function only")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for JSON and plot")
    parser.add_argument(
        "--default-allocator",
        action="store_true",
        help="time the headline cases with memory returned to the system, and no warm-up calls",
    )
    return parser


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        wanted = re.compile(options.filter, re.IGNORECASE)
    except re.error as error:
        parser.error(f"the filter is no regular expression: {error}")
    offered = cases.quick() if options.quick else cases.everything()
    if options.default_allocator:
        offered = [case for case in offered if case.name in cases.HEADLINES]
        options.out /= "default"
    chosen = [case for case in offered if wanted.search(f"{case.group}: {case.name}")]
    if not chosen:
        parser.error(f"no case matches; one is 'fuse: {cases.HEADLINES[0]}'")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    peers = _installed(options.peers)
    device = f"{jax.devices()[0].device_kind} ({platform.machine()}, {timing.THREADS} threads)"
    title = f"jax {jax.__version__} on {device}"
    if tunables := os.environ.get("GLIBC_TUNABLES"):
        title += f", with {tunables}"
    options.out.mkdir(parents=True, exist_ok=True)
    records = []
    for case in (progress := tqdm(chosen, leave=False)):
        progress.set_postfix_str(case.name)
        rounds = 1 if options.quick else options.rounds
        records.append(measure.measure(case, peers, rounds, not options.default_allocator))
        (options.out / "results.json").write_text(json.dumps({"run": title, "cases": records}))
        jax.clear_caches()
    if options.quick:
        title += ": a quick run, whose times and targets mean nothing"
    sections = title, report.table(records), report.summary(records), report.notes(records)
    print(*filter(None, sections), sep="\n\n")
    report.plot(records, title, options.out / "bandwidth.png")
    print(f"Wrote results.json and bandwidth.png to {options.out}")
    return 0


if __name__ == "__main__":
    if not _parser().parse_args().default_allocator:
        timing.keep_freed_memory()
    sys.exit(main())
