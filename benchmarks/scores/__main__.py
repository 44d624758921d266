"""Time attention, large losses and searches under `jit`, under `fuse` and in PyTorch.

Run `make scores` on an idle machine. A result that is not float64's fails the command.
"""

import argparse
import importlib.util
import sys

from benchmarks import command, timing
from benchmarks.scores import contenders, measure, problems, report


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores", description=__doc__)
    parser.add_argument("regex", nargs="?", default="", help="for names like 'causal long grad'")
    parser.add_argument("--peers", nargs="*", choices=contenders.PEERS, default=contenders.PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check the results")
    parser.add_argument(
        "--peak",
        action="store_true",
        help="in place of times, the peak memory of each call in a new process (Linux only)",
    )
    command.add_out(parser)
    return parser


def _measure(name, names, options):
    if options.peak:
        return measure.peaks(name, options.quick, names)
    return measure.times(name, options.quick, names, 1 if options.quick else options.rounds)


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    cases = problems.cases(options.quick)
    chosen = command.matching(parser, options.regex, cases, "case")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    peers = [name for name in dict.fromkeys(options.peers) if importlib.util.find_spec(name)]
    for name in set(options.peers) - set(peers):
        print(f"Skipping {name}: not installed (pip install '.[scores]').")

    print(command.title(options.quick), flush=True)
    measured = {}
    for number, name in enumerate(chosen, 1):
        print(f"{number} of {len(chosen)}: {name}", file=sys.stderr, flush=True)
        try:
            measured[name] = _measure(name, contenders.names(cases[name], peers), options)
        except measure.Mismatch as error:
            print(f"{name}: WRONG: {error}", flush=True)
    if measured:
        print(report.table(cases, measured, options.peak))
    if measured and not options.peak:
        command.keep(options.out, "scores", report.summary(cases, measured))
    if wrong := [name for name in chosen if name not in measured]:
        print(f"\nWrong results: {', '.join(wrong)}")
    return 1 if wrong else 0


if __name__ == "__main__":
    timing.keep_freed_memory()
    sys.exit(main())
