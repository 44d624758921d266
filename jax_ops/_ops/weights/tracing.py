"""Tracing a function of floats for arguments in which some leaves are weights."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jax_ops._errors import ArgumentError, UnsupportedError
from jax_ops._kernels.formats import FLOAT32
from jax_ops._kernels.ir.source import call_for_user
from jax_ops._ops import modules
from jax_ops._ops.arguments import FLOATS
from jax_ops._ops.quantized_array import QuantizedArray
from jax_ops._ops.static import signature
from jax_ops._ops.weights.view import View


def is_quantized(x: Any) -> bool:
    return isinstance(x, QuantizedArray)


def is_array(x: Any) -> bool:
    is_numeric = isinstance(x, np.ndarray) and x.dtype.kind not in "OSUTMm"
    return is_numeric or isinstance(x, jax.Array | jax.ShapeDtypeStruct)


def type_of(x: Any) -> Any:
    """Of the floats that a view stands for, or of an array."""
    return x.aval if isinstance(x, View) else jax.typeof(x)


def shared_dtype(leaves: Sequence[Any]) -> np.dtype:
    """The one dtype of the float arrays among these, or else float32."""
    dtypes = {x.dtype for x in leaves if is_array(x) and x.ndim and x.dtype in FLOATS}
    return jax.dtypes.canonicalize_dtype(dtypes.pop()) if len(dtypes) == 1 else FLOAT32


@dataclass(frozen=True)
class Call:
    """A function and its arguments, which are all pytrees. `leaves` has those of each in turn."""

    operator: str
    parts: tuple[Any, ...]
    keywords: tuple[str, ...]
    leaves: list[list[Any]]
    structures: list[Any]

    @classmethod
    def of(cls, operator: str, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        own = Partial(fn.__func__, fn.__self__) if inspect.ismethod(fn) else fn
        parts = (own, *args, *kwargs.values())
        flat = [jax.tree.flatten(part, is_quantized) for part in parts]
        return cls(operator, parts, tuple(kwargs), *map(list, zip(*flat, strict=True)))

    def names(self, fn: Any) -> list[list[str]]:
        """Of each leaf, as the function's parameters spell them."""
        count = len(self.parts) - len(self.keywords) - 1
        parameters = signature(fn).parameters.values()
        known = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names = ["fn", *(known[i] if i < len(known) else f"args[{i}]" for i in range(count))]
        return [
            [name + jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(x, is_quantized)]
            for name, x in zip((*names, *self.keywords), self.parts, strict=True)
        ]

    def dtype_of(self, part: int, array: QuantizedArray) -> np.dtype:
        """The floats that a quantised leaf stands for."""
        recorded = array._floats and jax.dtypes.canonicalize_dtype(jax.numpy.dtype(array._floats))
        return recorded or shared_dtype(self.leaves[part])

    def trace(
        self, types: dict[tuple[int, int], Any], keeps_state: bool
    ) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
        """The closed jaxpr, which takes the leaves at these places, and what builds the results.

        Other leaves stay as they are, and so do results that are not traced.
        """
        results: list[Any] = []
        structures, replaced = list[Any](), list[Any]()

        def run(*tracers: Any) -> list[Any]:
            given = dict(zip(types, tracers, strict=True))
            # Flax lets only the trace that made a module use it, so all are copied.
            parts = [
                structure.unflatten([given.get((i, j), x) for j, x in enumerate(self.leaves[i])])
                for i, structure in enumerate(self.structures)
            ]
            watched = list(filter(callable, parts)) if keeps_state else []
            before = jax.tree.leaves(watched)
            fn, *args = parts[: len(parts) - len(self.keywords)]
            kwargs = dict(zip(self.keywords, parts[1 + len(args) :], strict=True))
            leaves, structure = jax.tree.flatten(call_for_user(fn, *args, **kwargs))
            results[:], structures[:] = [None if _is_traced(x) else x for x in leaves], [structure]
            known = set(map(id, (*before, *leaves)))
            replaced[:] = [
                x for x in jax.tree.leaves(watched) if _is_traced(x) and id(x) not in known
            ]
            return [*filter(_is_traced, leaves), *replaced]

        jaxpr = jax.make_jaxpr(run)(*types.values())
        count = len(replaced)
        replaced.clear()
        if count and None in modules.sources_of(jaxpr)[-count:]:
            raise UnsupportedError(
                f"{self.operator}: a module changes its own state when it is called, and the "
                "change would be lost. Have the function return the module or its state, or put "
                "the module in evaluation mode."
            )

        def build(arrays: Sequence[Any]) -> Any:
            given = iter(arrays)
            return structures[0].unflatten([next(given) if x is None else x for x in results])

        return jaxpr, build


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def require_callable(operator: str, fn: Any) -> None:
    if not callable(fn):
        raise ArgumentError(f"{operator}: fn must be a function, but got {type(fn).__name__}.")
