"""What the commands that time named cases share."""

import re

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


def title(quick):
    text = f"jax {jax.__version__} on {jax.devices()[0].device_kind} ({timing.THREADS} threads)"
    return text + (": a quick run, whose times mean nothing" if quick else "")
