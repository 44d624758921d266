"""`fuse`: a row-wise chain of operators as one job."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_ops._errors import ArgumentError, UnsupportedError
from jax_ops._kernels import compat
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.jobs.fusion import Fusion
from jax_ops._kernels.rows import frame
from jax_ops._ops import arguments

_P = ParamSpec("_P")
_R = TypeVar("_R")
_SHARDED_APART = "arrays that are sharded in different ways"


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
        args, kwargs = jax.tree.map(_as_argument, (args, kwargs))
        return fused(*args, **kwargs)

    return call


def _as_argument(leaf: Any) -> Any:
    dtype = getattr(leaf, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return leaf
    leaf = arguments.in_native_order(leaf)
    arguments.refuse_narrowing("fuse", "an argument", leaf.dtype)
    return leaf


def _trace(fn: Callable[..., Any], backend: Backend | None, args: Any, kwargs: Any) -> Any:
    traced, results = jax.make_jaxpr(lambda a, k: fn(*a, **k), return_shape=True)(args, kwargs)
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

        primals = [operands[i] for i in moving]
        outputs, out_tangents = jax.jvp(of_moving, primals, [tangents[i] for i in moving])
        # The derivative needs the plain values, so a kernel would compute them a second time.
        return outputs if backend is None else run(*operands), out_tangents

    operands = [*captured, *jax.tree.leaves((args, kwargs))]
    outputs = plain(*operands) if jaxpr.effects and backend is None else run(*operands)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _as_one_job(
    plain: Callable[..., list[Array]], backend: Backend | None, operands: Sequence[Array]
) -> list[Array]:
    traced = jax.make_jaxpr(plain)(*operands)
    try:
        results = _job_results(traced, backend, operands)
    except frame.Inexpressible as obstacle:
        if backend is None:
            return plain(*operands)
        raise UnsupportedError(
            f"fuse: implementation {backend!r} cannot express {obstacle}. "
            "Move it out of the function, or pass implementation=None."
        ) from None
    count = len(traced.out_avals)
    if len(results) < count:
        # XLA computes the results that are not the job's; the rest of this call is dead code.
        results = dict(enumerate(plain(*operands))) | results
    return [results[position] for position in range(count)]


def _job_results(
    traced: Any, backend: Backend | None, operands: Sequence[Array]
) -> dict[int, Array]:
    """By position, the results of one job that can stand in for those of a jaxpr."""
    types = traced.out_avals
    if traced.effects:
        raise frame.Inexpressible("side effects")
    with _shardings_must_agree():
        reading = frame.read(traced, operands, backend)
        arrays = primitive.bind(Fusion(reading.program), backend, *reading.operands)
        pairs = zip(reading.positions, arrays, strict=True)
        results = {i: _shaped_like(types[i], x) for i, x in pairs}
    # On a mesh, a job's results all vary over the axes of all its operands.
    results = {i: x for i, x in results.items() if jax.typeof(x) == types[i]}
    if not results:
        raise frame.Inexpressible(_SHARDED_APART)
    return results


@contextlib.contextmanager
def _shardings_must_agree() -> Iterator[None]:
    """On an explicit mesh `(x + 1, y + 1)` takes any two shardings, and one job over both does not.

    JAX does not export the classes of the errors that say so.
    """
    try:
        yield
    except Exception as error:
        if type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError"):
            raise frame.Inexpressible(_SHARDED_APART) from error
        raise


def _shaped_like(model: Any, x: Array) -> Array:
    """`x` with the shape of `model`, and weakly typed if that is, as `where(c, 1.0, 0.0)` is."""
    x = x.reshape(model.shape)
    if not model.weak_type:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
