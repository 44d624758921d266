"""Fusing a callable that holds weights, as the layers of Flax NNX and Equinox do."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np
from jax.tree_util import Partial

from jax_ops._errors import UnsupportedError


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Module:
    """A callable pytree as an argument for `jax.jit`: only its arrays are traced."""

    arrays: dict[int, Any]
    others: tuple[tuple[int, Any], ...] = field(metadata={"static": True})
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, fn: Any) -> Self:
        leaves, structure = jax.tree.flatten(fn)
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}
        return cls(arrays, tuple(p for p in enumerate(leaves) if p[0] not in arrays), structure)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = [leaf for _, leaf in sorted([*self.arrays.items(), *self.others])]
        copy = self.structure.unflatten(leaves)
        results = copy(*args, **kwargs)
        if not all(map(operator.is_, jax.tree.leaves(copy), leaves)):
            raise UnsupportedError(
                "fuse: the module changes its own state when it is called, and the change would "
                "be lost. Fuse a function inside its __call__, or put it in evaluation mode."
            )
        return results


def holder(fn: Any) -> Any:
    """`fn` as a callable pytree if it, or the object that it is a method of, holds JAX arrays."""
    if inspect.ismethod(fn):
        fn = Partial(fn.__func__, fn.__self__)
    elif isinstance(fn, functools.partial):
        return None  # it cannot change, and its arguments may have to stay concrete
    return fn if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fn)) else None


def reading_weights(fn: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """`call` with a first argument: the `Module` of `fn` as it is at the time.

    For a module this is a pytree, so that gradients and optimisers find the weights. For a method
    it is not, because the object may keep it as an attribute and would then contain itself.
    """

    def run(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(Module.of(module), *args, **kwargs)

    return (functools.partial if inspect.ismethod(fn) else Partial)(run, holder(fn))
