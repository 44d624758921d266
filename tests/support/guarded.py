"""Running a chain's generated kernel outside JAX, for any target, between unreadable pages."""

import functools
import struct
import subprocess
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.cpu.llvm import targets
from jax_ops._kernels.cpu.rows import call
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.jobs.fusion import Fusion
from tests.support.fusing import read
from tests.support.processes import ROOT

SOURCE = ROOT / "jax_ops/_kernels/cpu/src"
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def _runner(architecture):
    foreign = architecture != targets.architecture()
    program = f"{_FOLDER.name}/{architecture}"
    compiler = [f"{architecture}-linux-gnu-g++", "-static"] if foreign else ["c++"]
    flags = "-std=c++17", "-pthread", f"-I{SOURCE}", "-Wl,--wrap=aligned_alloc,--wrap=free"
    sources = (SOURCE / f"{name}.cc" for name in ("rows", "library", "parallel"))
    main = ROOT / "tests/kernels/cpu/run_rows.cc"
    subprocess.run([*compiler, *flags, main, *sources, "-o", program], check=True)
    return [f"qemu-{architecture}", program] if foreign else [program]


def _is_packed(spec):
    return jax.dtypes.itemsize_bits(spec.dtype) == 4


def _bytes_of(x, spec):
    data = np.frombuffer(np.asarray(x).astype(spec.dtype).tobytes(), np.uint8)
    return (data[::2] & 15 | data[1::2] << 4 if _is_packed(spec) else data).tobytes()


def run_image(kernel, operands, target):
    """The results of one thread, and those of three."""
    data = [struct.pack("<Q", len(kernel.content)), kernel.content]
    data += map(_bytes_of, operands, kernel.inputs.values())
    command = _runner(target.architecture)
    both = subprocess.run(command, input=b"".join(data), stdout=subprocess.PIPE, check=True).stdout
    runs, start = ([], []), 0
    for results in runs:
        for spec in kernel.results:
            data = np.frombuffer(both, np.uint8, nbytes(spec), start)
            start += data.size
            data = np.stack([data & 15, data >> 4], 1) if _is_packed(spec) else data
            results.append(data.ravel().view(spec.dtype).reshape(spec.shape))
    return runs


def run(function, operands, target, strided=None):
    """The leaves of the function's result, with its kernel run outside JAX."""
    reading, inputs, operands = read(function, *operands, strided=strided)
    geometry = call.geometry_of(Fusion(reading.program).simplified, operands)
    kernel = call.build(geometry, target)
    alone, shared = run_image(kernel, [operands[i] for i in kernel.inputs], target)
    arrays = []
    for one, other, _ in zip(alone, shared, reading.program.results, strict=False):
        assert one.tobytes() == other.tobytes(), "threads or alignment changed a result"
        arrays.append(jnp.asarray(one))
    return reading.finish(inputs, call.finish(geometry, Place(None), kernel, arrays))
