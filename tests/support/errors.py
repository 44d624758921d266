"""The error of a quantisation in each of its groups, in float64."""

import numpy as np

from benchmarks.reference import oracle
from jax_ops._ops.quantized_array import blocks


def in_groups(reduce, x, q):
    for axis, size in enumerate(blocks(q)):
        x = reduce.reduceat(x, np.arange(0, x.shape[axis], size), axis)
    return x


def squared_errors(q, x, importance=1.0):
    with np.errstate(invalid="ignore"):
        error = np.asarray(q).astype(np.float64) - oracle.cast(x, np.float32)
    return in_groups(np.add, importance * error**2, q)


def for_each_element(parameter, q):
    x = np.asarray(parameter).astype(np.float64)
    for axis, size in enumerate(blocks(q)):
        x = np.take(x, np.arange(q.shape[axis]) // size, axis)
    return x
