"""Moving bits between the lanes of vectors, as the layouts in memory need."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jax_ops._kernels.cpu.llvm.vector import Vector


def in_lanes_of(x: Vector, dtype: Any) -> Vector:
    """The same bits, in more lanes or fewer."""
    dtype = np.dtype(dtype)
    cut = replace(x, dtype=dtype, count=x.count * x.dtype.itemsize // dtype.itemsize)
    return cut if cut.type == x.type else cut.of(f"bitcast {x} to {cut.type}")


def high_halves(x: Vector) -> Vector:
    """The upper 16 bits of 32-bit lanes, in one shuffle where a shift and a cast take five."""
    return in_lanes_of(x, np.uint16).shuffle(range(1, 2 * x.count, 2))


def packed(x: Vector) -> Vector:
    """Bytes that are below 16, two to a byte."""
    pairs = in_lanes_of(x, np.uint16)
    return (pairs | (pairs >> 4)).astype(np.uint8)


def unpacked(x: Vector) -> Vector:
    """The low half and then the high half of each byte."""
    pairs = x.astype(np.uint16)
    return in_lanes_of((pairs | (pairs << 4)) & 0x0F0F, np.uint8)


def joined(vectors: Sequence[Vector]) -> Vector:
    """A power of two of equal vectors, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.count), high)


def parts_by_turns(vectors: Sequence[Vector]) -> list[Vector]:
    """The first four lanes of each vector end to end, then the next four of each, and so on."""
    count = vectors[0].count
    if count == 16 == 4 * len(vectors):  # LLVM would move each part on its own
        for _ in range(2):
            vectors = [
                a.shuffle([lane for lane in range(32) if lane // 4 % 2 == odd], b)
                for odd in (0, 1)
                for a, b in (vectors[:2], vectors[2:])
            ]
        return list(vectors)
    parts = (range(first, first + 4) for first in range(0, count, 4))
    return [joined([x.shuffle(part) for x in vectors]) for part in parts]


def _zipped(a: Vector, b: Vector) -> list[Vector]:
    """Within each 16 bytes, the first halves of both taking turns, and then the second halves."""
    part = 16 // a.dtype.itemsize
    return [
        a.shuffle(
            [
                p + half + i // 2 + i % 2 * a.count
                for p in range(0, a.count, part)
                for i in range(part)
            ],
            b,
        )
        for half in (0, part // 2)
    ]


def zipped_quads(vectors: Sequence[Vector]) -> list[Vector]:
    """Four vectors taking turns within each 16 bytes: in 32-bit lanes, a 4 by 4 transpose."""
    dtype = vectors[0].dtype
    pairs = (
        [in_lanes_of(x, f"u{2 * dtype.itemsize}") for x in _zipped(*vectors[first : first + 2])]
        for first in (0, 2)
    )
    return [in_lanes_of(x, dtype) for both in zip(*pairs, strict=True) for x in _zipped(*both)]


def interleave(vectors: Sequence[Vector]) -> Vector:
    """The first lane of each vector, then the second of each, and so on."""
    whole, count = vectors[0], vectors[0].count
    for vector in vectors[1:]:
        both = max(whole.count, 2)
        lanes = [*range(whole.count), *range(both, both + count)]
        whole = whole.resized(both).shuffle(lanes, vector.resized(both))
    return whole.shuffle([i * count + lane for lane in range(count) for i in range(len(vectors))])


def interleave_first(vectors: Sequence[Vector], count: int) -> Vector:
    """`interleave` of the first `count` lanes.

    LLVM fails on some odd shuffles of bytes: for aarch64 it aborts on 5 lanes of 2 vectors, and for
    AVX-512 it never ends on 17. So whole vectors are shuffled, and a load that it cannot see
    through takes the first lanes.
    """
    code, dtype = vectors[0].code, vectors[0].dtype
    lanes = max(8, 1 << (count - 1).bit_length())
    if dtype.itemsize > 1 or len(vectors) == 1 or count == lanes:
        return interleave([x.resized(count) for x in vectors])
    slot = code.reserve(lanes * len(vectors))
    code.store(slot, interleave([x.resized(lanes) for x in vectors]))
    first = Vector(code, dtype, count * len(vectors), "")
    return first.of(f"load volatile {first.type}, ptr {slot}, align 1")
