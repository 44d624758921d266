"""What kind of device JAX runs on."""

import jax
from jax.extend.backend import get_default_device


def default_platform() -> str:
    """The default platform as lowering names it: "cuda" or "rocm" where JAX says "gpu"."""
    client = jax.devices()[0].client
    # A GPU's version is "PJRT C API\ncuda 13000" or the like.
    return next((p for p in ("cuda", "rocm") if p in client.platform_version), client.platform)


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
