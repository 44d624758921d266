"""`fuse`: a row-wise chain of operators as one job."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from jax_ops._ops.static import Static
from jax_ops._products import target
from jax_ops._products.call import describe
from jax_ops._products.record import Record

_P = ParamSpec("_P")
_R = TypeVar("_R")
_SHARDED_APART = "arrays that are sharded in different ways"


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
    """Compile `fn` to one kernel, which makes one pass over memory. Also a decorator.

    `fn` may use element-wise operators (ours or `jnp`'s), max, min, sum and mean over the last
    axis, and the quantisation operators. Its inputs broadcast, and its results are any pytree.
    With `implementation=None` any function works, and printing a `plan` shows what ran. A named
    back end raises and names what it cannot express. Static arguments are as in `jax.jit`.
    The gradient is that of `fn`.
    """
    backend = arguments.as_implementation("fuse", implementation)
    if fn is None:
        statics = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return functools.partial(fuse, implementation=backend, **statics)
    if not callable(fn):
        raise ArgumentError(f"fuse: fn must be a function, but got {type(fn).__name__}.")
    static = Static.of("fuse", fn, static_argnums, static_argnames)

    @functools.partial(jax.jit, static_argnums=static.numbers, static_argnames=static.names)
    def fused(*args: Any, **kwargs: Any) -> Any:
        arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, Array)]
        name = getattr(fn, "__name__", type(fn).__name__)
        with target.chain(f"fuse({describe(arrays)}) of {name}") as record:
            if backend != "xla":
                return _trace(lambda: fn(*args, **kwargs), backend, record)
            record.obstacles.append("implementation is 'xla'")
            return fn(*args, **kwargs)

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = static.map_others(_as_argument, args, kwargs)
        return fused(*args, **kwargs)

    return call


def _as_argument(leaf: Any) -> Any:
    dtype = getattr(leaf, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return leaf
    leaf = arguments.in_native_order(leaf)
    arguments.refuse_narrowing("fuse", "an argument", leaf.dtype)
    return leaf


def _trace(call: Callable[[], Any], backend: Backend | None, record: Record) -> Any:
    traced, results = jax.make_jaxpr(call, return_shape=True)()
    jaxpr, captured = compat.open_jaxpr(traced)

    # The arguments count as captured. All are operands, as any may be being differentiated.
    def plain(*operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, operands)

    @jax.custom_jvp
    def run(*operands: Array) -> list[Array]:
        return _as_one_job(plain, backend, operands, record)

    @functools.partial(run.defjvp, symbolic_zeros=True)
    def _(operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        record.obstacles.append("its derivative, for which there is no kernel")
        # Only what is really differentiated is perturbed: a quantised side input must not raise.
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def of_moving(*values: Array) -> list[Array]:
            changed = dict(zip(moving, values, strict=True))
            return plain(*(changed.get(i, x) for i, x in enumerate(operands)))

        primals = [operands[i] for i in moving]
        outputs, out_tangents = jax.jvp(of_moving, primals, [tangents[i] for i in moving])
        # The derivative needs the plain values, so a kernel would compute them a second time.
        return outputs if backend is None else run(*operands), out_tangents

    # A `custom_jvp` takes no side effects.
    outputs = _as_one_job(plain, backend, captured, record) if jaxpr.effects else run(*captured)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _as_one_job(
    plain: Callable[..., list[Array]],
    backend: Backend | None,
    operands: Sequence[Array],
    record: Record,
) -> list[Array]:
    traced = jax.make_jaxpr(plain)(*operands)
    try:
        job, results = _job_results(traced, backend, operands)
    except frame.Inexpressible as obstacles:
        if not all(x.size for x in (*operands, *traced.out_avals)):
            # On these `jnp.where` ignores its arguments, which leaves no chain to read.
            record.obstacles.append("an empty array")
            return plain(*operands)
        if backend is None:
            record.obstacles += obstacles.args
            return plain(*operands)
        raise UnsupportedError(
            f"fuse: implementation {backend!r} cannot express {'; '.join(obstacles.args)}. "
            "Move it out of the function, or pass implementation=None."
        ) from None
    record.jobs.append(job)
    count, jaxpr = len(traced.out_avals), compat.open_jaxpr(traced)[0]
    made = [var for equation in jaxpr.eqns for var in equation.outvars]
    left = (var for position, var in enumerate(jaxpr.outvars) if position not in results)
    record.partial = not {*map(id, made)}.isdisjoint(map(id, left))
    if len(results) < count:
        # XLA computes the results that are not the job's; the rest of this call is dead code.
        results = dict(enumerate(plain(*operands))) | results
    return [results[position] for position in range(count)]


def _job_results(
    traced: Any, backend: Backend | None, operands: Sequence[Array]
) -> tuple[Fusion, dict[int, Array]]:
    """One job, and by position those of its results that can stand in for a jaxpr's."""
    types = traced.out_avals
    with _shardings_must_agree():
        reading = frame.read(traced, operands, backend)
        job = Fusion(reading.program)
        arrays = primitive.bind(job, backend, *reading.operands)
        pairs = zip(reading.positions, arrays, strict=True)
        results = {i: _shaped_like(types[i], x) for i, x in pairs}
    # On a mesh, a job's results all vary over the axes of all its operands.
    results = {i: x for i, x in results.items() if jax.typeof(x) == types[i]}
    if not results:
        raise frame.Inexpressible(_SHARDED_APART)
    return job, results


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
