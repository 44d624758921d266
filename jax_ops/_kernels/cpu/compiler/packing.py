"""Moving bits between the lanes of vectors, as the layouts in memory need."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jax_ops._kernels.cpu.compiler.ir import Vector


def _in_lanes_of(x: Vector, dtype: Any) -> Vector:
    """The same bits, in more lanes or fewer."""
    dtype = np.dtype(dtype)
    cut = replace(x, dtype=dtype, count=x.count * x.dtype.itemsize // dtype.itemsize)
    return cut.of(f"bitcast {x} to {cut.type}")


def high_halves(x: Vector) -> Vector:
    """The upper 16 bits of 32-bit lanes, in one shuffle where a shift and a cast take five."""
    return _in_lanes_of(x, np.uint16).shuffle(range(1, 2 * x.count, 2))


def packed(x: Vector) -> Vector:
    """Bytes that are below 16, two to a byte."""
    pairs = _in_lanes_of(x, np.uint16)
    return (pairs | (pairs >> 4)).astype(np.uint8)


def unpacked(x: Vector) -> Vector:
    """The low half and then the high half of each byte."""
    pairs = x.astype(np.uint16)
    return _in_lanes_of((pairs | (pairs << 4)) & 0x0F0F, np.uint8)


def interleave(vectors: Sequence[Vector]) -> Vector:
    """The first lane of each vector, then the second of each, and so on."""
    whole, count = vectors[0], vectors[0].count
    for vector in vectors[1:]:
        both = max(whole.count, 2)
        lanes = [*range(whole.count), *range(both, both + count)]
        whole = whole.resized(both).shuffle(lanes, vector.resized(both))
    return whole.shuffle([i * count + lane for lane in range(count) for i in range(len(vectors))])
