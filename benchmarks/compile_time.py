"""How long a fused function takes to trace and compile on CPU, beside the same one under jit.

Run `python -m benchmarks.compile_time` on an idle machine.
"""

import argparse
import functools
import statistics
import time

import jax
import jax.numpy as jnp
import optax

import jax_ops as ops
from jax_ops._kernels.cpu.llvm import image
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


def tanh_steps(count):
    return lambda x, c: functools.reduce(lambda x, _: jnp.tanh(x) + c, range(count), x)


def shifted_slices(count):
    return lambda x: sum(x[:, i : i + 2048] for i in range(count))


def adamw(leaves):
    """An update with clipping, and its arguments. The leaves have five shapes."""
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def step(weights, gradients, state):
        updates, state = optimiser.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    tree = [floats(64 * (1 + i % 5), 256) for i in range(leaves)]
    return step, [tree, tree, jax.eval_shape(optimiser.init, tree)]


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="*", default=[8, 32, 125, 500])
    options = parser.parse_args(arguments)
    matrix = floats(8192, 4096)
    cases = {name: (chain.function, chain.specs(8192, 4096)) for name, chain in CHAINS.items()}
    cases["flip of 4,000,000"] = (lambda x: jnp.flip(x) * 2 + 1), [floats(4_000_000)]
    makers = {
        "layers": lambda n: (layers(n), [matrix]),
        "tanh steps": lambda n: (tanh_steps(n), [matrix, floats(4096)]),
        "shifted slices": lambda n: (shifted_slices(n), [matrix]),
        "AdamW leaves": adamw,
    }
    cases |= {f"{n} {name}": make(n) for name, make in makers.items() for n in options.sizes}
    print(f"{'jax ' + jax.__version__:22} {'fuse ms':>8} {'jit ms':>8}")
    for name, case in cases.items():
        fused, plain = (milliseconds(wrap, *case, options.rounds) for wrap in (ops.fuse, jax.jit))
        print(f"{name:22} {fused:8.0f} {plain:8.0f}", flush=True)


if __name__ == "__main__":
    main()
