"""The instructions on bytes and halves that LLVM does not find in plain IR."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jax_ops._kernels.cpu.llvm.packing import in_lanes_of
from jax_ops._kernels.cpu.llvm.vector import Vector

# By the bytes in a register.
_X86 = {
    "lookup": {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"},
    "bytes": {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"},
    "halves": {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"},
    "dot": {32: "avx512.vpdpbusd.256", 64: "avx512.vpdpbusd.512"},
}


def _call(name: str, dtype: type, *operands: Vector) -> Vector:
    """An intrinsic whose result fills a register."""
    code, kind = operands[0].code, np.dtype(dtype)
    result = Vector(code, kind, code.target.register_bytes // kind.itemsize, "")
    return result.call(name, *operands)


def _x86(operation: str, dtype: type, *operands: Vector) -> Vector:
    return _call(f"x86.{_X86[operation][operands[0].code.target.register_bytes]}", dtype, *operands)


def is_arm(x: Vector) -> bool:
    return x.code.target.architecture == "aarch64"


def constants(like: Vector, numbers: Sequence[float], dtype: type) -> Vector:
    listed = ", ".join(str(like.code.constant(number, dtype)) for number in numbers)
    return replace(like, dtype=np.dtype(dtype), count=len(numbers), name=f"<{listed}>")


def look_up_bytes(table: Sequence[int], words: Vector) -> Vector:
    """Words whose bytes are below 16, with each byte replaced by its entry of the table."""
    indices = in_lanes_of(words, np.int8)
    entries = constants(indices, [*table] * (indices.count // 16), np.int8)
    if is_arm(words):
        return in_lanes_of(_call("aarch64.neon.tbl1.v16i8", np.int8, entries, indices), np.int32)
    return in_lanes_of(_x86("lookup", np.int8, entries, indices), np.int32)


def look_up_floats(table: Sequence[float], words: Vector) -> Vector:
    """The entry for the low four bits of each word. It needs AVX-512."""
    entries = constants(words, table, np.float32)
    return _call("x86.avx512.permvar.sf.512", np.float32, entries, words)


def bytes_times_128(pairs: Vector) -> list[Vector]:
    """The low and the high signed byte of each int16."""
    if is_arm(pairs):
        return [(pairs << 8) >> 1, (pairs & 0xFF00) >> 1]
    picks = (in_lanes_of(pairs.like(128 << shift), np.int8) for shift in (0, 8))
    return [_x86("bytes", np.int16, x, in_lanes_of(pairs, np.int8)) for x in picks]


def dot_of_halves(sums: Vector, w: Vector, x: Vector) -> Vector:
    """Add the two products of int16 in each word, on x86."""
    return sums + _x86("halves", np.int32, in_lanes_of(w, np.int16), in_lanes_of(x, np.int16))


def pairs_of_bytes(w: Vector, x: Vector) -> Vector:
    """The two products in each int16, on x86. `x` is signed, and they saturate."""
    return _x86("bytes", np.int16, in_lanes_of(w, np.int8), in_lanes_of(x, np.int8))


def dot_of_bytes(sums: Vector, w: Vector, x: Vector) -> Vector:
    """Add the four products in each word. `x` is signed, and `w` is so only on Arm.

    On x86 it needs a dot instruction.
    """
    if not is_arm(sums):
        return _x86("dot", np.int32, sums, w, x)
    w, x = in_lanes_of(w, np.int8), in_lanes_of(x, np.int8)
    if sums.code.target.has_dot:
        return _call("aarch64.neon.sdot.v4i32.v16i8", np.int32, sums, w, x)
    products = w.astype(np.int16) * x.astype(np.int16)
    halves = (products.shuffle(range(first, first + 8)) for first in (0, 8))
    low, high = (_call("aarch64.neon.saddlp.v4i32.v8i16", np.int32, half) for half in halves)
    return sums + _call("aarch64.neon.addp.v4i32", np.int32, low, high)
