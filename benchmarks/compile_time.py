"""How long a fused function takes to trace and compile on CPU, beside the same one under jit.

Run `python -m benchmarks.compile_time` on an idle machine.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp

import jax_ops as ops
from jax_ops._kernels.cpu.compiler import image
from tests.support.chains import CHAINS


def milliseconds(wrap, function, specs, rounds):
    """The median time from a new function to its executable. Library functions stay traced."""

    def once():
        image._machine_code.cache_clear()
        start = time.perf_counter()
        jax.jit(wrap(lambda *arrays: function(*arrays))).lower(*specs).compile()
        return 1000 * (time.perf_counter() - start)

    return statistics.median([once() for _ in range(rounds + 1)][1:])


def layers(count):
    """A chain of about ten steps and one reduction for each layer."""

    def function(x):
        for _ in range(count):
            x = jnp.tanh(x - x.max(-1, keepdims=True)) * 0.5 + ops.mul(x, x)
        return x

    return function


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, nargs="*", default=[8, 16, 32, 64, 128])
    options = parser.parse_args(arguments)
    cases = {name: (chain.function, chain.specs(8192, 4096)) for name, chain in CHAINS.items()}
    matrix = jax.ShapeDtypeStruct((8192, 4096), jnp.float32)
    cases |= {f"{count} layers": (layers(count), [matrix]) for count in options.layers}
    print(f"{'jax ' + jax.__version__:22} {'fuse ms':>8} {'jit ms':>8}")
    for name, case in cases.items():
        fused, plain = (milliseconds(wrap, *case, options.rounds) for wrap in (ops.fuse, jax.jit))
        print(f"{name:22} {fused:8.0f} {plain:8.0f}", flush=True)


if __name__ == "__main__":
    main()
