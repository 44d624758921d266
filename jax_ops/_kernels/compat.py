"""Everything that differs between JAX versions, and the only import from `jax._src`."""

from typing import Any

import jax
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive

HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11, 2)


def show_devices_to_lowering(primitive: Primitive) -> None:
    """Let the primitive's lowering rule call `custom_partitioning`, which needs real devices."""
    prim_requires_devices_during_lowering.add(primitive)


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants, whether or not this JAX wraps them in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))
