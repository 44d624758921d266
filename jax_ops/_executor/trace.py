"""Tracing a function once, for everything that is then compiled or reported from it."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import ShapeDtypeStruct

from jax_ops._chips import check, survey, target
from jax_ops._chips.call import Call
from jax_ops._chips.product import Product
from jax_ops._chips.report import PortabilityReport
from jax_ops._errors import NarrowingError
from jax_ops._executor import arrays
from jax_ops._kernels import compat, x64
from jax_ops._kernels.ir.source import call_for_user
from jax_ops._ops import arguments
from jax_ops._record import Record, recording


@dataclass(frozen=True)
class Trace:
    """A function for one signature. `inputs` is its tuple of arguments, as specs in pytrees."""

    name: str
    inputs: tuple[Any, ...]
    input_names: tuple[str, ...]
    outputs: Any
    jaxpr: Any
    constants: list[Any]
    record: Record
    product: Product | None
    wide: bool

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(survey.calls(self.record.calls(), self.jaxpr))

    def require_products(self) -> None:
        """Hold each call against its target, and each Ascend operation against this one too."""
        for mark in survey.marks(self.jaxpr):
            if mark.product:
                check.require(mark.call, mark.product)
        for call in self.calls:
            if call.literal and self.product:
                check.require(call, self.product)

    def evaluate(self, *args: Any) -> Any:
        results = jax.core.eval_jaxpr(self.jaxpr, self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)


def trace(
    caller: str, fn: Callable[..., Any], args: tuple[Any, ...], for_report: bool = False
) -> Trace:
    """Trace `fn` under the active target, in 64-bit mode if it needs that."""
    arguments.require_callable(caller, fn)
    wide = jax.enable_x64.value or x64.needed_for(jax.tree.leaves(_specs(caller, args)))
    if not wide:
        # 64-bit mode changes what `jnp` makes of Python numbers, so it is not the rule. But
        # `cast(x, "int64")` needs it, and says so.
        with contextlib.suppress(NarrowingError):
            return _trace(caller, fn, args, False, for_report)
    return _trace(caller, fn, args, True, for_report)


def _specs(caller: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return jax.tree.map_with_path(
        lambda path, x: arrays.spec_of(f"{caller}: args{jax.tree_util.keystr(path)}", x), args
    )


def _trace(
    caller: str, fn: Callable[..., Any], args: tuple[Any, ...], wide: bool, for_report: bool
) -> Trace:
    # JAX keeps a trace for as long as its function lives, so it gets one that dies here.
    @functools.wraps(fn, updated=())
    def transient(*args: Any) -> Any:
        return call_for_user(fn, *args)

    with x64.mode(wide), recording(for_report) as record:
        inputs = _specs(caller, args)  # Python numbers are as wide as the mode.
        closed, shapes = jax.make_jaxpr(transient, return_shape=True)(*inputs)
    jaxpr, constants = compat.open_jaxpr(closed)
    return Trace(
        name=getattr(fn, "__name__", type(fn).__name__),
        inputs=inputs,
        input_names=jaxpr.debug_info.arg_names,
        outputs=jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), shapes),
        jaxpr=jaxpr,
        constants=constants,
        record=record,
        product=target.current(),
        wide=wide or x64.needed_for(closed.out_avals),
    )


def portability(fn: Callable[..., Any], *args: Any, plain_jnp: bool = False) -> PortabilityReport:
    """Hold every operator call in `fn(*args)` against every product. Nothing is compiled or run.

    The verdict is about aclnnMaxV2 and ATB Elewise only, and the report lists what it left out.
    Its `for_product("A2")` is the report for one product.

    Args:
        fn: Any function that JAX can trace.
        args: Arrays or `ShapeDtypeStruct`s, in pytrees.
        plain_jnp: Whether to check the `jnp` primitives that those two operators would serve, too.

    >>> report = portability(lambda x: jnp.exp(-x), jnp.ones(4, "bfloat16"), plain_jnp=True)
    >>> [str(product) for product in report.supported], report.unchecked
    (['A3', 'A2'], ('exp',))
    """
    plain_jnp = arguments.as_flag("portability", "plain_jnp", plain_jnp)
    with target.target(None):
        traced = trace("portability", fn, args, for_report=True)
    served, unchecked = survey.plain_jnp(traced.jaxpr, plain_jnp)
    return PortabilityReport((*traced.calls, *served), tuple(unchecked))
