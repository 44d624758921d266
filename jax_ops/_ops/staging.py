"""Tracing the user's function, and handing its jaxpr to the compiler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jax_ops._chips import survey, target
from jax_ops._errors import UnsupportedError
from jax_ops._kernels import compat
from jax_ops._kernels.chains.compiler import Compiler
from jax_ops._kernels.chains.log import Log
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend.frame import Inexpressible


def stage(call: Callable[[], Any], backend: Backend | None, log: Log) -> Any:
    """The results of `call`, whose arguments are tracers that it has captured."""
    traced, results = jax.make_jaxpr(call, return_shape=True)()
    # The arguments count as captured. All are operands, as any may be being differentiated.
    jaxpr, captured = compat.open_jaxpr(traced)
    plain = jax.make_jaxpr(functools.partial(_evaluate, jaxpr))(*captured)
    compiler = Compiler(backend, log)
    try:
        outputs = compiler.whole(plain, *captured)
    except Inexpressible as error:
        _note_or_refuse(plain, list(dict.fromkeys(map(str, error.args))), backend, log)
        outputs = compiler.in_parts(plain, *captured)
    if target.current() and not plain.effects:  # kernels hold no marks
        survey.repeat_marks(plain, *jax.lax.stop_gradient(list(captured)))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _evaluate(jaxpr: Any, *constants: Array) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, constants)


def _note_or_refuse(
    plain: Any, obstacles: Sequence[str], backend: Backend | None, log: Log
) -> None:
    if any(0 in getattr(x, "shape", ()) for x in (*plain.in_avals, *plain.out_avals)):
        # On these `jnp.where` ignores its arguments, which leaves no chain to read.
        log.obstacles.append("an empty array")
    elif backend is None:
        log.obstacles += obstacles
    else:
        raise UnsupportedError(
            f"fuse: implementation {backend!r} cannot express {'; '.join(obstacles)}. "
            "Move it out of the function, or pass implementation=None."
        ) from None
