"""`fuse`: a row-wise chain of operators as one job."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, overload

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_ops._errors import ArgumentError, UnsupportedError
from jax_ops._kernels import compat, frame, primitive
from jax_ops._kernels.fusion import Fusion
from jax_ops._kernels.job import Backend
from jax_ops._ops import arguments

_P = ParamSpec("_P")
_R = TypeVar("_R")

# A fused function that another one calls becomes part of the outer program.
_inside: ContextVar[bool] = ContextVar("jax_ops_inside_fuse", default=False)


@overload
def fuse(fn: Callable[_P, _R], *, implementation: str | None = None) -> Callable[_P, _R]: ...
@overload
def fuse(
    *, implementation: str | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def fuse(fn: Any = None, *, implementation: str | None = None) -> Any:
    """Compile `fn` so that it makes as few passes over memory as its back end can. A decorator.

    `fn` may use element-wise operators (ours or `jnp`'s), max, min, sum and mean over the last
    axis, and the quantisation operators. Its inputs broadcast, and its results are any pytree.
    With `implementation="pallas"` it becomes one GPU kernel, or raises and names what the kernel
    cannot express. With None, any function works. The gradient is that of `fn`.
    """
    backend = arguments.as_implementation("fuse", implementation)
    if fn is None:
        return functools.partial(fuse, implementation=backend)
    if not callable(fn):
        raise ArgumentError(f"fuse: fn must be a function, but got {type(fn).__name__}.")

    @jax.jit
    def fused(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs) if backend == "xla" else _trace(fn, backend, args, kwargs)

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if _inside.get():
            return fn(*args, **kwargs)
        for leaf in jax.tree.leaves((args, kwargs)):
            if isinstance(leaf, np.ndarray | Array):
                arguments.refuse_narrowing("fuse", "an argument", leaf.dtype)
        return fused(*args, **kwargs)

    return call


def _trace(fn: Callable[..., Any], backend: Backend | None, args: Any, kwargs: Any) -> Any:
    token = _inside.set(True)
    try:
        traced, results = jax.make_jaxpr(lambda a, k: fn(*a, **k), return_shape=True)(args, kwargs)
    finally:
        _inside.reset(token)
    jaxpr, captured = compat.open_jaxpr(traced)

    # Captured arrays become operands, because they may be tracers that are being differentiated.
    def plain(*operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, operands[: len(captured)], *operands[len(captured) :])

    @jax.custom_jvp
    def run(*operands: Array) -> list[Array]:
        return _as_one_job(plain, backend, operands)

    @functools.partial(run.defjvp, symbolic_zeros=True)
    def _(operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        # Only what is really differentiated is perturbed: a quantised side input must not raise.
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def of_moving(*values: Array) -> list[Array]:
            changed = dict(zip(moving, values, strict=True))
            return plain(*(changed.get(i, x) for i, x in enumerate(operands)))

        _, out = jax.jvp(of_moving, [operands[i] for i in moving], [tangents[i] for i in moving])
        return run(*operands), out

    operands = [*captured, *jax.tree.leaves((args, kwargs))]
    outputs = plain(*operands) if jaxpr.effects and backend is None else run(*operands)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _as_one_job(
    plain: Callable[..., list[Array]], backend: Backend | None, operands: Sequence[Array]
) -> list[Array]:
    traced = jax.make_jaxpr(plain)(*operands)
    try:
        if traced.effects:
            raise frame.Inexpressible("side effects")
        reading = frame.read(traced, [jax.numpy.asarray(x) for x in operands])
    except frame.Inexpressible as obstacle:
        if backend is None:
            return plain(*operands)
        raise UnsupportedError(
            f"fuse: implementation {backend!r} cannot express {obstacle}. "
            "Move it out of the function, or pass implementation=None."
        ) from None
    # XLA computes the results that are not the job's; the rest of this call is dead code.
    outputs = plain(*operands)
    results = primitive.bind(Fusion(reading.program), backend, *reading.operands)
    for position, result in zip(reading.positions, results, strict=True):
        result = result.reshape(outputs[position].shape)
        if _placement(result) == _placement(outputs[position]):
            outputs[position] = result
    return outputs


def _placement(x: Array) -> Any:
    """The type of `x` on a mesh. A job's results all vary over the axes of all its operands."""
    return jax.typeof(x).update(weak_type=False)
