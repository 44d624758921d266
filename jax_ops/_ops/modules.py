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
from jax_ops._kernels import compat
from jax_ops._kernels.ir.source import call_for_user


@functools.lru_cache
def _is_no_array(kind: type) -> bool:
    return not issubclass(kind, jax.Array | jax.core.Tracer | np.ndarray | jax.ShapeDtypeStruct)


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Module:
    """A callable pytree as an argument for `jax.jit`: only its arrays are traced.

    The `others` have their `spellings` in the cache key too, as 1 equals 1.0 and 0.0 equals -0.0.
    """

    arrays: list[Any]
    others: tuple[tuple[int, Any], ...] = field(metadata={"static": True})
    spellings: tuple[str, ...] = field(metadata={"static": True})
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, fn: Any) -> Self:
        leaves, structure = jax.tree_util.tree_flatten(fn)
        if not any(map(_is_no_array, map(type, leaves))):
            return cls(leaves, (), (), structure)
        kinds = set(filter(_is_no_array, map(type, leaves)))
        arrays = [None if type(x) in kinds else x for x in leaves]
        others = tuple(pair for pair in enumerate(leaves) if type(pair[1]) in kinds)
        spellings = tuple(repr(x) for _, x in others if isinstance(x, Number | np.generic))
        return cls(arrays, others, spellings, structure)

    def copy(self) -> Any:
        others = dict(self.others)
        return self.structure.unflatten([others.get(i, x) for i, x in enumerate(self.arrays)])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _unless_it_changes(self.copy(), lambda module: module(*args, **kwargs))


def _unless_it_changes(module: Any, call: Callable[[Any], Any]) -> Any:
    """The results of `call` on `module`, which is a copy of the user's module."""

    def is_module(x: Any) -> bool:
        return x is module

    before, structure = jax.tree.flatten(module)
    results = call(module)
    if any(map(is_module, jax.tree.leaves(results, is_module))):
        return results
    after, changed = jax.tree.flatten(module)
    if operator.eq(changed, structure):
        is_untouched = all(map(operator.is_, before, after))
        if is_untouched or _hands_back(Module.of(jax.tree.unflatten(structure, before)), call):
            return results
    raise UnsupportedError(
        "fuse: the module changes its own state when it is called, and the change would "
        "be lost. Fuse a function inside its __call__, or put it in evaluation mode."
    )


def _hands_back(module: Module, call: Callable[[Any], Any]) -> bool:
    """Whether `call` only replaces weights by themselves, as `nnx.remat` and `nnx.jit` do."""

    def afterwards(module: Module) -> Module:
        call(copy := module.copy())
        return Module.of(copy)

    traced, after = jax.make_jaxpr(afterwards, return_shape=True)(module)
    sources = sources_of(traced)
    is_alike = operator.eq(jax.tree.structure(after), jax.tree.structure(module))
    return is_alike and sources == list(range(len(sources)))


def sources_of(traced: Any) -> list[int | None]:
    """For each result of a jaxpr, the number of the argument that it is, if it is one."""
    jaxpr, _ = compat.open_jaxpr(traced)
    known: dict[int, int | None] = {id(x): number for number, x in enumerate(jaxpr.invars)}
    for step in jaxpr.eqns:
        if step.primitive.name in ("jit", "checkpoint", "remat2"):
            for x, source in zip(step.outvars, sources_of(step.params["jaxpr"]), strict=True):
                known[id(x)] = None if source is None else known.get(id(step.invars[source]))
    return [known.get(id(x)) for x in jaxpr.outvars]


def call_keeping_state(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn`. If it is a method of its first argument, it may not change that unseen."""
    name = getattr(fn, "__name__", "")
    members = (vars(own).get(name) for x in args[:1] for own in type(x).__mro__)
    is_method = any(m and inspect.unwrap(m) is inspect.unwrap(fn) for m in members)
    if not is_method:
        return call_for_user(fn, *args, **kwargs)
    return _unless_it_changes(args[0], lambda own: call_for_user(fn, own, *args[1:], **kwargs))


def holder(fn: Any) -> Any:
    """`fn` as a callable pytree if it, or the object that it is a method of, holds JAX arrays."""
    if inspect.ismethod(fn):
        fn = Partial(fn.__func__, fn.__self__)
    elif isinstance(fn, functools.partial):
        return None  # it cannot change, and its arguments may have to stay concrete
    return fn if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fn)) else None
