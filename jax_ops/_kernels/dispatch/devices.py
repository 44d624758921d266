"""What kind of device JAX runs on."""

import functools
import os

import jax
from jax.extend.backend import get_default_device

_GIB = 2**30
# What a device that is not here, or that does not tell, is taken to have.
ASSUMED_MEMORY = 16 * _GIB


def default_platform() -> str:
    """The default platform as lowering names it: "cuda" or "rocm" where JAX says "gpu"."""
    client = jax.devices()[0].client
    # A GPU's version is "PJRT C API\ncuda 13000" or the like.
    return next((p for p in ("cuda", "rocm") if p in client.platform_version), client.platform)


@functools.cache
def memory(platform: str) -> int:
    """The bytes that a device of this platform can allocate.

    They are rounded down to GiB, so that like machines compile like programs.
    """
    found = None
    if platform == "cpu" and hasattr(os, "sysconf"):
        found = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    elif platform == default_platform():
        found = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return (found - found % _GIB or found) if found and found > 0 else ASSUMED_MEMORY


def older_than(capability: float) -> str | None:
    """The NVIDIA GPU that is needed and the one that is here, if that one is too old.

    Mosaic compiles for the default device, or for an H100 if that is no NVIDIA GPU. On too old a
    one it only says "Pass pipeline failed", or prints pages of errors from ptxas.
    """
    device = get_default_device()
    own = str(getattr(device, "compute_capability", ""))
    if not own[:1].isdigit() or float(own) >= capability:  # AMD's is "gfx942" or the like
        return None
    return (
        f"a GPU of compute capability {capability} or newer, and this {device.device_kind} "
        f"has {own}"
    )
