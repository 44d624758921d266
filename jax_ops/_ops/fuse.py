"""`fuse`: a row-wise chain of operators as one job."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jax_ops._errors import ArgumentError, UnsupportedError
from jax_ops._kernels import compat
from jax_ops._kernels.dispatch import fused_call, primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.jobs.fusion import Fusion
from jax_ops._kernels.rows import frame
from jax_ops._ops import arguments, modules
from jax_ops._ops.static import Static
from jax_ops._products import target
from jax_ops._products.call import describe
from jax_ops._products.record import Record

_P = ParamSpec("_P")
_R = TypeVar("_R")
_SHARDED_APART = "arrays that are sharded in different ways"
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
    """Compile `fn` to one kernel, which makes one pass over memory. Also a decorator.

    `fn` may use element-wise operators (ours or `jnp`'s), max, min, sum and mean over the last
    axis, and the quantisation operators. Its inputs broadcast, and its results are any pytree.
    With `implementation=None` any function works, and printing a `plan` shows what ran. A named
    back end raises and names what it cannot express. Static arguments are as in `jax.jit`.
    The gradient is that of `fn`. For a module with weights, the result is a pytree that holds it.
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
        with target.chain(f"fuse({describe(arrays)}) of {name}") as record:
            if backend != "xla":
                return _trace(lambda: fn(*args, **kwargs), backend, record)
            record.obstacles.append("implementation is 'xla'")
            return fn(*args, **kwargs)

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


def _trace(call: Callable[[], Any], backend: Backend | None, record: Record) -> Any:
    traced, results = jax.make_jaxpr(call, return_shape=True)()
    # The arguments count as captured. All are operands, as any may be being differentiated.
    jaxpr, captured = compat.open_jaxpr(traced)
    function = functools.partial(_evaluate, jaxpr)
    plain = jax.make_jaxpr(function)(*captured)
    try:
        fast = jax.make_jaxpr(functools.partial(_as_one_job, plain, backend, record))(*captured)
    except frame.Inexpressible as obstacles:
        _leave_to_xla(plain, obstacles.args, backend, record)
        outputs = function(*captured)
    else:
        outputs = fused_call.bind(
            *captured, plain=plain, fast=fast, insist=backend is not None, on_plain=record.obstruct
        )
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _evaluate(jaxpr: Any, *constants: Array) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, constants)


def _leave_to_xla(
    plain: Any, obstacles: Sequence[str], backend: Backend | None, record: Record
) -> None:
    if any(0 in getattr(x, "shape", ()) for x in (*plain.in_avals, *plain.out_avals)):
        # On these `jnp.where` ignores its arguments, which leaves no chain to read.
        record.obstacles.append("an empty array")
    elif backend is None:
        record.obstacles += obstacles
    else:
        raise UnsupportedError(
            f"fuse: implementation {backend!r} cannot express {'; '.join(obstacles)}. "
            "Move it out of the function, or pass implementation=None."
        ) from None


def _as_one_job(
    plain: Any, backend: Backend | None, record: Record, *operands: Array
) -> list[Array]:
    job, results = _job_results(plain, backend, operands)
    record.jobs.append(job)
    count, jaxpr = len(plain.out_avals), compat.open_jaxpr(plain)[0]
    made = [var for equation in jaxpr.eqns for var in equation.outvars]
    left = (var for position, var in enumerate(jaxpr.outvars) if position not in results)
    record.partial = not {*map(id, made)}.isdisjoint(map(id, left))
    if len(results) < count:
        # XLA computes the results that are not the job's; the rest of this call is dead code.
        results = dict(enumerate(jaxpr_as_fun(plain)(*operands))) | results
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
