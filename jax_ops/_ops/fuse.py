"""`fuse`: a row-wise chain of operators as one job."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, overload

import jax
import numpy as np
from jax import Array

from jax_ops._chips.call import describe
from jax_ops._errors import ArgumentError
from jax_ops._kernels import compat
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._ops import arguments, modules
from jax_ops._ops.staging import stage
from jax_ops._ops.static import Static
from jax_ops._record import chain

_P = ParamSpec("_P")
_R = TypeVar("_R")
_narrow = jax.dtypes.canonicalize_dtype


_Numbers = int | Iterable[int] | None
_Names = str | Iterable[str] | None


@overload
def fuse(
    fn: Callable[_P, _R],
    *,
    implementation: str | None = None,
    static_argnums: _Numbers = (),
    static_argnames: _Names = (),
) -> Callable[_P, _R]: ...
@overload
def fuse(
    *,
    implementation: str | None = None,
    static_argnums: _Numbers = (),
    static_argnames: _Names = (),
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def fuse(
    fn: Any = None,
    *,
    implementation: str | None = None,
    static_argnums: _Numbers = (),
    static_argnames: _Names = (),
) -> Any:
    """Compile a row-wise function to one kernel, and its gradient to another. Also a decorator.

    Args:
        fn: It may use element-wise operators (ours or `jnp`'s), reductions, `arange`, slices,
            joins, one picked element of each row, and the quantisation operators, and give any
            pytree. For a module with weights, the result is a pytree that holds it.
        implementation: With None any function works: its chains get kernels, and printing a `plan`
            shows what ran. "native" or "pallas" raises and names what it cannot express, and
            "xla" is `jax.jit`.
        static_argnums: As in `jax.jit`.
        static_argnames: As in `jax.jit`.

    >>> centre = fuse(lambda x: x - x.mean(-1, keepdims=True))
    >>> centre(jnp.array([[1.0, 3]])).tolist()
    [[-1.0, 1.0]]
    """
    backend = arguments.as_implementation("fuse", implementation)
    if fn is None:
        statics = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return functools.partial(fuse, implementation=backend, **statics)
    if not callable(fn):
        raise ArgumentError(f"fuse: fn must be a function, but got {type(fn).__name__}.")
    static = Static.of("fuse", fn, static_argnums, static_argnames)
    name = getattr(fn, "__name__", type(fn).__name__)
    if modules.holder(fn) is None:
        call = _fused(fn, name, backend, static)
    else:
        of_module = _fused(modules.Module.__call__, name, backend, static.after_one())
        call = modules.reading_weights(fn, of_module)
    return functools.update_wrapper(call, fn, updated=())


def _fused(
    fn: Callable[..., Any], name: str, backend: Backend | None, static: Static
) -> Callable[..., Any]:
    @functools.partial(jax.jit, static_argnums=static.numbers, static_argnames=static.names)
    def fused(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = static.map_others(_as_traced, args, kwargs)
        arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, Array)]

        def run() -> Any:
            # Flax lets only the trace that made a module change it.
            own, named = static.map_others(lambda leaf: leaf, args, kwargs)
            return modules.call_keeping_state(fn, *own, **named)

        with chain(f"fuse({describe(arrays)}) of {name}") as record:
            if backend != "xla" and not (record.for_report or compat.seeks_culprit()):
                return stage(run, backend, record.log)
            record.log.obstacles.append("implementation is 'xla'")
            return run()

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = static.map_others(_as_argument, args, kwargs)
        return fused(*args, **kwargs)

    return call


def _as_argument(leaf: Any) -> Any:
    if not arguments.is_foreign(leaf):
        return leaf
    # `jax.jit` narrows the result of `np.sqrt(2.0)` or `np.prod(shape)` as it does a Python number.
    is_number = isinstance(leaf, np.generic)
    leaf = arguments.from_foreign("fuse: an argument", leaf)
    if is_number and (leaf.dtype.kind in "fc" or leaf == leaf.astype(_narrow(leaf.dtype))):
        return leaf.astype(_narrow(leaf.dtype))
    arguments.refuse_narrowing("fuse", "an argument", leaf.dtype)
    return leaf


def _as_traced(leaf: Any) -> Any:
    """With `jax.disable_jit`, a function of NumPy arrays would run in NumPy, and leave no chain."""
    return jax.numpy.asarray(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf
