"""`quantized_matmul` in every format, beside float32 and the time to read the weights.

A call multiplies by each of several matrices, so that together they are far larger than the cache.
"""

import argparse
import functools
import itertools
import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jax_ops as ops
from benchmarks import timing
from benchmarks.reference.arrays import named
from benchmarks.reference.oracle import exactly
from benchmarks.suite import contenders, report
from benchmarks.tables import markdown

FORMATS = [
    {"dtype": "int8"},
    {"dtype": "int8", "group_size": 32},
    {"dtype": "float8_e4m3fn"},
    {"dtype": "mxfp8"},
    {"dtype": "int4", "group_size": 32},
    {"dtype": "uint4", "integer_offset": True, "group_size": 128},
    {"dtype": "mxfp4"},
    {"dtype": "nvfp4"},
]
ACTIVATIONS = ("per_row", "per_group", "float")
TOKENS = (1, 8, 512)


def _layers(matmul, x, matrices):
    """Each matmul waits for the last, as a model's do. XLA would run them side by side."""
    for w in matrices:
        y = matmul(x, w)
        x = x.at[0, 0].add(jnp.minimum(abs(y[0, 0]), 0))
    return y


def _waiting(matmul, x, matrices):
    compiled = jax.jit(functools.partial(_layers, matmul)).lower(x, matrices).compile()
    return lambda: jax.block_until_ready(compiled(x, matrices))


def measure_case(x, floats, coded, rounds, **options):
    """Seconds for each matrix. Many tokens are bound by arithmetic, and take only the first."""
    floats, coded = (matrices[: 1 if len(x) > 16 else None] for matrices in (floats, coded))
    matmul = functools.partial(ops.quantized_matmul, **options)
    calls = {"ours": _waiting(matmul, x, coded), "float32": _waiting(jnp.matmul, x, floats)}
    if len(x) == 1:
        readers = [contenders.reading([leaf]) for leaf in jax.tree.leaves(coded)]
        calls["floor"] = [lambda way=way: [ways[way]() for ways in readers] for way in (0, 1)]
    some = coded[-1][:64].T if options["transposed"] else coded[-1][:, :64]
    expected = np.asarray(x) @ exactly(some)
    assert np.std(calls["ours"]()[:, :64] - expected) < 0.05 * np.std(expected), "wrong values"
    workspace = jax.jit(matmul).lower(x, coded[0]).compile().memory_analysis().temp_size_in_bytes
    seconds = {name: time / len(coded) for name, time in timing.race(calls, rounds).items()}
    return {"tokens": len(x), "workspace": workspace / coded[0].nbytes, "seconds": seconds}


def table(records):
    """A row for each format and kind of activations, with [N, K] before [K, N] in each cell."""
    columns = {"ms, 1 token": (1, lambda r: f"{1e3 * r['seconds']['ours']:.2f}")}
    columns["Of the floor"] = 1, lambda r: f"{report.ratio(r, 'floor'):.0%}"
    for tokens in TOKENS:
        columns[f"x float32, {tokens}"] = tokens, lambda r: f"{report.ratio(r, 'float32'):.1f}"
    rows = []
    for key, group in itertools.groupby(records, lambda r: (r["format"], r["activations"])):
        group = list(group)
        cells = ([show(r) for r in group if r["tokens"] == n] for n, show in columns.values())
        rows.append([*key, *map(" / ".join, cells)])
    return markdown(["Weights", "Activations", *columns], rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matmul", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex for 'int4-32 float NK 8'")
    parser.add_argument("--size", type=int, default=4096, help="K and N")
    parser.add_argument("--matrices", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for matmul.json")
    options = parser.parse_args(arguments)
    cases = [
        (form, activations, layout, tokens)
        for form, activations, layout, tokens in itertools.product(
            FORMATS, ACTIVATIONS, ("NK", "KN"), TOKENS
        )
        if re.search(options.filter, f"{named(form)} {activations} {layout} {tokens}", re.I)
    ]
    if not cases:
        parser.error("no case matches; one is 'int4-32 float NK 8'")

    rng = np.random.default_rng(0)
    w = rng.standard_normal((options.size, options.size), np.float32)
    floats = [jnp.array(w) for _ in range(options.matrices)]

    @functools.lru_cache(2)
    def quantized(index, axis):
        return [ops.dynamic_quantize(w, axis, **FORMATS[index]) for w in floats]

    records = []
    for form, activations, layout, tokens in tqdm(cases, leave=False):
        x = jnp.array(rng.standard_normal((tokens, options.size), np.float32))
        coded = quantized(FORMATS.index(form), int(layout == "NK"))
        how = {"activations": activations, "transposed": layout == "NK"}
        record = measure_case(x, floats, coded, options.rounds, **how)
        records.append({"format": named(form), **how, **record})
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "matmul.json").write_text(json.dumps(records))
    print(f"jax {jax.__version__}, [{options.size}, {options.size}], as [N, K] / as [K, N]")
    print(table(records))
    if alone := [r["workspace"] for r in records if r["tokens"] == 1]:
        print(f"The largest workspace for one token is {max(alone):.2%} of the weights.")
    return 0


if __name__ == "__main__":
    timing.keep_freed_memory()
    sys.exit(main())
