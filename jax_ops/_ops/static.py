"""Which arguments of a user's function are static."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from jax_ops._errors import ArgumentError
from jax_ops._ops.arguments import as_integer


@dataclass(frozen=True)
class Static:
    """A parameter that can be passed either way is in both fields."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, fn: Callable[..., Any], numbers: Any, names: Any) -> Self:
        numbers, names = as_numbers("static_argnums", numbers), as_names("static_argnames", names)
        if not numbers and not names:
            return cls((), ())
        # From jax 0.12, a negative number counts back from the last parameter, given or not.
        jitted = jit(fn, static_argnums=numbers, static_argnames=names)
        numbers, names = set(jitted.__getstate__()["static_argnums"]), list(names)
        for number, p in enumerate(signature(fn).parameters.values()):
            if p.kind is p.POSITIONAL_OR_KEYWORD and (number in numbers or p.name in names):
                numbers.add(number)
                names.append(p.name)
        return cls(tuple(sorted(numbers)), tuple(sorted(set(names))))

    @property
    def options(self) -> dict[str, Any]:
        return {"static_argnums": self.numbers, "static_argnames": self.names}

    def after_one(self) -> Self:
        """The same arguments, of a function that takes one more before all others."""
        return type(self)(shifted(self.numbers), self.names)

    def others(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Both kinds of arguments, without those that are static."""
        if not self.numbers and not self.names:
            return args, kwargs
        numbers = self._among(len(args))
        return (
            [x for number, x in enumerate(args) if number not in numbers],
            {name: x for name, x in kwargs.items() if name not in self.names},
        )

    def map_others(self, function: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
        """Both kinds of arguments, with `function` applied to the leaves of those not static."""

        def mapped(x: Any, static: bool) -> Any:
            return x if static else jax.tree.map(function, x)

        numbers = self._among(len(args))
        return (
            [mapped(x, number in numbers) for number, x in enumerate(args)],
            {name: mapped(x, name in self.names) for name, x in kwargs.items()},
        )

    def _among(self, count: int) -> set[int]:
        return {n + count if n < 0 else n for n in self.numbers}


def jit(fn: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, with our error for an option that it refuses."""
    try:
        return jax.jit(fn, **options)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"fuse: {error}") from None


def as_numbers(option: str, given: Any) -> tuple[int, ...]:
    return tuple(as_integer("fuse", option, n) for n in _listed(given))


def as_names(option: str, given: Any) -> tuple[str, ...]:
    names = _listed(given)
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"fuse: {option} must be strings, but got {names!r}.")
    return tuple(names)


def shifted(numbers: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n + (n >= 0) for n in numbers)


def signature(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except ValueError:  # `getattr` has no signature, and `jax.jit` takes it
        return inspect.signature(lambda *args, **kwargs: None)


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if np.iterable(given) and not isinstance(given, str) else [given]
