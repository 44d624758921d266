"""Compiling for an NVIDIA GPU on a machine that has none. It needs the CUDA plugin and ptxas."""

import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import math
import os
import re
import shutil
import subprocess
import types
from collections.abc import Callable, Sequence
from unittest import mock

import jax
import jax.numpy as jnp

# The compute capability and shared memory per block of an H100 and an A100.
ARCHITECTURES = {
    "sm_90a": ("major: 9 feature_extension: ACCELERATED_FEATURES", 232448),
    "sm_80": ("major: 8", 166912),
}
# What a process that compiles must start with. A kernel from the cache would leave no dump.
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
_DEVICE = """
platform_name: "CUDA"  device_description_str: "NVIDIA {name}"
gpu_device_info {{
  cuda_compute_capability {{ {capability} }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared}
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 80000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
}}"""


def spec(shape, dtype):
    return jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Case:
    """A function and the `spec` of each argument. A 64-bit argument turns 64-bit mode on."""

    fn: Callable
    specs: Sequence[jax.ShapeDtypeStruct]

    def mode(self):
        wide = any(x.dtype.itemsize == 8 for x in self.specs)
        return jax.enable_x64(wide or jax.config.jax_enable_x64)


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What the compilers made of a case. The figures cover Mosaic's kernels and XLA's alike."""

    kernels: int  # launches, of which a loop counts as one
    mosaic_kernels: int  # Pallas kernels, in loops too
    passes: int  # kernels that read an array as large as the largest argument
    registers: int  # per thread, in the kernel that takes most
    spill_bytes: int  # spill stores and stack frames, over all kernels
    temporary_bytes: int
    hlo: str  # optimised
    ptx: str
    launches: list[dict]  # of each Pallas kernel: "blocks", "shared_bytes" and "buffers"

    @property
    def wide_loads(self):
        """The number of 128-bit loads from global memory in the PTX."""
        return self.load_bits.count(128)

    @property
    def load_bits(self):
        """The width of each load from global memory. Mosaic's mostly name no address space."""
        loads = re.findall(r"\bld(?:\.global[.\w:]*?)?(?:\.v(\d))?\.[bfsu](\d+)\s", self.ptx)
        return [int(count or 1) * int(bits) for count, bits in loads]

    @property
    def operands(self):
        """The position among the case's arguments of each operand of its one Pallas kernel."""
        entry = self.hlo.split("\nENTRY ")[1]
        source = dict(re.findall(r"(%\S+) = \S+ (?:parameter|bitcast)\((.*?)\)", entry))
        (call,) = re.findall(r'custom-call\((.*?)\), custom_call_target="mosaic_gpu', entry)

        def position(name):
            return int(name) if name.isdigit() else position(source[name])

        return [position(name) for name in re.findall(r"%[\w.-]+", call)]


def _ptxas():
    """The ptxas that XLA takes. `cuda_path` is $CUDA_ROOT or NVIDIA's wheels, and may lack it."""
    toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda"]
    first, *others = (root and f"{root}/bin" for root in (jax._src.lib.cuda_path, *toolkits))
    folders = filter(None, [first, *os.get_exec_path(), *others])
    return shutil.which("ptxas", path=os.pathsep.join(folders))


def missing():
    """What stands in the way of `compile_cases`, or None."""
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        return f"compiling needs `pip install jax-cuda13-plugin=={jax.__version__}`"
    return None if _ptxas() else "compiling needs ptxas: `pip install nvidia-cuda-nvcc`"


def _compiled_afresh(salt):
    """Salt Mosaic's kernel hashes: for a kernel that an earlier case compiled, it dumps no PTX."""
    salted = types.SimpleNamespace(sha256=lambda code: hashlib.sha256(salt.encode() + code))
    return mock.patch("jax.experimental.mosaic.gpu.core.hashlib", salted)


