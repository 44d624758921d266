"""How long a fused function takes to trace and compile on CPU, beside the same one under jit.

Run `python -m benchmarks.compile_time` on an idle machine.
"""

import argparse
import functools
import statistics

import jax
import jax.numpy as jnp
import optax

import jax_ops as ops
from benchmarks import timing
from benchmarks.reference.chains import CHAINS
from benchmarks.reference.long_chains import shifted_slices, tanh_steps


def _taller(spec, rows):
    is_large = spec.size > 4096
    return spec.update(shape=(spec.shape[0] + rows, *spec.shape[1:])) if is_large else spec


def milliseconds(function, specs, rounds):
    """The median times from a new function to its executable, with `fuse` and with `jit`.

    Each round has other shapes, as machine code is cached. Library functions are traced before.
    """
    shapes = [jax.tree.map(lambda x, i=i: _taller(x, 16 * i), specs) for i in range(rounds + 1)]
    for own in shapes:
        jax.eval_shape(lambda *arrays: function(*arrays), *own)

    def compile_next(wrap, waiting):
        jax.jit(wrap(lambda *arrays: function(*arrays))).lower(*next(waiting)).compile()

    calls = {w: functools.partial(compile_next, w, iter(shapes)) for w in (ops.fuse, jax.jit)}
    found = timing.samples(calls, rounds + 1, warm=False).values()
    return [1000 * statistics.median(times[1:]) for times in found]


def layers(count):
    """A chain of about ten steps and one reduction for each layer."""

    def function(x):
        for _ in range(count):
            x = jnp.tanh(x - x.max(-1, keepdims=True)) * 0.5 + ops.mul(x, x)
        return x

    return function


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
        "shifted slices": lambda n: (shifted_slices(n), [matrix, floats(4096)]),
        "AdamW leaves": adamw,
    }
    cases |= {f"{n} {name}": make(n) for name, make in makers.items() for n in options.sizes}
    print(f"{'jax ' + jax.__version__:22} {'fuse ms':>8} {'jit ms':>8}")
    for name, case in cases.items():
        fused, plain = milliseconds(*case, options.rounds)
        print(f"{name:22} {fused:8.0f} {plain:8.0f}", flush=True)


if __name__ == "__main__":
    main()
