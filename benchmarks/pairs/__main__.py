"""Time reductions over all pairs of points under `jit`, under `fuse` and in other libraries.

Run `make pairs` on an idle machine. A wrong result fails the command. The first run is long, as
KeOps and PyTorch compile C++ for each case; both keep it for the next.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

from benchmarks import command, timing
from benchmarks.pairs import measure, report, scaling
from benchmarks.pairs.contenders import PEERS
from benchmarks.pairs.problems import CASES

QUICK_SIZES = (100, 200)


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pairs", description=__doc__)
    parser.add_argument("regex", nargs="?", default="", help="for names like 'chamfer 3d grad'")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--points", type=int, default=4096, help="in each cloud")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="few points, to check the results")
    command.add_out(parser)
    plot = parser.add_argument_group(f"time and memory of '{scaling.CASE.name}' against the points")
    plot.add_argument("--scaling", action="store_true", help="draw these, in place of the tables")
    plot.add_argument("--seconds", type=float, default=30, help="the budget for one call")
    plot.add_argument("--picture", type=Path, help="docs/pairs.png, or build/pairs.png if --quick")
    return parser


def _installed(peers):
    missing = [name for name in peers if not importlib.util.find_spec(name.split(".")[0])]
    if missing:
        print(f"Skipping {', '.join(missing)}: not installed (pip install '.[pairs]').")
    return [name for name in dict.fromkeys(peers) if name not in missing]


def _compare(cases, names, options):
    points, rounds = (QUICK_SIZES[-1], 1) if options.quick else (options.points, options.rounds)
    measured, wrong = {}, []
    for number, case in enumerate(cases, 1):
        print(f"{number} of {len(cases)}: {case.name}", file=sys.stderr, flush=True)
        try:
            measured[case] = measure.measure(case, names, points, rounds)
        except measure.Mismatch as error:
            wrong.append(case.name)
            print(f"{case.name}: WRONG: {error}", flush=True)
    if measured:
        print(f"{points} points in each cloud. {report.LEGEND}")
        print(f"\n{report.table(measured, names)}\n\n{report.summary(measured)}")
        command.keep(options.out, "pairs", report.summary(measured))
    if wrong:
        print(f"Wrong results: {', '.join(wrong)}")
    return 1 if wrong else 0


def _scale(names, options):
    sizes, rounds = (QUICK_SIZES, 1) if options.quick else (scaling.SIZES, min(options.rounds, 3))
    try:
        curves = {name: scaling.curve(name, sizes, rounds, options.seconds) for name in names}
    except measure.Mismatch as error:
        print(f"WRONG: {error}")
        return 1
    print(f"{scaling.CASE.name}. -: over the budget of time or memory.\n\n{scaling.table(curves)}")
    command.keep(options.out, "scaling", scaling.table(curves))
    path = options.picture or Path("build" if options.quick else "docs", "pairs.png")
    scaling.draw(path, curves)
    print(f"\nDrew {path}")
    return 0


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    cases = [CASES[name] for name in command.matching(parser, options.regex, CASES, "case")]
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not 2 <= options.points <= measure.MOST_POINTS:
        parser.error(f"--points must be 2 to {measure.MOST_POINTS} here; --scaling goes further")
    if options.scaling and not importlib.util.find_spec("matplotlib"):
        parser.error("--scaling needs matplotlib (pip install '.[bench]')")

    names = ["jit", "fuse", *_installed(options.peers)]
    print(command.title(options.quick), flush=True)
    return _scale(names, options) if options.scaling else _compare(cases, names, options)


if __name__ == "__main__":
    timing.keep_freed_memory()
    sys.exit(main())
