"""Time whole programs under `jit`, under `fuse`, and under `jit` with their parts fused by hand.

Run `make programs` on an idle machine. A wrong result fails the command; a missed target is listed.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from benchmarks import command, timing
from benchmarks.programs import PROGRAMS, measure, report


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    parser.add_argument("regex", nargs="?", default="", help="run the programs that it matches")
    parser.add_argument("--rounds", type=int, default=27)
    parser.add_argument("--quick", action="store_true", help="one round, to check the results")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    command.add_out(parser)
    return parser


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    chosen = command.matching(parser, options.regex, PROGRAMS, "program")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    title = command.title(options.quick)
    print(title, report.header(), sep="\n", flush=True)
    measure.warm_up()
    measured, wrong = {}, {}
    for name in chosen:
        try:
            measured[name] = measure.measure(PROGRAMS[name], 1 if options.quick else options.rounds)
            print(report.row(name, measured[name]), flush=True)
        except measure.Mismatch as error:
            wrong[name] = str(error)
            print(f"{name}: WRONG: {error}", flush=True)
        if options.json:
            record = {"run": title, "programs": measured, "wrong": wrong}
            options.json.write_text(json.dumps(record, default=dataclasses.asdict, indent=1))
    if measured:
        print(f"\n{report.families(measured)}\n\n{report.summary(measured)}")
        command.keep(options.out, "programs", report.families(measured))
    if wrong:
        print(f"Wrong results: {', '.join(wrong)}")
    return 1 if wrong else 0


if __name__ == "__main__":
    timing.keep_freed_memory()
    sys.exit(main())
