"""One call of everything, for tests of what all operators have in common."""

import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from jax_ops._ops.elementwise import TABLE

f32 = np.float32


def every_operator(x):
    """The result of each operator on a [6, 8] matrix of floats."""
    row, integers = x[0], ops.cast(x, "int8")
    weights = ops.dynamic_quantize(ops.cast(x, f32).T, 0)
    plain = [entry for entry in TABLE.values() if entry.name not in ("cast", "muls")]
    return [
        [entry.function(*(x, row)[: entry.arity]) for entry in plain],
        [entry.function(x, 2) for entry in plain if entry.arity == 2],
        [ops.muls(x, 0.1), ops.add(integers, 1), ops.less(integers, 3), ops.muls(integers, 2)],
        [reduce(x, 0) for reduce in (ops.reduce_max, ops.reduce_min, ops.reduce_absmax)],
        [ops.cast(index, "int32") for index in (ops.reduce_argmax(x, 1), ops.reduce_argmin(x))],
        [ops.quantize(x, 0.05, 3), ops.quantize(x, row, integers[0])],
        [ops.dequantize(integers, 0.5, 3), ops.dequantize(integers, row)],
        ops.dynamic_quantize(x, asymmetric=True, group_size=4).dequantize(),
        ops.dynamic_quantize(x, 0, dtype=jnp.float8_e4m3fn, implementation="xla"),
        ops.fake_quantize(x),
        ops.quantized_matmul(x, weights, x[:, 0]),
        ops.fuse(lambda x: ops.dynamic_quantize(ops.add(x, x)))(x),
    ]
