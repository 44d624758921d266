"""What the rounding guards cost: our operators in XLA, beside the same arithmetic in plain `jnp`.

Run `python -m benchmarks.guards` on an idle machine.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks import formulas, timing
from benchmarks.suite.case import sample
from benchmarks.suite.cases import BIG

f32, bf16 = jnp.float32, jnp.bfloat16
# The dtypes of the operands, ours, and plain `jnp`.
CASES = {
    "add": ([f32, f32], ops.add, jnp.add),
    "mul, bfloat16": ([bf16, bf16], ops.mul, jnp.multiply),
    "divide by 7": ([f32], lambda x: ops.realdiv(x, 7), lambda x: x / 7),
    "cast to bfloat16": ([f32], lambda x: ops.cast(x, bf16), lambda x: x.astype(bf16)),
    "int32 to bfloat16": (["int32"], lambda x: ops.cast(x, bf16), lambda x: x.astype(bf16)),
    "four operators, bfloat16": (
        [bf16, bf16],
        lambda x, y: ops.muls(ops.sub(ops.mul(ops.add(x, y), y), x), 0.5),
        lambda x, y: ((x + y) * y - x) * 0.5,
    ),
    "sum of products": (
        [f32, f32],
        lambda x, y: ops.mul(x, y).sum(-1),
        lambda x, y: (x * y).sum(-1),
    ),
    "quantize": (
        [bf16],
        lambda x: ops.quantize(x, 0.1),
        lambda x: formulas.quantize(jnp, x, 0.1),
    ),
    "dequantize": (
        ["int8"],
        lambda x: ops.dequantize(x, 0.1, dtype=bf16),
        lambda x: (x * f32(0.1)).astype(bf16),
    ),
    "dynamic_quantize": (
        [bf16],
        functools.partial(ops.dynamic_quantize, implementation="xla"),
        functools.partial(formulas.dynamic_quantize, jnp),
    ),
    "gradient of reduce_max": (
        [f32],
        jax.grad(lambda x: ops.reduce_max(x, -1, implementation="xla").sum()),
        jax.grad(lambda x: x.max(-1).sum()),
    ),
}


def _finish(function, arrays):
    return jax.block_until_ready(function(*arrays))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--rows", type=int, default=BIG[0])
    options = parser.parse_args(arguments)
    rng, shape = np.random.default_rng(0), (options.rows, BIG[1])
    print(f"{'jax ' + jax.__version__:26} {'ours ms':>8} {'jnp ms':>8} {'x jnp':>6}")
    for name, (dtypes, *functions) in CASES.items():
        arrays = [jnp.asarray(sample(rng, shape, dtype)) for dtype in dtypes]
        calls = [functools.partial(_finish, jax.jit(function), arrays) for function in functions]
        for call in calls:
            call()
        ours, plain = timing.race(dict(enumerate(calls)), options.rounds).values()
        print(f"{name:26} {1000 * ours:8.1f} {1000 * plain:8.1f} {plain / ours:6.2f}", flush=True)


if __name__ == "__main__":
    timing.keep_freed_memory()
    main()
