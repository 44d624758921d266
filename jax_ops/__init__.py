"""Fused row-wise kernels, reductions and quantisation for JAX."""

from jax_ops._checkpoints.load import load_quantized
from jax_ops._checkpoints.save import save_quantized
from jax_ops._chips.product import Product
from jax_ops._chips.report import PortabilityReport
from jax_ops._chips.target import target
from jax_ops._errors import ArgumentError, DTypeError, JaxOpsError, ShapeError, UnsupportedError
from jax_ops._executor.plan import Plan, plan
from jax_ops._executor.trace import portability
from jax_ops._ops.dynamic import dynamic_quantize
from jax_ops._ops.elementwise import (
    add,
    cast,
    cos,
    equal,
    greater,
    less,
    logical_and,
    logical_not,
    logical_or,
    mul,
    muls,
    neg,
    realdiv,
    sin,
    sub,
    tanh,
)
from jax_ops._ops.fake_quantize import fake_quantize
from jax_ops._ops.fuse import fuse
from jax_ops._ops.matmul import quantized_matmul
from jax_ops._ops.quantize import dequantize, quantize
from jax_ops._ops.quantized_array import QuantizedArray
from jax_ops._ops.reduce import (
    reduce_absmax,
    reduce_argmax,
    reduce_argmin,
    reduce_max,
    reduce_min,
)
from jax_ops._ops.weights.quantize import quantize_weights
from jax_ops._ops.weights.run import with_quantized_weights

__version__ = "0.2.0"
__all__ = [
    "ArgumentError",
    "DTypeError",
    "JaxOpsError",
    "Plan",
    "PortabilityReport",
    "Product",
    "QuantizedArray",
    "ShapeError",
    "UnsupportedError",
    "add",
    "cast",
    "cos",
    "dequantize",
    "dynamic_quantize",
    "equal",
    "fake_quantize",
    "fuse",
    "greater",
    "less",
    "load_quantized",
    "logical_and",
    "logical_not",
    "logical_or",
    "mul",
    "muls",
    "neg",
    "plan",
    "portability",
    "quantize",
    "quantize_weights",
    "quantized_matmul",
    "realdiv",
    "reduce_absmax",
    "reduce_argmax",
    "reduce_argmin",
    "reduce_max",
    "reduce_min",
    "save_quantized",
    "sin",
    "sub",
    "tanh",
    "target",
    "with_quantized_weights",
]
