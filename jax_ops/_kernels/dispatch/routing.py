"""Which kernel serves a job. The choice is made while lowering, when the platform is known."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
from jax import Array

from jax_ops._errors import UnsupportedError
from jax_ops._kernels import compat
from jax_ops._kernels.dispatch import devices, notes
from jax_ops._kernels.dispatch.job import PLATFORMS, Backend, Job, Place

BACKENDS: tuple[Backend, ...] = ("xla", *PLATFORMS)


@dataclass(unsafe_hash=True)
class Route:
    """One job in a lowered program, the back ends that could serve it, and the one that it got.

    Routes that differ only in what they got are equal, so a route names a choice across lowerings.
    Its `work` is the job, or for a chain the program, whatever buffers that reuses.
    Only a shard shows which of the back end's kernels serves, so `run` fills in `ran`, its name,
    `obstacles`, which say why it was not the first, and what it `noted`.
    """

    job: Job = field(compare=False)
    operands: tuple[jax.ShapeDtypeStruct, ...]
    eligible: tuple[Backend, ...]
    backend: Backend = field(compare=False)
    ran: str = field(default="", compare=False)
    obstacles: str | None = field(default=None, compare=False)
    noted: notes.Notes = field(default_factory=notes.Notes, compare=False)
    work: Any = field(init=False)

    def __post_init__(self) -> None:
        self.work = getattr(self.job, "program", self.job)

    @property
    def operator(self) -> str:
        return self.job.name

    def run(self, place: Place, *operands: Array) -> list[Array]:
        """The results for one shard, from the first kernel of the back end that takes it."""
        refusals = []
        for kernel in self.job.kernels:
            if kernel.backend != self.backend:
                continue
            if reason := kernel.refusal(self.job, place, *operands):
                refusals.append(reason)
                continue
            self.ran, self.obstacles = kernel.name, next(iter(refusals), self.obstacles)
            with notes.taking() as self.noted:
                return kernel.run(self.job, place, *operands)
        _refuse(self.job, self.backend, refusals[0])


def run_on(backend: Backend, job: Job, place: Place, *operands: Array) -> list[Array]:
    """The results for one shard of a job that is a step of another's kernel."""
    return Route(job, (), (backend,), backend).run(place, *operands)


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


def is_steered() -> bool:
    """Whether something, such as autotuning, is choosing the back ends of what is lowered."""
    watching = _watch.get()
    return bool(watching and watching[1])


def unavailable(backend: Backend, platform: str | None) -> str | None:
    """Why this back end does not exist on this platform, or None."""
    if backend == "xla":
        return None
    if backend == "pallas" and not compat.HAS_MOSAIC_GPU:
        return f"it needs jax 0.11.2 or newer, and this is {jax.__version__}"
    wanted = PLATFORMS[backend]
    if platform is None:
        return f"it needs the {wanted} platform, and a mesh on which each shard can be addressed"
    if platform != wanted:
        return f"it needs the {wanted} platform, and this runs on {platform}"
    if backend == "pallas" and (reason := devices.older_than(8.0)):
        return f"it needs {reason}"
    return None


def _obstacle(job: Job, backend: Backend, place: Place, operands: Sequence[Any]) -> str | None:
    """Why none of a back end's kernels can serve, or None."""
    if reason := unavailable(backend, place.platform):
        return reason
    symbolic = [x.shape for x in operands if any(map(jax.export.is_symbolic_dim, x.shape))]
    if symbolic and backend != "xla":
        return f"a kernel is made for one shape, and this is the symbolic shape {symbolic[0]}"
    first = None
    for kernel in job.kernels:
        if kernel.backend == backend:
            reason = kernel.refusal(job, place, *operands)
            if not reason:
                return None
            first = first or reason
    return first or f"{job.name} has no such kernel"


def _default(job: Job, place: Place, operands: Sequence[Any]) -> tuple[Backend, str | None]:
    """The back end of the first kernel with nothing against it, and what was against the best."""
    if place.exported:
        return "xla", "an exported function is portable StableHLO"
    against = None if place.platform else "no kernel serves this platform or this mesh"
    for kernel in job.kernels:
        if not unavailable(kernel.backend, place.platform):
            reasons = [kernel.drawback(job, place, *operands)]
            if not any(reasons) or _watch.get():  # a refusal may be slow to find
                reasons.insert(0, kernel.refusal(job, place, *operands))
            if not any(reasons):
                break
            against = against or "\n".join(filter(None, reasons))
    return kernel.backend, against


def _refuse(job: Job, backend: Backend, reason: str) -> NoReturn:
    reasons = "; ".join(reason.splitlines())
    raise UnsupportedError(
        f"{job.name}: implementation {backend!r} cannot run: {reasons}. "
        "Pass implementation=None or 'xla'."
    )


def choose(
    job: Job, implementation: Backend | None, place: Place, operands: Sequence[Any]
) -> Route:
    """The route of one job. A named implementation is taken or refused, never replaced."""
    if implementation is None:
        backend, against = _default(job, place, operands)
    elif reason := _obstacle(job, implementation, place, operands):
        _refuse(job, implementation, reason)
    else:
        backend, against = implementation, None

    specs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    route = Route(job, specs, (backend,), backend, obstacles=against)
    if not (watching := _watch.get()):
        return route
    routes, steering = watching
    if implementation is None:
        route.eligible = tuple(b for b in BACKENDS if not _obstacle(job, b, place, operands))
    if steering and (steered := steering(route) or backend) != backend:
        route.backend, route.obstacles = steered, None
    if route not in routes:
        routes.append(route)
    return route