@functools.cache
def _device(architecture):
    from jax.experimental import topologies

    capability, shared = ARCHITECTURES[architecture]
    config = _DEVICE.format(name=architecture, capability=capability, shared=shared)
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def _lowered(case, architecture):
    device = _device(architecture)
    where = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where) for x in case.specs]
    return jax.jit(lambda *arrays: case.fn(*arrays), keep_unused=True).lower(*specs)


def temporary_bytes(case, architecture):
    with case.mode():
        return _lowered(case, architecture).compile().memory_analysis().temp_size_in_bytes


def compile_here(case, architecture, dump):
    """`Compiled`, by a process that may abort. `dump` is a new folder for the compilers' files."""
    device = _device(architecture)
    os.environ["MOSAIC_GPU_DUMP_TO"] = str(dump / "mosaic")
    (dump / "mosaic").mkdir(parents=True)
    # Mosaic takes the architecture from the default device.
    with case.mode(), jax.default_device(device), _compiled_afresh(str(dump)):
        options = {"xla_dump_to": str(dump / "xla"), "xla_dump_emitter_re": "ptx"}
        executable = _lowered(case, architecture).compile(options)

    kernels = _kernels(executable.as_text())
    mosaic = re.findall(r'custom_call_target="mosaic_gpu.*', executable.as_text())
    hashes = {re.search(r'kernel_hash = "(.*?)", ', line)[1] for line in mosaic}
    assert len(list(dump.glob("mosaic/*.ptx"))) == len(hashes), "a kernel's PTX was not dumped"
    files = sorted(dump.glob("*/*.ptx"))
    reports = "".join(_assemble(path, architecture) for path in files)
    largest = max(x.size for x in case.specs)
    return Compiled(
        kernels=len(kernels),
        mosaic_kernels=len(mosaic),
        passes=sum(size >= largest for _, size in kernels),
        registers=max(map(int, re.findall(r"Used (\d+) registers", reports))),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", reports))),
        temporary_bytes=executable.memory_analysis().temp_size_in_bytes,
        hlo=executable.as_text(),
        ptx="".join(path.read_text() for path in files),
        launches=[_launch(path.read_text()) for path in sorted(dump.glob("mosaic/*passes.log"))],
    )


def _launch(mlir):
    """How the host starts a kernel. Its parameters are the call's buffers in another order."""
    host = mlir[: mlir.index("\n", mlir.rindex("gpu.launch_func"))].rpartition("func.func @")[2]
    numbers = dict(re.findall(r"(%\w+) = llvm.mlir.constant\((\d+)", host))
    numbers |= re.findall(r"(%\w+) = llvm.getelementptr %\w+\[(\d+)\]", host)
    loads = dict(re.findall(r"(%\w+) = llvm.load (%\w+)", host))
    pattern = r"blocks in \((%\w+).*dynamic_shared_memory_size (%\w+) args\((.*?)\)"
    blocks, shared, parameters = re.search(pattern, host).groups()
    return {
        "blocks": int(numbers[blocks]),
        "shared_bytes": int(numbers[shared]),
        "buffers": [int(numbers.get(loads[name], 0)) for name in re.findall(r"%\w+", parameters)],
    }


def _kernels(hlo):
    """Each instruction of the entry computation that runs, and its largest operand's elements."""
    free = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
    sizes, kernels = {}, []
    for line in hlo.split("\nENTRY ")[1].split("\n}")[0].splitlines()[1:]:
        name, kind, opcode, operands = re.search(r"(%\S+) = (.+?) ([\w-]+)\((.*?)\)", line).groups()
        shape = re.search(r"\[([\d,]*)\]", kind)[1]
        sizes[name] = math.prod(int(length) for length in shape.split(",") if length)
        if opcode not in free:
            read = [sizes[operand] for operand in re.findall(r"%[\w.-]+", operands)]
            kernels.append((line, max(read, default=0)))
    return kernels


def _assemble(ptx, architecture):
    command = [_ptxas(), "-v", f"-arch={architecture}", ptx, "-o", ptx.with_suffix(".cubin")]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr
