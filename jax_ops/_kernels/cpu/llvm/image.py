"""A kernel as one string of bytes: its signature, its stages and its machine code."""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_ops._kernels.cpu.llvm import linker, targets
from jax_ops._kernels.cpu.llvm.function import Function, Stage
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.formats import nbytes

# `src/rows.cc` reads what this file writes. Change the last character in both with the format.
_MAGIC = b"jaxrows3"
# XLA's numbers for element types, from its FFI's `c_api.h`.
_XLA_TYPES = {
    **{"bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5},
    **{"uint8": 6, "uint16": 7, "uint32": 8, "uint64": 9},
    **{"float16": 10, "float32": 11, "float64": 12, "bfloat16": 16},
    **{"float8_e5m2": 19, "float8_e4m3fn": 20, "float8_e4m3b11fnuz": 23, "float8_e5m2fnuz": 24},
    **{"float8_e4m3fnuz": 25, "float8_e4m3": 28, "float8_e3m4": 29, "float8_e8m0fnu": 33},
    **{"int4": 21, "uint4": 22, "float4_e2m1fn": 32},
}


class Image(NamedTuple):
    """A kernel, and its buffers: some operands, by number, and results. A workspace may follow."""

    content: bytes
    inputs: dict[int, jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]


# A plan lowers twice, and a model has one chain in every layer.
@functools.lru_cache(32)
def _machine_code(module: str, target: Target) -> bytes:
    return linker.link(targets.object_code(module, target))


def assemble(
    function: Function,
    stages: Sequence[Stage],
    inputs: dict[int, jax.ShapeDtypeStruct],
    results: list[jax.ShapeDtypeStruct],
    scratch: int,
) -> Image:
    """Compile a function for which each thread needs so many bytes of `scratch` memory."""
    target = function.target
    code = _machine_code(function.module(), target)
    numbers = [target.has_dot, len(inputs), len(results), len(stages), scratch, len(code)]
    for x in (*inputs.values(), *results):
        numbers += _XLA_TYPES[x.dtype.name], nbytes(x), x.size
    numbers += (n for stage in stages for n in stage)
    names = _MAGIC, target.architecture.encode(), target.instruction_set.encode()
    header = struct.pack(f"<8s8s8s{len(numbers)}q", *names, *numbers)
    return Image(header + code, inputs, results)
