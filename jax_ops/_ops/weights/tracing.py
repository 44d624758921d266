"""Tracing a function of floats for arguments in which some leaves are weights."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, Partial

from jax_ops._errors import UnsupportedError
from jax_ops._kernels.formats import FLOAT32
from jax_ops._kernels.ir.source import call_for_user
from jax_ops._ops import modules
from jax_ops._ops.arguments import FLOATS
from jax_ops._ops.quantized_array import QuantizedArray
from jax_ops._ops.static import signature
from jax_ops._ops.weights.state import Watch
from jax_ops._ops.weights.view import View

# The number of a part of a call, and that of a leaf in it.
Place = tuple[int, int]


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


def as_operand(array: QuantizedArray, dtype: np.dtype) -> Any:
    """A view, unless the shape is empty or symbolic, where no kernel would serve."""
    if any(jax.export.is_symbolic_dim(n) or n == 0 for n in array.shape):
        return array.dequantize(dtype)
    return View.of(array, dtype)


@dataclass(frozen=True)
class Call:
    """A function and its arguments, which are all pytrees. `leaves` has those of each in turn."""

    operator: str
    fn: Any
    parts: tuple[Any, ...]
    keywords: tuple[str, ...]
    leaves: list[list[Any]]
    structures: list[Any]

    @classmethod
    def of(cls, operator: str, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        own = Partial(fn.__func__, fn.__self__) if inspect.ismethod(fn) else fn
        parts = (own, *args, *kwargs.values())
        flat = [jax.tree.flatten(part, is_quantized) for part in parts]
        return cls(operator, fn, parts, tuple(kwargs), *map(list, zip(*flat, strict=True)))

    def name(self, part: int, path: KeyPath) -> str:
        """Of a place in a part, as the function's parameters spell it."""
        count = len(self.parts) - len(self.keywords) - 1
        parameters = signature(self.fn).parameters.values()
        known = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names = ["fn", *(known[i] if i < len(known) else f"args[{i}]" for i in range(count))]
        return [*names, *self.keywords][part] + jax.tree_util.keystr(path)

    def paths(self, part: int) -> list[KeyPath]:
        return [path for path, _ in jax.tree.leaves_with_path(self.parts[part], is_quantized)]

    def operands(self, weights: int | None = None) -> dict[Place, Any]:
        """The leaves that are traced. A NumPy array is, if it lies among quantised `weights`."""
        operands = {}
        for i, leaves in enumerate(self.leaves):
            has_weights, shared = (
                i == weights or any(map(is_quantized, leaves)),
                shared_dtype(leaves),
            )
            for j, x in enumerate(leaves):
                if is_quantized(x):
                    own = x._floats and jax.dtypes.canonicalize_dtype(jnp.dtype(x._floats))
                    operands[i, j] = as_operand(x, own or shared)
                elif is_array(x) and (has_weights or not isinstance(x, np.ndarray)):
                    operands[i, j] = x
        return operands

    def trace(
        self, operands: dict[Place, Any], keeps_state: bool
    ) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
        """The closed jaxpr, which takes floats for the operands, and what builds the results.

        Other leaves stay as they are, and so do results that are not traced.
        """
        results, structures = list[Any](), list[Any]()
        # For each leaf of an object that was replaced, the operand that was there.
        replaced: dict[KeyPath, int | None] = {}

        def run(*tracers: Any) -> list[Any]:
            given = dict(zip(operands, tracers, strict=True))
            # Flax lets only the trace that made a module use it, so all are copied.
            parts = [
                structure.unflatten([given.get((i, j), x) for j, x in enumerate(self.leaves[i])])
                for i, structure in enumerate(self.structures)
            ]
            watch = Watch(parts if keeps_state else ())
            fn, *args = parts[: len(parts) - len(self.keywords)]
            kwargs = dict(zip(self.keywords, parts[1 + len(args) :], strict=True))
            returned = call_for_user(fn, *args, **kwargs)
            leaves, structure = jax.tree.flatten(returned)
            results[:], structures[:] = [None if _is_traced(x) else x for x in leaves], [structure]
            changes, numbers = watch.changes(returned), {id(x): i for i, x in enumerate(tracers)}
            replaced.update((path, numbers.get(id(old))) for path, old, _ in changes)
            new = (x if _is_traced(x) else 0 for *_, x in changes)
            return [*new, *filter(_is_traced, leaves)]

        jaxpr = jax.make_jaxpr(run)(*map(type_of, operands.values()))
        # `nnx.jit` and `nnx.remat` replace each leaf by itself.
        for (path, old), new in zip(replaced.items(), modules.sources_of(jaxpr), strict=False):
            if new is None or new != old:
                raise UnsupportedError(
                    f"{self.operator}: the function changes {self.name(path[0].idx, path[1:])}, "
                    "and the change would be lost. Have it return the module or its state."
                )

        def build(arrays: Sequence[Any]) -> Any:
            given = iter(arrays[len(replaced) :])
            return structures[0].unflatten([next(given) if x is None else x for x in results])

        return jaxpr, build


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)
