"""Print versions, devices and back ends, and why any back end is missing."""

import collections
import platform
import sys
from importlib import metadata

import jax

from jax_ops._kernels.cpu import library
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.dispatch import devices, routing
from jax_ops._kernels.dispatch.job import Backend


def main() -> int:
    installed = {d.name.replace("-", "_"): d.version for d in metadata.distributions()}
    print(f"python   {platform.python_version()} on {sys.platform} {platform.machine()}")
    for package in ("jax_ops", "jax", "jaxlib", "numpy", "llvmlite"):
        print(f"{package:8} {installed.get(package, 'not installed')}")
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    print("devices ", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
    for backend in routing.BACKENDS:
        print(f"{backend:8} {_status(backend)}")
    reason = host.problem()
    print("fuse    ", f"XLA serves: {reason}" if reason else "generates CPU kernels with LLVM")
    return 0


def _status(backend: Backend) -> str:
    if reason := routing.unavailable(backend, devices.default_platform()):
        return f"missing: {reason}"
    if backend == "native":
        if reason := library.problem():
            return f"missing: {reason}"
        sets = library.instruction_sets()
        return f"available, using {library.instruction_set()} of {', '.join(sets)}"
    if backend == "pallas":
        return "available by name and to autotune=True; not a default"
    return "available"
