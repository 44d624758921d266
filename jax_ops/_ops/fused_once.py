"""The chains inside our own operators."""

import functools
from collections.abc import Callable
from typing import Any

from jax_ops._kernels.dispatch.job import Backend
from jax_ops._ops.fuse import fuse


@functools.cache
def fused_once(
    function: Callable[..., Any], backend: Backend | None, *static_argnums: int
) -> Callable[..., Any]:
    """`function` under `fuse`, made once so that its traces are kept."""
    return fuse(function, implementation=backend, static_argnums=static_argnums)
