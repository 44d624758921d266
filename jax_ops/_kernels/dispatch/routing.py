"""Which back end serves a job. The choice is made while lowering, when the platform is known."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jax_ops._errors import UnsupportedError
from jax_ops._kernels import compat
from jax_ops._kernels.cpu import library
from jax_ops._kernels.dispatch.job import Backend, Job

BACKENDS: tuple[Backend, ...] = ("xla", "native", "pallas")


@dataclass(frozen=True)
class Route:
    """One job in a lowered program, the back ends that could serve it, and the one that it got.

    Routes that differ only in that last are equal, so a route names a choice across lowerings.
    """

    job: Job
    operands: tuple[jax.ShapeDtypeStruct, ...]
    eligible: tuple[Backend, ...]
    backend: Backend = field(compare=False)

    @property
    def operator(self) -> str:
        return self.job.name


# Gives an eligible back end for a route, or None to leave it the default.
Steering = Callable[[Route], Backend | None]

_watch: ContextVar[tuple[list[Route], Steering | None] | None] = ContextVar(
    "jax_ops_routing", default=None
)


@contextlib.contextmanager
def watch(steering: Steering | None = None) -> Iterator[list[Route]]:
    """Collect, and perhaps steer, the distinct routes of what is lowered inside.

    JAX caches a lowering with the outermost function, and a cached one is neither reported nor
    steered. So lower a function made for the purpose, which nothing else will call.
    """
    routes: list[Route] = []
    token = _watch.set((routes, steering))
    try:
        yield routes
    finally:
        _watch.reset(token)


def unavailable(backend: Backend, platform: str | None) -> str | None:
    """Why no job can use this back end on this platform, or None."""
    if backend == "xla":
        return None
    if backend == "pallas" and not compat.HAS_MOSAIC_GPU:
        return f"it needs jax 0.11.2 or newer, and this is {jax.__version__}"
    wanted = "cpu" if backend == "native" else "cuda"
    if platform is None:
        return f"it needs the {wanted} platform, and a mesh on which each shard can be addressed"
    if platform != wanted:
        return f"it needs the {wanted} platform, and this runs on {platform}"
    return library.problem() if backend == "native" else None


def choose(
    job: Job, implementation: Backend | None, platform: str | None, operands: Sequence[Any]
) -> Backend:
    """The back end for one job. A named implementation is taken or refused, never replaced.

    No GPU kernel is a default, because none has been timed on hardware.
    """

    def obstacle(backend: Backend) -> str | None:
        return unavailable(backend, platform) or job.refusal(backend, *operands)

    if implementation is None:
        native = not obstacle("native") and job.gains_from_native(*operands)
        backend: Backend = "native" if native else "xla"
    elif reason := obstacle(implementation):
        raise UnsupportedError(
            f"{job.name}: implementation {implementation!r} cannot run: {reason}. "
            "Pass implementation=None or 'xla'."
        )
    else:
        backend = implementation

    if watching := _watch.get():
        routes, steering = watching
        eligible = (backend,) if implementation else tuple(b for b in BACKENDS if not obstacle(b))
        specs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        route = Route(job, specs, eligible, backend)
        if steering:
            backend = steering(route) or backend
        if route not in routes:
            routes.append(replace(route, backend=backend))
    return backend
