"""Fusing a callable that holds weights, as the layers of Flax NNX and Equinox do."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, Self

import jax
import numpy as np
from jax.tree_util import Partial

from jax_ops._errors import UnsupportedError
from jax_ops._kernels.ir.source import call_for_user


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Module:
    """A callable pytree as an argument for `jax.jit`: only its arrays are traced.

    The `others` have their `spellings` in the cache key too, as 1 equals 1.0 and 0.0 equals -0.0.
    """

    arrays: dict[int, Any]
    others: tuple[tuple[int, Any], ...] = field(metadata={"static": True})
    spellings: tuple[str, ...] = field(metadata={"static": True})
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, fn: Any) -> Self:
        leaves, structure = jax.tree.flatten(fn)
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}
        others = tuple(pair for pair in enumerate(leaves) if pair[0] not in arrays)
        spellings = tuple(repr(x) for _, x in others if isinstance(x, Number | np.generic))
        return cls(arrays, others, spellings, structure)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = [leaf for _, leaf in sorted([*self.arrays.items(), *self.others])]
        copy = self.structure.unflatten(leaves)
        return _unless_it_changes(copy, lambda: copy(*args, **kwargs))


def _unless_it_changes(module: Any, call: Callable[[], Any]) -> Any:
    """The results of `call`, which works on a copy of the user's module."""

    def is_module(x: Any) -> bool:
        return x is module

    before, structure = jax.tree.flatten(module)
    results = call()
    after, changed = jax.tree.flatten(module)
    is_same = operator.eq(changed, structure) and all(map(operator.is_, before, after))
    if not (is_same or any(map(is_module, jax.tree.leaves(results, is_module)))):
        raise UnsupportedError(
            "fuse: the module changes its own state when it is called, and the change would "
            "be lost. Fuse a function inside its __call__, or put it in evaluation mode."
        )
    return results


def call_keeping_state(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn`. If it is a method of its first argument, it may not change that unseen."""
    call, name = functools.partial(call_for_user, fn, *args, **kwargs), getattr(fn, "__name__", "")
    members = (vars(own).get(name) for x in args[:1] for own in type(x).__mro__)
    is_method = any(m and inspect.unwrap(m) is inspect.unwrap(fn) for m in members)
    return _unless_it_changes(args[0], call) if is_method else call()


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
