"""What a kernel tells a plan while it is lowered. Only then are its shapes and its target known."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Notes:
    """Functions that print each generated kernel, and what XLA does `before` and `after` it."""

    listings: list[Callable[[], str]] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)


_taken: ContextVar[Notes | None] = ContextVar("jax_ops_notes", default=None)


def current() -> Notes:
    return _taken.get() or Notes()


@contextlib.contextmanager
def taking() -> Iterator[Notes]:
    token = _taken.set(Notes())
    try:
        yield current()
    finally:
        _taken.reset(token)
