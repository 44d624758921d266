"""Tracing the user's function, and handing its jaxpr to the compiler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jax_ops._chips import survey, target
from jax_ops._errors import UnsupportedError
from jax_ops._kernels import compat
from jax_ops._kernels.chains import call as fused
from jax_ops._kernels.chains.compiler import Compiler
from jax_ops._kernels.chains.log import Log
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend.frame import Inexpressible


def stage(call: Callable[[], Any], backend: Backend | None, log: Log, limit: int | None) -> Any:
    """The results of `call`, whose arguments are tracers that it has captured."""
    traced, results = jax.make_jaxpr(call, return_shape=True)()
    # The arguments count as captured. All are operands, as any may be being differentiated.
    jaxpr, captured = compat.open_jaxpr(traced)
    operands = [x for x in captured if not isinstance(x, np.ndarray)]
    plain = jax.make_jaxpr(functools.partial(_evaluate, jaxpr, captured))(*operands)
    named = None if backend == "xla" else backend
    compiler = Compiler(named, log, max_temporary=limit, in_xla=backend == "xla")
    if named and not _is_one_kernel(plain, compiler):
        outputs = jaxpr_as_fun(plain)(*operands)
    else:
        outputs = fused.bind(plain, compiler, *operands)
    if target.current() and not plain.effects:  # kernels hold no marks
        survey.repeat_marks(plain, *jax.lax.stop_gradient(operands))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _evaluate(jaxpr: Any, captured: Sequence[Any], *operands: Array) -> list[Array]:
    """A NumPy array stays a constant, so that the compiler can read it if it is an index."""
    given = iter(operands)
    return jax.core.eval_jaxpr(
        jaxpr, [x if isinstance(x, np.ndarray) else next(given) for x in captured]
    )


def _is_one_kernel(plain: Any, compiler: Compiler) -> bool:
    """True, or raise. Only on an empty array may a named implementation have nothing to do."""
    if any(0 in getattr(x, "shape", ()) for x in (*plain.in_avals, *plain.out_avals)):
        # On these `jnp.where` ignores its arguments, which leaves no chain to read.
        compiler.log.leave_to_xla("an empty array")
        return False
    try:
        compiler.check(plain)
    except Inexpressible as error:
        obstacles = "; ".join(dict.fromkeys(map(str, error.args)))
        raise UnsupportedError(
            f"fuse: implementation {compiler.implementation!r} cannot express {obstacles}. "
            "Move it out of the function, or pass implementation=None."
        ) from None
    return True
