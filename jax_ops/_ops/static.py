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
    def of(cls, operator: str, fn: Callable[..., Any], numbers: Any, names: Any) -> Self:
        numbers = {as_integer(operator, "static_argnums", n) for n in _listed(numbers)}
        names = _listed(names)
        if not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"{operator}: static_argnames must be strings, but got {names!r}.")
        if not numbers and not names:
            return cls((), ())
        try:
            jax.jit(fn, static_argnums=tuple(numbers), static_argnames=names)
        except ValueError as error:
            raise ArgumentError(f"{operator}: {error}") from None
        for number, p in enumerate(_parameters(fn)):
            if p.kind is p.POSITIONAL_OR_KEYWORD and (number in numbers or p.name in names):
                numbers.add(number)
                names.append(p.name)
        return cls(tuple(sorted(numbers)), tuple(sorted(set(names))))

    def after_one(self) -> Self:
        """The same arguments, of a function that takes one more before all others."""
        return type(self)(tuple(n + (n >= 0) for n in self.numbers), self.names)

    def map_others(self, function: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
        """Both kinds of arguments, with `function` applied to the leaves of those not static."""

        def mapped(x: Any, static: bool) -> Any:
            return x if static else jax.tree.map(function, x)

        numbers = {n + len(args) if n < 0 else n for n in self.numbers}
        return (
            [mapped(x, number in numbers) for number, x in enumerate(args)],
            {name: mapped(x, name in self.names) for name, x in kwargs.items()},
        )


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except ValueError:  # `getattr` has no signature, and `jax.jit` takes it
        return []


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if np.iterable(given) and not isinstance(given, str) else [given]
