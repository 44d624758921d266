"""What the commands that time named cases share."""

import re
from pathlib import Path

import jax

from benchmarks import timing


def matching(parser, regex, names, noun):
    """The names that a regex from the command line matches. It is an error if there are none."""
    try:
        chosen = [name for name in names if re.search(regex, name)]
    except re.error as error:
        parser.error(f"{regex!r} is not a regular expression: {error}")
    if not chosen:
        parser.error(f"no {noun} matches; they are {', '.join(names)}")
    return chosen


def add_out(parser):
    parser.add_argument("--out", type=Path, help="a folder in which to keep the table")


def keep(folder, name, table):
    """Leave a table for `benchmarks.page`, which has a place for each name."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.md").write_text(table, encoding="utf-8")


def title(quick):
    text = f"jax {jax.__version__} on {jax.devices()[0].device_kind} ({timing.THREADS} threads)"
    return text + (": a quick run, whose times mean nothing" if quick else "")
