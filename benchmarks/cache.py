"""One token's attention over a quantised KV cache, beside the same over float32.

A call attends in each of several layers, so that together their caches exceed the processor's.
"""

import argparse
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks import command, timing
from benchmarks.reference.arrays import named
from benchmarks.tables import markdown

FORMATS = [{"dtype": "int8"}, {"dtype": "float8_e4m3fn"}, {"dtype": "int4", "group_size": 32}]
# Heads of keys, queries for each of them, and their width.
SHAPES = [(8, 4, 128), (3, 3, 64), (12, 1, 64)]


def attend(q, caches, transposed=False):
    for keys, values in caches:
        scores = q @ (keys if transposed else keys.mT)
        q = q + jax.nn.softmax(scores * q.shape[-1] ** -0.5) @ values
    return q


def measure(shape, keys, layers, rounds):
    """Seconds for each layer. For float32 the faster layout of the keys counts."""
    rng, (heads, _, width) = np.random.default_rng(0), shape
    q = jnp.array(rng.standard_normal(shape, np.float32))
    pair = rng.standard_normal((2, heads, keys, width), np.float32)
    floats = [tuple(map(jnp.array, pair)) for _ in range(layers)]
    run = jax.jit(attend, static_argnums=2)
    calls = {
        "float32": [
            functools.partial(run, q, floats),
            functools.partial(run, q, [(k.mT, v) for k, v in floats], True),
        ]
    }
    for options in FORMATS:
        coded = jax.tree.map(functools.partial(ops.dynamic_quantize, **options), floats)
        exact = run(q, [(k.dequantize(), v.dequantize()) for k, v in coded])
        np.testing.assert_allclose(run(q, coded), exact, atol=1e-4)
        calls[named(options)] = functools.partial(run, q, coded)
    return {name: seconds / layers for name, seconds in timing.race(calls, rounds).items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache", description=__doc__)
    for name, default in (("keys", 8192), ("layers", 4), ("rounds", 15), ("shapes", len(SHAPES))):
        parser.add_argument(f"--{name}", type=int, default=default)
    command.add_out(parser)
    options, rows = parser.parse_args(arguments), []
    for shape in SHAPES[: options.shapes]:
        seconds = measure(shape, options.keys, options.layers, options.rounds)
        base = seconds.pop("float32")
        rows.append(
            [str(list(shape)), f"{1e3 * base:.2f}", *(f"{base / t:.1f}" for t in seconds.values())]
        )
    print(f"jax {jax.__version__}, {options.keys:,} keys")
    table = markdown(["Queries", "float32, ms", *(f"{named(own)}, x" for own in FORMATS)], rows)
    print(table)
    command.keep(options.out, "cache", table)
    return 0


if __name__ == "__main__":
    timing.keep_freed_memory()
    sys.exit(main())
