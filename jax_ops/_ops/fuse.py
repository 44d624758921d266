"""`fuse`: `jax.jit`, with kernels for the row-wise chains in a function."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, Unpack, overload

import jax
from jax import Array

from jax_ops._chips.call import describe
from jax_ops._errors import ArgumentError
from jax_ops._kernels import compat
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._ops import arguments, jit_options, modules, warm
from jax_ops._ops.fused import Fused, FusedMethod, FusedModule, Programs
from jax_ops._ops.jit_options import UNSPECIFIED, Names, Numbers, Options
from jax_ops._ops.staging import stage
from jax_ops._ops.static import Static, signature
from jax_ops._record import chain

_P = ParamSpec("_P")
_R = TypeVar("_R")


@overload
def fuse(
    fn: Callable[_P, _R],
    *,
    implementation: str | None = None,
    max_temporary: float | None = None,
    **options: Unpack[Options],
) -> Fused[_P, _R]: ...
@overload
def fuse(
    *,
    implementation: str | None = None,
    max_temporary: float | None = None,
    **options: Unpack[Options],
) -> Callable[[Callable[_P, _R]], Fused[_P, _R]]: ...
def fuse(
    fn: Any = None,
    *,
    implementation: str | None = None,
    max_temporary: float | None = None,
    static_argnums: Numbers = (),
    static_argnames: Names = (),
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    in_shardings: Any = UNSPECIFIED,
    out_shardings: Any = UNSPECIFIED,
    keep_unused: bool = False,
    inline: Any = True,
    compiler_options: Mapping[str, Any] | None = None,
) -> Any:
    """Compile a function as `jax.jit` does, with kernels for its row-wise chains. Also a decorator.

    Args:
        fn: A chain may use element-wise operators (ours or `jnp`'s), reductions, `arange`, slices,
            joins, one picked element of each row, and the quantisation operators. A reduction of
            `x[:, None]` against `y[None]` gets kernels that store no matrix, and so do attention
            and a matmul with its loss.
            For a module with weights, the result is a pytree that holds it.
        implementation: With None any function works: the chains that would gain get kernels, and
            printing a `plan` shows what ran. "native" or "pallas" makes one kernel, or those for
            all pairs, or raises and names what it cannot express. "xla" is `jax.jit`.
        max_temporary: Bytes. A larger intermediate is made in blocks of rows, where its rows are
            independent. None means a quarter of the device's memory, or with "xla" no limit.
            A fused function inside another has the outer one's limit. With a number of its own it
            is compiled apart.
        static_argnums: As in `jax.jit`.
        static_argnames: As in `jax.jit`.
        donate_argnums: As in `jax.jit`. A module's weights are not counted, and never donated.
        donate_argnames: As in `jax.jit`.
        in_shardings: As in `jax.jit`. A module's weights keep their own.
        out_shardings: As in `jax.jit`.
        keep_unused: As in `jax.jit`.
        inline: As in `jax.jit`, but True by default, which inlines while tracing. Then the kernels
            see what the caller donates.
        compiler_options: As in `jax.jit`.

    Returns:
        A callable that has `lower`, `trace`, `eval_shape` and `clear_cache`, as a jitted one does.

    >>> centre = fuse(lambda x: x - x.mean(-1, keepdims=True))
    >>> centre(jnp.array([[1.0, 3]])).tolist()
    [[-1.0, 1.0]]
    """
    backend = arguments.as_implementation("fuse", implementation)
    limit = _as_limit(max_temporary, backend)
    given = Options(
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
        in_shardings=in_shardings,
        out_shardings=out_shardings,
        keep_unused=keep_unused,
        inline=compat.INLINE_WHEN_TRACED if inline is True else inline,
        compiler_options=compiler_options,
    )
    if fn is None:
        return functools.partial(fuse, implementation=backend, max_temporary=limit, **given)
    arguments.require_callable("fuse", fn)
    static, options = jit_options.checked(fn, given)
    name, parameters = getattr(fn, "__name__", type(fn).__name__), signature(fn)
    call: Callable[..., Any]
    if (module := modules.holder(fn)) is None:
        call = _fused(fn, name, parameters, backend, limit, static, options)
    else:
        kind = FusedMethod if inspect.ismethod(fn) else FusedModule
        call = kind(_programs(name, parameters, backend, limit, static, options), module)
    return functools.update_wrapper(call, fn, updated=())


def _as_limit(value: Any, backend: Backend | None) -> int | None:
    if value is None:
        return None
    if backend not in (None, "xla"):
        raise ArgumentError(
            f"fuse: implementation {backend!r} makes kernels and no blocks of rows, so it takes no "
            "max_temporary. Leave that out, or pass implementation=None or 'xla'."
        )
    return arguments.as_bytes("fuse", "max_temporary", value)


def _fused(
    fn: Callable[..., Any],
    name: str,
    parameters: inspect.Signature,
    backend: Backend | None,
    limit: int | None,
    static: Static,
    options: dict[str, Any],
) -> Fused[..., Any]:
    def fused(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = static.map_others(warm.as_traced, args, kwargs)
        arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, Array)]

        def run() -> Any:
            # Flax lets only the trace that made a module change it.
            own, named = static.map_others(lambda leaf: leaf, args, kwargs)
            return modules.call_keeping_state(fn, *own, **named)

        with chain(f"fuse({describe(arrays)}) of {name}") as record:
            is_python = compat.seeks_culprit() or (compat.jit_is_off() and backend in (None, "xla"))
            if (backend != "xla" or limit) and not (record.for_report or is_python):
                return stage(run, backend, record.log, limit)
            record.log.leave_to_xla("implementation is 'xla'")
            # Inlined steps would lose their source lines, which a report gives.
            return jax.jit(run)() if record.for_report else run()

    # JAX reads these to infer numbers from names, and for its errors and the lowered module.
    fused.__name__ = fused.__qualname__ = name
    vars(fused).update(__wrapped__=fn, __signature__=parameters)
    return Fused(jax.jit(fused, **static.options, **options), static)


def _programs(
    name: str,
    parameters: inspect.Signature,
    backend: Backend | None,
    limit: int | None,
    static: Static,
    options: dict[str, Any],
) -> Programs:
    weights = inspect.Parameter("_weights", inspect.Parameter.POSITIONAL_ONLY)
    longer = parameters.replace(parameters=[weights, *parameters.parameters.values()])

    def make(count: int) -> Fused[..., Any]:
        traced, _ = static.others(range(count), {})
        shifted = jit_options.after_weights(options, len(traced))
        return _fused(
            modules.Module.__call__, name, longer, backend, limit, static.after_one(), shifted
        )

    def hold(module: modules.Module) -> Fused[..., Any]:
        return _fused(module, name, parameters, backend, limit, static, options)

    return Programs(make, hold)
