"""Which back end serves a job. The choice is made while lowering, when the platform is known."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax

from jax_ops._errors import UnsupportedError
from jax_ops._kernels import compat
from jax_ops._kernels.cpu import library
from jax_ops._kernels.job import Backend, Job

BACKENDS: tuple[Backend, ...] = ("xla", "native", "pallas")


@dataclass(frozen=True)
class Route:
    """One job in a lowered program, the back end that it got, and those that could serve it."""

    operator: str
    operands: tuple[jax.ShapeDtypeStruct, ...]
    backend: Backend
    eligible: tuple[Backend, ...]


@dataclass(frozen=True)
class _Watch:
    preferred: Sequence[Backend]
    routes: list[Route] = field(default_factory=list)


_watch: ContextVar[_Watch | None] = ContextVar("jax_ops_routing", default=None)


@contextlib.contextmanager
def watch(preferred: Sequence[Backend] = ()) -> Iterator[list[Route]]:
    """Collect the routes of what is lowered inside. A cached lowering reports nothing.

    The n-th job that is lowered takes the n-th of `preferred`, if that is eligible for it.
    """
    current = _Watch(preferred)
    token = _watch.set(current)
    try:
        yield current.routes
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

    if current := _watch.get():
        eligible = (backend,) if implementation else tuple(b for b in BACKENDS if not obstacle(b))
        position = len(current.routes)
        if position < len(current.preferred) and current.preferred[position] in eligible:
            backend = current.preferred[position]
        specs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        current.routes.append(Route(job.name, specs, backend, eligible))
    return backend
