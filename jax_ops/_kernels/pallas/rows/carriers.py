"""Mosaic stores no 4-bit code and has no E8M0, so in the kernel a byte type carries each.

XLA converts between the two on the way in and out.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import CODES, E2M1, E4M3, E8M0, FLOAT32
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.rewrite import Code, Maker, rewrite
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.xla.quantize import nearest

_BYTE = np.dtype(np.uint8)
_CARRIERS = {
    np.dtype(jnp.int4): np.dtype(np.int8),
    np.dtype(jnp.uint4): _BYTE,
    E2M1: E4M3,
    E8M0: _BYTE,
}


def is_carried(dtype: np.dtype) -> bool:
    return dtype in _CARRIERS


def carried(x: Array) -> Array:
    return restored(x, _CARRIERS.get(x.dtype, x.dtype))


def restored(x: Array, dtype: np.dtype) -> Array:
    """`x` as `dtype`, if one of the two carries the other."""
    if x.dtype not in _CARRIERS and dtype not in _CARRIERS:
        return x
    return lax.bitcast_convert_type(x, dtype) if E8M0 in (x.dtype, dtype) else x.astype(dtype)


def with_carriers(program: RowProgram) -> RowProgram:
    """An elementary program whose casts use carriers. It is right only if none are `uncarried`."""
    formulas = {step.result: _formula(step) for step in program.steps}

    def cast(step: Step, _: Maker) -> Code | None:
        if not (formula := formulas.get(step.result)):
            return None
        scalar = Value(step.operands[0].dtype)
        return rewrite(
            jaxprs.trace(formula, [scalar], step.source), same={scalar: step.operands[0]}
        )

    inputs = {x: Value(_CARRIERS[x.dtype]) for x in program.inputs if x.dtype in _CARRIERS}
    return program.rewritten(cast, inputs=inputs)


def uncarried(program: RowProgram) -> list[Step]:
    """The steps that do more with such a dtype than cast it."""
    steps = (step for step in program.steps if any(x.dtype in _CARRIERS for x in step.values))
    return [step for step in steps if not _formula(step)]


def _formula(step: Step) -> Callable[[Array], Array] | None:
    if step.operands[0].constant is not None:
        return None
    source, dtype = step.operands[0].dtype, step.result.dtype
    if step.name == "bitcast_convert_type" and {source, dtype} == {_BYTE, E8M0}:
        return lambda x: x
    if step.name != "convert_element_type" or E8M0 in (source, dtype):
        return None
    if dtype not in _CARRIERS:
        return (lambda x: x.astype(dtype)) if source in _CARRIERS else None
    return (lambda x: _code(x, dtype)) if source == FLOAT32 else None


def _code(x: Array, dtype: np.dtype) -> Array:
    """As XLA's cast, this saturates. In E2M1 NaN becomes -0."""
    form = CODES[dtype]
    if dtype == E2M1:
        x = jnp.where(x != x, np.float32(-0.0), x)
        coarse = jnp.where(abs(x) < 4, nearest(x), nearest(x * 0.5) * 2)
        x = jnp.where(abs(x) < 2, nearest(x * 2) * 0.5, coarse)
    return jnp.clip(x, form.low, form.high).astype(_CARRIERS[dtype])
